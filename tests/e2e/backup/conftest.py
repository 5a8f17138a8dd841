import uuid

import pytest

from probetrack.config import Settings
from tests.support.databases import open_database
from tests.support.tcp_postgres import run_tcp_postgres


@pytest.fixture(scope="session")
def external_url(tmp_path_factory):
    with run_tcp_postgres(tmp_path_factory.mktemp("external"), "owner", "p@ss w'rd") as url:
        yield url


@pytest.fixture
def settings(external_url, tmp_path):
    """Settings for a new database over TCP, whose owner has a password and is no superuser."""
    with open_database(Settings(tmp_path, external_url.render_as_string(False))) as database:
        name = f"test_{uuid.uuid4().hex}"
        with database.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(f"CREATE ROLE {name} LOGIN PASSWORD 'p@ss w''rd'")
            connection.exec_driver_sql(f"CREATE DATABASE {name} OWNER {name}")
    url = external_url.set(database=name, username=name)
    return Settings(tmp_path / "data", url.render_as_string(False))
