"""Requests to erase the earlier positions in private zones.

A request commits with the plan that causes it, and from then on readers skip every position that
it may erase. The worker starts it once no commit under an older plan can follow, and a background
job then deletes in batches (see `private_positions`).
"""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import polars as pl
import shapely
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from probetrack.analytics.area_keys import AreaMapping, rename_floors
from probetrack.site.plan import Site
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, match_any, metadata

# `ZoneMap.is_possibly_private` is false beyond this many accuracy radii from `bounds`.
REACH_RADII = 2
# A position's `stored` time is from the clock of whichever worker held the site.
_MAX_CLOCK_SKEW = timedelta(minutes=1)
# A private zone that grows by less than this has only been rounded differently.
_MIN_GROWTH_M2 = 1e-6

zone_erasures = sa.Table(
    "zone_erasures",
    metadata,
    define_site_column(),
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.Column("zones", ARRAY(sa.Text), nullable=False),
    # A copy, so that a change of plan cannot cancel the erasure, and a restore can repeat it.
    # Its floor ids are the keys that positions hold.
    sa.Column("plan", JSONB(none_as_null=True)),
    # By floor key: (x0, y0, x1, y1) around its private zones.
    sa.Column("bounds", JSONB, nullable=False),
    sa.Column("stored_before", Timestamp),  # NULL until the worker starts the erasure
    sa.Column("scanned_until", sa.Double, nullable=False, server_default="-1"),
    sa.Column("position_count", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("finished", sa.Boolean, nullable=False, server_default="false"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class ZoneErasure(NamedTuple):
    id: int
    revision: int
    zones: list[str]
    bounds: dict[str, list[float]]
    stored_before: datetime | None
    scanned_until: float
    position_count: int
    finished: bool

    def match_candidates(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """Return a condition that holds for each live or refined row that this may erase."""
        x, y, reach_m = table.c.x, table.c.y, REACH_RADII * table.c.accuracy
        is_near = sa.or_(
            *(
                (table.c.floor == floor)
                & x.between(x0 - reach_m, x1 + reach_m)
                & y.between(y0 - reach_m, y1 + reach_m)
                for floor, (x0, y0, x1, y1) in self.bounds.items()
            )
        )
        if self.stored_before is None:
            return is_near
        return is_near & (table.c.stored < self.stored_before)

    def drop_candidates(self, table: pl.DataFrame, plan: Site) -> pl.DataFrame:
        """Return `table`, positions with `plan`'s floor ids, without those this may erase."""
        reach_m, floor_ids = REACH_RADII * pl.col("accuracy"), AreaMapping.to_ids(plan).floors
        for floor, (x0, y0, x1, y1) in self.bounds.items():
            table = table.remove(
                # Until the worker has loaded a renamed floor, the feed has its former id.
                (pl.col("floor") == floor_ids.get(floor, floor))
                | ~pl.col("floor").is_in(plan.floor_ids),
                pl.col("x").is_between(x0 - reach_m, x1 + reach_m),
                pl.col("y").is_between(y0 - reach_m, y1 + reach_m),
            )
        return table


def find_newly_private_zones(old_plan: Site | None, new_plan: Site) -> list[str]:
    """Return the ids of `new_plan`'s private zones that cover an area not private in `old_plan`."""
    old_areas = {} if old_plan is None else _merge_private_zones(old_plan)
    return [
        zone.id
        for zone in new_plan.zones
        if zone.private
        and (
            (old_area := old_areas.get(new_plan.get_floor_key(zone.floor))) is None
            or (shapely.Polygon(zone.polygon) - old_area).area > _MIN_GROWTH_M2
        )
    ]


def _merge_private_zones(plan: Site) -> dict[str, shapely.Geometry]:
    """Return the private area of each floor that has one, by floor key."""
    polygons: dict[str, list[shapely.Polygon]] = {}
    for zone in plan.zones:
        if zone.private:
            floor_key = plan.get_floor_key(zone.floor)
            polygons.setdefault(floor_key, []).append(shapely.Polygon(zone.polygon))
    return {floor: shapely.union_all(parts) for floor, parts in polygons.items()}


def request_zone_erasure(
    connection: sa.Connection, site_key: int, plan: Site, old_plan: Site | None = None
) -> None:
    """Request the erasure of the stored positions in `plan`'s private zones.

    This does nothing if all of that area was already private in `old_plan`.
    """
    if not (zone_ids := find_newly_private_zones(old_plan, plan)):
        return
    sites = metadata.tables["sites"]
    # The worker loads the site again when this counter changes, and then starts the erasure.
    reload = sites.update().filter_by(key=site_key).values(enrolment=sites.c.enrolment + 1)
    document = plan.model_dump(mode="json", exclude_defaults=True)
    row: dict[str, Any] = {
        "site": site_key,
        "revision": connection.execute(reload.returning(sites.c.revision)).scalar_one(),
        "zones": zone_ids,
        "plan": rename_floors(document, AreaMapping.to_keys(plan).floors),
        "bounds": {f: shapely.bounds(a).tolist() for f, a in _merge_private_zones(plan).items()},
    }
    connection.execute(zone_erasures.insert().values(row))


def list_zone_erasures(
    connection: sa.Connection, site_key: int, *, include_finished: bool = False
) -> list[ZoneErasure]:
    """Return a site's erasures, oldest first."""
    query = sa.select(*zone_erasures.c[ZoneErasure._fields]).filter_by(site=site_key)
    if not include_finished:
        query = query.where(~zone_erasures.c.finished)
    return [ZoneErasure(*row) for row in connection.execute(query.order_by(zone_erasures.c.id))]


def list_unstarted_erasures(connection: sa.Connection, site_key: int) -> list[ZoneErasure]:
    return [e for e in list_zone_erasures(connection, site_key) if e.stored_before is None]


def start_zone_erasures(connection: sa.Connection, site_key: int, erasure_ids: list[int]) -> None:
    """Call this once every position computed before these requests has been committed."""
    update = zone_erasures.update().filter_by(site=site_key)
    update = update.where(match_any(zone_erasures.c.id, erasure_ids))
    connection.execute(update.values(stored_before=datetime.now(UTC) + _MAX_CLOCK_SKEW))


def match_pending_rows(
    connection: sa.Connection, site_key: int, table: sa.Table
) -> sa.ColumnElement[bool]:
    """Return a condition for the live or refined rows that an unfinished erasure may delete."""
    erasures = list_zone_erasures(connection, site_key)
    return sa.or_(sa.false(), *(erasure.match_candidates(table) for erasure in erasures))
