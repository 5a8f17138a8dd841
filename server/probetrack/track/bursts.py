"""Group each address's readings, across sniffers, into bursts."""

import numpy as np

from probetrack.common.jit import kernel, routine
from probetrack.common.records import (
    BURST,
    MEASUREMENT,
    READING,
    BurstArray,
    Bursts,
    Ints,
    MeasurementArray,
    ReadingArray,
)

BURST_GAP_S = 0.25
MAX_BURST_S = 1.0
# A sniffer near a phone also receives its probes on adjacent channels, about 30 dB weaker. Readings
# this far below the sniffer's strongest in the burst are excluded from the mean.
OFF_CHANNEL_DB = 20.0
_MAX_READING_COUNT = 65_535  # the `readings` field is a uint16


class BurstAssembler:
    """Buffers readings until their burst closes. Each reading is sorted and grouped only once.

    The bursts and their order do not depend on the readings' order or on how they are batched.
    """

    def __init__(self, sniffer_count: int) -> None:
        self._sniffer_count = sniffer_count
        self._future_readings = np.zeros(0, READING)  # at or after the watermark, so ungrouped
        self._open_bursts = np.zeros(0, BURST)  # here `count` is the number of readings
        # The first `_buffered_count` rows are the open bursts' readings and their burst indexes.
        self._buffer = np.zeros(0, READING)
        self._burst_indexes = np.zeros(0, np.int32)
        self._buffered_count = 0

    def assemble_bursts(self, readings: ReadingArray, watermark: float) -> Bursts:
        """Add `readings`, and return the bursts that no reading from `watermark` on can join."""
        readings = _concatenate_readings(self._future_readings, readings)
        times = np.ascontiguousarray(readings["time"])
        time_order = np.argsort(times)
        due_count = int(np.count_nonzero(times < watermark))
        self._future_readings = readings.take(time_order[due_count:])
        old_count = self._buffered_count
        total_count = self._buffered_count = old_count + due_count
        if not total_count:
            return Bursts(np.zeros(0, BURST), np.zeros(0, MEASUREMENT))

        # Reallocate the buffer if it is too small or much too large.
        if not total_count <= len(self._buffer) <= 8 * total_count + 1_024:
            spare_count = due_count + total_count // 2
            self._buffer = _concatenate_readings(
                self._buffer[:old_count], np.empty(spare_count, READING)
            )
            self._burst_indexes = np.concatenate(
                [self._burst_indexes[:old_count], np.empty(spare_count, np.int32)]
            )
        buffer, burst_indexes = self._buffer[:total_count], self._burst_indexes[:total_count]
        readings.take(time_order[:due_count], out=buffer[old_count:], mode="clip")
        bursts = _group_readings(self._open_bursts, buffer[old_count:], burst_indexes[old_count:])

        is_closed = bursts["close"] <= watermark
        closed_indexes = np.flatnonzero(is_closed)
        sort_keys = bursts["device"][closed_indexes], bursts["close"][closed_indexes]
        closed_indexes = closed_indexes[np.lexsort(sort_keys)]
        # Each burst's index among the closed bursts, or -1 - its index among the open ones.
        new_indexes = -np.cumsum(~is_closed, dtype=np.int64)
        new_indexes[closed_indexes] = np.arange(len(closed_indexes))
        closed_bursts, self._open_bursts = bursts.take(closed_indexes), bursts.compress(~is_closed)
        closed_readings, self._buffered_count = _extract_closed_readings(
            buffer, burst_indexes, new_indexes, closed_bursts
        )
        measurements = _average_readings(closed_readings, closed_bursts, self._sniffer_count)
        return Bursts(closed_bursts, measurements)

    def get_pending_readings(self) -> ReadingArray:
        """Return the readings that are not yet in a closed burst."""
        return _concatenate_readings(self._buffer[: self._buffered_count], self._future_readings)

    def set_pending_readings(self, readings: ReadingArray) -> None:
        """Discard all buffered readings and open bursts, and buffer `readings` instead."""
        self._future_readings = readings
        self._open_bursts = self._open_bursts[:0]
        self._buffered_count = 0


def assemble_all_bursts(readings: ReadingArray, sniffer_count: int) -> Bursts:
    """Group a complete recording into bursts."""
    return BurstAssembler(sniffer_count).assemble_bursts(readings, np.inf)


def _concatenate_readings(first: ReadingArray, second: ReadingArray) -> ReadingArray:
    """Concatenate as bytes, which is several times faster than numpy's copy by field."""
    parts = [np.ascontiguousarray(part, READING).view(np.uint8) for part in (first, second)]
    return np.concatenate(parts).view(READING)


@routine
def hash_device(device: int, bucket_count: int) -> int:
    """Return the bucket of `device` by Fibonacci hashing. `bucket_count` is a power of two."""
    mixed = (device ^ (device >> 32)) * -0x61C8864680B583EB
    return (mixed >> 32) & (bucket_count - 1)


@kernel
def _group_readings(
    open_bursts: BurstArray, readings: ReadingArray, burst_indexes: Ints
) -> BurstArray:
    """Add time-ordered `readings` to the open bursts or to new ones, and return all the bursts.

    Each reading's index into the result is written to `burst_indexes`.
    """
    bursts = np.empty(len(open_bursts) + len(readings), BURST)
    bucket_count, burst_count = 2, len(open_bursts)
    while bucket_count < 2 * len(bursts):
        bucket_count *= 2
    # A hash table with linear probing, from a device to the index of its latest burst.
    latest_burst = np.full(bucket_count, -1, np.int32)
    for index in range(burst_count):
        bursts[index] = open_bursts[index]
        bucket = hash_device(bursts[index]["device"], bucket_count)
        while latest_burst[bucket] >= 0:
            bucket = (bucket + 1) & (bucket_count - 1)
        latest_burst[bucket] = index
    for i in range(len(readings)):
        reading = readings[i]
        time, sequence = reading["time"], reading["sequence"]
        bucket = hash_device(reading["device"], bucket_count)
        while (
            latest_burst[bucket] >= 0
            and bursts[latest_burst[bucket]]["device"] != reading["device"]
        ):
            bucket = (bucket + 1) & (bucket_count - 1)
        index = latest_burst[bucket]
        if index < 0 or time >= bursts[index]["close"]:
            index = latest_burst[bucket] = burst_count
            burst_count += 1
            new_burst = bursts[index]
            new_burst["device"] = reading["device"]
            new_burst["start"] = time
            new_burst["time"] = time
            new_burst["first_sequence"], new_burst["last_sequence"] = sequence, sequence
            new_burst["count"], new_burst["signature"], new_burst["randomized"] = 0, 0, False
        burst = bursts[index]
        # Readings with equal times may arrive in any order, so ties are broken by value.
        if time == burst["start"]:
            burst["first_sequence"] = min(burst["first_sequence"], sequence)
        if time > burst["time"] or sequence > burst["last_sequence"]:
            burst["last_sequence"] = sequence
        burst["signature"] = max(burst["signature"], reading["signature"])
        burst["randomized"] |= reading["randomized"]
        burst["time"] = time
        burst["close"] = min(time + BURST_GAP_S, burst["start"] + MAX_BURST_S)
        burst["count"] += 1
        burst_indexes[i] = index
    return bursts[:burst_count]


@kernel
def _extract_closed_readings(
    readings: ReadingArray, burst_indexes: Ints, new_indexes: Ints, closed_bursts: BurstArray
) -> tuple[ReadingArray, int]:
    """Return the closed bursts' readings, grouped by burst, and the number of other readings.

    The other readings and their burst indexes are compacted to the front of their arrays.
    """
    write_offsets = np.empty(len(closed_bursts), np.int64)
    closed_count = open_count = 0
    for burst_index in range(len(closed_bursts)):
        write_offsets[burst_index] = closed_count
        closed_count += closed_bursts[burst_index]["count"]
    closed_readings = np.empty(closed_count, READING)
    for i in range(len(readings)):
        new_index = new_indexes[burst_indexes[i]]
        if new_index >= 0:
            closed_readings[write_offsets[new_index]] = readings[i]
            write_offsets[new_index] += 1
        else:
            readings[open_count], burst_indexes[open_count] = readings[i], -1 - new_index
            open_count += 1
    return closed_readings, open_count


@kernel
def _average_readings(
    readings: ReadingArray, bursts: BurstArray, sniffer_count: int
) -> MeasurementArray:
    """Return each sniffer's mean RSSI in each burst, and set the bursts' `first` and `count`."""
    measurements, measurement_count, end = np.zeros(len(readings), MEASUREMENT), 0, 0
    sum_dbm, reading_counts = np.zeros(sniffer_count), np.zeros(sniffer_count, np.int64)
    frequency, strongest_dbm = np.zeros(sniffer_count, np.uint16), np.full(sniffer_count, -np.inf)
    for burst_index in range(len(bursts)):
        min_sniffer, max_sniffer = sniffer_count, 0
        start, end = end, end + bursts[burst_index]["count"]
        for j in range(start, end):
            reading = readings[j]
            strongest_dbm[reading["sniffer"]] = max(
                strongest_dbm[reading["sniffer"]], reading["rssi"]
            )
        for j in range(start, end):
            reading = readings[j]
            sniffer = reading["sniffer"]
            if reading["rssi"] < strongest_dbm[sniffer] - OFF_CHANNEL_DB:
                continue
            sum_dbm[sniffer] += reading["rssi"]
            reading_counts[sniffer] += 1
            frequency[sniffer] = max(frequency[sniffer], reading["frequency"])
            min_sniffer, max_sniffer = min(min_sniffer, sniffer), max(max_sniffer, sniffer)
        bursts[burst_index]["first"] = measurement_count
        for sniffer in range(min_sniffer, max_sniffer + 1):
            if reading_counts[sniffer]:
                measurement = measurements[measurement_count]
                measurement["sniffer"] = sniffer
                measurement["rssi"] = sum_dbm[sniffer] / reading_counts[sniffer]
                measurement["readings"] = min(reading_counts[sniffer], _MAX_READING_COUNT)
                measurement["frequency"] = frequency[sniffer]
                sum_dbm[sniffer], reading_counts[sniffer], frequency[sniffer] = 0.0, 0, 0
                strongest_dbm[sniffer] = -np.inf
                measurement_count += 1
        bursts[burst_index]["count"] = measurement_count - bursts[burst_index]["first"]
    return measurements[:measurement_count]
