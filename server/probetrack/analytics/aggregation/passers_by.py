"""Estimate the number of passers-by from the scans that were located outside.

Many of those scans are from neighbours, or from weak phones just inside a wall. Such phones stay,
so their signature recurs nearby minutes before or after, whereas a passer-by's scan is isolated
except by coincidence. A method-of-moments estimator corrects for coincidences and for visitors'
isolated scans, with both rates measured on the site's own scans: see `_compute_scan_weight`.
"""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from probetrack.analytics.aggregation.presence import (
    FEATURE_COLUMNS,
    PASSERS_BY,
    SCAN_INTERVAL_S,
    SCANS,
    PresenceFeatures,
)
from probetrack.analytics.parameters import OCCUPANCY_PARAMETERS
from probetrack.common.jit import kernel
from probetrack.common.records import (
    NO_SIGNATURE,
    POSITION,
    BurstArray,
    CheckpointArrays,
    Floats,
    Ints,
    PositionArray,
    from_stored_fields,
    to_stored_fields,
)
from probetrack.site.plan import Site

# Assumed: a passer-by walks along one of the building's four sides, this far from it.
_WALKING_SPEED_M_S, _STREET_OFFSET_M = 1.35, 5.0
# The minimum radius of a scan's neighbourhood, the time in which a walker leaves it, and the time
# within which most phones scan again.
_MIN_RADIUS_M, _TRANSIT_TIME_S, _RECURRENCE_WINDOW_S = 6.0, 15.0, 180.0
# Bursts close up to this long after their time.
_MAX_CLOSE_DELAY_S = 2.0
# Limits on memory and CPU time in a crowd: the bursts compared on each side of a scan, and the
# minimum interval between isolation tests, outside and inside.
_MAX_COMPARISONS, _OUTSIDE_GAP_S, _INSIDE_GAP_S = 20_000, 0.5, 5.0
# A pseudo-count of isolated scans, which smooths the estimate of the isolation probability.
_ISOLATION_PSEUDO_COUNT = 10.0
# Below this isolation probability the test has little power, so its effect is reduced.
_MIN_ISOLATION_PROBABILITY = 0.05
# The isolation rate of visitors' scans relative to passers-by: its prior and maximum, the length of
# its moving average in scans, and the prior's weight in scans.
_PRIOR_ISOLATION_RATE = 0.25
_MAX_ISOLATION_RATE = 0.5
_AVERAGING_SCANS = 500
_PRIOR_SCANS = 10.0
# A scan's weight can be negative. Up to this total is carried and subtracted from later scans.
_MAX_NEGATIVE_CARRY = 40.0

_BUFFERED_BURST = np.dtype(
    [
        ("time", "<f8"),
        ("x", "<f4"),
        ("y", "<f4"),
        ("z", "<f4"),
        ("accuracy", "<f4"),
        ("scans", "<f4"),
        ("signature", "<u4"),
        ("outside", "?"),
        ("processed", "?"),
    ],
    align=True,
)
_STATE = np.dtype(
    [
        ("inside_time", "<f8"),  # of the last isolation test
        ("outside_time", "<f8"),
        ("scan_weight", "<f8"),  # of the last tested outside scan, in passer-by scans
        ("negative_carry", "<f8"),
        ("isolated_count", "<f8"),  # a decaying count of isolated inside scans
        ("expected_isolated_count", "<f8"),  # its expected value if all were from passers-by
    ]
)
type _BufferedBurstArray = NDArray[Any]
type _StateArray = NDArray[Any]
# The checkpoint's name for each field that has another name in the code.
_STORED_BURST_FIELDS = {"processed": "judged"}
_STORED_STATE_FIELDS = {
    "scan_weight": "worth",
    "negative_carry": "owed",
    "isolated_count": "alone",
    "expected_isolated_count": "chance",
}
# Bit flags: where a signature's bursts near a scan were located.
_ANYWHERE, _INSIDE = 1, 2


def compute_passing_time_s(site: Site) -> float:
    """Return the time for which a passer-by is in range of the sniffers."""
    corners = [point for floor in site.floors for ring in floor.outline for point in ring]
    street_m = shapely.MultiPoint(corners).convex_hull.buffer(_STREET_OFFSET_M).length
    return float(street_m / 4 / _WALKING_SPEED_M_S)


class PasserByEstimator:
    def __init__(self, site: Site) -> None:
        scans_per_pass = compute_passing_time_s(site) / SCAN_INTERVAL_S
        people_per_phone = OCCUPANCY_PARAMETERS.people_per_phone
        # Most passers-by make no scan in range. A fixed address counts once however often it
        # scans, so it is divided by the Poisson probability of at least one scan.
        self._people_per_scan = people_per_phone / scans_per_pass
        self._people_per_address = people_per_phone / -np.expm1(-scans_per_pass)
        self._elevations_m = np.array([floor.elevation_m for floor in site.floors])
        self._bursts, self._state = np.zeros(0, _BUFFERED_BURST), np.zeros(1, _STATE)

    def estimate_passers_by(
        self, features: PresenceFeatures, bursts: BurstArray, watermark: float
    ) -> PresenceFeatures:
        """Convert the PASSERS_BY feature from scans and addresses to people.

        `bursts` correspond to the first rows of `features`. Counts from scans are delayed by
        _RECURRENCE_WINDOW_S, and are appended as extra rows.
        """
        values, rows = features.values.copy(), np.flatnonzero(bursts["randomized"])
        new_bursts = np.zeros(len(rows), _BUFFERED_BURST)
        for name in "time", "x", "y", "accuracy", "outside":
            new_bursts[name] = features.positions[name][rows]
        new_bursts["z"] = self._elevations_m[features.positions["floor"][rows]]
        new_bursts["signature"] = bursts["signature"][rows]
        new_bursts["scans"] = values[rows, SCANS] + values[rows, PASSERS_BY]
        values[rows, PASSERS_BY] = 0
        values[:, PASSERS_BY] *= self._people_per_address
        positions, deferred_values = self._process_buffer(new_bursts, watermark)
        return features._replace(values=values).append_rows(positions, deferred_values)

    def _process_buffer(
        self, new_bursts: _BufferedBurstArray, watermark: float
    ) -> tuple[PositionArray, Floats]:
        bursts = np.concatenate([self._bursts, new_bursts], dtype=_BUFFERED_BURST)
        signatures = np.unique(bursts["signature"], return_inverse=True)[1]
        scans = np.zeros(len(bursts))
        cutoff_time = watermark - _RECURRENCE_WINDOW_S - _MAX_CLOSE_DELAY_S
        processed_count = _classify_bursts(bursts, signatures, cutoff_time, self._state, scans)
        retained = bursts[max(processed_count - _MAX_COMPARISONS, 0) :]
        self._bursts = retained.compress(
            retained["time"] > cutoff_time - _RECURRENCE_WINDOW_S - _MAX_CLOSE_DELAY_S
        )
        rows = np.flatnonzero(scans)
        positions, values = (
            np.zeros(len(rows), POSITION),
            np.zeros((len(rows), len(FEATURE_COLUMNS))),
        )
        positions["time"], positions["outside"] = bursts["time"][rows], True
        values[:, PASSERS_BY] = scans[rows] * self._people_per_scan
        return positions, values

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {
            "street": to_stored_fields(self._bursts, _STORED_BURST_FIELDS),
            "street_tally": to_stored_fields(self._state, _STORED_STATE_FIELDS),
        }

    def restore_checkpoint(self, saved: CheckpointArrays) -> None:
        if "street" in saved:  # Absent from earlier releases' checkpoints.
            bursts = from_stored_fields(saved["street"], _STORED_BURST_FIELDS)
            state = from_stored_fields(saved["street_tally"], _STORED_STATE_FIELDS)
            self._bursts, self._state = (
                bursts.astype(_BUFFERED_BURST),
                state.astype(_STATE).astype(_STATE),
            )


@kernel
def _classify_bursts(
    bursts: _BufferedBurstArray,
    signatures: Ints,
    cutoff_time: float,
    states: _StateArray,
    scans: Floats,
) -> int:
    """Fill `scans` with each burst's passer-by scans, and return the number of bursts processed."""
    state, neighbor_flags = states[0], np.zeros(len(bursts), np.uint8)
    for i in range(len(bursts)):
        burst = bursts[i]
        if burst["processed"]:
            continue
        if burst["time"] > cutoff_time and i >= len(bursts) - _MAX_COMPARISONS:
            return i
        burst["processed"] = True
        if burst["signature"] == NO_SIGNATURE or burst["scans"] == 0:
            scans[i] = burst["scans"] * burst["outside"]
        elif burst["outside"]:
            if abs(burst["time"] - state["outside_time"]) >= _OUTSIDE_GAP_S:
                state["outside_time"] = burst["time"]
                state["scan_weight"] = _compute_scan_weight(
                    state, *_test_isolation(bursts, signatures, i, neighbor_flags)
                )
            balance = state["scan_weight"] * burst["scans"] - state["negative_carry"]
            scans[i] = max(balance, 0.0)
            state["negative_carry"] = min(max(-balance, 0.0), _MAX_NEGATIVE_CARRY)
        elif abs(burst["time"] - state["inside_time"]) >= _INSIDE_GAP_S:
            isolated, probability, _, _ = _test_isolation(bursts, signatures, i, neighbor_flags)
            state["inside_time"] = burst["time"]
            state["isolated_count"] += isolated - state["isolated_count"] / _AVERAGING_SCANS
            state["expected_isolated_count"] += (
                probability - state["expected_isolated_count"] / _AVERAGING_SCANS
            )
    return len(bursts)


@kernel
def _compute_scan_weight(
    state: _StateArray,
    isolated: float,
    probability: float,
    inside_isolated: float,
    inside_probability: float,
) -> float:
    """Return a weight with mean 1 for a passer-by's scan, and 0 for a visitor's or neighbour's.

        weight = 1 - recurrence - inside_recurrence * isolation_rate / (1 - isolation_rate)

    Each recurrence is (probability - isolated) / probability, from `_test_isolation`.
    """
    observed_count = state["isolated_count"] + _PRIOR_ISOLATION_RATE * _PRIOR_SCANS
    expected_count = state["expected_isolated_count"] + _PRIOR_SCANS
    isolation_rate = min(observed_count / expected_count, _MAX_ISOLATION_RATE)
    # Visitors' scans that recur inside offset those of their scans that are isolated.
    inside_divisor = max(inside_probability, _MIN_ISOLATION_PROBABILITY)
    inside_recurrence = (inside_probability - inside_isolated) / inside_divisor
    recurrence = (probability - isolated) / max(probability, _MIN_ISOLATION_PROBABILITY)
    return float(1 - recurrence - inside_recurrence * isolation_rate / (1 - isolation_rate))


@kernel
def _test_isolation(
    bursts: _BufferedBurstArray, signatures: Ints, i: int, neighbor_flags: Ints
) -> tuple[float, float, float, float]:
    """Return whether scan `i` is isolated (0 or 1), and the probability of that for a passer-by.

    The third and fourth values are the same, counting only neighbours that were located inside. A
    probability is the fraction of distant scans that would be isolated at this position.
    `neighbor_flags` is a workspace, which is all zero on entry and on return.
    """
    scan, first, last = bursts[i], i, i + 1
    while (
        first > max(i - _MAX_COMPARISONS, 0)
        and scan["time"] - bursts[first - 1]["time"] < _RECURRENCE_WINDOW_S
    ):
        first -= 1
    end = min(i + _MAX_COMPARISONS, len(bursts))
    while last < end and bursts[last]["time"] - scan["time"] < _RECURRENCE_WINDOW_S:
        last += 1
    for j in range(first, last):
        if _is_near(scan, bursts[j]) and abs(bursts[j]["time"] - scan["time"]) > _TRANSIT_TIME_S:
            neighbor_flags[signatures[j]] |= (
                _ANYWHERE if bursts[j]["outside"] else _ANYWHERE | _INSIDE
            )
    distant_count = isolated_count = inside_isolated_count = _ISOLATION_PSEUDO_COUNT
    for j in range(first, last):
        if not _is_near(scan, bursts[j]) and bursts[j]["signature"] != NO_SIGNATURE:
            distant_count += bursts[j]["scans"]
            isolated_count += bursts[j]["scans"] * (neighbor_flags[signatures[j]] == 0)
            inside_isolated_count += bursts[j]["scans"] * (
                neighbor_flags[signatures[j]] & _INSIDE == 0
            )
    own_flags = neighbor_flags[signatures[i]]
    for j in range(first, last):
        neighbor_flags[signatures[j]] = 0
    return (
        1.0 * (own_flags == 0),
        isolated_count / distant_count,
        1.0 * (own_flags & _INSIDE == 0),
        inside_isolated_count / distant_count,
    )


@kernel
def _is_near(scan: _BufferedBurstArray, other: _BufferedBurstArray) -> bool:
    distance_m2 = (scan["x"] - other["x"]) ** 2 + (scan["y"] - other["y"]) ** 2
    radius_m: float = max(np.float64(scan["accuracy"]), _MIN_RADIUS_M)
    # A weak scan from an adjacent floor is often located outside.
    return bool(abs(scan["z"] - other["z"]) < _MIN_RADIUS_M and distance_m2 < radius_m**2)
