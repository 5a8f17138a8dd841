"""What release 0.2.0 stored opens through the real server, `Run` and agent. See ../released."""

import base64
import copy
import gzip
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from probetrack.config import Settings
from probetrack.files.model_file import read_model
from probetrack.files.site_file import read_site
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.server import run_embedded_services
from probetrack.service_directories import get_embedded_database_url
from probetrack.store.destinations import decrypt_destination, load_destination
from probetrack.store.partitions import ensure_partitions
from probetrack.store.sites import load_model, load_site
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.agent_processes import TzspAgentProcess, read_stream_readings
from tests.support.runs import load_live_run
from tests.support.servers import run_probetrack, start_server, wait_until

RELEASE = Path(__file__).parents[1] / "released" / "0.2.0"
EXPECTED = json.loads(gzip.decompress((RELEASE / "expected.json.gz").read_bytes()))


def load_dump(data_directory):
    with run_embedded_services(Settings(data_directory)):
        url = get_embedded_database_url(data_directory).replace("/self/", f"/{os.getpid()}/")
        command = [ensure_executable("pg_restore"), "--exit-on-error", "--dbname", url]
        subprocess.run([*command, RELEASE / "database.dump"], check=True)


def restore_backup(data_directory):
    run_probetrack("restore", RELEASE / "night.backup", "--data-dir", data_directory)


def renew_retention(backend):
    """Mark the fixture's rows as stored now, since expired rows are not served."""
    with backend.database.begin() as connection:
        ensure_partitions(connection, time.time())
        for table in "positions", "refined", "events":
            connection.exec_driver_sql(f"UPDATE {table} SET stored = now()")


@pytest.fixture(scope="module", params=[load_dump, restore_backup])
def upgraded_server(request, tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("upgraded")
    request.param(data_directory)
    with start_server(data_directory, with_worker=False) as server:
        renew_retention(server.backend)
        yield server


def assert_contains(actual, expected):
    """A later release may add keys to an object, and may change nothing else."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def upgrade_response(response):
    """Return the body, with the one change that the changelog lists: `visits` counts arrivals."""
    body = copy.deepcopy(response["body"])
    if response["path"].endswith("/analytics/visits"):
        # The replay's three devices all arrive in the first of its two windows.
        first, second = (item for item in body["items"] if item["coverage"])
        first["visits"] = body["total"]["visits"] = 3
        second["visits"], second["capture_rate"] = 0, None
    return body


def test_the_api_returns_what_the_release_returned(upgraded_server):
    for expected in EXPECTED["responses"]:
        response = upgraded_server.api.get(expected["path"], params=expected["parameters"])

        assert_contains(response.raise_for_status().json(), upgrade_response(expected))


def test_the_releases_figures_are_never_recomputed_or_overlapped(upgraded_server):
    api, spans = upgraded_server.api, [(0, time.time() + 10 * 365 * 86_400)]

    plan = api.post("/sites/room/reprocess").json()
    response = api.put(f"/sites/room/replays/{'b' * 32}", json={"spans": spans})

    assert (plan["queued_days"], plan["kept_days"] > 0, response.status_code) == (0, True, 409)
    [replay] = upgraded_server.list_items("/sites/room/replays")
    assert (replay["finished"], replay["start"]) == (True, None)


def test_tokens_keep_their_roles(upgraded_server):
    def get_status(role):
        headers = {"Authorization": f"Bearer {EXPECTED['tokens'][role]}"}
        return upgraded_server.api.get("/sites/room/positions", headers=headers).status_code

    assert (get_status("operator"), get_status("viewer")) == (200, 403)


def test_destinations_keep_their_secrets(upgraded_server):
    ids = {
        item["name"]: item["id"] for item in upgraded_server.list_items("/sites/room/destinations")
    }

    with upgraded_server.backend.database.connect() as connection:
        site_key = load_site(connection, "room").key
        webhook = load_destination(connection, site_key, ids["hook"])
        broker = load_destination(connection, site_key, ids["broker"])
    settings = upgraded_server.backend.settings
    webhook, broker = (decrypt_destination(settings, d.ciphertext) for d in (webhook, broker))

    assert webhook.secret == EXPECTED["webhook_secret"]
    assert webhook.url.endswith("/events?key=fixture-query-secret")
    assert broker.url.startswith("mqtt://fixture:fixture-broker-password@")


def test_site_and_model_files_equal_the_stored_ones(upgraded_server):
    with upgraded_server.backend.database.connect() as connection:
        site = load_site(connection, "room")
        model = load_model(connection, site.key, site.model_version)

    assert read_site(RELEASE / "site.toml") == site.plan
    assert read_model(RELEASE / "model.json") == model


def test_an_agent_keeps_its_credentials_and_sends_its_spool(upgraded_server, tmp_path):
    state_directory = shutil.copytree(RELEASE / "agent", tmp_path / "agent")
    credentials_file = state_directory / "credentials.json"
    credentials = json.loads(credentials_file.read_text()) | {"url": upgraded_server.url}
    credentials_file.write_text(json.dumps(credentials))

    def read_stream():
        return read_stream_readings(upgraded_server.backend.redis, format_stream_key("room", "s0"))

    with TzspAgentProcess(state_directory, "--api-only"):
        wait_until(lambda: len(read_stream()) >= 20)

    assert read_stream()["rssi"].tolist() == list(range(-41, -61, -1))


def add_entries(redis, streams):
    for key, entries in streams.items():
        for entry_id, fields in entries:
            redis.xadd(key, {k: base64.b64decode(v) for k, v in fields.items()}, id=entry_id)


def test_a_run_resumes_from_the_checkpoint_and_journal(tmp_path, monkeypatch):
    load_dump(tmp_path)
    with start_server(tmp_path, with_worker=False) as server:
        last_entry_id = max(entries[-1][0] for entries in EXPECTED["later_streams"].values())
        recorded_time = int(last_entry_id.partition("-")[0]) / 1_000
        with monkeypatch.context() as patch:
            # Enrolled devices are recognised with the hashing key of the current day.
            patch.setattr(time, "time", lambda: recorded_time)
            add_entries(server.backend.redis, EXPECTED["streams"])
            run = load_live_run(server.backend, "room")
            add_entries(server.backend.redis, EXPECTED["later_streams"])

            run.poll_streams(recorded_time)
            run.commit_checkpoint()

        renew_retention(server.backend)
        start = EXPECTED["live_start"]
        period = {"from": start, "to": start + 900, "limit": 1_000}
        positions = server.list_items("/sites/room/positions", **period)

    for actual, expected in zip(positions, EXPECTED["live_positions"], strict=True):
        assert actual == pytest.approx(expected, abs=0.011)
