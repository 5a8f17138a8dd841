"""Extract presence features from bursts, without linking addresses.

A new address counts as one scan. A returning address contributes the time since its previous burst.
Both are additive over areas and periods, so they are stored as sums and weighted when read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.analytics.aggregation.rotators import RotatorDetector
from probetrack.analytics.aggregation.scans import SCAN, compute_scan_weights, filter_recent_scans
from probetrack.analytics.parameters import OCCUPANCY_PARAMETERS
from probetrack.analytics.periods import QUARTER_HOUR_S, WINDOW_S
from probetrack.common.jit import kernel
from probetrack.common.records import (
    NO_SIGNATURE,
    NO_VISIT,
    POSITION,
    Bools,
    BurstArray,
    CheckpointArrays,
    Floats,
    Ints,
    PositionArray,
    from_stored_fields,
    to_stored_fields,
)
from probetrack.site.days import DaySchedule, get_key_day_bounds

# The roll-up column of each feature, and its index in `PresenceFeatures.values`.
FEATURE_COLUMNS = (
    "scans",
    "steady_s",
    "signature_s",
    "fixture_s",  # of assets and equipment, which is not part of `steady_s`
    "addresses",
    "passers",
    "staff_s",  # the part of `steady_s` that is from staff
)
SCANS, STEADY_S, SIGNATURE_S, FIXTURE_S, ADDRESSES, PASSERS_BY, STAFF_S = range(
    len(FEATURE_COLUMNS)
)

# A module constant, because a kernel cannot read a dataclass.
SCAN_INTERVAL_S = OCCUPANCY_PARAMETERS.scan_interval_s
# A signature counts as present for this long after each burst.
SIGNATURE_HOLD_S = 60.0
FIXTURE_AFTER_S = 3 * 3_600.0
# A randomised address is usually a phone's, which may lie on a desk for a whole working day.
# It must be stationary for this many times as long.
RANDOMIZED_FIXTURE_FACTOR = 4
MAX_ADDRESSES = 200_000

_SAME_SCAN_S = 2.0
# Most randomised addresses never return, so they expire early. A fixture is not a person, so its
# state can be kept longer.
_RANDOMIZED_TTL_S, _FIXTURE_TTL_S = 300.0, 3_600.0
# An address that stays outside for longer than this is a neighbour, not a passer-by.
_MAX_PASSING_S = 600.0
_EXPIRY_INTERVAL_S = 20.0
# A device has moved when its distant positions outnumber its near ones by this many.
_MOVEMENT_THRESHOLD = 4

_ADDRESS = np.dtype(
    [
        ("device", "<i8"),
        ("visit", "<i8"),  # per address, independent of the tracker's linking
        ("first_time", "<f8"),
        ("time", "<f8"),
        ("expires", "<f8"),
        ("still_since", "<f8"),
        ("x", "<f8"),  # the moving average of its position since `still_since`
        ("y", "<f8"),
        ("accuracy", "<f4"),
        ("floor", "<i2"),
        ("outlier_count", "u1"),
        ("randomized", "?"),
        ("returned", "?"),  # received in more than one scan
        ("fixture", "?"),
        ("outside", "?"),  # in every burst
    ],
    align=True,
)
_SIGNATURE = np.dtype([("signature", "<u4"), ("time", "<f8")])
type _AddressArray = NDArray[Any]
# The checkpoint's name for each field that has another name in the code.
_STORED_ADDRESS_FIELDS = {"first_time": "first", "outlier_count": "away"}


class PresenceFeatures(NamedTuple):
    """One row per input position, followed by earlier positions that were only now classified."""

    positions: PositionArray  # with a `visit` for each address, and NO_VISIT for a rotator
    values: Floats  # (N, len(FEATURE_COLUMNS))
    ended_visits: Ints
    still_since: Floats  # for each input position, when its device last moved

    def append_rows(self, positions: PositionArray, values: Floats) -> PresenceFeatures:
        return self._replace(
            positions=np.concatenate([self.positions, positions], dtype=POSITION),
            values=np.concatenate([self.values, values]),
        )


class PresenceEstimator:
    _addresses: _AddressArray  # only the first `_address_count` rows are in use
    _address_count: int
    _row_by_device: dict[np.int64, int]

    def __init__(
        self, day_schedule: DaySchedule, timeout_s: float, fixture_after_s: float = FIXTURE_AFTER_S
    ) -> None:
        self._day_schedule = day_schedule
        self._timeout_s = timeout_s
        self._fixture_after_s = fixture_after_s
        self._scans, self._signatures = np.zeros(0, SCAN), np.zeros(0, _SIGNATURE)
        self._rotators = RotatorDetector(timeout_s)
        self._next_expiry_time = -np.inf
        self._set_addresses(np.zeros(0, _ADDRESS))

    def extract_features(
        self, positions: PositionArray, bursts: BurstArray, watermark: float
    ) -> PresenceFeatures:
        """Return the features of `positions` and their `bursts`, given in burst closing order."""
        positions, values = positions.copy(), np.zeros((len(positions), len(FEATURE_COLUMNS)))
        features = PresenceFeatures(
            positions, values, np.zeros(0, np.int64), np.zeros(len(positions))
        )
        if len(positions):
            features = self._fill_features(features, bursts)
        if watermark < self._next_expiry_time and self._address_count < 1.5 * MAX_ADDRESSES:
            return features
        return self._expire_addresses(features, watermark)

    def _fill_features(self, features: PresenceFeatures, bursts: BurstArray) -> PresenceFeatures:
        positions, values = features.positions, features.values
        if (size := self._address_count + len(positions)) > len(self._addresses):
            added_rows = np.zeros(size + size // 2 - len(self._addresses), _ADDRESS)
            self._addresses = np.concatenate([self._addresses, added_rows], dtype=_ADDRESS)
        is_new_randomized = np.zeros(len(positions), np.bool_)
        self._address_count = _update_addresses(
            self._addresses,
            self._address_count,
            self._row_by_device,
            positions,
            bursts,
            self._is_after_key_change(positions["time"]),
            self._timeout_s,
            self._fixture_after_s,
            values,
            features.still_since,
            is_new_randomized,
        )
        rows = np.flatnonzero(is_new_randomized)
        weights, self._scans = compute_scan_weights(
            self._scans, positions[rows], bursts["signature"][rows]
        )
        values[rows, np.where(positions["outside"][rows], PASSERS_BY, SCANS)] = weights
        retracted = self._count_rotators(features, rows, bursts["signature"][rows], weights)
        has_counted_signature = (bursts["signature"] != NO_SIGNATURE) & (values[:, FIXTURE_S] == 0)
        rows = np.flatnonzero(has_counted_signature & ~positions["outside"])
        values[rows, SIGNATURE_S] = self._compute_signature_seconds(
            bursts["signature"][rows], positions["time"][rows]
        )
        return features.append_rows(*retracted)

    def _count_rotators(
        self, features: PresenceFeatures, rows: Ints, signatures: Ints, scans: Floats
    ) -> tuple[PositionArray, Floats]:
        """Count each rotator among the new addresses in `rows` as one device with one address.

        Return the positions and negative values that cancel its scans from before it was detected.
        """
        positions, values = features.positions, features.values
        bursts = self._rotators.claim_bursts(positions[rows], signatures, scans)
        is_claimed = bursts.claims["first_time"] > 0
        rows, claims = rows[is_claimed], bursts.claims[is_claimed]
        positions["device"][rows], positions["visit"][rows] = claims["device"], NO_VISIT
        features.still_since[rows] = claims["first_time"]
        is_fixture = positions["time"][rows] - claims["first_time"] >= self._fixture_after_s
        values[rows, SCANS] = values[rows, PASSERS_BY] = 0
        seconds = claims["seconds"] * ~positions["outside"][rows]
        values[rows, np.where(is_fixture, FIXTURE_S, STEADY_S)] = seconds
        retracted_values = np.zeros((len(bursts.retracted_scans), len(FEATURE_COLUMNS)))
        retracted_values[:, SCANS] = -bursts.retracted_scans
        return bursts.retracted_positions, retracted_values

    def _is_after_key_change(self, times: Floats) -> Bools:
        """Return whether each of `times` is in the first quarter hour after the key change."""
        quarters, inverse = np.unique(times // QUARTER_HOUR_S * QUARTER_HOUR_S, return_inverse=True)
        starts_key_day = [
            get_key_day_bounds(start, self._day_schedule)[0] == start for start in quarters.tolist()
        ]
        return np.array(starts_key_day)[inverse]

    def _compute_signature_seconds(self, signatures: Ints, times: Floats) -> Floats:
        """Return the seconds that each burst adds to its signature's presence time."""
        previous_count = len(self._signatures)
        entries = np.concatenate([self._signatures, np.zeros(len(times), _SIGNATURE)])
        entries["signature"][previous_count:], entries["time"][previous_count:] = signatures, times
        order = np.argsort(entries["signature"], kind="stable")
        entries = entries[order]
        is_first_of_signature = np.diff(entries["signature"], prepend=NO_SIGNATURE) != 0
        gaps_s = np.empty(len(entries))
        gaps_s[order] = np.where(is_first_of_signature, np.inf, np.diff(entries["time"], prepend=0))
        self._signatures = entries[np.roll(is_first_of_signature, -1)]
        return gaps_s[previous_count:].clip(0, SIGNATURE_HOLD_S)

    def _expire_addresses(self, features: PresenceFeatures, watermark: float) -> PresenceFeatures:
        """Remove expired addresses, and add their rows and visits to `features`.

        A fixed address counts now: as a passer-by if it was briefly outside, or else as one scan if
        it never returned.
        """
        rows = self._addresses[: self._address_count]
        is_expired = rows["expires"] <= watermark
        if (excess := len(rows) - MAX_ADDRESSES) > 0:
            is_expired[np.argpartition(rows["expires"], excess)[:excess]] = True
        is_passer_by = rows["outside"] & (rows["time"] - rows["first_time"] < _MAX_PASSING_S)
        deferred = rows[is_expired & ~rows["randomized"] & (is_passer_by | ~rows["returned"])]
        positions = np.zeros(len(deferred), POSITION)
        values = np.zeros((len(deferred), len(FEATURE_COLUMNS)))
        for name in "device", "time", "x", "y", "accuracy", "floor", "outside":
            positions[name] = deferred[name]
        values[:, PASSERS_BY], values[:, SCANS] = deferred["outside"], ~deferred["outside"]
        ended_visits = rows["visit"][is_expired & (rows["returned"] | ~rows["randomized"])]
        self._set_addresses(rows.compress(~is_expired))
        self._scans = filter_recent_scans(self._scans, watermark - _EXPIRY_INTERVAL_S)
        self._signatures = self._signatures[
            self._signatures["time"] > watermark - _RANDOMIZED_TTL_S
        ]
        self._next_expiry_time = watermark + _EXPIRY_INTERVAL_S
        self._rotators.expire_state(watermark)
        return features.append_rows(positions, values)._replace(ended_visits=ended_visits)

    def erase_devices(self, devices: Ints) -> Ints:
        """Erase the state of `devices`, and return their visit ids."""
        rows = self._addresses[: self._address_count]
        is_erased = np.isin(rows["device"], devices)
        self._rotators.erase_devices(devices)
        self._set_addresses(rows.compress(~is_erased))
        return rows["visit"].compress(is_erased)

    def _set_addresses(self, addresses: _AddressArray) -> None:
        self._addresses = addresses
        self._address_count = len(addresses)
        self._row_by_device = _build_device_index(addresses)

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {
            "addresses": to_stored_fields(
                self._addresses[: self._address_count], _STORED_ADDRESS_FIELDS
            ),
            "scans": self._scans,
            "signatures": self._signatures,
            "next_sweep": np.array(self._next_expiry_time),
            **self._rotators.create_checkpoint(),
        }

    def restore_checkpoint(self, saved: CheckpointArrays, floor_index_map: Ints) -> None:
        """`floor_index_map` has the current index of each checkpointed floor, or -1."""
        addresses = from_stored_fields(saved["addresses"], _STORED_ADDRESS_FIELDS).astype(_ADDRESS)
        addresses["floor"] = floor_index_map[addresses["floor"]].clip(0)
        self._set_addresses(addresses)
        self._scans, self._signatures = saved["scans"], saved["signatures"]
        self._next_expiry_time = float(saved["next_sweep"])
        self._rotators.restore_checkpoint(saved, floor_index_map)


@kernel
def _build_device_index(addresses: _AddressArray) -> dict[np.int64, int]:
    """Return the row of each device, in a numba typed dictionary."""
    row_by_device = {np.int64(0): 0}  # The entry gives numba the key and value types.
    row_by_device.clear()
    for row in range(len(addresses)):
        row_by_device[addresses[row]["device"]] = row
    return row_by_device


@kernel
def _update_addresses(
    addresses: _AddressArray,
    address_count: int,
    row_by_device: dict[np.int64, int],
    positions: PositionArray,
    bursts: BurstArray,
    is_after_key_change: Bools,
    timeout_s: float,
    fixture_after_s: float,
    values: Floats,
    still_since: Floats,
    is_new_randomized: Bools,
) -> int:
    """Update `addresses`, fill the last three arguments, and return the address count."""
    for i in range(len(positions)):
        position = positions[i]
        device, time, inside = position["device"], position["time"], not position["outside"]
        is_new = device not in row_by_device or addresses[row_by_device[device]]["expires"] < time
        if is_new:
            row_by_device[device] = address_count
            address_count += 1
        address = addresses[row_by_device[device]]
        if is_new:
            address["device"], address["first_time"], address["time"] = device, time, time
            address["randomized"] = is_new_randomized[i] = bursts[i]["randomized"]
            address["returned"], address["fixture"], address["outside"] = False, False, True
            # This count makes the movement branch below initialise the position.
            address["outlier_count"] = _MOVEMENT_THRESHOLD
            address["visit"] = device ^ (int(time * 1000) << 20)
        elif _is_near(address, position):
            address["outlier_count"] = max(address["outlier_count"] - 1, 0)
            address["x"] += (position["x"] - address["x"]) / 8
            address["y"] += (position["y"] - address["y"]) / 8
        else:
            address["outlier_count"] += 1
        if address["outlier_count"] >= _MOVEMENT_THRESHOLD:
            address["x"] = position["x"]
            address["y"] = position["y"]
            address["floor"] = position["floor"]
            address["accuracy"], address["outlier_count"] = position["accuracy"], 0
            address["still_since"], address["fixture"] = time, False
        still_since[i] = address["still_since"]
        factor = RANDOMIZED_FIXTURE_FACTOR if address["randomized"] else 1
        address["fixture"] |= time - address["still_since"] >= factor * fixture_after_s
        is_first_return = not address["returned"] and time - address["first_time"] > _SAME_SCAN_S
        if is_after_key_change[i] and (is_first_return if address["randomized"] else is_new):
            address["fixture"] = _is_at_previous_fixture(
                addresses[:address_count], position, address["randomized"]
            )

        gap_s = min(max(time - address["time"], 0.0), WINDOW_S)
        if not address["returned"]:
            address["returned"] = time - address["first_time"] > _SAME_SCAN_S
            gap_s = gap_s if address["returned"] else 0.0
            if not address["randomized"]:  # Its first scan has not been counted yet.
                gap_s += min(gap_s, SCAN_INTERVAL_S)
        if inside:
            values[i, FIXTURE_S if address["fixture"] else STEADY_S] = gap_s
            values[i, ADDRESSES] = (
                address["outside"] or time // WINDOW_S > address["time"] // WINDOW_S
            )
        address["outside"] &= not inside
        is_steady = address["returned"] or not address["randomized"]
        ttl_s = timeout_s if is_steady else min(timeout_s, _RANDOMIZED_TTL_S)
        address["time"], position["visit"] = time, address["visit"]
        address["expires"] = time + (_FIXTURE_TTL_S if address["fixture"] else ttl_s)
    return address_count


@kernel
def _is_near(address: _AddressArray, position: PositionArray) -> bool:
    distance_m = np.hypot(position["x"] - address["x"], position["y"] - address["y"])
    radius_m = max(position["accuracy"], address["accuracy"])
    return bool(position["floor"] == address["floor"] and distance_m <= radius_m)


@kernel
def _is_at_previous_fixture(
    addresses: _AddressArray, position: PositionArray, randomized: bool
) -> bool:
    """A fixture's pseudonym changes with the daily key, so it is recognised by position alone."""
    key_change_time = position["time"] // QUARTER_HOUR_S * QUARTER_HOUR_S
    for row in range(len(addresses)):
        address = addresses[row]
        is_previous_fixture = address["fixture"] and address["time"] < key_change_time
        if (
            is_previous_fixture
            and address["randomized"] == randomized
            and _is_near(address, position)
        ):
            return True
    return False
