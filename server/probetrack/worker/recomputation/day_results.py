"""Run the pipeline over a key day's archived readings, and stage its results."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.aggregation.aggregator import RollupDelta
from probetrack.analytics.periods import HOUR_S, floor_to_window
from probetrack.common.records import NO_VISIT, READING, Bursts, Ints
from probetrack.store.copy import copy_rows
from probetrack.store.input_windows import InputDay, InputWindow, load_windows
from probetrack.store.position_replacement import STAGING_TABLE, create_staging_table
from probetrack.store.positions import encode_positions
from probetrack.store.runs import LIVE
from probetrack.track.pipeline import Pipeline, Step
from probetrack.worker.privacy_filter import PositionPrivacyFilter
from probetrack.worker.recomputation.archive_reader import ArchiveReader, StepInput
from probetrack.worker.stage import RunContext
from probetrack.worker.stages.analytics import create_aggregator

# Readings from this long before the day are processed too, because fixtures are recognised over
# hours, and from this long after it, because a scan is classified by the minutes that follow it.
WARM_UP_S, LOOK_AHEAD_S = 4 * HOUR_S, 900


class DayResults(NamedTuple):
    deltas: list[RollupDelta]  # also of the time around the day
    burst_counts: dict[int, tuple[int, int]]  # (positions, passer_by_bursts) by window


class DayProcessor:
    """Stages the positions of [start, end) in the transaction of `connection`."""

    def __init__(
        self, connection: sa.Connection, context: RunContext, day: InputDay, start: int, end: int
    ) -> None:
        self._connection, self._context, self._start, self._end = connection, context, start, end
        with context.backend.database.connect() as reader_connection:
            windows = load_windows(
                reader_connection, context.site, day.start - WARM_UP_S, day.end + LOOK_AHEAD_S
            )
        self._rows_by_window: dict[int, list[InputWindow]] = defaultdict(list)
        for window in windows:
            if window.stored is not None:
                self._rows_by_window[window.time].append(window)
        retained_windows = [row for rows in self._rows_by_window.values() for row in rows]
        self._reader = ArchiveReader(context, day, retained_windows)
        self._pipeline = Pipeline(context.tracking_context)
        self._aggregator = create_aggregator(context, is_live=self._reader.has_heartbeats)
        self._privacy_filter = PositionPrivacyFilter(context.site.plan)
        self._results = DayResults([], {})

    def process_day(self, max_time: float, report_progress: Callable[[float], None]) -> DayResults:
        """Process the readings before `max_time`. Only if it is infinite are all visits ended."""
        create_staging_table(self._connection)
        windows = [window for window in self._rows_by_window if window < max_time]
        for index, window in enumerate(windows):
            report_progress(index / len(windows))
            for step_input in self._reader.read_window(window, max_time):
                self._process_input(step_input)
        if max_time == math.inf:
            online_mask = np.ones(len(self._context.site.plan.sniffers), np.bool_)
            self._process_input(StepInput(np.zeros(0, READING), math.inf, online_mask))
        return self._results

    def _process_input(self, step_input: StepInput) -> None:
        readings, watermark, online_mask = step_input
        # A burst may close in an outage, but it was received before it.
        is_outage = not online_mask.any()
        has_mask = self._reader.has_heartbeats and not is_outage
        step = self._pipeline.process_readings(
            readings, watermark, online_mask=online_mask if has_mask else None
        )
        if is_outage:
            step = step._replace(online_mask=online_mask)
        if (delta := self._aggregator.process_step(step)) is not None:
            self._results.deltas.append(delta)
        windows = floor_to_window(step.positions["time"])
        for window in np.unique(windows[(self._start <= windows) & (windows < self._end)]).tolist():
            self._stage_positions(step, window, np.flatnonzero(windows == window))

    def _stage_positions(self, step: Step, window: int, indexes: Ints) -> None:
        positions = step.positions.take(indexes)
        inside_count = int(np.count_nonzero(positions["visit"] != NO_VISIT))
        counts = self._results.burst_counts.get(window, (0, 0))
        self._results.burst_counts[window] = (
            counts[0] + inside_count,
            counts[1] + len(positions) - inside_count,
        )
        is_allowed = self._privacy_filter.get_allowed_mask(positions)
        if not len(positions := positions.compress(is_allowed)):
            return
        # Earlier rows of a visit may expire first, or be outside the replaced range.
        keys = pl.DataFrame(positions[["visit", "device"]]).to_struct()
        positions["opens"] |= keys.is_first_distinct().to_numpy()
        inputs = self._rows_by_window[window]
        rows = encode_positions(
            self._context.site,
            positions,
            Bursts(step.bursts.rows.take(indexes[is_allowed]), step.bursts.measurements),
            self._context.labels,
            # The positions expire with their readings, so a recomputation extends no retention.
            min(row.stored for row in inputs if row.stored is not None),
            replayed=any(row.run_id != LIVE for row in inputs),
        )
        copy_rows(self._connection, STAGING_TABLE, rows)
