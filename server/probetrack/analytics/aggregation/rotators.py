"""Detect address rotators: devices that use a new random address every few seconds or faster.

Each new address counts as a phone's scan, so one rotator would count as a crowd. A crowd of one
phone model can have the same rate at one position, but its scans are a Poisson process, whereas a
rotator's are periodic. A likelihood ratio test separates the two. A detected rotator then claims
one burst per period, which leaves the scans of the phones around it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.analytics.periods import WINDOW_S
from probetrack.common.jit import kernel
from probetrack.common.records import POSITION, CheckpointArrays, Floats, Ints, PositionArray

MAX_ROTATORS = 64
_MIN_PERIOD_S, _MAX_PERIOD_S = 0.1, 12.0
# A slot is one period. A burst hits it if its time is within this fraction of the period.
_PHASE_TOLERANCE = 0.2
# Limits of one test: the periods tried, and the slots, time and bursts that it looks back over.
_CANDIDATE_COUNT, _MAX_SLOTS, _LOOK_BACK_S, _MAX_BURSTS = 6, 64, 240.0, 20_000
# The minimum time between two tests of one signature.
_TEST_INTERVAL_S = 2.0
# A lone rotator reaches this in 15 slots. For a Poisson process, one test in 10**7 does.
_MIN_LOG_LIKELIHOOD_RATIO = 16.0
# The fraction of slots that must be hit to detect a rotator, and for it to go on claiming bursts.
_MIN_DETECTION_HIT_RATE, _MIN_LOCKED_HIT_RATE = 0.7, 0.5
_AVERAGING_SLOTS = 16
# In units of `accuracy`: the distance of a hit, and of a burst that is assigned to a missed slot.
_HIT_RADIUS, _OUTLIER_RADIUS = 1.5, 5.0

_BURST = np.dtype(
    [
        ("device", "<i8"),
        ("time", "<f8"),
        ("test_time", "<f8"),  # of the latest test of its signature
        ("x", "<f8"),
        ("y", "<f8"),
        ("scans", "<f8"),
        ("accuracy", "<f4"),
        ("signature", "<u4"),
        ("floor", "<i2"),
        ("outside", "?"),
        ("claimed", "?"),
    ],
    align=True,
)
_ROTATOR = np.dtype(
    [
        ("device", "<i8"),  # of the burst at which it was detected
        ("first_time", "<f8"),
        ("time", "<f8"),  # of its latest hit
        ("period_s", "<f8"),
        ("hit_rate", "<f8"),  # this, x, y and accuracy are moving averages
        ("x", "<f8"),
        ("y", "<f8"),
        ("accuracy", "<f4"),
        ("signature", "<u4"),
    ],
    align=True,
)
# A rotator's claim on a burst, and the presence time that the burst adds. All zero if it has none.
_CLAIM = np.dtype([("device", "<i8"), ("first_time", "<f8"), ("seconds", "<f8")])
# All that determines a position's zone probabilities, which a retraction must reproduce.
_POSITION_FIELDS = ("device", "time", "x", "y", "accuracy", "floor", "outside")
type _BurstArray = NDArray[Any]
type _RotatorArray = NDArray[Any]
type _ClaimArray = NDArray[Any]


class RotatorBursts(NamedTuple):
    claims: _ClaimArray  # one row per input position
    # Bursts inside the site, from this call or an earlier one, whose scans must be subtracted.
    retracted_positions: PositionArray
    retracted_scans: Floats


class RotatorDetector:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._bursts, self._rotators = np.zeros(0, _BURST), np.zeros(0, _ROTATOR)

    def claim_bursts(
        self, positions: PositionArray, signatures: Ints, scans: Floats
    ) -> RotatorBursts:
        """Process the first bursts of randomised addresses, each of which counts as `scans`."""
        new_bursts = np.zeros(len(positions), _BURST)
        for name in _POSITION_FIELDS:
            new_bursts[name] = positions[name]
        new_bursts["signature"], new_bursts["scans"] = signatures, scans
        bursts = np.concatenate([self._bursts, new_bursts], dtype=_BURST)
        rotators = np.zeros(MAX_ROTATORS, _ROTATOR)
        rotators[: len(self._rotators)] = self._rotators
        claims, retracted_scans = np.zeros(len(positions), _CLAIM), np.zeros(len(bursts))
        _claim_bursts(bursts, rotators, self._timeout_s, claims, retracted_scans)
        self._bursts, self._rotators = bursts[-_MAX_BURSTS:], rotators[rotators["time"] > 0]
        rows = np.flatnonzero(retracted_scans * ~bursts["outside"])
        retracted_positions = np.zeros(len(rows), POSITION)
        for name in _POSITION_FIELDS:
            retracted_positions[name] = bursts[name][rows]
        return RotatorBursts(claims, retracted_positions, retracted_scans[rows])

    def expire_state(self, watermark: float) -> None:
        # Bursts close up to a second out of time order.
        self._bursts = self._bursts.compress(self._bursts["time"] > watermark - _LOOK_BACK_S - 2)
        self._rotators = self._rotators[self._rotators["time"] > watermark - self._timeout_s - 2]

    def erase_devices(self, devices: Ints) -> None:
        self._bursts = self._bursts[~np.isin(self._bursts["device"], devices)]
        self._rotators = self._rotators[~np.isin(self._rotators["device"], devices)]

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {"rotator_bursts": self._bursts, "rotators": self._rotators}

    def restore_checkpoint(self, saved: CheckpointArrays, floor_index_map: Ints) -> None:
        if "rotators" in saved:  # Absent from earlier releases' checkpoints.
            self._bursts = saved["rotator_bursts"].astype(_BURST)
            self._bursts["floor"] = floor_index_map[self._bursts["floor"]].clip(0)
            self._rotators = saved["rotators"].astype(_ROTATOR)


@kernel
def _claim_bursts(
    bursts: _BurstArray,
    rotators: _RotatorArray,
    timeout_s: float,
    claims: _ClaimArray,
    retracted_scans: Floats,
) -> None:
    """Process the last len(`claims`) of `bursts`. Fill `claims` and `retracted_scans`."""
    first_new = len(bursts) - len(claims)
    previous_indexes, latest_index_by_signature = np.full(len(bursts), -1), {np.int64(0): -1}
    for i in range(len(bursts)):
        burst, signature = bursts[i], np.int64(bursts[i]["signature"])
        if signature in latest_index_by_signature:
            previous_indexes[i] = latest_index_by_signature[signature]
        latest_index_by_signature[signature] = i
        if i < first_new:
            continue
        time = burst["time"]
        if _is_in_history(bursts, i, previous_indexes[i]):
            burst["test_time"] = bursts[previous_indexes[i]]["test_time"]
        row = _find_locked_rotator(rotators, burst)
        if row >= 0:
            since = rotators[row]["time"]
            slot_count = _update_rotator(rotators[row], burst)
            seconds, missed_count = time - since, slot_count - 1
        elif burst["scans"] > 0 and time - burst["test_time"] >= _TEST_INTERVAL_S:
            burst["test_time"] = time
            period_s, missed_count = _detect_period(_list_lags_s(bursts, previous_indexes, i))
            if missed_count == 0:
                continue
            row = _assign_rotator(rotators, burst, timeout_s)
            if row < 0:
                continue
            since = time - (missed_count + 1) * period_s
            seconds = time - max(rotators[row]["time"], since)
            rotators[row]["time"], rotators[row]["period_s"] = time, period_s
            rotators[row]["hit_rate"] = 1.0
        else:
            continue
        rotator, claim = rotators[row], claims[i - first_new]
        burst["claimed"] = True
        claim["device"], claim["first_time"] = rotator["device"], rotator["first_time"]
        claim["seconds"] = min(seconds, WINDOW_S)
        for _ in range(missed_count):
            j = _find_nearest_scan(bursts, previous_indexes, i, rotator, since)
            if j < 0:
                break
            bursts[j]["claimed"], retracted_scans[j] = True, bursts[j]["scans"]


@kernel
def _is_in_history(bursts: _BurstArray, i: int, j: int) -> bool:
    """Return whether burst `i` may use the earlier burst `j`, which is -1 for none."""
    return j >= max(i - _MAX_BURSTS, 0) and bursts[i]["time"] - bursts[j]["time"] < _LOOK_BACK_S


@kernel
def _compute_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the distance between two bursts or rotators, in units of the larger `accuracy`."""
    distance_m = np.sqrt((first["x"] - second["x"]) ** 2 + (first["y"] - second["y"]) ** 2)
    return float(distance_m / max(first["accuracy"], second["accuracy"], 1e-3))


@kernel
def _find_locked_rotator(rotators: _RotatorArray, burst: _BurstArray) -> int:
    """Return the row of the rotator whose slot `burst` hits, or -1."""
    for row in range(len(rotators)):
        rotator = rotators[row]
        if rotator["time"] == 0 or rotator["signature"] != burst["signature"]:
            continue
        slots = (burst["time"] - rotator["time"]) / rotator["period_s"]
        if (
            round(slots) >= 1
            and abs(slots - round(slots)) <= _PHASE_TOLERANCE
            and rotator["hit_rate"] * (1 - 1 / _AVERAGING_SLOTS) ** slots >= _MIN_LOCKED_HIT_RATE
            and _compute_distance(rotator, burst) <= _HIT_RADIUS
        ):
            return row
    return -1


@kernel
def _update_rotator(rotator: _RotatorArray, burst: _BurstArray) -> int:
    """Add a hit, and return the number of slots since the previous one."""
    gap_s, gain = burst["time"] - rotator["time"], 1 / _AVERAGING_SLOTS
    slot_count: int = round(gap_s / rotator["period_s"])
    rotator["time"] = burst["time"]
    rotator["hit_rate"] = rotator["hit_rate"] * (1 - gain) ** slot_count + gain
    rotator["period_s"] += gain * (gap_s / slot_count - rotator["period_s"])
    rotator["x"] += gain * (burst["x"] - rotator["x"])
    rotator["y"] += gain * (burst["y"] - rotator["y"])
    rotator["accuracy"] += gain * (burst["accuracy"] - rotator["accuracy"])
    return slot_count


@kernel
def _assign_rotator(rotators: _RotatorArray, burst: _BurstArray, timeout_s: float) -> int:
    """Return the row of a rotator that has lost its lock near `burst`, or of a new one, or -1."""
    free_row = -1
    for row in range(len(rotators)):
        rotator = rotators[row]
        idle_s = burst["time"] - rotator["time"]
        if rotator["time"] == 0 or idle_s > timeout_s:
            free_row = row if free_row < 0 else free_row
        elif (
            idle_s > 2 * rotator["period_s"]
            and rotator["signature"] == burst["signature"]
            and _compute_distance(rotator, burst) <= _HIT_RADIUS
        ):
            return row
    if free_row >= 0:
        rotator = rotators[free_row]
        rotator["device"], rotator["signature"] = burst["device"], burst["signature"]
        rotator["first_time"], rotator["time"] = burst["time"], 0.0
        rotator["x"], rotator["y"], rotator["accuracy"] = burst["x"], burst["y"], burst["accuracy"]
    return free_row


@kernel
def _list_lags_s(bursts: _BurstArray, previous_indexes: Ints, i: int) -> Floats:
    """Return the sorted ages of the unclaimed bursts with the signature of burst `i`, near it."""
    lags_s, j = [], previous_indexes[i]
    while _is_in_history(bursts, i, j):
        lag_s = bursts[i]["time"] - bursts[j]["time"]
        is_near = _compute_distance(bursts[i], bursts[j]) <= _HIT_RADIUS
        if lag_s > 0 and is_near and not bursts[j]["claimed"]:
            lags_s.append(lag_s)
        j = previous_indexes[j]
    return np.sort(np.array(lags_s))


@kernel
def _detect_period(lags_s: Floats) -> tuple[float, int]:
    """Return the most likely period and the slots that it spans, or (0, 0) if none is detected."""
    best_ratio, best_period_s, best_slot_count = _MIN_LOG_LIKELIHOOD_RATIO, 0.0, 0
    first = np.searchsorted(lags_s, _MIN_PERIOD_S)
    for candidate_s in lags_s[first : first + _CANDIDATE_COUNT]:
        if candidate_s > _MAX_PERIOD_S:
            break
        period_s, hit_count, j = candidate_s, 0, 0
        for slot in range(1, _MAX_SLOTS + 1):
            # Each hit updates the period, so this extrapolates from the latest hit.
            expected_s = slot * period_s
            while j + 1 < len(lags_s) and lags_s[j] + lags_s[j + 1] < 2 * expected_s:
                j += 1
            if abs(lags_s[j] - expected_s) > _PHASE_TOLERANCE * period_s:
                continue
            period_s, hit_count = lags_s[j] / slot, hit_count + 1
            # The probability of a hit, if all j + 1 bursts so far were from a Poisson process.
            chance = -np.expm1(-2 * _PHASE_TOLERANCE * (j + 1) / slot)
            hit_rate = hit_count / slot
            if hit_rate < max(_MIN_DETECTION_HIT_RATE, chance):
                continue
            ratio = hit_count * np.log(hit_rate / chance)
            if hit_count < slot:
                ratio += (slot - hit_count) * np.log((1 - hit_rate) / (1 - chance))
            if ratio > best_ratio:
                best_ratio, best_period_s, best_slot_count = ratio, period_s, slot
    return best_period_s, best_slot_count


@kernel
def _find_nearest_scan(
    bursts: _BurstArray, previous_indexes: Ints, i: int, rotator: _RotatorArray, since: float
) -> int:
    """Return the unclaimed scan nearest to `rotator` in the slots from `since` to `i`, or -1."""
    nearest, min_distance, j = -1, _OUTLIER_RADIUS, previous_indexes[i]
    while _is_in_history(bursts, i, j) and bursts[j]["time"] > since + rotator["period_s"] / 2:
        distance = _compute_distance(rotator, bursts[j])
        if distance < min_distance and bursts[j]["scans"] > 0 and not bursts[j]["claimed"]:
            nearest, min_distance = j, distance
        j = previous_indexes[j]
    return nearest
