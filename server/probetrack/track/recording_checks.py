"""Find the faults of a recording that no single reading shows, in bounded memory."""

from collections.abc import Sequence

import numpy as np

from probetrack.common.records import Bools, Floats, ReadingArray
from probetrack.site.plan import Site
from probetrack.track.validation import MAX_RSSI_DBM, MIN_RSSI_DBM

# A sniffer is stuck if this many readings have one RSSI, while another's have this many whole
# dBm values. With fewer, the devices may all be equally far from the first sniffer.
MIN_STUCK_READINGS, MIN_WORKING_VALUES = 30, 8
# A sniffer's neighbours are the nearest ones on its floor, within this distance.
NEIGHBOUR_COUNT, MAX_NEIGHBOUR_DISTANCE_M = 2, 30.0
# With fewer readings at either sniffer, sharing no device can be chance.
MIN_COMPARED_READINGS = 10


def has_valid_rssi(rssi_dbm: Floats) -> Bools:
    return (rssi_dbm > MIN_RSSI_DBM) & (rssi_dbm < MAX_RSSI_DBM)


def clear_rssi(readings: ReadingArray, sniffer_indexes: Sequence[int]) -> None:
    """Mark the RSSI of these sniffers' readings as unknown, in place."""
    if sniffer_indexes:
        readings["rssi"][np.isin(readings["sniffer"], sniffer_indexes)] = np.nan


class RssiRanges:
    """The count, minimum, maximum and distinct whole dBm values of each sniffer's valid RSSI."""

    def __init__(self, sniffer_count: int) -> None:
        self.reading_counts = np.zeros(sniffer_count, np.int64)
        self._min_dbm = np.full(sniffer_count, MAX_RSSI_DBM, np.float32)
        self._max_dbm = np.full(sniffer_count, MIN_RSSI_DBM, np.float32)
        self._has_value = np.zeros((sniffer_count, int(-MIN_RSSI_DBM)), np.bool_)

    def add_readings(self, readings: ReadingArray) -> None:
        sniffers, rssi_dbm = readings["sniffer"].astype(np.intp), readings["rssi"].copy()
        if not (is_valid := has_valid_rssi(rssi_dbm) & (sniffers >= 0)).all():
            sniffers, rssi_dbm = sniffers[is_valid], rssi_dbm[is_valid]
        self.reading_counts += np.bincount(sniffers, minlength=len(self.reading_counts))
        np.minimum.at(self._min_dbm, sniffers, rssi_dbm)
        np.maximum.at(self._max_dbm, sniffers, rssi_dbm)
        self._has_value[sniffers, -rssi_dbm.astype(np.intp)] = True

    def find_stuck_sniffers(self) -> dict[int, float]:
        """Return the constant RSSI of each stuck sniffer, by sniffer index."""
        ranges_db = self._max_dbm - self._min_dbm
        is_stuck = (ranges_db == 0) & (self.reading_counts >= MIN_STUCK_READINGS)
        is_stuck &= (self._has_value.sum(axis=1) >= MIN_WORKING_VALUES).any()
        return {index: float(self._min_dbm[index]) for index in np.flatnonzero(is_stuck).tolist()}


class SharedDeviceCheck:
    """Finds neighbouring sniffers with no device in common, as when their hashing keys differ."""

    def __init__(self, site: Site) -> None:
        self._sniffer_ids = site.sniffer_ids
        self._reading_counts = np.zeros(len(site.sniffers), np.int64)
        self._disjoint_pairs = _find_neighbour_pairs(site)

    def add_readings(self, readings: ReadingArray) -> None:
        """Add a time range of the recording. Devices are compared only within one call."""
        if not self._disjoint_pairs:
            return
        sniffers, devices = readings["sniffer"].copy(), readings["device"]
        counts = np.bincount(sniffers[sniffers >= 0], minlength=len(self._reading_counts))
        self._reading_counts += counts
        self._disjoint_pairs = [
            (first, second)
            for first, second in self._disjoint_pairs
            if not (counts[first] and counts[second])
            or not np.isin(devices[sniffers == first], devices[sniffers == second]).any()
        ]

    def list_warnings(self) -> list[str]:
        pairs = [
            f"{self._sniffer_ids[first]!r} and {self._sniffer_ids[second]!r}"
            for first, second in self._disjoint_pairs
            if self._reading_counts[[first, second]].min() >= MIN_COMPARED_READINGS
        ]
        if not pairs:
            return []
        return [
            f"Neighbouring sniffers share no device: {'; '.join(pairs[:5])}. Check that they used"
            " one channel and one hashing key. Convert all captures in one `probetrack-sniffer"
            " read`, or give them directly to this command."
        ]


def _find_neighbour_pairs(site: Site) -> list[tuple[int, int]]:
    """Return the pairs of sniffer indexes, in ascending order."""
    points_m = np.array([(sniffer.x, sniffer.y) for sniffer in site.sniffers], float).reshape(-1, 2)
    floors = np.array([str(sniffer.floor) for sniffer in site.sniffers])
    pairs = set()
    for index, point_m in enumerate(points_m):
        distances_m = np.hypot(*(points_m - point_m).T)  # NaN for a sniffer with no position
        distances_m[floors != floors[index]] = distances_m[index] = np.nan
        for other in np.argsort(distances_m)[:NEIGHBOUR_COUNT].tolist():
            if distances_m[other] <= MAX_NEIGHBOUR_DISTANCE_M:
                pairs.add((min(index, other), max(index, other)))
    return sorted(pairs)
