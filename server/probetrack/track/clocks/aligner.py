"""Align the clocks of a recording in two passes over its readings, in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probetrack.common.records import Bools, Ints, ReadingArray
from probetrack.track.clocks.estimation import ClockEstimate, estimate_clocks
from probetrack.track.clocks.matching import compute_offsets_s
from probetrack.track.clocks.restarts import MAX_BOOT_TIME, TimerUnwrapper
from probetrack.track.clocks.sample import ReadingSample

SAMPLE_CAPACITY = 200_000


class ClockReport(NamedTuple):
    """What was found about one sniffer's clock."""

    reference: str | None  # None if it shares too little with other sniffers to be compared
    offset_s: float  # how far it is ahead of the reference at the start; 0 if they agree
    drift_ppm: float
    segment_count: int  # more than 1 if its offset stepped or its drift changed
    match_count: int
    is_corrected: bool
    wrap_count: int
    reboot_count: int


class ClockAligner:
    """Call `add_readings` on every chunk in file order, `estimate_offsets`, then `correct_times`.

    A clock that is later than `max_time` is a reference only if there is no other. For
    `is_chronological`, see TimerUnwrapper. With `is_single_sniffer`, all readings count as those
    of sniffer 0.
    """

    def __init__(
        self, max_time: float, *, is_chronological: bool, is_single_sniffer: bool = False
    ) -> None:
        self._max_time, self._is_single_sniffer = max_time, is_single_sniffer
        self._sample = ReadingSample(SAMPLE_CAPACITY)
        self._unwrappers = defaultdict[int, TimerUnwrapper](
            lambda: TimerUnwrapper(is_chronological)
        )
        self._estimates: dict[int, ClockEstimate] = {}
        self._first_times: dict[int, float] = {}

    def add_readings(self, readings: ReadingArray) -> None:
        """Unwrap the times of `readings` in place, and sample them."""
        times = readings["time"]
        is_valid = (times >= 0) & (times < math.inf) & (readings["sniffer"] >= 0)
        for sniffer, indexes in self._group_by_sniffer(readings, is_valid):
            unwrapper = self._unwrappers[sniffer]
            times[indexes] = unwrapper.unwrap_times(times[indexes], readings["device"][indexes])
        if not self._is_single_sniffer:
            self._sample.add_readings(readings, times)

    def estimate_offsets(self) -> None:
        """Prefer as the reference a plausible clock, then a wall clock, then one with no reboot."""
        rows = self._sample.get_rows()
        priorities = {}
        for sniffer in np.unique(rows["sniffer"]).tolist():
            times = rows["time"][rows["sniffer"] == sniffer]
            first_time, last_time = np.quantile(times, [0.01, 0.99], method="nearest").tolist()
            self._first_times[sniffer] = first_time
            priorities[sniffer] = (
                4 * (first_time >= 0 and last_time <= self._max_time)
                + 2 * (first_time >= MAX_BOOT_TIME)
                + (not self._unwrappers[sniffer].reboot_count)
            )
        self._estimates = estimate_clocks(rows, priorities)

    def correct_times(self, readings: ReadingArray) -> None:
        """Move, in place, the times that `add_readings` left to their reference's timescale."""
        if any(estimate.has_offset for estimate in self._estimates.values()):
            times = readings["time"]
            for sniffer, indexes in self._group_by_sniffer(readings, np.isfinite(times)):
                if estimate := self._estimates.get(sniffer):
                    times[indexes] -= compute_offsets_s(estimate.segments, times[indexes])

    def build_reports(self, sniffer_ids: Sequence[str]) -> dict[str, ClockReport]:
        """Return a report for each sniffer that has readings, by its id."""
        reports = {}
        for sniffer, unwrapper in sorted(self._unwrappers.items()):
            report = ClockReport(
                None, 0, 0, 0, 0, False, unwrapper.wrap_count, unwrapper.reboot_count
            )
            if estimate := self._estimates.get(sniffer):
                segments = estimate.segments
                first_time = np.array([self._first_times[sniffer]])
                report = report._replace(
                    reference=sniffer_ids[estimate.reference],
                    offset_s=float(compute_offsets_s(segments, first_time)[0]),
                    drift_ppm=1e6 * max(segments, key=lambda part: part.match_count).drift,
                    segment_count=len(segments),
                    match_count=sum(part.match_count for part in segments),
                    is_corrected=estimate.has_offset,
                )
            reports[sniffer_ids[sniffer]] = report
        return reports

    def _group_by_sniffer(self, readings: ReadingArray, mask: Bools) -> Iterator[tuple[int, Ints]]:
        """Yield each sniffer with the ascending indexes of its readings that are in `mask`."""
        indexes = np.flatnonzero(mask)
        sniffers = readings["sniffer"][indexes] * np.int16(not self._is_single_sniffer)
        order = np.argsort(sniffers, kind="stable")
        boundaries = np.flatnonzero(np.diff(sniffers[order])) + 1
        for group in np.split(order, boundaries) if len(order) else ():
            yield int(sniffers[group[0]]), indexes[group]
