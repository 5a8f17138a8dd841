"""Throughput from Redis to committed rows, against a conventional baseline implementation.

`--quick` preloads a smaller positions table.
"""

import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import baseline_pipeline
from benchmarks.report import format_table, publish_section
from benchmarks.synthetic_crowd import HALL, Crowd, get_previous_noon
from probetrack.common.identifiers import VISIT_BITS
from probetrack.common.records import POSITION
from probetrack.store.copy import copy_rows
from probetrack.store.partitions import ensure_partitions
from probetrack.store.positions import encode_positions, positions
from probetrack.store.sites import load_site
from probetrack.track.bursts import assemble_all_bursts
from tests.support.batch_feeder import BatchFeeder
from tests.support.processes import read_peak_rss_mb, run_server_process, wait_for_service_pid
from tests.support.servers import Server, wait_until

DEVICE_COUNT, BURST_PERIOD_S = 50_000, 2.0
BATCH_INTERVAL_S = 0.1
WARM_UP_S, MEASURED_S = 10.0, 50.0  # in event time
BACKLOG_S = 10.0
PRELOADED_ROW_COUNT = 200_000 if "--quick" in sys.argv else 20_000_000
CASE_LABELS = {"stable": "Stable addresses", "new": "A new address for every burst"}  # by site id


class ThroughputResult(NamedTuple):
    readings_per_s: float
    refined_fraction: float | None
    worker_peak_mb: float
    lookup_summary: str


class ProgressSample(NamedTuple):
    watermark: float
    wall_time_s: float
    reading_count: int


def preload_positions(server: Server, row_count: int) -> None:
    """Store `row_count` positions for another site. Half of them start a visit."""
    server.add_site("preloaded", HALL)
    rng, start = np.random.default_rng(0), get_previous_noon() - 7_200
    readings = Crowd(DEVICE_COUNT, BURST_PERIOD_S, new_addresses=False).generate_readings(
        start, start + 4
    )
    bursts = assemble_all_bursts(readings, len(HALL.sniffers))
    batch = np.zeros(len(bursts.rows), POSITION)
    for index in range(row_count // len(batch)):
        batch["time"] = bursts.rows["time"] + 4 * index
        batch["device"] = rng.integers(-(2**63), 2**63, len(batch))
        batch["visit"] = (batch["time"] * 1000).astype(np.int64) << VISIT_BITS
        batch["visit"] += np.arange(len(batch))
        batch["opens"] = np.arange(len(batch)) % 2
        with server.backend.database.begin() as connection:
            ensure_partitions(connection, time.time())
            site = load_site(connection, "preloaded")
            encoded = encode_positions(site, batch, bursts, {}, time.time(), replayed=False)
            copy_rows(connection, positions.name, encoded)
    with server.backend.database.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("VACUUM ANALYZE")


def measure_track_lookups(server: Server, site_id: str) -> str:
    durations_ms, track_lengths = [], []
    for row in server.list_items(f"/sites/{site_id}/positions", limit=40):
        started_s = time.perf_counter()
        track = server.list_items(f"/sites/{site_id}/devices/{row['device']}/track", refined=True)
        durations_ms.append((time.perf_counter() - started_s) * 1000)
        track_lengths.append(len(track))
    with server.backend.database.connect() as connection:
        size_bytes, row_count = connection.exec_driver_sql(
            "SELECT sum(pg_total_relation_size(relid)), (SELECT count(*) FROM positions)"
            " FROM pg_partition_tree('positions')"
        ).one()
    return (
        f"With {row_count:,} positions stored after the run with stable addresses"
        f" ({size_bytes / row_count:.0f} bytes each, including indexes), an API query for one"
        f" device's track of {max(track_lengths)} positions takes a median of"
        f" {np.median(durations_ms):.0f} ms, and at most {max(durations_ms):.0f} ms in"
        f" {len(durations_ms)} queries."
    )


def measure_throughput(
    server: Server, server_pid: int, site_id: str, crowd: Crowd
) -> ThroughputResult:
    server.add_site(site_id, HALL)
    feeder, start = BatchFeeder(server.backend, site_id, HALL), get_previous_noon()
    batch_boundaries = start + np.arange(
        0, WARM_UP_S + MEASURED_S + BATCH_INTERVAL_S / 2, BATCH_INTERVAL_S
    )
    pending_batches = {
        end: feeder.pack_batches(crowd.generate_readings(end - BATCH_INTERVAL_S, end), end)
        for end in batch_boundaries[1:]
    }
    pending_end_times = deque(pending_batches)

    def get_status() -> dict:
        return server.api.get(f"/sites/{site_id}/status").json()

    samples: list[ProgressSample] = []
    while not samples or samples[-1].watermark < batch_boundaries[-1]:
        status = get_status()
        watermark = status["watermark"] or start
        if watermark >= start + WARM_UP_S:
            samples.append(ProgressSample(watermark, time.perf_counter(), status["readings"]))
        while pending_end_times and pending_end_times[0] < watermark + BACKLOG_S:
            feeder.append_batches(pending_batches.pop(pending_end_times.popleft()))
        assert not status["dropped"], status["dropped"]
        time.sleep(0.25)
    elapsed_s = samples[-1].wall_time_s - samples[0].wall_time_s
    reading_count = samples[-1].reading_count - samples[0].reading_count
    worker_peak_mb = read_peak_rss_mb(wait_for_service_pid(server_pid, "worker"))

    # End all visits with an empty batch, then allow refinement as long as the run took.
    feeder.send_readings(crowd.generate_readings(start, start), batch_boundaries[-1] + 3_600)
    wait_until(lambda: get_status()["watermark"] > batch_boundaries[-1])
    time.sleep(elapsed_s)
    with server.backend.database.begin() as connection:
        queued_visit_count, refined_visit_count = connection.exec_driver_sql(
            "SELECT (SELECT coalesce(sum(cardinality(visits)), 0) FROM refinement_tasks),"
            " (SELECT coalesce(sum(refined), 0) FROM refinement_totals)"
        ).one()
        connection.exec_driver_sql("DELETE FROM refinement_tasks; DELETE FROM refinement_totals")
    lookup_summary = measure_track_lookups(server, site_id) if site_id == "stable" else ""
    visit_count = refined_visit_count + queued_visit_count
    refined_fraction = refined_visit_count / visit_count if visit_count else None
    return ThroughputResult(
        reading_count / elapsed_s, refined_fraction, worker_peak_mb, lookup_summary
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server_process(Path(directory)) as (process, server),
    ):
        preload_positions(server, PRELOADED_ROW_COUNT)
        baseline_frame_rate, baseline_stream_rate = baseline_pipeline.measure_throughput(
            server.backend
        )
        results = {}
        for site_id, label in CASE_LABELS.items():
            crowd = Crowd(DEVICE_COUNT, BURST_PERIOD_S, new_addresses=site_id == "new")
            results[label] = measure_throughput(server, process.pid, site_id, crowd)
    rows = [
        (
            label,
            f"{result.readings_per_s:,.0f}",
            f"{result.readings_per_s / len(HALL.sniffers):,.0f}",
            f"{result.readings_per_s / baseline_stream_rate:.0f}",
            "no visit has two positions"
            if result.refined_fraction is None
            else f"{result.refined_fraction:.0%}",
            f"{result.worker_peak_mb:.0f}",
        )
        for label, result in results.items()
    ]
    for label, readings_per_s in (
        ("from Redis", baseline_stream_rate),
        ("from frames", baseline_frame_rate),
    ):
        bursts_per_s = f"{readings_per_s / len(HALL.sniffers):,.0f}"
        rows.append(
            (
                f"Baseline, {label}",
                f"{readings_per_s:,.0f}",
                bursts_per_s,
                f"{readings_per_s / baseline_stream_rate:.1f}",
                "",
                "",
            )
        )
    publish_section(
        "throughput",
        "Throughput from Redis to Postgres",
        "Synthetic load on a real `probetrack serve`, with linking, zones and analytics enabled."
        f" {DEVICE_COUNT:,} devices send a burst every {BURST_PERIOD_S:.0f} s, and each of 12"
        " sniffers receives each burst once. The positions table is preloaded with"
        f" {PRELOADED_ROW_COUNT:,} rows. The sender, Valkey, the worker and Postgres share the two"
        " cores. The baseline implementation has one stream entry per probe, one filterpy UKF per"
        " device and ORM inserts; from frames, it also parses each frame with scapy. After the"
        " run all visits end at once, and the refined fraction is read after a further interval"
        " equal to the run time.",
        format_table(
            (
                "Case",
                "Readings/s",
                "Bursts/s",
                "Speedup over the baseline",
                "Visits refined",
                "Peak worker memory, MB",
            ),
            rows,
        ),
        results[CASE_LABELS["stable"]].lookup_summary,
    )


if __name__ == "__main__":
    main()
