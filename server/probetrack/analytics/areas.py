"""The areas that metrics are computed for: the site, a floor or a zone."""

from typing import NamedTuple

import polars as pl

from probetrack.common.errors import InputError, NotFoundError
from probetrack.site.plan import Site

FLOOR_PREFIX, ZONE_PREFIX = "floor:", "zone:"


class Area(NamedTuple):
    floor: str | None = None
    zone: str | None = None

    @property
    def key(self) -> str:
        """A unique string. `area_keys.get_stored_key` gives its equivalent in stored data."""
        if self.zone is not None:
            return ZONE_PREFIX + self.zone
        return "site" if self.floor is None else FLOOR_PREFIX + self.floor

    @property
    def uptime_area(self) -> Area:
        """The area whose sniffers determine this area's uptime: its floor, or the site."""
        return Area(self.floor)


WHOLE_SITE = Area()


def list_areas(site: Site) -> list[Area]:
    """Return the site, its floors, then its zones."""
    return [WHOLE_SITE, *map(Area, site.floor_ids), *(Area(z.floor, z.id) for z in site.zones)]


def find_area(site: Site, floor: str | None, zone: str | None) -> Area:
    if floor is not None and floor not in site.floor_ids:
        raise NotFoundError(f"there is no floor {floor!r}")
    if zone is None:
        return Area(floor)
    zone_plan = next((z for z in site.zones if z.id == zone), None)
    if zone_plan is None:
        raise NotFoundError(f"there is no zone {zone!r}")
    if floor not in (None, zone_plan.floor):
        raise InputError(f"the zone {zone!r} is not on the floor {floor!r}")
    return Area(zone_plan.floor, zone)


def list_subareas(site: Site, parent: Area, kind: str | None) -> list[Area]:
    """Return the areas of `kind` ("floor" or "zone") in `parent`, or `parent` if it is None."""
    if kind is None or parent.zone is not None:
        return [parent]
    subareas = [area for area in list_areas(site)[1:] if (area.zone is None) == (kind == "floor")]
    return [subarea for subarea in subareas if parent.floor in (None, subarea.floor)]


def build_area_table(areas: list[Area]) -> pl.DataFrame:
    return pl.DataFrame(areas, dict.fromkeys(Area._fields, pl.String), orient="row")
