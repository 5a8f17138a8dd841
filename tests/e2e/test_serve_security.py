"""What `serve` prints, and its TLS defaults. Every connection goes to 127.0.0.1."""

import os
import pty
import re
import shlex
import ssl
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.runtime.certificate import compute_fingerprint, ensure_certificate
from probetrack.runtime.server_discovery import find_local_servers
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.agent_processes import (
    TzspAgentProcess,
    find_free_port,
    join_site,
    read_latest_status,
    read_stream_readings,
    run_sniffer_command,
)
from tests.support.frame_builders import make_address
from tests.support.rooms import ROOM
from tests.support.servers import Server, build_environment, run_probetrack, wait_until

SERVE_COMMAND = [sys.executable, "-m", "probetrack", "serve", "--no-worker"]


@pytest.fixture(autouse=True)
def isolate_local_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@contextmanager
def run_serve(directory, *options, **environment):
    """Yield a `Server` on the URL for local commands. Output goes to `directory`/serve.log."""
    log_path, data_directory = directory / "serve.log", directory / "data"
    command = [*SERVE_COMMAND, "--data-dir", data_directory, *map(str, options)]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=build_environment(**environment)
        ) as process,
    ):
        try:
            wait_until(lambda: "is ready" in log_path.read_text() or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            backend = connect_backend(Settings(data_directory))
            with closing(Server(*find_local_servers()[data_directory], backend)) as server:
                yield server
        finally:
            process.terminate()


def test_logs_contain_no_secret(tmp_path):
    with run_serve(tmp_path, "--port", 0) as server:
        server.add_site("shop", ROOM)
        source = server.api.post("/sites/shop/sources", json={"name": "a", "kind": "find3"}).json()
        assert httpx.post(f"{source['url']}/passive", content=b"{").is_client_error
        with server.open_websocket("shop", query=f"?token={server.token}"):
            join_token = join_site(server.api, "shop", "s0", tmp_path / "agent")["token"]

    logs = "".join(path.read_text() for path in tmp_path.rglob("*.log"))
    assert f"The admin token is kept in {tmp_path}/data/admin-token" in logs
    assert "ready at http://127.0.0.1:" in logs
    for secret in server.token, source["url"].rpartition("/")[2], join_token:
        assert secret not in logs


def test_sign_in_link_is_printed_to_a_terminal(tmp_path):
    controller, terminal = pty.openpty()
    command = [*SERVE_COMMAND, "--port", "0", "--data-dir", tmp_path]
    with (
        os.fdopen(controller) as output,
        subprocess.Popen(command, stdout=terminal, env=build_environment()) as process,
    ):
        os.close(terminal)
        try:
            line = next(line for line in output if line.startswith("Sign in: "))
        finally:
            process.terminate()

    assert line.strip().endswith(f"/#token={(tmp_path / 'admin-token').read_text()}")


def test_commands_trust_the_generated_certificate_by_its_fingerprint(tmp_path):
    port = find_free_port()
    url = f"https://127.0.0.1:{port}"
    with run_serve(tmp_path, "--host", "0.0.0.0", "--port", port, "--redis-port", 0) as server:
        fingerprint = re.search(r"fingerprint: (\w+)", (tmp_path / "serve.log").read_text())[1]

        def list_tokens(url, fingerprint):
            environment = {"PROBETRACK_URL": url, "PROBETRACK_TOKEN": server.token}
            environment["PROBETRACK_TLS_FINGERPRINT"] = fingerprint
            return run_probetrack("token", "list", check=False, **environment)

        run_probetrack("token", "create", "kiosk")
        assert "kiosk" in list_tokens(url, fingerprint).stdout
        assert "set PROBETRACK_TLS_FINGERPRINT" in list_tokens(url, "").stderr
        assert "does not match" in list_tokens(url, "0" * 64).stderr
        assert "change PROBETRACK_URL to https" in list_tokens(f"http{url[5:]}", "").stderr
        assert "requires an https" in list_tokens(server.url, fingerprint).stderr
        context = ssl.create_default_context(cafile=tmp_path / "data/tls/certificate.pem")
        assert httpx.get(f"{url}/healthz", verify=context, trust_env=False).is_success

    tls = ensure_certificate(tmp_path / "data", ["other.example"])
    assert compute_fingerprint(tls.certificate.read_text()) == fingerprint
    assert tls.key.stat().st_mode & 0o077 == 0


def test_an_agent_that_joined_over_http_delivers_its_spool_after_joining_over_tls(tmp_path):
    port, agent_directory, key = (
        find_free_port(),
        tmp_path / "agent",
        format_stream_key("shop", "s0"),
    )
    options = ["--host", "0.0.0.0", "--port", port, "--redis-port", find_free_port()]

    def join_on_loopback(server, scheme):
        join_response = server.api.post("/sites/shop/sniffers/s0/join-token").json()
        *_, url, token = shlex.split(join_response["command"])
        assert url.startswith(f"{scheme}://") and url.endswith(f":{port}")
        run_sniffer_command(
            "join", f"{scheme}://127.0.0.1:{port}", token, "--state-dir", agent_directory
        )

    with run_serve(tmp_path, *options, PROBETRACK_NO_TLS="1") as server:
        server.add_site("shop", ROOM)
        join_on_loopback(server, "http")
    with run_serve(tmp_path, *options) as server:
        client = server.backend.redis
        with TzspAgentProcess(agent_directory) as agent:
            agent.wait_until_ready().send_probe(make_address(1), -61)
            wait_until(lambda: list(agent_directory.glob("spool-*/*.spool")))
        assert not client.exists(key)

        join_on_loopback(server, "https")
        with TzspAgentProcess(agent_directory):
            wait_until(
                lambda: len(read_stream_readings(client, key)) and read_latest_status(client, key)
            )

        assert read_stream_readings(client, key)["rssi"].tolist() == [-61]
        assert read_latest_status(client, key)["link"] == "redis"
        assert client.config_get("port") == {"port": "0"}


@pytest.mark.parametrize(
    ("environment", "expected_error"),
    [
        ({"PROBETRACK_PUBLIC_URL": "http://127.0.0.1:1"}, "or give --no-tls"),
        ({"PROBETRACK_NO_TLS": "1", "PROBETRACK_TLS_CERT": "a.pem"}, "mutually exclusive"),
    ],
)
def test_contradictory_tls_settings_are_refused(tmp_path, environment, expected_error):
    options = ["--host", "0.0.0.0", "--port", 0, "--data-dir", tmp_path]

    assert expected_error in run_probetrack("serve", *options, check=False, **environment).stderr
