"""Turn archived blocks into the input of pipeline steps."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from probetrack.analytics.aggregation.uptime import MAX_LIVE_GAP_S, MAX_RECORDED_GAP_S
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.records import READING, Bools, ReadingArray
from probetrack.store.input_windows import InputDay, InputWindow
from probetrack.store.reading_blocks import ReadingBlock, load_blocks
from probetrack.store.runs import LIVE
from probetrack.track.deduplication import PseudonymMatcher, merge_readings
from probetrack.track.pipeline import READINGS_PER_CHUNK
from probetrack.worker.enrolment import EnrolmentMapper
from probetrack.worker.stage import RunContext


class StepInput(NamedTuple):
    readings: ReadingArray
    watermark: float
    online_mask: Bools  # (S,) for the time since the previous watermark


class ArchiveReader:
    """Reads the `windows` in and around `day`. It adds the devices' labels to `context`."""

    def __init__(self, context: RunContext, day: InputDay, windows: list[InputWindow]) -> None:
        self._context, self._day = context, day
        self._sniffer_count = len(context.site.plan.sniffers)
        self._enrolment_mapper = EnrolmentMapper(context)
        # Live input has heartbeats, whereas a recording's uptime is inferred from its readings.
        self.has_heartbeats = any(window.run_id == LIVE for window in windows)
        self._recorded_spans = _merge_recorded_spans(windows)
        self._watermark = -np.inf
        self._matcher = PseudonymMatcher()
        for time, rows in groupby(day.windows, lambda window: window.time):
            if len(list(rows)) > 1:
                blocks = self._load_blocks(time)
                labelled = [device for block in blocks for device in block.labels]
                self._matcher.add_readings(
                    [r.compress(~np.isin(r["device"], labelled)) for r in _group_by_run(blocks)]
                )

    def read_window(self, start: int, max_time: float) -> Iterator[StepInput]:
        """Yield the steps up to `max_time` of the window at `start`. Call it in time order."""
        blocks, end = self._load_blocks(start), min(start + WINDOW_S, max_time)
        readings_by_run = _group_by_run(blocks)
        if self._day.start <= start < self._day.end:
            for readings in readings_by_run:
                self._matcher.replace_pseudonyms(readings)
        readings = merge_readings([*map(self._enrolment_mapper.apply_enrolments, readings_by_run)])
        readings["sniffer"] = self._context.site.to_plan_indexes(readings["sniffer"])
        times = np.ascontiguousarray(readings["time"])
        is_online = np.ones(self._sniffer_count, np.bool_)
        if not self.has_heartbeats:
            segments = [(float(start), end, is_online)]
        else:
            if self._watermark < start:
                yield StepInput(readings[:0], start, ~is_online)
            segments = self._list_segments(blocks, start, end)
        max_step_s = MAX_LIVE_GAP_S if self.has_heartbeats else WINDOW_S
        for first, last, online_mask in segments:
            bounds = np.append(np.arange(start, end, max_step_s), times[::READINGS_PER_CHUNK][1:])
            bounds = np.unique([first, *bounds[(first < bounds) & (bounds < last)], last])
            for lower, upper in pairwise(bounds.tolist()):
                rows = slice(*np.searchsorted(times, [lower, upper]))
                yield StepInput(readings[rows], upper, online_mask)
        self._watermark = end

    def _load_blocks(self, window: int) -> list[ReadingBlock]:
        with self._context.backend.database.connect() as connection:
            blocks = load_blocks(connection, self._context.site, window)
        for block in blocks:
            self._context.labels.update(block.labels)
        return blocks

    def _list_segments(
        self, blocks: list[ReadingBlock], start: float, end: float
    ) -> list[tuple[float, float, Bools]]:
        """Divide [start, end) into ranges with a constant mask of online sniffers.

        A sniffer that the live run found offline was capturing after all if a spool or a replay
        has its readings. With no live sniffer, a replay stands for all of them, as it does alone.
        """
        intervals = [interval for block in blocks for interval in block.uptime]
        spans = [(a, b) for a, b in self._recorded_spans if a < end and b > start]
        interval_spans = [(interval.start, interval.end) for interval in intervals]
        bounds = {start, end, *(time for span in (*interval_spans, *spans) for time in span)}
        segments: list[tuple[float, float, Bools]] = []
        for first, last in pairwise(sorted(time for time in bounds if start <= time <= end)):
            sniffers = [s for i in intervals if i.start <= first < i.end for s in i.sniffers]
            mask = self._build_mask(sniffers)
            mask |= not sniffers and any(a <= first < b for a, b in spans)
            is_continued = segments and np.array_equal(segments[-1][2], mask)
            segments.append((segments.pop()[0] if is_continued else first, last, mask))
        for block in blocks:
            if block.is_late or block.run_id != LIVE:
                times, block_sniffers = block.readings["time"], block.readings["sniffer"]
                for first, last, mask in segments:
                    # Exclusive, because a recorded span ends at the time of its last reading.
                    is_inside = (first < times) & (times < last)
                    mask |= self._build_mask(np.unique(block_sniffers[is_inside]).tolist())
        return segments

    def _build_mask(self, registry_indexes: list[int]) -> Bools:
        plan_indexes = self._context.site.to_plan_indexes(np.array(registry_indexes, np.int64))
        return np.isin(np.arange(self._sniffer_count), plan_indexes)


def _group_by_run(blocks: list[ReadingBlock]) -> list[ReadingArray]:
    """Return each run's readings, the live run's first, so that its pseudonyms are kept."""
    run_ids = sorted({block.run_id for block in blocks}, key=lambda run: (run != LIVE, run))
    return [
        np.concatenate([b.readings for b in blocks if b.run_id == run_id], dtype=READING)
        for run_id in run_ids
    ]


def _merge_recorded_spans(windows: list[InputWindow]) -> list[tuple[float, float]]:
    """Return the time ranges in which replays have no gap that counts as an outage."""
    spans: list[tuple[float, float]] = []
    for first, last in sorted((w.first, w.last) for w in windows if w.run_id != LIVE):
        if spans and first - spans[-1][1] <= MAX_RECORDED_GAP_S:
            spans[-1] = spans[-1][0], max(spans[-1][1], last)
        else:
            spans.append((first, last))
    return spans
