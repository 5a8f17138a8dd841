"""Fixtures on real Valkey, Postgres and server processes."""

import os
import uuid
from contextlib import closing

import pytest

from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.runtime.server import run_embedded_services
from probetrack.store.migrate import migrate_database
from tests.support.servers import start_server
from tests.support.shared_data import SHARED_DIRECTORY

pytest_plugins = ["tests.support.receiver_fixtures", "tests.support.room_fixtures"]

NO_SHARED_DATA_REASON = "needs the public data in ../shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of public recordings and captures."""
    if not SHARED_DIRECTORY.exists():
        pytest.skip(NO_SHARED_DATA_REASON)
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One running server for all tests. Each test creates its own site on it."""
    with start_server(tmp_path_factory.mktemp("server")) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def backend(tmp_path_factory):
    """Migrated services with no API or worker, for tests that call components directly."""
    settings = Settings(tmp_path_factory.mktemp("backend"))
    with run_embedded_services(settings), closing(connect_backend(settings)) as connected:
        migrate_database(connected.database)
        yield connected


@pytest.fixture
def site_id(request):
    """An id for the test's own site, which is deleted afterwards so that the worker stays idle."""
    unique_id = f"site-{uuid.uuid4().hex[:8]}"
    server = request.getfixturevalue("server") if "server" in request.fixturenames else None
    yield unique_id
    if server is not None:
        server.api.delete(f"/sites/{unique_id}")


def pytest_collection_modifyitems(items):
    """Start the files marked `slow`, then tests/e2e, so that the xdist workers finish together."""
    items.sort(
        key=lambda item: (not item.get_closest_marker("slow"), item.path.parent.name != "e2e")
    )


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CI") or reporter is None:
        return
    skip_reasons = [str(report.longrepr) for report in reporter.stats.get("skipped", [])]
    if any(NO_SHARED_DATA_REASON not in reason for reason in skip_reasons):
        reporter.write_line("\nIn CI, only tests of the public data may be skipped.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
