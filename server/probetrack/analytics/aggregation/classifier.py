"""Assign each device that keeps its address to a category, by enrolment or by behaviour.

An unenrolled device counts as a visitor until it is recognised. The `ContributionLedger` then
corrects what it has contributed so far.

An *attendance* is a device's presence within one day, including breaks. A *rest* is a part of it
during which the device does not move.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.analytics.aggregation.ledger import OWNER, OwnerArray, Reclassification
from probetrack.analytics.aggregation.presence import (
    FIXTURE_S,
    PASSERS_BY,
    SCAN_INTERVAL_S,
    SCANS,
    SIGNATURE_S,
    STAFF_S,
    STEADY_S,
    PresenceFeatures,
)
from probetrack.analytics.categories import Category, DeviceCategories
from probetrack.analytics.periods import HOUR_S
from probetrack.common.jit import kernel
from probetrack.common.records import NO_VISIT, Bools, CheckpointArrays, Floats, Ints

STAFF_AFTER_S = 5.0 * HOUR_S
# After this much presence, an attendance continues across a break of up to MAX_BREAK_S.
BREAK_ALLOWED_AFTER_S, MAX_BREAK_S = 2.0 * HOUR_S, 1.5 * HOUR_S
# Bounds the ledger. Further devices are neither recognised as staff nor corrected afterwards.
MAX_ATTENDANCES = 4_000

_ATTENDANCE = np.dtype(
    [("id", "<i8"), ("device", "<i8"), ("expires", "<f8"), ("presence_s", "<f8")], align=True
)
# A visit that belongs to an attendance. Once it has ended, it waits for the attendance's category.
_VISIT = np.dtype(
    [("visit", "<i8"), ("attendance", "<i8"), ("has_ended", "?"), ("is_discarded", "?")], align=True
)
type _AttendanceArray = NDArray[Any]


class Classification(NamedTuple):
    # Its `ended_visits` are only those of visitors. Enrolled staff and assets have NO_VISIT.
    features: PresenceFeatures
    discarded_visits: Ints  # have ended, and must not be measured
    owners: OwnerArray  # one row per row of `features`
    changes: Reclassification


class DeviceClassifier:
    def __init__(self, categories: DeviceCategories, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._enrolled = {
            category: np.array([d for d, c in categories.items() if c == category], np.int64)
            for category in Category
        }
        self._attendances, self._visits = np.zeros(0, _ATTENDANCE), np.zeros(0, _VISIT)

    def classify_devices(self, features: PresenceFeatures, watermark: float) -> Classification:
        """Return the categories' effects. `features` is modified in place."""
        positions, values = features.positions, features.values
        is_enrolled = self._apply_enrolments(features)
        rows = np.flatnonzero((values[:, STEADY_S] + values[:, FIXTURE_S] > 0) & ~is_enrolled)
        owners = np.zeros(len(positions), OWNER)
        owners["rest"][rows] = _create_ids(positions["device"][rows], features.still_since[rows])
        owners["attendance"][rows] = self._extend_attendances(features, rows)

        # The ledger may hold the pseudonym of a device that has been enrolled since.
        attendances = self._attendances
        is_visitor, is_staff, is_asset = (
            np.isin(attendances["device"], self._enrolled[category])
            for category in (Category.VISITOR, Category.STAFF, Category.ASSET)
        )
        is_staff |= (attendances["presence_s"] >= STAFF_AFTER_S) & ~is_visitor
        is_expired = attendances["expires"] <= watermark
        changes = Reclassification(
            staff_attendances=attendances["id"][is_staff],
            asset_attendances=attendances["id"][is_asset],
            asset_rests=np.unique(owners["rest"][rows][values[rows, FIXTURE_S] > 0]),
            ended_attendances=attendances["id"][is_expired],
        )
        self._attendances = attendances[~is_expired]
        self._add_visits(positions["visit"][rows], owners["attendance"][rows])
        measured, discarded = self._release_visits(
            features.ended_visits, attendances["id"][is_staff | is_asset]
        )
        return Classification(features._replace(ended_visits=measured), discarded, owners, changes)

    def _apply_enrolments(self, features: PresenceFeatures) -> Bools:
        """Override the behavioural rules for enrolled devices, and return which rows are theirs."""
        positions, values = features.positions, features.values
        is_visitor, is_staff, is_asset = (
            np.isin(positions["device"], self._enrolled[category])
            for category in (Category.VISITOR, Category.STAFF, Category.ASSET)
        )
        is_non_visitor = is_staff | is_asset
        is_enrolled: Bools = is_visitor | is_non_visitor
        if not is_enrolled.any():
            return is_enrolled
        seconds = values[:, STEADY_S] + values[:, FIXTURE_S]
        seconds += is_non_visitor * values[:, SCANS] * SCAN_INTERVAL_S
        values[is_enrolled, STEADY_S] = (seconds * ~is_asset)[is_enrolled]
        values[is_enrolled, FIXTURE_S] = (seconds * is_asset)[is_enrolled]
        values[is_staff, STAFF_S] = seconds[is_staff]
        values[is_non_visitor, SCANS] = values[is_non_visitor, PASSERS_BY] = 0
        values[is_asset, SIGNATURE_S] = 0
        positions["visit"][is_non_visitor] = NO_VISIT
        return is_enrolled

    def _extend_attendances(self, features: PresenceFeatures, rows: Ints) -> Ints:
        """Add `rows` of `features` to their devices' attendances, and return the ids, or 0."""
        devices, times = (features.positions[name][rows] for name in ("device", "time"))
        count, ids = len(self._attendances), _create_ids(devices, times)
        attendances = np.zeros(count + len(rows), _ATTENDANCE)
        attendances[:count] = self._attendances
        steady_s = features.values[rows, STEADY_S]
        count = _update_attendances(
            attendances, count, devices, times, steady_s, self._timeout_s, ids
        )
        self._attendances = attendances[:count]
        return ids

    def _add_visits(self, visits: Ints, attendances: Ints) -> None:
        rows = np.flatnonzero((attendances != 0) & (visits != NO_VISIT))
        rows = rows[~np.isin(visits[rows], self._visits["visit"])]
        new_ids, indexes = np.unique(visits[rows], return_index=True)
        new_visits = np.zeros(len(new_ids), _VISIT)
        new_visits["visit"], new_visits["attendance"] = new_ids, attendances[rows[indexes]]
        self._visits = np.concatenate([self._visits, new_visits], dtype=_VISIT)

    def _release_visits(self, ended: Ints, non_visitor_attendances: Ints) -> tuple[Ints, Ints]:
        """Return the ended visits whose category is final: visitors', and all others."""
        visits = self._visits
        visits["has_ended"] |= np.isin(visits["visit"], ended)
        visits["is_discarded"] |= np.isin(visits["attendance"], non_visitor_attendances)
        is_final = visits["is_discarded"] | ~np.isin(visits["attendance"], self._attendances["id"])
        is_released = visits["has_ended"] & is_final
        self._visits, released = visits[~is_released], visits[is_released]
        measured = np.append(
            ended[~np.isin(ended, visits["visit"])], released["visit"][~released["is_discarded"]]
        )
        return measured, released["visit"][released["is_discarded"]]

    def erase_devices(self, devices: Ints, open_visits: Ints) -> tuple[Ints, Ints]:
        """Erase the state of `devices`, and return the ids of their attendances and visits."""
        is_erased = np.isin(self._attendances["device"], devices)
        attendances = self._attendances["id"][is_erased]
        self._attendances, visits = self._attendances[~is_erased], self._visits
        is_erased = np.isin(visits["attendance"], attendances) | np.isin(
            visits["visit"], open_visits
        )
        self._visits = visits[~is_erased]
        return attendances, np.union1d(open_visits, visits["visit"][is_erased])

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {"attendances": self._attendances, "attendance_visits": self._visits}

    def restore_checkpoint(self, saved: CheckpointArrays) -> None:
        if "attendances" in saved:  # Absent from earlier releases' checkpoints.
            self._attendances = saved["attendances"].astype(_ATTENDANCE)
            self._visits = saved["attendance_visits"].astype(_VISIT)


def _create_ids(devices: Ints, times: Floats) -> Ints:
    ids: Ints = devices ^ ((times * 1000).astype(np.int64) << 20)
    return ids


@kernel
def _update_attendances(
    attendances: _AttendanceArray,
    count: int,
    devices: Ints,
    times: Floats,
    steady_s: Floats,
    timeout_s: float,
    ids: Ints,
) -> int:
    """Update the first `count` of `attendances`, append to them, and return the new count.

    On entry `ids` has an id for a new attendance, and on return each row's attendance id, or 0.
    """
    row_by_device = {np.int64(0): 0}  # The entry gives numba the key and value types.
    row_by_device.clear()
    for row in range(count):
        row_by_device[attendances[row]["device"]] = row
    for i in range(len(devices)):
        device, time = devices[i], times[i]
        if device not in row_by_device or attendances[row_by_device[device]]["expires"] < time:
            if steady_s[i] == 0 or count >= MAX_ATTENDANCES:
                ids[i] = 0
                continue
            row_by_device[device] = count
            attendances[count]["id"], attendances[count]["device"] = ids[i], device
            count += 1
        attendance = attendances[row_by_device[device]]
        ids[i] = attendance["id"]
        if steady_s[i] > 0:
            attendance["presence_s"] += steady_s[i]
            may_take_break = attendance["presence_s"] >= BREAK_ALLOWED_AFTER_S
            attendance["expires"] = time + max(timeout_s, may_take_break * MAX_BREAK_S)
    return count
