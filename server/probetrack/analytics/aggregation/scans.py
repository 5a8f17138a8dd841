"""Deduplicate bursts into scans, because a phone may use several addresses in one scan.

A burst has weight 0 if one with the same signature precedes it nearby within _SLOT_S. In a crowd
that also happens by coincidence, with probability p. Earlier control slots, which cannot contain
the same scan, estimate this (the delayed-coincidence method): each remaining burst has weight 1 +
the run of occupied control slots, whose mean is about 1 / (1 - p).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import kernel
from probetrack.common.records import NO_SIGNATURE, Floats, Ints, PositionArray

_SLOT_S = 0.6
# The number of control slots, and their spacing in slots, which exceeds the length of a scan.
_CONTROL_SLOT_COUNT, _CONTROL_SLOT_STRIDE = 3, 3
_LOOK_BACK_S = _SLOT_S * (_CONTROL_SLOT_STRIDE * _CONTROL_SLOT_COUNT + 1)
_MAX_COMPARISONS = 400

SCAN = np.dtype(
    [
        ("time", "<f8"),
        ("x", "<f8"),
        ("y", "<f8"),
        ("accuracy", "<f4"),
        ("signature", "<u4"),
        ("floor", "<i2"),
    ],
    align=True,
)


type ScanArray = NDArray[Any]


def compute_scan_weights(
    recent: ScanArray, positions: PositionArray, signatures: Ints
) -> tuple[Floats, ScanArray]:
    """Return the number of scans that each new address represents, and the next `recent`."""
    if not len(positions):
        return np.zeros(0), recent
    new_scans = np.zeros(len(positions), SCAN)
    for name in "time", "x", "y", "accuracy", "floor":
        new_scans[name] = positions[name]
    new_scans["signature"] = signatures
    scans, weights = np.concatenate([recent, new_scans], dtype=SCAN), np.ones(len(new_scans))
    _fill_scan_weights(scans, np.full(len(scans), -1), weights)
    # Bursts close up to a second out of time order.
    return weights, filter_recent_scans(scans, new_scans["time"][-1] - _LOOK_BACK_S - 1)


def filter_recent_scans(scans: ScanArray, since: float) -> ScanArray:
    return scans.compress(scans["time"] > since)


@kernel
def _fill_scan_weights(scans: ScanArray, previous_indexes: Ints, weights: Floats) -> None:
    latest_index_by_key = {np.int64(NO_SIGNATURE): -1}
    recent_count = len(scans) - len(weights)
    for i in range(len(scans)):
        scan = scans[i]
        key = np.int64(scan["signature"]) | np.int64(scan["floor"]) << 32
        if scan["signature"] == NO_SIGNATURE:
            continue
        if key in latest_index_by_key:
            previous_indexes[i] = latest_index_by_key[key]
        latest_index_by_key[key] = i
        if i < recent_count:
            continue
        occupied_slots, j = 0, previous_indexes[i]  # bit k: slot k contains a nearby burst
        for _ in range(_MAX_COMPARISONS):
            if j < 0 or occupied_slots & 1 or scan["time"] - scans[j]["time"] >= _LOOK_BACK_S:
                break
            other = scans[j]
            radius_m = (scan["accuracy"] + other["accuracy"]) / 2
            if (scan["x"] - other["x"]) ** 2 + (scan["y"] - other["y"]) ** 2 <= radius_m**2:
                occupied_slots |= 1 << int(max(scan["time"] - other["time"], 0.0) / _SLOT_S)
            j = previous_indexes[j]
        # The run's mean length is p / (1 - p), which compensates for coincidental duplicates.
        run_length = 0
        while (occupied_slots >> (_CONTROL_SLOT_STRIDE * (run_length + 1))) & 1:
            run_length += 1
        weights[i - recent_count] = 0 if occupied_slots & 1 else 1 + run_length
