"""Run programs under a supervisor, and wait until they accept requests."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from probetrack.common.errors import ServiceError
from probetrack.connections import TRANSIENT_ERRORS
from probetrack.service_directories import get_service_account

STARTUP_TIMEOUT_S = 90
_SUPERVISOR_SCRIPT = Path(__file__).with_name("supervisor.py")


def get_service_process_options() -> dict[str, Any]:
    """Return the `subprocess` options with which an embedded service runs."""
    options: dict[str, Any] = {"cwd": "/", "umask": 0o077, "env": {"LC_ALL": "C", "PATH": "/bin"}}
    if account := get_service_account():
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    return options


@contextmanager
def run_supervised(
    command: Sequence[str],
    *,
    stop_signal: int = signal.SIGTERM,
    options: Mapping[str, Any] | None = None,
    descriptors: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
) -> Iterator[None]:
    """Run `command` for the duration of the block, restarting it whenever it exits."""
    child_options = json.dumps({**(options or {}), "pass_fds": list(descriptors)})
    arguments = [str(int(stop_signal)), child_options, *command]
    with log.open("wb") if log else nullcontext() as log_file:
        supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", _SUPERVISOR_SCRIPT, *arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only this process, which orders the shutdown.
        )
    try:
        yield
    finally:
        supervisor.communicate()


def wait_for_service(probe: Callable[[], object], name: str, log: Path | None = None) -> None:
    """Call `probe` until it succeeds: a service can accept connections while still loading."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    while True:
        try:
            probe()
        except (ServiceError, *TRANSIENT_ERRORS) as error:
            if time.monotonic() > deadline:
                hint = f"; see {log}" if log else ""
                raise ServiceError(f"{name} did not start ({error}){hint}") from None
            time.sleep(0.05)
        else:
            return
