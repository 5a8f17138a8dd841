"""Runs real agent processes, and reads the batches that they write to Redis."""

import os
import shlex
import socket
import subprocess
import sys
import time
from typing import Self

from probetrack.service_directories import get_embedded_redis_url
from probetrack.stream.batches import unpack_records
from probetrack_sniffer.protocol.batch import BATCH_FIELD, unpack_batch
from tests.support.frame_builders import build_bare_probe, build_tzsp_packet
from tests.support.network_namespaces import require_test_namespace
from tests.support.servers import build_environment, wait_until
from tests.support.shared_data import REPOSITORY_ROOT

# `make test` creates this environment, with Python 3.11 and only the agent's dependencies.
_AGENT_ENVIRONMENT = REPOSITORY_ROOT / ".venv-agent"
AGENT_PYTHON = _AGENT_ENVIRONMENT / "bin/python" if _AGENT_ENVIRONMENT.exists() else sys.executable

# Runs the command with its wall clock offset by the number of seconds in a file.
_CLOCK_ERROR_SCRIPT = """
import pathlib, sys, time
true_time, error = time.time, pathlib.Path(sys.argv.pop(1))
time.time = lambda: true_time() + float(error.read_text() or 0)
from probetrack_sniffer.cli import main
main()
"""


def _require_isolation(arguments, has_piped_input):
    """Fail if the command line could use a radio and this thread is not in a test namespace."""
    command, *options = map(str, arguments)
    assert command != "install" or "--print" in options, "install needs --print in tests"
    has_other_input = has_piped_input or "--tzsp" in options or "--capture" in options
    if command == "doctor" or (
        command == "run" and ("--interface" in options or not has_other_input)
    ):
        require_test_namespace()


def run_sniffer_command(*arguments, check=True, **options):
    """Run `probetrack-sniffer` in a subprocess, and fail on a traceback."""
    _require_isolation(arguments, has_piped_input="input" in options or "stdin" in options)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [AGENT_PYTHON, "-m", "probetrack_sniffer", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, env=build_environment(), **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def join_site(api, site_id, name, state_directory):
    """Create a join token, run its command line, and return the API's response."""
    response = api.post(f"/sites/{site_id}/sniffers/{name}/join-token").raise_for_status().json()
    run_sniffer_command(*shlex.split(response["command"])[2:], "--state-dir", state_directory)
    return response


def make_standalone_options(settings, site_id, name, state_directory):
    """Return standalone options, with a Unix socket that is reachable from a network namespace."""
    (state_directory / "key").write_text("a secret of the test's own")
    url = get_embedded_redis_url(settings.data_dir).replace("/proc/self/", f"/proc/{os.getpid()}/")
    return [
        "--redis-url",
        url,
        "--site",
        site_id,
        "--sniffer",
        name,
        "--key-file",
        state_directory / "key",
    ]


def find_free_port(socket_type=socket.SOCK_STREAM):
    with socket.socket(type=socket_type) as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


class AgentProcess:
    """A `probetrack-sniffer run` process, which is terminated when its context exits."""

    def __init__(
        self,
        state_directory,
        *options,
        clock_error_file=None,
        stdin=subprocess.DEVNULL,
        **environment,
    ):
        _require_isolation(["run", *options], has_piped_input=stdin == subprocess.PIPE)
        state_directory.mkdir(exist_ok=True)
        self.log_file = state_directory / "log"
        entry_point = (
            ["-c", _CLOCK_ERROR_SCRIPT, clock_error_file]
            if clock_error_file
            else ["-m", "probetrack_sniffer"]
        )
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [
                    AGENT_PYTHON,
                    *map(str, [*entry_point, "run", "--state-dir", state_directory, *options]),
                ],
                stdin=stdin,
                stderr=log,
                env=build_environment(**environment),
            )

    @property
    def log(self):
        return self.log_file.read_bytes()[self._log_start :].decode()

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self.process.poll() is not None, 60)
        assert self.log.count(text) >= count, self.log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)
        assert "Traceback" not in self.log, self.log


class TzspAgentProcess(AgentProcess):
    """An agent whose input is TZSP on loopback, which needs no privileges."""

    def __init__(self, state_directory, *options, **agent_options):
        self._port = find_free_port(socket.SOCK_DGRAM)
        super().__init__(
            state_directory,
            "--tzsp",
            "127.0.0.1",
            "--tzsp-port",
            self._port,
            *options,
            **agent_options,
        )

    def send_probe(self, sender, rssi=-50):
        """Send one probe request from `sender` to the agent, and return the current time."""
        with socket.socket(type=socket.SOCK_DGRAM) as router:
            router.sendto(
                build_tzsp_packet(build_bare_probe(sender), int(rssi)), ("127.0.0.1", self._port)
            )
        return time.time()

    def wait_until_ready(self) -> Self:
        self.wait_for_log("listening")
        return self


def read_batches(redis, stream):
    return [unpack_batch(fields[BATCH_FIELD]) for _, fields in redis.xrange(stream)]


def read_stream_readings(redis, stream):
    return unpack_records(b"".join(batch.records for batch in read_batches(redis, stream)))


def read_latest_status(redis, stream):
    return next(
        (batch.status for batch in reversed(read_batches(redis, stream)) if batch.status), {}
    )
