"""Group readings into scans. A scan is one detection opportunity for every sniffer."""

from typing import NamedTuple

import numpy as np

from probetrack.common.records import Bools, Floats, Ints, ReadingArray
from probetrack.radio.bands import get_band_index
from probetrack.radio.building import Points
from probetrack.radio.survey import Survey
from probetrack.track.bursts import BURST_GAP_S, MAX_BURST_S

# Survey readings that are further apart than this belong to different scans.
MAX_STEP_M = 3.0


class Scans(NamedTuple):
    """T scans ordered by device and time, and N rows: one for each sniffer that detected a scan."""

    time: Floats  # (T,)
    device: Ints  # (T,) numbered from 0
    scan: Ints  # (N,) index of the row's scan, ascending
    sniffer: Ints  # (N,)
    dbm: Floats  # (N,) mean RSSI
    band: Ints  # (N,)

    def select_scans(self, scan_mask: Bools) -> Scans:
        row_mask = scan_mask[self.scan]
        scan = (np.cumsum(scan_mask) - 1)[self.scan[row_mask]]
        device = np.unique(self.device[scan_mask], return_inverse=True)[1]
        return Scans(
            self.time[scan_mask],
            device,
            scan,
            self.sniffer[row_mask],
            self.dbm[row_mask],
            self.band[row_mask],
        )

    def to_rssi_matrix(self, sniffer_count: int) -> Floats:
        """Return the RSSI in dBm as (T, S), with NaN for a missed detection."""
        dbm = np.full((len(self.time), sniffer_count), np.nan, np.float32)
        dbm[self.scan, self.sniffer] = self.dbm
        return dbm


def group_into_scans(readings: ReadingArray) -> Scans:
    readings = readings[np.lexsort((readings["time"], readings["device"]))]
    return _group_readings(readings, np.zeros(len(readings), np.bool_))[0]


def group_survey_into_scans(survey: Survey) -> tuple[Scans, Points]:
    """Return the scans, and the mean position of each."""
    readings = survey.readings
    order = np.lexsort((survey.y_m, survey.x_m, readings["time"], readings["device"]))
    x_m, y_m, floor = survey.x_m[order], survey.y_m[order], survey.floor[order]
    is_jump = (np.hypot(np.diff(x_m), np.diff(y_m)) > MAX_STEP_M) | (np.diff(floor) != 0)
    scans, scan_of_reading = _group_readings(readings[order], np.append(True, is_jump))
    floors = compute_group_means(scan_of_reading, floor).round().astype(np.int64)
    return scans, Points(
        compute_group_means(scan_of_reading, x_m), compute_group_means(scan_of_reading, y_m), floors
    )


def compute_group_means(group: Ints, values: Floats | Ints) -> Floats:
    """Return the mean of `values` for each index in `group`, which must skip no index."""
    return np.bincount(group, values) / np.bincount(group)


def _group_readings(readings: ReadingArray, forced_starts: Bools) -> tuple[Scans, Ints]:
    """Return the scans and each reading's scan index. `readings` are sorted by device and time."""
    time, sniffer = readings["time"], readings["sniffer"].astype(np.int64)
    device = np.unique(readings["device"], return_inverse=True)[1]
    gap_s = np.diff(time, prepend=-np.inf)
    gap_s[forced_starts | (np.diff(device, prepend=-1) != 0)] = np.inf
    starts_run = gap_s >= BURST_GAP_S
    run_start_time = time[starts_run][np.cumsum(starts_run) - 1]
    window = (time - run_start_time) // MAX_BURST_S
    starts_burst = starts_run | (np.diff(window, prepend=0) != 0)
    scan_of_reading = _merge_bursts(np.cumsum(starts_burst) - 1, gap_s[starts_burst], sniffer)
    first = np.flatnonzero(np.diff(scan_of_reading, prepend=-1))
    _, first_reading, row_of_reading = np.unique(
        scan_of_reading << 16 | sniffer, return_index=True, return_inverse=True
    )
    dbm = compute_group_means(row_of_reading, readings["rssi"])
    band = get_band_index(readings["frequency"][first_reading])
    return Scans(
        time[first],
        device[first],
        scan_of_reading[first_reading],
        sniffer[first_reading],
        dbm,
        band,
    ), scan_of_reading


def _merge_bursts(burst_of_reading: Ints, gap_s: Floats, sniffer: Ints) -> Ints:
    """Return each reading's scan index. `gap_s` is the time before each burst.

    A burst joins the preceding scan if the gap is under MAX_BURST_S and they share no sniffer.
    """
    order = np.argsort(sniffer, kind="stable")
    is_repeat = (np.diff(sniffer[order]) == 0) & (np.diff(burst_of_reading[order]) != 0)
    # For each burst, the latest earlier burst with which it shares a sniffer.
    last_overlap = np.full(len(gap_s), -1)
    np.maximum.at(
        last_overlap,
        burst_of_reading[order][1:][is_repeat],
        burst_of_reading[order][:-1][is_repeat],
    )
    starts_scan, scan_first_burst = np.zeros(len(gap_s), np.bool_), 0
    for burst, (gap, overlap) in enumerate(zip(gap_s.tolist(), last_overlap.tolist(), strict=True)):
        if gap >= MAX_BURST_S or overlap >= scan_first_burst:
            starts_scan[burst], scan_first_burst = True, burst
    scan_of_reading: Ints = (np.cumsum(starts_scan) - 1)[burst_of_reading]
    return scan_of_reading
