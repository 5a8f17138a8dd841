"""Keeps one program running, and stops it when its own standard input closes.

The pipe closes however the parent exits, so not even kill -9 leaves an orphan. This file is run
as a script, and imports only the standard library.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

STOP_TIMEOUT_S = 20.0
MIN_RESTART_DELAY_S = 0.1
MAX_RESTART_DELAY_S = 3.0


def supervise_process(command: list[str], stop_signal: int, options: dict[str, Any]) -> None:
    """Run `command` with the Popen `options`, restarting it with exponential backoff."""
    received_signals = []
    signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))

    def wait_for_stop(timeout_s: float) -> bool:
        return bool(select.select([sys.stdin], [], [], timeout_s)[0] or received_signals)

    restart_delay_s = MIN_RESTART_DELAY_S
    while True:
        start_time = time.monotonic()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, **options)
        while child.poll() is None and not wait_for_stop(0.1):
            pass
        if child.returncode is not None and not wait_for_stop(0):
            name = " ".join(command[1:5]) if command[0] == sys.executable else command[0]
            with suppress(OSError):
                print(f"{name} exited with status {child.returncode}; restarting", file=sys.stderr)
        child.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_TIMEOUT_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        exited_early = time.monotonic() - start_time < MAX_RESTART_DELAY_S
        if exited_early:
            restart_delay_s = min(2 * restart_delay_s, MAX_RESTART_DELAY_S)
        else:
            restart_delay_s = MIN_RESTART_DELAY_S
        if wait_for_stop(restart_delay_s):
            return


if __name__ == "__main__":
    supervise_process(sys.argv[3:], int(sys.argv[1]), json.loads(sys.argv[2]))
