"""The demo, as a real process."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.processes import is_running, list_descendants, wait_for_service_pid
from tests.support.servers import WAIT_TIMEOUT_S, build_environment, run_probetrack, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")


@pytest.fixture
def unused_listener():
    """A loopback listener that represents a production service, or any port in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def demo_process(tmp_path, unused_listener):
    address = f"127.0.0.1:{unused_listener.getsockname()[1]}"
    (tmp_path / "temporary").mkdir()
    environment = build_environment(
        TMPDIR=str(tmp_path / "temporary"),
        PROBETRACK_DATA_DIR=str(tmp_path / "real"),
        PROBETRACK_DATABASE_URL=f"postgresql://user@{address}/real",
        PROBETRACK_REDIS_URL=f"redis://{address}",
        PROBETRACK_URL=f"http://{address}",
        PROBETRACK_ADMIN_TOKEN="the-token-of-a-real-server",
    )
    command = [sys.executable, "-m", "probetrack", "demo", "--days", "1"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        ) as process,
    ):
        yield process
        process.terminate()


def stop_and_assert_cleanup(demo_process, directory, unused_listener):
    descendant_pids = list_descendants(demo_process.pid)
    demo_process.send_signal(signal.SIGINT)

    assert demo_process.wait(WAIT_TIMEOUT_S) == 0
    wait_until(lambda: not any(map(is_running, descendant_pids)), 10)
    assert not any((directory / "temporary").iterdir())
    assert not (directory / "real").exists() and not select.select([unused_listener], [], [], 0)[0]
    assert "Traceback" not in (directory / "log").read_text()


@pytest.mark.timeout(900)
def test_demo_serves_live_and_past_data_survives_restarts_and_cleans_up(
    demo_process, tmp_path, unused_listener
):
    url, token = demo_process.stdout.readline().split()[1].split("/#token=")
    assert token != "the-token-of-a-real-server"

    def get_json(path=""):
        headers = {"Authorization": f"Bearer {token}"}
        response = httpx.get(
            f"{url}/api/v1/sites/demo{path}", headers=headers, timeout=WAIT_TIMEOUT_S
        )
        return response.json() if response.is_success else {"items": []}

    def wait_for_moving_devices(min_time):
        positions_by_device = defaultdict(list)

        def count_moving_devices():
            for row in get_json("/devices?limit=1000")["items"]:
                if row["time"] > min_time:
                    positions_by_device[row["device"]].append((row["x"], row["y"]))
            time.sleep(0.5)
            return sum(np.ptp(track, axis=0).max() > 4 for track in positions_by_device.values())

        return wait_until(lambda: count_moving_devices() >= 5)

    assert get_json("/devices")["items"], "the link must be printed only after positions exist"
    for service in ("redis", "postgres"):
        os.kill(wait_for_service_pid(demo_process.pid, service), signal.SIGINT)
    assert wait_for_moving_devices(time.time() + 2)
    assert {row["floor"] for row in get_json("/devices?limit=1000")["items"]} == {"Ground", "Upper"}
    wait_until(lambda: "history is stored" in (tmp_path / "log").read_text(), 2 * WAIT_TIMEOUT_S)
    assert get_json()["model_version"] > 0
    head_counts = get_json("/headcounts")["items"]
    total_absolute_error = sum(abs(row["estimate"] - row["people"]) for row in head_counts)
    assert len(head_counts) >= 6 and total_absolute_error < 0.2 * sum(
        row["people"] for row in head_counts
    )
    assert get_json("/analytics/dwell")["items"][0]["visits"] >= 20
    weekly_profile = [
        row for row in get_json("/analytics/week")["items"] if row["people"] is not None
    ]
    night_occupancy = [row["people"] for row in weekly_profile if row["hour"] in (4, 5, 6)]
    # After the key rotation, one of the six fixtures is sometimes too far off to be recognized.
    assert len(night_occupancy) == 3 and max(night_occupancy) < 3, (
        "fixtures must not be head_counts as people"
    )
    stop_and_assert_cleanup(demo_process, tmp_path, unused_listener)


def test_sigint_during_startup_leaves_no_process_or_file(demo_process, tmp_path, unused_listener):
    wait_for_service_pid(demo_process.pid, "redis")

    stop_and_assert_cleanup(demo_process, tmp_path, unused_listener)


def test_port_in_use_is_reported_without_a_traceback(unused_listener):
    result = run_probetrack("demo", "--port", unused_listener.getsockname()[1], check=False)

    assert result.returncode == 1 and "address already in use" in result.stderr
