"""Run probetrack commands as subprocesses, and inspect their process trees."""

import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from probetrack.config import Settings
from probetrack.connections import connect_backend
from tests.support.servers import Server, build_environment, wait_until

# Regular expressions for the command line of each service that `probetrack serve` starts.
SERVICE_PATTERNS = {
    "worker": r"\S+ -P -m probetrack worker",
    "api": r"\S+ -P -m probetrack\.api",
    "redis": r"\S*valkey-server",
    "postgres": r"\S+/bin/postgres -D",
}


def start_probetrack(*arguments, **environment):
    command = [sys.executable, "-m", "probetrack", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=build_environment(**environment)
    )


@contextmanager
def run_server_process(data_dir, *options, **environment):
    """Run `probetrack serve`, and yield its process and a `Server` connected to it."""
    with start_probetrack(
        "serve", "--port", 0, "--data-dir", data_dir, *options, **environment
    ) as process:
        try:
            url = re.search(r"http\S+", process.stdout.readline())[0]
            settings = Settings(data_dir, redis_url=environment.get("PROBETRACK_REDIS_URL"))
            token = (data_dir / "admin-token").read_text()
            with closing(Server(url, token, connect_backend(settings))) as server:
                yield process, server
        finally:
            process.terminate()
            process.communicate()


def list_descendants(pid):
    """Return the command line of each descendant of `pid`, by process id."""
    command_lines = {}
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # It exited after the listing.
            command_lines[child.pid] = " ".join(child.cmdline())
    return command_lines


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_service_pid(server_pid, service):
    """Wait until `service`, a key of SERVICE_PATTERNS, runs under the server. Return its pid."""

    def find_service_pids():
        return [
            pid
            for pid, command_line in list_descendants(server_pid).items()
            if re.match(SERVICE_PATTERNS[service], command_line)
        ]

    return wait_until(find_service_pids)[0]


def read_rss_mb(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def measure_peak_heap_mb(process):
    """Poll `process` until it exits with status 0, and return its peak anonymous resident memory.

    The full resident set would include shared libraries.
    """
    monitored = psutil.Process(process.pid)
    peak_mb = 0.0
    while process.poll() is None:
        memory = monitored.memory_info()
        peak_mb = max(peak_mb, (memory.rss - memory.shared) / 2**20)
        time.sleep(0.01)
    assert process.returncode == 0
    return peak_mb


def read_peak_rss_mb(pid):
    """Return the peak resident set size (VmHWM), which psutil does not report on Linux."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
