"""The zone membership of each visit, with hysteresis at zone boundaries.

Each (visit, zone) pair runs Page's CUSUM test on the log odds L that a position is in the zone:

    outside: cusum = max(cusum + weight * (L - _ENTER_DRIFT), 0)
    inside:  cusum = max(cusum + weight * (-L - _EXIT_DRIFT), 0)

Membership changes when `cusum` reaches the threshold. The crossing is dated to the position at
which `cusum` last rose from zero.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.analytics.zones.probabilities import ZoneMap, ZoneProbabilities
from probetrack.common.identifiers import map_id_indexes
from probetrack.common.jit import kernel
from probetrack.common.records import (
    NO_VISIT,
    CheckpointArrays,
    Ints,
    PositionArray,
    from_stored_fields,
    to_stored_fields,
)

# In log odds: the CUSUM drift for entry and for exit, and the limit on one position's evidence.
_ENTER_DRIFT, _EXIT_DRIFT, _MAX_LOG_ODDS = 0.3, 0.5, 4.0
# The threshold grows with the logarithm of the number of stationary positions, so a walking device
# changes zone at once and one that rests on a boundary changes ever more rarely.
_BASE_THRESHOLD, _THRESHOLD_GROWTH, _MIN_STATIONARY_COUNT = 0.5, 4.0, 4.0
# A displacement of this many times `accuracy`, which noise does not reach, ends a stationary
# period.
_MOVEMENT_THRESHOLD_RADII = 2.2
# Positions closer in time than this have correlated errors, and proportionally lower weights.
_DECORRELATION_TIME_S = 2.0
# Scales `accuracy`. Otherwise a zone about as large as the accuracy would never be entered.
_ACCURACY_SCALE = 0.5
_MAX_STAYS = 32
_NO_ZONE = -1

CROSSING = np.dtype(
    [
        ("time", "<f8"),
        ("since", "<f8"),  # the start of the stay; equals `time` for an entry
        ("visit", "<i8"),
        ("zone", "<i4"),  # an index into the site's zones
        ("entered", "?"),
    ],
    align=True,
)
_VISIT = np.dtype(
    [
        ("visit", "<i8"),
        ("time", "<f8"),
        ("x", "<f8"),  # the mean position of the current stationary period
        ("y", "<f8"),
        ("stationary_count", "<f8"),  # the effective number of positions in that mean
    ]
)
# The CUSUM state for a zone that a visit is in, or may be entering.
_STAY = np.dtype(
    [
        ("since", "<f8"),
        ("change_time", "<f8"),  # when `cusum` last rose from zero
        ("cusum", "<f4"),
        ("zone", "<i2"),
        ("inside", "?"),
    ],
    align=True,
)


type CrossingArray = NDArray[Any]
type _VisitArray = NDArray[Any]
type _StayArray = NDArray[Any]
# The checkpoint's name for each field that has another name in the code.
_STORED_VISIT_FIELDS = {"stationary_count": "rest"}
_STORED_STAY_FIELDS = {"change_time": "doubted", "cusum": "evidence"}


class ZoneMembershipTracker:
    def __init__(self, zones: ZoneMap) -> None:
        self._zones = zones
        self._visits = np.zeros(0, _VISIT)
        self._stays = np.zeros((0, min(2 * zones.raster.depth + 2, _MAX_STAYS)), _STAY)
        # The open visits, sorted, and each one's row (slot) in `_visits` and `_stays`.
        self._visit_ids, self._slots = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def process_positions(self, positions: PositionArray) -> CrossingArray:
        """Return the crossings that `positions` confirm. Each visit must be in time order."""
        if not len(positions) or not self._zones.ids:
            return np.zeros(0, CROSSING)
        scaled_positions = positions.copy()
        scaled_positions["accuracy"] *= _ACCURACY_SCALE
        memberships = self._zones.compute_probabilities(scaled_positions)
        slots = np.full(len(positions), -1, np.int64)
        has_visit = positions["visit"] != NO_VISIT
        slots[has_visit] = self._allocate_slots(positions["visit"][has_visit])
        # Each entry needs a probability row, and each exit an entry or an existing stay.
        crossings = np.empty(2 * len(memberships.row) + len(slots) * self._stays.shape[1], CROSSING)
        crossing_count = _detect_crossings(
            scaled_positions, memberships, slots, self._visits, self._stays, crossings
        )
        return crossings[:crossing_count].copy()

    def end_visits(self, visits: Ints) -> CrossingArray:
        """Remove `visits`, and return an exit from each of their zones at their last position."""
        indexes = np.unique(self._find_visit_indexes(visits))
        indexes = indexes[indexes >= 0]
        slots = self._slots[indexes]
        crossings = self._list_stays_in_slots(slots)
        crossings["entered"] = False
        self._visits["visit"][slots] = NO_VISIT
        self._visit_ids = np.delete(self._visit_ids, indexes)
        self._slots = np.delete(self._slots, indexes)
        return crossings

    def list_open_stays(self) -> CrossingArray:
        """Return a crossing for each open stay, with the time of the visit's latest position."""
        return self._list_stays_in_slots(self._slots)

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {
            "zone_ids": np.array(self._zones.ids, np.str_),
            "zone_visits": to_stored_fields(self._visits.take(self._slots), _STORED_VISIT_FIELDS),
            "zone_stays": to_stored_fields(
                self._stays.take(self._slots, axis=0), _STORED_STAY_FIELDS
            ),
        }

    def restore_checkpoint(self, saved: CheckpointArrays) -> None:
        """Restore a checkpoint. Stays in zones that the plan no longer has are dropped."""
        zone_index_map = map_id_indexes(saved["zone_ids"].tolist(), self._zones.ids)
        visits = from_stored_fields(saved["zone_visits"], _STORED_VISIT_FIELDS)
        saved_stays = from_stored_fields(saved["zone_stays"], _STORED_STAY_FIELDS)
        stays = np.zeros((len(visits), max(self._stays.shape[1], saved_stays.shape[1])), _STAY)
        stays["zone"] = _NO_ZONE
        stays[:, : saved_stays.shape[1]] = saved_stays
        # The index _NO_ZONE selects the appended element, and so maps to itself.
        stays["zone"] = np.append(zone_index_map, _NO_ZONE)[stays["zone"]]
        self._visits, self._stays = visits.copy(), stays
        self._visit_ids, self._slots = visits["visit"].copy(), np.arange(len(visits))

    def _list_stays_in_slots(self, slots: Ints) -> CrossingArray:
        stays = self._stays.take(slots, axis=0)
        row, column = np.nonzero(stays["inside"] & (stays["zone"] != _NO_ZONE))
        crossings = np.zeros(len(row), CROSSING)
        for name in "time", "visit":
            crossings[name] = self._visits[name][slots[row]]
        for name in "since", "zone":
            crossings[name] = stays[name][row, column]
        crossings["entered"] = True
        return crossings

    def _find_visit_indexes(self, visits: Ints) -> Ints:
        """Return the index of each of `visits` in `_visit_ids`, or -1."""
        if not len(self._visit_ids):
            return np.full(len(visits), -1)
        indexes = np.searchsorted(self._visit_ids, visits).clip(max=len(self._visit_ids) - 1)
        return np.where(self._visit_ids[indexes] == visits, indexes, -1)

    def _allocate_slots(self, visits: Ints) -> Ints:
        """Return the slot of each of `visits`, allocating one for each new visit."""
        unique_visits, inverse = np.unique(visits, return_inverse=True)
        new_visits = unique_visits[self._find_visit_indexes(unique_visits) < 0]
        if len(new_visits):
            if (shortfall := len(self._visit_ids) + len(new_visits) - len(self._visits)) > 0:
                added_count = shortfall + len(self._visits) // 2
                self._visits, self._stays = (
                    np.concatenate([table, np.zeros((added_count, *table.shape[1:]), table.dtype)])
                    for table in (self._visits, self._stays)
                )
            slots = np.flatnonzero(self._visits["visit"] == NO_VISIT)[: len(new_visits)]
            self._visits["visit"][slots], self._visits["time"][slots] = new_visits, -np.inf
            self._stays["zone"][slots] = _NO_ZONE
            indexes = np.searchsorted(self._visit_ids, new_visits)
            self._visit_ids = np.insert(self._visit_ids, indexes, new_visits)
            self._slots = np.insert(self._slots, indexes, slots)
        return self._slots[np.searchsorted(self._visit_ids, unique_visits)][inverse]


@kernel
def _compute_log_odds(probability: float) -> float:
    odds = (probability + 1e-9) / (1 + 1e-9 - probability)
    return float(min(max(np.log(odds), -_MAX_LOG_ODDS), _MAX_LOG_ODDS))


@kernel
def _detect_crossings(
    positions: PositionArray,
    memberships: ZoneProbabilities,
    slots: Ints,
    visits: _VisitArray,
    all_stays: _StayArray,
    crossings: CrossingArray,
) -> int:
    """Update `visits` and `all_stays` in place, fill `crossings`, and return the number filled."""
    crossing_count = end_pair = 0
    for i in range(len(positions)):
        first_pair = end_pair
        while end_pair < len(memberships.row) and memberships.row[end_pair] == i:
            end_pair += 1
        if slots[i] < 0:
            continue
        position, visit, stays = positions[i], visits[slots[i]], all_stays[slots[i]]
        time, is_first_position = position["time"], visit["time"] == -np.inf
        weight = min(max(time - visit["time"], 0.0) / _DECORRELATION_TIME_S, 1.0)
        moved_m = np.hypot(position["x"] - visit["x"], position["y"] - visit["y"])
        if (
            is_first_position
            or moved_m > _MOVEMENT_THRESHOLD_RADII * position["accuracy"] / _ACCURACY_SCALE
        ):
            visit["x"], visit["y"], visit["stationary_count"] = position["x"], position["y"], 0
        visit["time"], visit["stationary_count"] = time, visit["stationary_count"] + weight
        gain = weight / max(visit["stationary_count"], 1.0)
        visit["x"] += gain * (position["x"] - visit["x"])
        visit["y"] += gain * (position["y"] - visit["y"])
        relative_count = max(visit["stationary_count"] / _MIN_STATIONARY_COUNT, 1.0)
        threshold = _BASE_THRESHOLD + _THRESHOLD_GROWTH * np.log(relative_count)

        # Start a test for each zone that the position supports.
        for pair_index in range(first_pair, end_pair):
            zone, free_index = memberships.zone[pair_index], -1
            if _compute_log_odds(np.float64(memberships.probability[pair_index])) <= _ENTER_DRIFT:
                continue
            for stay_index in range(len(stays)):
                if stays[stay_index]["zone"] == zone:
                    free_index = -1
                    break
                if stays[stay_index]["zone"] == _NO_ZONE and free_index < 0:
                    free_index = stay_index
            if free_index >= 0:
                stays[free_index]["zone"] = zone
                stays[free_index]["inside"] = False
                stays[free_index]["cusum"] = 0

        for inside in True, False:  # Exits come before entries.
            for stay_index in range(len(stays)):
                stay, probability = stays[stay_index], 0.0
                if stay["zone"] == _NO_ZONE or stay["inside"] != inside:
                    continue
                for pair_index in range(first_pair, end_pair):
                    if memberships.zone[pair_index] == stay["zone"]:
                        probability = memberships.probability[pair_index]
                log_odds = _compute_log_odds(probability)
                if stay["cusum"] == 0:
                    stay["change_time"] = time
                increment = -log_odds - _EXIT_DRIFT if inside else log_odds - _ENTER_DRIFT
                stay["cusum"] = max(stay["cusum"] + weight * increment, 0.0)
                if is_first_position or stay["cusum"] >= threshold:
                    if not inside:
                        stay["since"] = stay["change_time"]
                    crossing = crossings[crossing_count]
                    crossing["time"], crossing["since"] = stay["change_time"], stay["since"]
                    crossing["visit"], crossing["zone"] = position["visit"], stay["zone"]
                    stay["inside"] = crossing["entered"] = not inside
                    stay["cusum"] = 0
                    crossing_count += 1
                if not stay["inside"] and stay["cusum"] == 0:
                    stay["zone"] = _NO_ZONE
    return crossing_count
