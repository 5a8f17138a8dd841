"""Translate between a plan's floor and zone ids and their keys in stored data.

A key is the id that an area was created with, with a suffix if an earlier area had that key. It
never changes and is never reused. Everything outside the store and checkpoints uses ids.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import polars as pl

from probetrack.analytics.areas import FLOOR_PREFIX, ZONE_PREFIX, Area
from probetrack.site.plan import Site

# A derived id or key must be a valid `Name`, so it keeps only this many characters of its id.
MAX_STEM_LENGTH = 54


def format_removed_id(area_id: str) -> str:
    """Return the id under which a removed area's data is served once another area has its id."""
    return f"{area_id[:MAX_STEM_LENGTH]} (removed)"


def label_displaced_ids(renames: Mapping[str, str], taken_ids: Iterable[str]) -> dict[str, str]:
    """Extend `renames` so that none of `taken_ids` maps to itself."""
    return {area_id: format_removed_id(area_id) for area_id in taken_ids} | dict(renames)


def invert_keys(keys_by_id: Mapping[str, str]) -> dict[str, str]:
    """Return the id of each key that is not its own id."""
    renames = {key: area_id for area_id, key in keys_by_id.items() if key != area_id}
    return label_displaced_ids(renames, renames.values())


class AreaMapping(NamedTuple):
    """A mapping of ids to keys, or the reverse. A value with no entry maps to itself."""

    floors: Mapping[str, str]
    zones: Mapping[str, str]

    @classmethod
    def to_keys(cls, site: Site) -> Self:
        return cls(
            {i: key for i, key in zip(site.floor_ids, site.floor_keys, strict=True) if i != key},
            {z.id: key for z, key in zip(site.zones, site.zone_keys, strict=True) if z.id != key},
        )

    @classmethod
    def to_ids(cls, site: Site) -> Self:
        return cls(*map(invert_keys, cls.to_keys(site)))

    @property
    def places(self) -> dict[str, str]:
        """The mapping of `Area.key` values, which the `place` columns hold."""
        return {
            prefix + source: prefix + target
            for prefix, mapping in ((FLOOR_PREFIX, self.floors), (ZONE_PREFIX, self.zones))
            for source, target in mapping.items()
        }

    def translate_table(self, table: pl.DataFrame) -> pl.DataFrame:
        """Translate each of the columns place, floor, zone, from_zone and to_zone in `table`."""
        mappings = dict.fromkeys(("zone", "from_zone", "to_zone"), self.zones)
        mappings |= {"floor": self.floors, "place": self.places}
        columns = [pl.col(name).replace(m) for name, m in mappings.items() if m and name in table]
        return table.with_columns(columns) if columns else table


def get_stored_key(site: Site, area: Area) -> str:
    """Return the value of the `place` columns for `area`."""
    floor, zone = area
    return Area(floor and site.get_floor_key(floor), zone and site.get_zone_key(zone)).key


def rename_floors(document: Any, mapping: Mapping[str, str], *, is_floor: bool = False) -> Any:
    """Return a JSON plan, model or survey with the ids under `floor` and `floors` translated."""
    match document:
        case str() if is_floor:
            return mapping.get(document, document)
        case list():
            return [rename_floors(item, mapping, is_floor=is_floor) for item in document]
        case dict():
            floor_fields = ("id",) if is_floor else ("floor", "floors")
            return {
                name: rename_floors(value, mapping, is_floor=name in floor_fields)
                for name, value in document.items()
            }
    return document
