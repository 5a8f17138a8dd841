"""Run docker-compose.yml's commands, environments and health checks on loopback, with no engine."""

import json
import re
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import redis
import yaml

from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.processes import run_supervised
from probetrack.runtime.server_discovery import find_local_servers
from tests.support.rooms import ROOM, make_room_walks, write_readings
from tests.support.servers import WAIT_TIMEOUT_S, Server, build_environment, wait_until
from tests.support.shared_data import REPOSITORY_ROOT
from tests.support.tcp_postgres import find_free_port, run_tcp_postgres

COMPOSE_TEXT = (REPOSITORY_ROOT / "docker-compose.yml").read_text()
VARIABLE_PATTERN = re.compile(r"\$\{(\w+):([-?])([^${}]*)\}")
SECRET_NAMES = ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "PROBETRACK_ADMIN_TOKEN"]


def render_services(values, replacements=()):
    """Return the services, with `values` interpolated and each (old, new) replacement applied."""

    def interpolate(match):
        name, operator, default = match.groups()
        return values[name] if operator == "?" else values.get(name, default)

    text = COMPOSE_TEXT
    while VARIABLE_PATTERN.search(text):
        text = VARIABLE_PATTERN.sub(interpolate, text)
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return yaml.safe_load(text)["services"]


def test_secrets_have_no_defaults_and_ports_are_on_loopback():
    example = (REPOSITORY_ROOT / ".env.example").read_text()
    references = re.findall(r"\$\{(\w+)(:.)?", COMPOSE_TEXT)
    assert {name for name, _ in references} == set(re.findall(r"(?m)^#?(\w+)=", example))
    assert {operator for name, operator in references if name in SECRET_NAMES} == {":?"}
    assert all(f"\n{name}=\n" in example for name in SECRET_NAMES)
    services = render_services(dict.fromkeys(SECRET_NAMES, "x"))
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:6380:6379", "127.0.0.1:8000:8000"]


def test_the_api_and_workers_share_the_secret_key():
    services = render_services(dict.fromkeys([*SECRET_NAMES, "PROBETRACK_SECRET_KEY"], "x"))
    for name in "api", "worker":
        assert "data:/data" in services[name]["volumes"]
        assert services[name]["environment"]["PROBETRACK_SECRET_KEY"] == "x"


def resolve_command(command):
    """Return the arguments that run a container's `command` with this machine's executables."""
    name, *arguments = shlex.split(command) if isinstance(command, str) else command
    python_commands = {
        "python": [sys.executable],
        "probetrack": [sys.executable, "-m", "probetrack"],
    }
    python_commands["probetrack-sniffer"] = [sys.executable, "-m", "probetrack_sniffer"]
    return [*(python_commands.get(name) or [ensure_executable(name)]), *arguments]


def is_healthy(service, *options):
    name, *arguments = resolve_command(service["healthcheck"]["test"][1:])
    environment = build_environment(**service["environment"])
    result = subprocess.run([name, *options, *arguments], env=environment, capture_output=True)
    return result.returncode == 0


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_the_services_track_a_recording_together(tmp_path, monkeypatch, scheme):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    values = {name: f"x{secrets.token_hex(24)}" for name in SECRET_NAMES}
    redis_port, api_port = str(find_free_port()), find_free_port()
    values["PROBETRACK_PORT"] = str(api_port)
    if scheme == "http":
        values["PROBETRACK_NO_TLS"] = "1"
        values["PROBETRACK_PUBLIC_URL"] = f"http://127.0.0.1:{api_port}"
    with ExitStack() as stack:
        user = render_services(values)["postgres"]["environment"]["POSTGRES_USER"]
        postgres_options = render_services(values)["postgres"]["command"][1:]
        database = stack.enter_context(
            run_tcp_postgres(tmp_path, user, values[SECRET_NAMES[0]], postgres_options)
        )
        replacements = {
            "postgres:5432/probetrack": f"127.0.0.1:{database.port}/postgres",
            "redis:6379": f"127.0.0.1:{redis_port}",
            "--host 0.0.0.0 --port 8000": f"--host 0.0.0.0 --port {api_port}",
            "127.0.0.1:8000/": f"127.0.0.1:{api_port}/",
        }
        services = render_services(values, replacements.items())
        assert is_healthy(services["postgres"], f"--port={database.port}")

        valkey_options = ["--port", redis_port, "--bind", "127.0.0.1", "--dir", str(tmp_path)]
        valkey = [*resolve_command(services["redis"]["command"]), *valkey_options]
        stack.enter_context(run_supervised(valkey, log=tmp_path / "valkey.log"))
        wait_until(lambda: is_healthy(services["redis"], "-p", redis_port))
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(f"redis://127.0.0.1:{redis_port}").ping()

        processes = []
        for name in "api", "worker":
            assert not is_healthy(services[name])
            mounts = services[name]["volumes"]
            [volume] = [mount.split(":")[0] for mount in mounts if mount.endswith(":/data")]
            data_variables = {"PROBETRACK_DATA_DIR": str(tmp_path / volume)}
            environment = build_environment(**services[name]["environment"], **data_variables)
            command = resolve_command(f"probetrack {services[name]['command']}")
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].terminate)
            wait_until(lambda name=name: is_healthy(services[name]))

        worker_environment, token = (
            services["worker"]["environment"],
            values["PROBETRACK_ADMIN_TOKEN"],
        )
        backend = connect_backend(
            Settings(
                tmp_path,
                worker_environment["PROBETRACK_DATABASE_URL"],
                worker_environment["PROBETRACK_REDIS_URL"],
            )
        )
        [local_server] = find_local_servers().values()
        server = stack.enter_context(closing(Server(local_server.url, token, backend)))
        server.add_site("shop", ROOM)
        server.run_command(
            "replay", write_readings(tmp_path / "r.csv", make_room_walks(1)), "--site", "shop"
        )
        assert len(server.list_items("/sites/shop/positions")) > 50
        assert backend.redis.config_get("appendonly", "maxmemory-policy") == {
            "appendonly": "yes",
            "maxmemory-policy": "noeviction",
        }

        join_command = server.api.post("/sites/shop/sniffers/s0/join-token").json()["command"]
        assert f" {scheme}://127.0.0.1:{api_port} " in join_command
        sniffer_environment = build_environment(PROBETRACK_SNIFFER_DIR=str(tmp_path / "sniffer"))
        subprocess.run(
            resolve_command(join_command.removeprefix("sudo ")), env=sniffer_environment, check=True
        )
        sniffer_config = json.loads((tmp_path / "sniffer" / "keys.json").read_text())
        assert sniffer_config["keys"] and sniffer_config["redis"] is None
        assert len(backend.redis.acl_users()) == 2

        for process in processes:
            process.send_signal(signal.SIGTERM)
        assert [process.wait(WAIT_TIMEOUT_S) for process in processes] == [0, 0]
