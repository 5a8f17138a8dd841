"""Aggregation periods: five-minute windows, and local hours, days and weeks."""

from collections.abc import Sequence
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from probetrack.common.records import Floats, Ints

# A period is identified by its nominal length. A local day may last 23 or 25 hours.
WINDOW_S = 300
QUARTER_HOUR_S = 900
HOUR_S = 3_600
DAY_S = 86_400
WEEK_S = 604_800

type TimeRange = tuple[int, int]  # [start, end), in Unix seconds


class PeriodRange(NamedTuple):
    """The stored periods of one length that start in [start, end)."""

    period: int
    start: int
    end: int


@lru_cache(maxsize=65_536)
def get_period_bounds(timestamp: float, period: int, timezone: str) -> tuple[int, int]:
    """Return the start and end of the period that contains `timestamp`."""
    if period < HOUR_S:  # Every time zone is a whole number of quarter hours from UTC.
        start = int(timestamp // period * period)
        return start, start + period
    local_time = datetime.fromtimestamp(timestamp, ZoneInfo(timezone))
    if period == HOUR_S:
        return _get_hour_bounds(int(timestamp // QUARTER_HOUR_S * QUARTER_HOUR_S), timezone)
    first_day = local_time.date() - timedelta(local_time.weekday() if period == WEEK_S else 0)
    start, end = (
        int(datetime.combine(day, time(), local_time.tzinfo).timestamp())
        for day in (first_day, first_day + timedelta(seconds=period))
    )
    return start, end


def _get_hour_bounds(quarter_start: int, timezone: str) -> tuple[int, int]:
    """Search by quarter hours, because a 30-minute clock change makes a 90-minute hour."""
    start, end = quarter_start, quarter_start + QUARTER_HOUR_S
    while _get_local_minute(start, timezone) >= 15:
        start -= QUARTER_HOUR_S
    while _get_local_minute(end, timezone) >= 15:
        end += QUARTER_HOUR_S
    return start, end


def _get_local_minute(timestamp: int, timezone: str) -> int:
    return datetime.fromtimestamp(timestamp, ZoneInfo(timezone)).minute


def floor_to_window(times: Floats) -> Ints:
    return (times // WINDOW_S * WINDOW_S).astype(np.int64)


def floor_to_local_hour(times: Floats, timezone: str) -> Ints:
    windows, inverse = np.unique(floor_to_window(times), return_inverse=True)
    starts = [get_period_bounds(window, HOUR_S, timezone)[0] for window in windows.tolist()]
    return np.array(starts, np.int64)[inverse]


def expand_to_periods(start: float, end: float, period: int, timezone: str) -> tuple[int, int]:
    """Return the smallest range of whole periods that contains [start, end)."""
    period_start, period_end = get_period_bounds(end, period, timezone)
    first = get_period_bounds(start, period, timezone)[0]
    return first, period_start if period_start == end else period_end


def compute_bin_edges(start: float, end: float, period: int, timezone: str) -> Ints:
    """Return the boundaries of the periods that overlap [start, end)."""
    first, last = expand_to_periods(start, end, period, timezone)
    if period < HOUR_S:
        return np.arange(first, last + 1, period)
    bin_edges = [first]
    while bin_edges[-1] < last:
        bin_edges.append(get_period_bounds(bin_edges[-1], period, timezone)[1])
    return np.array(bin_edges, np.int64)


def split_into_periods(
    start: int, end: int, periods: list[int], timezone: str
) -> list[PeriodRange]:
    """Tile a range with as few stored periods as possible. `periods` has the longest first."""
    period, *shorter_periods = periods
    if start >= end:
        return []
    if not shorter_periods:
        return [PeriodRange(period, start, end)]
    period_start, period_end = get_period_bounds(start, period, timezone)
    first = start if period_start == start else period_end
    last = get_period_bounds(end, period, timezone)[0]
    if first >= last:
        return split_into_periods(start, end, shorter_periods, timezone)
    return [
        *split_into_periods(start, first, shorter_periods, timezone),
        PeriodRange(period, first, last),
        *split_into_periods(last, end, shorter_periods, timezone),
    ]


def intersect_ranges(first: Sequence[TimeRange], second: Sequence[TimeRange]) -> list[TimeRange]:
    """Return the non-empty intersections of two sequences of sorted, disjoint ranges."""
    return [
        (max(first_start, second_start), min(first_end, second_end))
        for first_start, first_end in first
        for second_start, second_end in second
        if max(first_start, second_start) < min(first_end, second_end)
    ]


def compute_overlaps_s(ranges: Sequence[TimeRange], bin_edges: Ints) -> Ints:
    """Return the seconds of disjoint `ranges` in each interval between `bin_edges`."""
    elapsed_s = np.zeros(len(bin_edges), np.int64)
    for start, end in ranges:
        elapsed_s += bin_edges.clip(start, end)
    return np.diff(elapsed_s)
