"""Startup, shutdown and startup errors of `probetrack serve`."""

import signal
import socket

import httpx
import pytest

from probetrack.files.site_file import read_site, write_site
from tests.support.processes import is_running, list_descendants, run_server_process
from tests.support.rooms import ROOM
from tests.support.servers import run_probetrack, wait_until


def test_a_server_keeps_its_data_and_leaves_no_process(tmp_path):
    data_dir = tmp_path / ("long name " * 12)  # exceeds the limit on socket paths
    site_file, state_home = tmp_path / "site.toml", str(tmp_path)
    write_site(site_file, ROOM)
    for stop_signal in (signal.SIGINT, signal.SIGKILL):
        with run_server_process(data_dir, XDG_STATE_HOME=state_home) as (process, _):
            if stop_signal == signal.SIGINT:
                run_probetrack(
                    "site", "import", site_file, "--id", "room", XDG_STATE_HOME=state_home
                )
                second_server = run_probetrack(
                    "serve", "--port", 0, "--data-dir", data_dir, check=False
                )
                assert "already running" in second_server.stderr
            run_probetrack(
                "site", "export", "room", "--out", tmp_path / "out", XDG_STATE_HOME=state_home
            )
            assert read_site(tmp_path / "out") == ROOM
            descendant_pids = list_descendants(process.pid)
            assert len(descendant_pids) > 8

            process.send_signal(stop_signal)

            wait_until(
                lambda descendant_pids=descendant_pids: not any(map(is_running, descendant_pids))
            )
    assert (
        "no server is running"
        in run_probetrack("token", "list", check=False, XDG_STATE_HOME=state_home).stderr
    )


@pytest.fixture
def bound_port():
    """A port that is bound but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.mark.parametrize(
    ("variable", "url", "expected_error"),
    [
        (None, None, "cannot listen on 127.0.0.1 port {}: address already in use"),
        (
            "PROBETRACK_REDIS_URL",
            "redis://:secret@127.0.0.1:{}",
            "cannot reach Redis at 127.0.0.1:{}",
        ),
        (
            "PROBETRACK_DATABASE_URL",
            "postgres://a:secret@127.0.0.1:{}/a",
            "cannot reach Postgres at 127.0.0.1:{}",
        ),
    ],
)
def test_startup_error_is_one_line_without_the_password(
    tmp_path, bound_port, variable, url, expected_error
):
    environment = {variable: url.format(bound_port)} if variable else {}
    port = 0 if variable else bound_port

    result = run_probetrack(
        "serve", "--port", port, "--data-dir", tmp_path, check=False, **environment
    )

    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert expected_error.format(bound_port) in line
    assert "secret" not in line


def test_health_check_needs_no_token(server):
    assert httpx.get(f"{server.url}/healthz").status_code == 200
