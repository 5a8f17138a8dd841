"""A worker's CPU and memory use by number of sites, its memory over a day, and failover time."""

import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.report import format_table, publish_section
from benchmarks.synthetic_crowd import HALL, Crowd, get_previous_noon
from probetrack.site.days import get_key_day_bounds
from probetrack.site.tracking import Tracking
from tests.support.batch_feeder import BatchFeeder
from tests.support.processes import (
    read_peak_rss_mb,
    read_rss_mb,
    run_server_process,
    start_probetrack,
    wait_for_service_pid,
)
from tests.support.servers import Server, wait_until

# (site count, people per site). Each phone sends one burst per minute, with a new address.
CASES = ((1, 0), (1, 2_000), (20, 0), (20, 200), (100, 20))
BURST_PERIOD_S = 60.0
WARM_UP_S, MEASURED_S = 12.0, 12.0
LIVE_DEVICE_COUNT = 100_000


def read_cpu_time_s(pid: int) -> float:
    """Return the user and system CPU time of `pid` and its descendants, including reaped ones."""
    root, total_s = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):  # It exited after the listing.
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


def get_watermark(server: Server, site_id: str) -> float:
    return server.api.get(f"/sites/{site_id}/status").json()["watermark"] or 0


def read_latency_totals(server: Server) -> np.ndarray:
    """Return the sum in seconds and the count of the latency histogram, over all sites."""
    metrics = server.api.get(f"{server.url}/metrics").text
    return np.array(
        [
            sum(map(float, re.findall(rf"latency_seconds_{suffix}\S* (\S+)", metrics)))
            for suffix in ("sum", "count")
        ]
    )


def measure_resource_use(
    server: Server, server_pid: int, site_count: int, people_per_site: int
) -> tuple[object, ...]:
    """Return the table row for `site_count` sites under real-time load."""
    feeders = [BatchFeeder(server.backend, f"site-{index}", HALL) for index in range(site_count)]
    crowds = [
        Crowd(max(people_per_site, 1), BURST_PERIOD_S, new_addresses=True, seed=index)
        for index in range(site_count)
    ]
    for feeder in feeders:
        server.add_site(feeder.site_id, HALL)
    wait_until(lambda: server.api.get(f"/sites/{feeders[-1].site_id}/status").json()["worker"])
    last_send_times = [time.time()] * site_count

    def send_load(duration_s: float) -> None:
        """Send each site a batch when it has readings, or else a heartbeat every 0.5 s."""
        end = time.monotonic() + duration_s
        while time.monotonic() < end:
            for index, (feeder, crowd) in enumerate(zip(feeders, crowds, strict=True)):
                # A phase offset per site prevents simultaneous bursts at all sites.
                now, phase_offset_s = time.time(), index * 0.37
                readings = crowd.generate_readings(
                    last_send_times[index] + phase_offset_s, now + phase_offset_s
                )
                if people_per_site == 0:
                    readings = readings[:0]
                readings["time"] -= phase_offset_s
                if len(readings) or now - last_send_times[index] > 0.5:
                    feeder.send_readings(readings, now)
                    last_send_times[index] = now
            time.sleep(0.1)

    def read_clocks_s() -> np.ndarray:
        """Return the monotonic clock, then the CPU time of each service, in seconds."""
        pids = [
            wait_for_service_pid(server_pid, service) for service in ("worker", "postgres", "redis")
        ]
        return np.array([time.monotonic(), *map(read_cpu_time_s, pids)])

    send_load(WARM_UP_S)
    initial_latency_totals, initial_clocks_s = read_latency_totals(server), read_clocks_s()
    send_load(MEASURED_S)
    elapsed_s, *cpu_times_s = read_clocks_s() - initial_clocks_s
    latency_sum_s, latency_count = read_latency_totals(server) - initial_latency_totals
    worker_memory_mb = read_rss_mb(wait_for_service_pid(server_pid, "worker"))
    for feeder in feeders:
        server.api.delete(f"/sites/{feeder.site_id}")
    core_fractions = [f"{cpu_time_s / elapsed_s:.2f}" for cpu_time_s in cpu_times_s]
    mean_latency = f"{latency_sum_s / latency_count:.2f}" if latency_count else ""
    return site_count, people_per_site, *core_fractions, f"{worker_memory_mb:.0f}", mean_latency


def measure_memory_over_day(server: Server, server_pid: int) -> str:
    """Run a day of 100,000 devices that send about hourly, a third with stable addresses."""
    server.add_site("day", HALL.model_copy(update={"tracking": Tracking(visit_timeout_s=3_600)}))
    feeder, worker_pid = (
        BatchFeeder(server.backend, "day", HALL),
        wait_for_service_pid(server_pid, "worker"),
    )
    crowds = [
        Crowd(LIVE_DEVICE_COUNT // 3, 3_300, new_addresses=False),
        Crowd(LIVE_DEVICE_COUNT * 2 // 3, 3_300, new_addresses=True, seed=2),
    ]
    start_time = get_key_day_bounds(get_previous_noon(), HALL.day_schedule)[0] - 86_400 + 6 * 3_600
    hourly_mb, open_visit_count = [], 0
    for hour in range(24):
        for timestamp in start_time + hour * 3_600 + np.arange(0, 3_600, 60):
            readings = np.concatenate(
                [crowd.generate_readings(timestamp, timestamp + 60) for crowd in crowds]
            )
            # Give the new addresses the same visit timeout as the stable ones.
            readings["randomized"] = False
            feeder.send_readings(readings, timestamp + 60)
            if timestamp % 1_800 == 0:
                wait_until(
                    lambda timestamp=timestamp: get_watermark(server, "day") > timestamp - 1_800
                )
        hourly_mb.append(read_rss_mb(worker_pid))
        if hour == 12:
            page = server.api.get("/sites/day/devices", params={"limit": 100_000}).json()
            open_visit_count = len(page["items"])
            if page["next"]:
                open_visit_count += len(
                    server.list_items("/sites/day/devices", cursor=page["next"], limit=100_000)
                )
    return (
        f"Over a synthetic day with {open_visit_count:,} open visits, two thirds of them from"
        f" single-use addresses, the worker's resident memory was {hourly_mb[1]:.0f} MB after 2"
        f" hours, {hourly_mb[11]:.0f} MB after 12 and {hourly_mb[23]:.0f} MB after 24. Its peak"
        f" was {read_peak_rss_mb(worker_pid):.0f} MB."
    )


def measure_failover(data_directory: Path) -> str:
    with (
        run_server_process(data_directory, "--no-worker") as (_, server),
        start_probetrack("worker", "--data-dir", data_directory) as first_worker,
    ):
        server.add_site("site", HALL)
        feeder, crowd = (
            BatchFeeder(server.backend, "site", HALL),
            Crowd(2_000, 2, new_addresses=False),
        )

        def send_and_wait_until_stored(offset_s: int) -> None:
            end = get_previous_noon() + offset_s
            feeder.send_readings(crowd.generate_readings(end - 1, end), end)
            wait_until(lambda: get_watermark(server, "site") >= end)

        send_and_wait_until_stored(1)
        with start_probetrack("worker", "--data-dir", data_directory) as second_worker:
            for offset_s in range(2, 10):
                time.sleep(1)
                send_and_wait_until_stored(offset_s)
            first_worker.kill()
            started_s = time.perf_counter()
            send_and_wait_until_stored(10)
            elapsed_s = time.perf_counter() - started_s
            second_worker.terminate()
    return (
        "After `kill -9` of a worker, a second worker stored the site's next positions in"
        f" {elapsed_s:.1f} s."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with run_server_process(Path(directory, "sites")) as (process, server):
            rows = [measure_resource_use(server, process.pid, *case) for case in CASES]
        with run_server_process(Path(directory, "day")) as (process, server):
            paragraphs = [measure_memory_over_day(server, process.pid)]
        paragraphs.append(measure_failover(Path(directory, "failover")))
    publish_section(
        "sizing",
        "Resource use by number of sites",
        "Synthetic sites of 12 sniffers on one worker, in real time. Each person's phone sends"
        " one burst per minute, with a new address. CPU use is in cores, and the worker's"
        " includes its background process.",
        format_table(
            (
                "Sites",
                "People per site",
                "Worker CPU",
                "Postgres CPU",
                "Valkey CPU",
                "Worker memory, MB",
                "Mean latency, s",
            ),
            rows,
        ),
        *paragraphs,
    )


if __name__ == "__main__":
    main()
