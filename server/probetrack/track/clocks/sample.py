"""A bounded sample of readings that keeps the same devices for every sniffer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.records import Bools, Floats, Ints, ReadingArray

SAMPLED_READING = np.dtype(
    [
        ("time", "<f8"),  # by the sniffer's clock
        ("arrival", "<f8"),  # the variable of which the offset is a function; in a file, `time`
        ("device", "<i8"),
        ("sequence", "<i2"),
        ("sniffer", "<i2"),
    ],
    align=True,
)
type SampleArray = NDArray[Any]  # SAMPLED_READING

# With this few devices, their series are shortened instead of dropping more devices.
_MIN_DEVICE_COUNT = 32
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
_MAX_HASH = 2**64 - 1
# A later time is not in seconds, and could overflow the fit.
_MAX_TIME = 1e11


class ReadingSample:
    """Keeps the devices whose hash is at most a threshold, which halves when the sample is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._max_hash = _MAX_HASH
        self._parts = [np.zeros(0, SAMPLED_READING)]
        self._row_count = 0

    def add_readings(self, readings: ReadingArray, arrivals: Floats) -> None:
        """Sample those of `readings` that have a known sniffer and a plausible time."""
        is_usable = (readings["sniffer"] >= 0) & (np.abs(readings["time"]) < _MAX_TIME)
        indexes = np.flatnonzero(self._is_sampled(readings["device"]) & is_usable)
        rows = np.zeros(len(indexes), SAMPLED_READING)
        rows["arrival"] = arrivals[indexes]
        for name in ("time", "device", "sequence", "sniffer"):
            rows[name] = readings[name][indexes]
        self._parts.append(rows)
        self._row_count += len(rows)
        if self._row_count > 2 * self._capacity:
            self.get_rows()

    def get_rows(self) -> SampleArray:
        """Return at most `capacity` rows, in no particular order."""
        rows = np.concatenate(self._parts)
        while len(rows) > self._capacity:
            if len(np.unique(rows["device"])) > _MIN_DEVICE_COUNT:
                self._max_hash //= 2
                rows = rows.compress(self._is_sampled(rows["device"]))
            else:
                rows = _shorten_series(rows)
        self._parts, self._row_count = [rows], len(rows)
        return rows

    def discard_rows(self, min_arrival: float) -> None:
        """Drop the rows before `min_arrival`, and sample more devices if few rows remain."""
        rows = self.get_rows()
        self._parts = [rows.compress(rows["arrival"] >= min_arrival)]
        self._row_count = len(self._parts[0])
        if self._row_count < self._capacity / 4:
            self._max_hash = min(2 * self._max_hash + 1, _MAX_HASH)

    def _is_sampled(self, devices: Ints) -> Bools:
        return devices.view(np.uint64) * _HASH_MULTIPLIER <= np.uint64(self._max_hash)


def sort_series(rows: SampleArray) -> tuple[SampleArray, Bools]:
    """Return `rows` sorted by sniffer, device and time, and a mask of each series' first row."""
    rows = rows.take(np.lexsort((rows["time"], rows["device"], rows["sniffer"])))
    is_first = np.ones(len(rows), np.bool_)
    is_first[1:] = (rows["device"][1:] != rows["device"][:-1]) | (np.diff(rows["sniffer"]) != 0)
    return rows, is_first


def _shorten_series(rows: SampleArray) -> SampleArray:
    """Drop duplicates, or else all but the ends of each series, which give offset and drift."""
    rows, is_first = sort_series(rows)
    if not (is_distinct := is_first | (np.diff(rows["time"], prepend=np.nan) != 0)).all():
        return rows.compress(is_distinct)
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=len(rows))
    ranks = np.arange(len(rows)) - np.repeat(starts, lengths)
    row_lengths = np.repeat(lengths, lengths)
    return rows.compress(np.minimum(ranks, row_lengths - 1 - ranks) < row_lengths // 4)
