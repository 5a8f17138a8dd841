"""Archive a run's input, and request a recomputation where it changes a stored period."""

import math
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from probetrack.analytics.aggregation.uptime import MAX_LIVE_GAP_S
from probetrack.analytics.periods import WINDOW_S, floor_to_window
from probetrack.application.replays import request_replay_recomputation
from probetrack.common.identifiers import Labels
from probetrack.common.records import NO_VISIT, READING, Bools, CheckpointArrays, Ints, ReadingArray
from probetrack.site.days import get_key_day_bounds
from probetrack.store import input_windows, recomputations
from probetrack.store.input_windows import WindowInput
from probetrack.store.reading_blocks import (
    ReadingBlock,
    UptimeInterval,
    keeps_readings,
    save_blocks,
)
from probetrack.store.recomputations import AUTOMATIC, Recomputation
from probetrack.store.rollup_writes import lock_rollups
from probetrack.store.runs import LIVE
from probetrack.track.pipeline import Step
from probetrack.track.validation import ReadingStatus
from probetrack.worker.stage import Outbox, RunContext, Stage

# Live input is buffered until the next checkpoint, or one of these limits. They depend only on the
# steps, so repeating the journal leaves exactly the input that was not stored in the buffer.
MAX_BUFFERED_READINGS = 100_000
MAX_BUFFERED_S = 30.0
# The delay lets the rest of a spool arrive before its day is recomputed.
LATE_READINGS_DELAY_S = 20.0
# A sniffer that sends a spool advances faster than the watermark, by at least this factor and then
# this margin. One with a slow clock does not.
_MIN_SPOOL_SPEED, _SPOOL_MARGIN_S = 1.5, 2.0


class _LateReadings(NamedTuple):
    readings: ReadingArray
    watermarks: tuple[float, float]  # before and after their step


class _Buffer:
    """The input since the last flush. After the flush, only the commit thread uses it."""

    def __init__(self) -> None:
        self.stored = time.time()
        self.readings: list[ReadingArray] = []
        self.reading_count = 0
        self.late: list[_LateReadings] = []
        self.uptime: list[tuple[float, float, Bools]] = []
        # By window, the numbers of positions and of passers-by's bursts.
        self.burst_counts: dict[int, Ints] = defaultdict(lambda: np.zeros(2, np.int64))


class ArchiveStage(Stage):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._keeps_readings = keeps_readings(context.site.plan)
        self._buffer: _Buffer | None = None
        self._watermark = self._flushed_watermark = -math.inf
        self._online_mask = np.ones(len(context.site.plan.sniffers), np.bool_)
        self._has_accepted_readings = False
        self._late_readings: ReadingArray | None = None  # of the current step

    def process_readings(
        self, readings: ReadingArray, reading_statuses: Ints, outbox: Outbox
    ) -> None:
        is_accepted = reading_statuses == ReadingStatus.ACCEPTED
        self._has_accepted_readings = bool(is_accepted.any())
        if not len(readings):
            return
        buffer = self._get_buffer()
        buffer.reading_count += len(readings)
        if is_accepted.all():
            buffer.readings.append(readings)
            return
        # A later plan or model may give an unplaced sniffer a position.
        is_unplaced = reading_statuses == ReadingStatus.UNPLACED_SNIFFER
        buffer.readings.append(readings.compress(is_accepted | is_unplaced & self._keeps_readings))
        is_late = reading_statuses == ReadingStatus.LATE
        if self._keeps_readings and self.context.is_live and is_late.any():
            self._late_readings = readings.compress(is_late)

    def process_step(self, step: Step, outbox: Outbox) -> None:
        is_live, is_final = self.context.is_live, step.watermark == math.inf
        if len(step.positions) and self.context.stores_results:
            self._count_bursts(step)
        if is_final and is_live:
            # The state has expired, and storing its readings would start a new retention period.
            self._keeps_readings = False
            site_key = self.context.site.key
            outbox.writes.append(
                partial(recomputations.release_waiting_requests, site_key=site_key)
            )
        elif is_live and step.watermark > max(self._watermark, 0):
            self._add_uptime(step)
        if self._late_readings is not None:
            late = _LateReadings(self._late_readings, (self._watermark, step.watermark))
            self._get_buffer().late.append(late)
        self._watermark, self._late_readings = step.watermark, None
        is_full = self._buffer and self._buffer.reading_count >= MAX_BUFFERED_READINGS
        if not is_live or is_full or step.watermark >= self._flushed_watermark + MAX_BUFFERED_S:
            self.flush_buffers(outbox)
        if is_final and not is_live:
            site, run_id = self.context.site, self.context.run_id
            outbox.writes.append(partial(request_replay_recomputation, site=site, replay_id=run_id))

    def flush_buffers(self, outbox: Outbox) -> None:
        buffer, self._buffer, self._flushed_watermark = self._buffer, None, self._watermark
        if buffer is not None:
            late_readings = _select_spooled_readings(buffer.late, self._online_mask)
            labels, keeps_blocks = dict(self.context.labels), self._keeps_readings
            outbox.writes.append(
                lambda connection: _save_buffer(
                    connection, self.context, buffer, late_readings, labels, keeps_blocks
                )
            )

    def erase_devices(self, devices: Ints) -> None:
        if (buffer := self._buffer) is not None:
            buffer.readings = [_drop_devices(readings, devices) for readings in buffer.readings]
            buffer.late = [
                late._replace(readings=_drop_devices(late.readings, devices))
                for late in buffer.late
            ]

    def create_checkpoint(self) -> CheckpointArrays:
        return {"watermark": np.array(self._watermark)}

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        self._watermark = self._flushed_watermark = float(saved["watermark"])
        return []

    def _get_buffer(self) -> _Buffer:
        self._buffer = self._buffer or _Buffer()
        return self._buffer

    def _count_bursts(self, step: Step) -> None:
        windows = floor_to_window(step.positions["time"])
        is_passer_by = step.positions["visit"] == NO_VISIT
        for window in np.unique(windows).tolist():
            counts = np.bincount(is_passer_by[windows == window], minlength=2)
            self._get_buffer().burst_counts[window] += counts

    def _add_uptime(self, step: Step) -> None:
        self._online_mask, start = step.online_mask, self._watermark
        if step.watermark - start > MAX_LIVE_GAP_S:
            # After a gap or at the start, the sniffers were online from their first reading.
            if not (self._has_accepted_readings and len(step.positions)):
                return
            start = max(start, float(step.positions["time"].min()))
        if not step.online_mask.any():
            return
        uptime = self._get_buffer().uptime
        if uptime and uptime[-1][1] == start and np.array_equal(uptime[-1][2], step.online_mask):
            start = uptime.pop()[0]
        uptime.append((start, step.watermark, step.online_mask))


def _drop_devices(readings: ReadingArray, devices: Ints) -> ReadingArray:
    return readings.compress(~np.isin(readings["device"], devices))


def _select_spooled_readings(late: list[_LateReadings], online_mask: Bools) -> ReadingArray:
    """Return the late readings, but not those of a sniffer that is behind and not catching up.

    That sniffer's clock is wrong, so its readings would add bursts at times when none was sent.
    """
    readings = np.concatenate([np.zeros(0, READING), *(part.readings for part in late)])
    if not late:
        return readings
    watermarks = np.repeat([p.watermarks for p in late], [len(p.readings) for p in late], axis=0)
    is_selected = np.ones(len(readings), np.bool_)
    for sniffer in np.flatnonzero(~online_mask).tolist():
        if (is_own := readings["sniffer"] == sniffer).any():
            advance_s, span_s = np.ptp(watermarks[is_own]), np.ptp(readings["time"][is_own])
            if span_s < _MIN_SPOOL_SPEED * advance_s + _SPOOL_MARGIN_S:
                is_selected &= ~is_own
    return readings.compress(is_selected)


def _save_buffer(
    connection: sa.Connection,
    context: RunContext,
    buffer: _Buffer,
    late_readings: ReadingArray,
    labels: Labels,
    keeps_blocks: bool,
) -> None:
    site, run_id = context.site, context.run_id
    readings = np.concatenate([np.zeros(0, READING), *buffer.readings], dtype=READING)
    blocks = [
        *_split_readings(context, readings, labels, is_late=False),
        *_split_readings(context, late_readings, labels, is_late=True),
        *_split_uptime(context, buffer.uptime),
    ]
    inputs = [WindowInput(block.window, *_get_time_range(block), 1, 0, 0) for block in blocks]
    # The range is empty, because a burst's readings were recorded with their block.
    inputs += [
        WindowInput(window, window + WINDOW_S, window, 0, *counts.tolist())
        for window, counts in buffer.burst_counts.items()
    ]
    if not inputs:
        return
    lock_rollups(connection, site.key)  # First, as in a recomputation, to prevent a deadlock.
    input_windows.add_window_inputs(connection, site.key, run_id, inputs)
    if keeps_blocks and blocks:
        save_blocks(connection, site.key, blocks, buffer.stored)
        if context.is_live:
            _request_changed_days(connection, context, blocks)


def _split_readings(
    context: RunContext, readings: ReadingArray, labels: Labels, *, is_late: bool
) -> list[ReadingBlock]:
    """Return a block for each window, and another for its enrolled devices.

    An enrolled device has readings in every window, so erasing it would otherwise rewrite the
    whole archive.
    """
    if not len(readings):
        return []
    readings["sniffer"] = context.site.to_registry_indexes(readings["sniffer"])
    keys = readings["time"].astype(np.int64) // WINDOW_S * 2
    if context.enrolled_names:
        keys += np.isin(readings["device"], list(context.enrolled_names))
    if keys.min() == keys.max():
        parts = {int(keys[0]): readings}
    else:
        order = np.argsort(keys, kind="stable")
        unique_keys, starts = np.unique(keys[order], return_index=True)
        groups = np.split(readings.take(order), starts[1:])
        parts = dict(zip(unique_keys.tolist(), groups, strict=True))
    return [
        ReadingBlock(key // 2 * WINDOW_S, context.run_id, part, labels, is_late, [])
        for key, part in parts.items()
    ]


def _split_uptime(
    context: RunContext, uptime: list[tuple[float, float, Bools]]
) -> list[ReadingBlock]:
    intervals_by_window = defaultdict(list)
    for start, end, online_mask in uptime:
        sniffers = context.site.to_registry_indexes(np.flatnonzero(online_mask)).tolist()
        for window in range(int(start // WINDOW_S * WINDOW_S), math.ceil(end), WINDOW_S):
            interval = UptimeInterval(max(start, window), min(end, window + WINDOW_S), sniffers)
            intervals_by_window[window].append(interval)
    return [
        ReadingBlock(window, context.run_id, np.zeros(0, READING), {}, False, intervals)
        for window, intervals in intervals_by_window.items()
    ]


def _get_time_range(block: ReadingBlock) -> tuple[float, float]:
    if block.uptime:
        return block.uptime[0].start, block.uptime[-1].end
    return float(block.readings["time"].min()), float(block.readings["time"].max())


def _request_changed_days(
    connection: sa.Connection, context: RunContext, blocks: list[ReadingBlock]
) -> None:
    """Request the days with late readings, and those where live input overlaps a replay."""
    site, columns = context.site, input_windows.input_windows.c
    is_shared = columns.time.in_({block.window for block in blocks}) & (columns.run != LIVE)
    windows = {block.window for block in blocks if block.is_late}
    windows.update(input_windows.list_window_times(connection, site.key, is_shared))
    last_window_by_day = {
        get_key_day_bounds(window, site.plan.day_schedule): window for window in sorted(windows)
    }
    for (start, end), window in last_window_by_day.items():
        request = Recomputation(AUTOMATIC, start, end, changed_until=window + WINDOW_S)
        recomputations.request_recomputation(connection, site.key, request, LATE_READINGS_DELAY_S)
