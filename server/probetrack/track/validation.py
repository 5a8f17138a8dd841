"""Classify each reading as accepted, or by the reason why it cannot be used."""

from enum import IntEnum

import numpy as np

from probetrack.common.jit import kernel
from probetrack.common.records import Bools, Ints, ReadingArray

# Exclusive bounds. Drivers and tools write -128, -1, 0 or a positive value for "unknown".
MIN_RSSI_DBM, MAX_RSSI_DBM = -128.0, -1.0
# The tolerance for future times in a file, whose clock may be in the wrong time zone.
FILE_FUTURE_TOLERANCE_S = 86_400.0


class ReadingStatus(IntEnum):
    ACCEPTED = 0
    UNKNOWN_SNIFFER = 1
    IMPOSSIBLE_RSSI = 2
    IMPOSSIBLE_TIME = 3
    UNPLACED_SNIFFER = 4
    LATE = 5

    @property
    def key(self) -> str:
        """The name in API responses, command output and stored status."""
        return _STATUS_KEYS[self]


# These strings are part of the API and of stored state, whatever the members are called.
_STATUS_KEYS = {
    ReadingStatus.ACCEPTED: "accepted",
    ReadingStatus.UNKNOWN_SNIFFER: "unknown_sniffer",
    ReadingStatus.IMPOSSIBLE_RSSI: "impossible_rssi",
    ReadingStatus.IMPOSSIBLE_TIME: "impossible_time",
    ReadingStatus.UNPLACED_SNIFFER: "unplaced_sniffer",
    ReadingStatus.LATE: "late",
}


@kernel
def validate_readings(
    readings: ReadingArray, usable_mask: Bools, watermark: float, max_time: float
) -> Ints:
    """Return each reading's ReadingStatus.

    `usable_mask` (S,) is False for a sniffer with no position. A reading before `watermark` is
    late, and one after `max_time` has an impossible time.
    """
    statuses = np.zeros(len(readings), np.uint8)
    for i in range(len(readings)):
        reading = readings[i]
        if not 0 <= reading["sniffer"] < len(usable_mask):
            statuses[i] = ReadingStatus.UNKNOWN_SNIFFER.value
        elif not MIN_RSSI_DBM < reading["rssi"] < MAX_RSSI_DBM:
            statuses[i] = ReadingStatus.IMPOSSIBLE_RSSI.value
        elif not 0 <= reading["time"] <= max_time:
            statuses[i] = ReadingStatus.IMPOSSIBLE_TIME.value
        elif not usable_mask[reading["sniffer"]]:
            statuses[i] = ReadingStatus.UNPLACED_SNIFFER.value
        elif reading["time"] < watermark:
            statuses[i] = ReadingStatus.LATE.value
    return statuses


def count_skipped_readings(statuses: Ints) -> dict[str, int]:
    """Return the number of rejected readings by status key, omitting zero counts."""
    counts = np.bincount(statuses).tolist()
    return {
        ReadingStatus(status).key: count
        for status, count in enumerate(counts)
        if count and status != ReadingStatus.ACCEPTED
    }
