"""The time to reprocess a day of a large site, and the archive's cost to live tracking."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.report import format_table, publish_section
from benchmarks.synthetic_crowd import HALL, Crowd, get_previous_noon
from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.common.records import POSITION, ReadingArray
from probetrack.config import Settings
from probetrack.connections import Backend, connect_backend
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.runtime.server import run_embedded_services
from probetrack.site.days import get_key_day_bounds
from probetrack.store.migrate import migrate_database
from probetrack.store.runs import LIVE
from probetrack.track.pipeline import Pipeline, Step
from probetrack.worker.stage import Outbox, RunContext, Stage
from probetrack.worker.stages import create_stages
from probetrack.worker.stages.archive import ArchiveStage
from tests.support.history import HistorySite

PEOPLE, BURST_PERIOD_S, OPEN_HOURS = 2_000, 60.0, 10
LOAD_DEVICE_COUNT, LOAD_BURST_PERIOD_S, LOAD_STEP_S, LOAD_STEP_COUNT = 10_000, 2.0, 2.5, 16
ARCHIVE_STEP_S = 30


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float


@contextmanager
def measure_usage(usages: list[Usage]) -> Iterator[None]:
    """Append the block's wall time, and the CPU time of this process and of Postgres."""

    def read_cpu_s() -> float:
        children = psutil.Process().children(recursive=True)
        return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in children)

    start_cpu_s, start_time = read_cpu_s(), time.perf_counter()
    yield
    usages.append(Usage(time.perf_counter() - start_time, read_cpu_s() - start_cpu_s))


def run_stages(backend: Backend, stages: list[Stage], readings: ReadingArray, step: Step) -> None:
    outbox = Outbox()
    for stage in stages:
        stage.process_readings(readings, step.reading_statuses, outbox)
        stage.process_step(step, outbox)
    with backend.database.begin() as connection:
        for write in outbox.writes:
            write(connection)


def create_live_context(site: HistorySite) -> RunContext:
    return RunContext(site.backend, site.site, build_tracking_context(site.site.plan), LIVE, 1)


def measure_live_cost(site: HistorySite) -> float:
    """Return the archive's CPU time, as a fraction of the pipeline's and the other stages'."""
    context, start = create_live_context(site), get_previous_noon()
    pipeline, stages = Pipeline(context.tracking_context), create_stages(context)
    archive = stages.pop("archive")
    crowd = Crowd(LOAD_DEVICE_COUNT, LOAD_BURST_PERIOD_S, new_addresses=True)
    archive_usages, other_usages = list[Usage](), list[Usage]()
    for end in start + LOAD_STEP_S * np.arange(1, LOAD_STEP_COUNT + 1):
        readings = crowd.generate_readings(end - LOAD_STEP_S, end)
        with measure_usage(other_usages):
            step = pipeline.process_readings(readings, end)
            run_stages(site.backend, list(stages.values()), readings, step)
        with measure_usage(archive_usages):
            run_stages(site.backend, [archive], readings, step)
    # The first steps load the kernels.
    return sum(u.cpu_s for u in archive_usages[2:]) / sum(u.cpu_s for u in other_usages[2:])


def archive_day(site: HistorySite) -> int:
    """Archive a day of live input with no results, and return the number of readings."""
    stage, reading_count = ArchiveStage(create_live_context(site)), 0
    start = get_key_day_bounds(get_previous_noon() - DAY_S, site.site.plan.day_schedule)[0]
    opening_time = start + 5 * HOUR_S
    crowds = [
        Crowd(PEOPLE // 10, BURST_PERIOD_S, new_addresses=False, seed=2),
        Crowd(PEOPLE - PEOPLE // 10, BURST_PERIOD_S, new_addresses=True, seed=3),
    ]
    online_mask, positions = np.ones(len(HALL.sniffers), np.bool_), np.zeros(0, POSITION)
    for end in np.arange(start, start + DAY_S + 1, ARCHIVE_STEP_S):
        is_open = opening_time < end <= opening_time + OPEN_HOURS * HOUR_S
        first = end - ARCHIVE_STEP_S * is_open
        readings = np.concatenate([crowd.generate_readings(first, end) for crowd in crowds])
        reading_count += len(readings)
        statuses = np.zeros(len(readings), np.uint8)
        step = Step(positions, None, positions, statuses, end, online_mask)
        run_stages(site.backend, [stage], readings, step)
    return reading_count


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as commit_executor:
        settings = Settings(Path(directory))
        with run_embedded_services(settings), closing(connect_backend(settings)) as backend:
            migrate_database(backend.database)
            live_cost = measure_live_cost(HistorySite(backend, commit_executor, HALL))
            site, usages = HistorySite(backend, commit_executor, HALL), list[Usage]()
            reading_count = archive_day(site)
            blocks = site.load_table("reading_blocks", "devices", "data")
            size_bytes = sum(column.bin.size().sum() for column in blocks)
            site.reprocess()
            moved_sniffers = [s.model_copy(update={"x": s.x + 0.5}) for s in HALL.sniffers]
            site.save_plan(HALL.model_copy(update={"sniffers": moved_sniffers}))
            with measure_usage(usages):
                site.reprocess()
            position_count = site.load_table("totals")["positions"].item()
    publish_section(
        "reprocess",
        "Reprocessing a day",
        f"A synthetic day of live input: {PEOPLE:,} people are present for {OPEN_HOURS} hours, each"
        " sends one burst a minute, and each of 12 sniffers receives it. One in ten keeps its"
        " address. All sniffers are then moved, so that every position is replaced. The times"
        " include Postgres, but not the refinement that follows.",
        format_table(
            ("Readings", "Positions", "Wall time, s", "CPU time, s", "Archive, bytes per reading"),
            [
                (
                    f"{reading_count:,}",
                    f"{position_count:,}",
                    f"{usages[0].wall_s:.0f}",
                    f"{usages[0].cpu_s:.0f}",
                    f"{size_bytes / reading_count:.1f}",
                )
            ],
        ),
        f"Under the load of the throughput benchmark, archiving adds {live_cost:.0%} to the CPU"
        " time of the pipeline, the other stages and Postgres.",
    )


if __name__ == "__main__":
    main()
