"""Adapt a single-burst Locator to the Tracker interface."""

import numpy as np

from probetrack.common.jit import kernel
from probetrack.common.records import (
    MEASUREMENT,
    Bools,
    BurstArray,
    Bursts,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.likelihood import (
    MAX_SCAN_MEASUREMENTS,
    SCAN_FIELDS,
    ScanStateArray,
    copy_scan_measurements,
    update_scan,
)
from probetrack.locate.locator import Locator
from probetrack.track.tracker import AssignedBursts


class LocatorTrackerAdapter:
    """Locates each burst together with the earlier bursts of its scan.

    One burst may have only one or two measurements; locating bursts alone gave 50% larger errors.
    """

    state_dtype = np.dtype(SCAN_FIELDS, align=True)

    def __init__(self, locator: Locator) -> None:
        self._locator = locator

    def update(
        self, states: ScanStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        burst_rows, measurements = assigned.bursts.rows.copy(), assigned.bursts.measurements
        scan_measurements = np.zeros(
            len(measurements) + MAX_SCAN_MEASUREMENTS * len(burst_rows), MEASUREMENT
        )
        _merge_scan_measurements(
            states,
            burst_rows,
            measurements,
            assigned.state_indexes,
            assigned.is_new_track,
            scan_measurements,
        )
        self._locator.locate(Bursts(burst_rows, scan_measurements), assigned.online_mask, positions)


@kernel
def _merge_scan_measurements(
    states: ScanStateArray,
    bursts: BurstArray,
    measurements: MeasurementArray,
    slots: Ints,
    is_new_track: Bools,
    scan_measurements: MeasurementArray,
) -> None:
    """Fill `scan_measurements` with each burst's scan so far, and point `bursts` at those rows."""
    offset = 0
    for i in range(len(bursts)):
        burst, state = bursts[i], states[slots[i]]
        burst_measurements = measurements[burst["first"] : burst["first"] + burst["count"]]
        scan = update_scan(state, is_new_track[i], burst["time"], burst_measurements, 0.0)
        previous_count = min(scan.previous_measurement_count, MAX_SCAN_MEASUREMENTS)
        burst["first"], burst["count"] = offset, previous_count + len(burst_measurements)
        copy_scan_measurements(state, scan_measurements[offset : offset + previous_count])
        for j in range(len(burst_measurements)):
            scan_measurements[offset + previous_count + j] = burst_measurements[j]
        offset += burst["count"]
