"""Start the demo's processes in order, and stop them in reverse order."""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx

from probetrack.common.logs import print_status
from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.demo.museum import SITE_ID, build_museum
from probetrack.demo.sniffers import SimulatedSniffers
from probetrack.runtime.server import run_server
from probetrack.runtime.server_discovery import LocalServer
from probetrack.store.sites import save_site

# With cached kernels, the first positions arrive within this time.
SLOW_START_S = 8.0


def run_demo(port: int, days: int) -> None:
    with ExitStack() as stack:
        data_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="probetrack-demo-"))
        # Not from the environment, which may name a real server's database.
        settings = Settings(Path(data_directory))
        print_status("Starting Valkey, Postgres, the API and a worker...")
        server = stack.enter_context(run_server(settings, "127.0.0.1", port, discoverable=False))
        backend = stack.enter_context(closing(connect_backend(settings)))
        demo_start_time = time.time()
        site = build_museum(demo_start_time)
        with backend.database.begin() as connection:
            save_site(connection, SITE_ID, site)
        start_backfill = stack.enter_context(_run_history_process(settings, demo_start_time, days))

        def print_link_when_ready() -> None:
            _wait_for_positions(server)
            print(f"Open {server.sign_in_link}", flush=True)
            history_note = f" Its last {days} days are being stored meanwhile." if days > 1 else ""
            print_status(
                f"The museum is simulated. Its time zone is {site.timezone}, so that it is open"
                f" now.{history_note}"
            )
            print_status("Ctrl-C stops the demo and deletes its data.")
            start_backfill()

        sniffers = SimulatedSniffers(backend.redis, site, demo_start_time)
        threading.Thread(target=print_link_when_ready, daemon=True).start()
        sniffers.run_forever()


@contextmanager
def _run_history_process(
    settings: Settings, demo_start_time: float, days: int
) -> Iterator[Callable[[], None]]:
    """Run `demo.history`, and yield a function that starts its backfill.

    It is a separate process so that it cannot delay the sniffers.
    """
    command = [
        sys.executable,
        "-P",
        "-m",
        "probetrack.demo.history",
        str(demo_start_time),
        str(days),
    ]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        bufsize=0,
        env=settings.to_environment(),
        start_new_session=True,
    ) as process:

        def start_backfill() -> None:
            assert process.stdin is not None
            with suppress(OSError, ValueError):  # The process has already exited.
                process.stdin.write(b"\n")

        try:
            yield start_backfill
        finally:
            process.kill()


def _wait_for_positions(server: LocalServer) -> None:
    notice_time = time.monotonic() + SLOW_START_S
    headers = {"Authorization": f"Bearer {server.token}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as api:
        while True:
            with suppress(httpx.HTTPError):
                response = api.get(f"/api/v1/sites/{SITE_ID}/devices").raise_for_status()
                if response.json()["items"]:
                    return
            if time.monotonic() > notice_time:
                notice_time = float("inf")
                print_status("Waiting for the tracker. Its first compilation takes about a minute.")
            time.sleep(0.2)
