"""Key days: the periods between the local times at which visits are cut and keys change."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from probetrack.common.records import Floats, Ints

DEFAULT_DAY_START_HOUR = 4


class FormerSchedule(NamedTuple):
    """The settings under which the keys of [start, end) were issued, in Unix seconds."""

    start: float
    end: float
    timezone: str
    start_hour: int


class DaySchedule(NamedTuple):
    """Days start at `start_hour` in `timezone`, except in the ranges of `former_schedules`.

    A visit must end where its key does, or address linking would join two keys' pseudonyms.
    """

    timezone: str
    start_hour: int = DEFAULT_DAY_START_HOUR
    former_schedules: tuple[FormerSchedule, ...] = ()


def get_key_day_bounds(timestamp: float, schedule: DaySchedule) -> tuple[float, float]:
    """Return the start and end of the day that contains `timestamp`, in Unix seconds."""
    former_schedules = schedule.former_schedules
    in_effect = next((s for s in former_schedules if s.start <= timestamp < s.end), schedule)
    zone = ZoneInfo(in_effect.timezone)
    local_date = datetime.fromtimestamp(timestamp, zone).date()
    boundaries = [
        datetime.combine(local_date + timedelta(days), time(in_effect.start_hour), zone).timestamp()
        for days in range(-2, 3)
    ]
    boundaries += [bound for former in former_schedules for bound in (former.start, former.end)]
    boundaries.sort()
    index = bisect_right(boundaries, timestamp)
    return boundaries[index - 1], boundaries[index]


def group_by_key_day(times: Floats, schedule: DaySchedule) -> Iterator[tuple[float, Ints]]:
    """Yield the start of each day that contains any of `times`, with the indexes of those times."""
    indexes = np.argsort(times)
    # Out-of-range times are rejected elsewhere; clipping only keeps `datetime` from overflowing.
    times = times[indexes].clip(0, 2**33)
    while len(indexes):
        start, end = get_key_day_bounds(float(times[0]), schedule)
        count = np.searchsorted(times, end)
        yield start, indexes[:count]
        indexes, times = indexes[count:], times[count:]
