"""What unenrolled devices have added to the roll-ups, so that it can be corrected afterwards.

The entries are by area and heat cell, not by position, so a correction is the exact negative of
what was added, even if the plan has changed since.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.analytics.aggregation.presence import FIXTURE_AFTER_S, RANDOMIZED_FIXTURE_FACTOR
from probetrack.analytics.periods import HOUR_S
from probetrack.common.identifiers import map_id_indexes
from probetrack.common.records import CheckpointArrays, Ints

# The ids of a burst's attendance and rest: see `classifier`. With attendance 0 it is not recorded.
OWNER = np.dtype([("attendance", "<i8"), ("rest", "<i8")])
type OwnerArray = NDArray[Any]

# Longer than any rule takes to recognise a device.
_MAX_AGE_S = RANDOMIZED_FIXTURE_FACTOR * FIXTURE_AFTER_S + HOUR_S
_MIN_COMPACTED_ROWS = 1_000
_SUM_KEYS = [*OWNER.descr, ("time", "<i8"), ("place", "<i8")]
_SUM_ENTRY = np.dtype([*_SUM_KEYS, ("steady_s", "<f8"), ("signature_s", "<f8"), ("staff_s", "<f8")])
_HEAT_KEYS = [*OWNER.descr, ("time", "<i8"), ("floor", "<i8"), ("x", "<f8"), ("y", "<f8")]
_HEAT_ENTRY = np.dtype([*_HEAT_KEYS, ("seconds", "<f8")])


class Reclassification(NamedTuple):
    """Ids of attendances and rests. One that was already corrected may be listed again."""

    staff_attendances: Ints
    asset_attendances: Ints
    asset_rests: Ints
    ended_attendances: Ints


class Corrections(NamedTuple):
    sums: pl.DataFrame  # time, place (an index into `area_keys`), and some of SUM_COLUMNS
    heat: pl.DataFrame  # time, floor (an index), x, y, seconds


class _EntryTable:
    """Entries with a column for each field of `dtype`, whose first `key_count` are the key."""

    def __init__(self, dtype: np.dtype[Any], key_count: int) -> None:
        self._dtype, self._keys = dtype, list(dtype.names or ())[:key_count]
        self._compacted_count = 0
        self.rows = np.zeros(0, dtype)

    def add_rows(self, table: pl.DataFrame, owners: OwnerArray) -> None:
        """Record each row of `table` that has an owner, which is `owners[table["row"]]`."""
        indexes = table["row"].to_numpy()
        selected = np.flatnonzero(indexes < len(owners))
        selected = selected[owners["attendance"][indexes[selected]] != 0]
        new_rows = np.zeros(len(selected), self._dtype)
        for name in self._dtype.names or ():
            is_owner_field = name in (OWNER.names or ())
            new_rows[name] = (
                owners[name][indexes[selected]]
                if is_owner_field
                else table[name].to_numpy()[selected]
            )
        self.rows = np.concatenate([self.rows, new_rows], dtype=self._dtype)
        if len(self.rows) > 1.5 * self._compacted_count + _MIN_COMPACTED_ROWS:
            compacted = pl.DataFrame(self.rows).group_by(self._keys, maintain_order=True).sum()
            self.rows = compacted.to_numpy(structured=True).astype(self._dtype)
            self._compacted_count = len(self.rows)

    def pop_rows(self, attendances: Ints, rests: Ints | None = None) -> NDArray[Any]:
        is_popped = np.isin(self.rows["attendance"], attendances)
        if rests is not None:
            is_popped |= np.isin(self.rows["rest"], rests)
        popped = self.rows.compress(is_popped)
        if len(popped):
            self.rows = self.rows.compress(~is_popped)
            self._compacted_count = min(self._compacted_count, len(self.rows))
        return popped

    def remove_rows_before(self, timestamp: float) -> None:
        if len(self.rows) and self.rows["time"][0] < timestamp:
            self.rows = self.rows.compress(self.rows["time"] >= timestamp)

    def restore_rows(self, rows: NDArray[Any], index_field: str, index_map: Ints) -> None:
        """Map `index_field` through `index_map`, and drop the rows that it maps to -1."""
        rows = rows.astype(self._dtype)
        rows[index_field] = index_map[rows[index_field]]
        self.rows = rows[rows[index_field] >= 0]


class ContributionLedger:
    def __init__(self, area_keys: list[str]) -> None:
        self._area_keys = area_keys
        self.sums = _EntryTable(_SUM_ENTRY, len(_SUM_KEYS))
        self.heat = _EntryTable(_HEAT_ENTRY, len(_HEAT_KEYS))

    def apply_changes(self, changes: Reclassification, watermark: float) -> Corrections | None:
        """Return the deltas that move recorded time to the devices' new categories, if any."""
        if not len(self.sums.rows):
            return None
        assets = self.sums.pop_rows(changes.asset_attendances, changes.asset_rests)
        heat = self.heat.pop_rows(changes.asset_attendances, changes.asset_rests)
        heat["seconds"] *= -1
        # Staff entries are kept, because a device may still become a fixture.
        rows = self.sums.rows
        staff_indexes = np.flatnonzero(rows["staff_s"] != rows["steady_s"])
        is_staff = np.isin(rows["attendance"][staff_indexes], changes.staff_attendances)
        staff = rows[staff_indexes[is_staff]]
        rows["staff_s"][staff_indexes[is_staff]] = staff["steady_s"]
        asset_s = np.append(assets["steady_s"], np.zeros(len(staff)))
        sums = {
            "time": np.append(assets["time"], staff["time"]),
            "place": np.append(assets["place"], staff["place"]),
            "steady_s": -asset_s,
            "peak_s": -asset_s,
            "fixture_s": asset_s,
            "signature_s": np.append(-assets["signature_s"], np.zeros(len(staff))),
            "staff_s": np.append(-assets["staff_s"], staff["steady_s"] - staff["staff_s"]),
        }
        self.erase_attendances(changes.ended_attendances)
        for table in self.sums, self.heat:
            table.remove_rows_before(watermark - _MAX_AGE_S)
        if not len(asset_s):
            return None
        return Corrections(pl.DataFrame(sums), pl.DataFrame(heat).drop("attendance", "rest"))

    def erase_attendances(self, attendances: Ints) -> None:
        self.sums.pop_rows(attendances)
        self.heat.pop_rows(attendances)

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {
            "ledger_areas": np.array(self._area_keys if len(self.sums.rows) else [], np.str_),
            "ledger_sums": self.sums.rows,
            "ledger_heat": self.heat.rows,
        }

    def restore_checkpoint(self, saved: CheckpointArrays, floor_index_map: Ints) -> None:
        if "ledger_sums" in saved:  # Absent from earlier releases' checkpoints.
            area_index_map = map_id_indexes(saved["ledger_areas"].tolist(), self._area_keys)
            self.sums.restore_rows(saved["ledger_sums"], "place", area_index_map)
            self.heat.restore_rows(saved["ledger_heat"], "floor", floor_index_map)
