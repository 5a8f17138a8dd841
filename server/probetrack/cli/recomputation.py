"""Wait until a server has recomputed and refined what a command requested."""

import math
import time

from probetrack.cli.client import Client, format_site_path
from probetrack.cli.console import show_progress_bar
from probetrack.common.errors import ServiceError
from probetrack.common.logs import print_status

POLL_INTERVAL_S = 0.05
NO_PROGRESS_TIMEOUT_S = 900.0
REFINEMENT_TIMEOUT_S = 300.0
_STEPS_PER_DAY = 100


def wait_for_reprocessing(client: Client, site_id: str) -> None:
    wait_for_results(client, f"{format_site_path(site_id)}/reprocess")


def wait_for_results(client: Client, path: str) -> None:
    """Poll the `remaining_days` and `refining` of the progress report at `path`."""
    progress = client.request_json("GET", path)
    remaining_steps = math.ceil(progress["remaining_days"] * _STEPS_PER_DAY)
    deadline = time.monotonic() + NO_PROGRESS_TIMEOUT_S
    with show_progress_bar("Recomputing", remaining_steps) as advance:
        while remaining_steps:
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"the recomputation has not advanced for {NO_PROGRESS_TIMEOUT_S:.0f} s;"
                    " it stays queued, so check that a worker is running"
                )
            time.sleep(POLL_INTERVAL_S)
            progress = client.request_json("GET", path)
            if step_count := remaining_steps - math.ceil(
                progress["remaining_days"] * _STEPS_PER_DAY
            ):
                advance(step_count)
                remaining_steps -= step_count
                deadline = time.monotonic() + NO_PROGRESS_TIMEOUT_S
    deadline = time.monotonic() + REFINEMENT_TIMEOUT_S
    while progress["refining"]:
        if time.monotonic() > deadline:
            print_status("The server is still refining the tracks, and will finish by itself.")
            break
        time.sleep(POLL_INTERVAL_S)
        progress = client.request_json("GET", path)
