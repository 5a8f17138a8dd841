"""A process that calibrates the demo's museum, then stores its past days, newest first.

It runs the worker's pipeline and stages but publishes nothing, so the live map shows only the
present. A byte on standard input starts the backfill, and end of file terminates the process.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.aggregation.presence import FIXTURE_AFTER_S
from probetrack.application.head_counts import add_head_counts
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.errors import ServiceError
from probetrack.common.logs import print_status
from probetrack.common.records import ReadingArray, allocate_readings
from probetrack.config import Settings
from probetrack.connections import TRANSIENT_ERRORS, Backend, connect_backend
from probetrack.demo.museum import BASE_SCENARIO, SITE_ID
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.truth import HeadCountAccumulator
from probetrack.site.days import get_key_day_bounds
from probetrack.store.sites import StoredSite, add_model, load_site
from probetrack.track.pipeline import Pipeline
from probetrack.worker.stage import Outbox, RunContext
from probetrack.worker.stages import create_stages

# History is not animated, so a long probe interval suffices, and is faster to process.
TAG_INTERVAL_S = 20.0
# Each day has its own pipeline. Without this warm-up it would count fixtures as people until dawn.
WARM_UP_S = FIXTURE_AFTER_S + 1_800.0
WINDOWS_PER_HEAD_COUNT = 6
RETRY_INTERVAL_S = 1.0


def main(demo_start_time: float, day_count: int) -> None:
    start_event = threading.Event()
    threading.Thread(target=_watch_stdin, args=[start_event], daemon=True).start()
    backend = _retry(lambda: connect_backend(Settings.from_environment()))
    site = _retry(partial(_load_demo_site, backend))
    simulation = Simulation(site.plan, BASE_SCENARIO)
    model = fit_radio_model(site.plan, simulation.simulate_survey(walked=False))
    _commit_writes(backend, [lambda connection: add_model(connection, site.key, model, "survey")])
    site = _retry(partial(_load_demo_site, backend))
    context = RunContext(
        backend, site, build_tracking_context(site.plan, model), "history", epoch=0
    )
    # The parent signals after the worker has compiled the kernels, so they load from the cache.
    start_event.wait()
    end = demo_start_time
    for _ in range(day_count):
        start = get_key_day_bounds(end - 1, site.plan.day_schedule)[0]
        _store_day(context, simulation, start, end)
        end = start
    print_status(
        "The museum is calibrated" + (", and its history is stored." if day_count else ".")
    )


def _watch_stdin(start_event: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        start_event.set()
    os._exit(0)


def _store_day(context: RunContext, simulation: Simulation, start: float, end: float) -> None:
    scenario = replace(
        BASE_SCENARIO,
        seed=int(start),
        start=start,
        duration_s=end - start,
        tag_interval_s=TAG_INTERVAL_S,
    )
    pipeline, stages = Pipeline(context.tracking_context), create_stages(context)
    head_counts = HeadCountAccumulator()
    # Replaces the daily key, so that no device has the same pseudonym on two days.
    device_mask = np.random.default_rng().integers(-(2**63), 2**63)

    def process_readings(readings: ReadingArray, watermark: float) -> Outbox:
        readings["device"] ^= device_mask
        step, outbox = pipeline.process_readings(readings, watermark), Outbox()
        for stage in stages.values():
            stage.process_readings(readings, step.reading_statuses, outbox)
            stage.process_step(step, outbox)
        return outbox

    warm_up = replace(scenario, start=start - WARM_UP_S, duration_s=WARM_UP_S)
    for stretch in simulation.stretches(warm_up):
        process_readings(stretch.readings, stretch.end)  # Stored with the previous day.
    for stage in stages.values():
        stage.flush_buffers(Outbox())
    for stretch in simulation.stretches(scenario):
        _commit_writes(context.backend, process_readings(stretch.readings, stretch.end).writes)
        head_counts.add_stretch(stretch)
    _commit_writes(context.backend, process_readings(allocate_readings(0), np.inf).writes)
    times, people_by_floor, _ = (
        column[::WINDOWS_PER_HEAD_COUNT] for column in head_counts.compute_window_means()
    )
    table = pl.DataFrame({"time": times, "people": people_by_floor.sum(axis=1).round()})
    table = table.filter(pl.col("people") > 0).with_columns(zone=pl.lit(None, pl.String))
    _commit_writes(
        context.backend,
        [partial(add_head_counts, site=context.site, counts=table, is_confirmed=True)],
    )


def _load_demo_site(backend: Backend) -> StoredSite:
    with backend.database.connect() as connection:
        return load_site(connection, SITE_ID)


def _commit_writes(backend: Backend, writes: Sequence[Callable[[sa.Connection], object]]) -> None:
    def run_transaction() -> None:
        with backend.database.begin() as connection:
            for write in writes:
                write(connection)

    _retry(run_transaction)


def _retry[Result](operation: Callable[[], Result]) -> Result:
    """Call `operation` every RETRY_INTERVAL_S until it raises no transient error."""
    while True:
        with suppress(ServiceError, *TRANSIENT_ERRORS):
            return operation()
        time.sleep(RETRY_INTERVAL_S)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
