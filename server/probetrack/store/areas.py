"""The registry of every floor and zone that a site has had, with its key and its validity."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import INT8MULTIRANGE, JSONB, Range

from probetrack.analytics.area_keys import MAX_STEM_LENGTH, AreaMapping, invert_keys
from probetrack.analytics.area_matching import match_floors, match_zones
from probetrack.analytics.periods import WINDOW_S, TimeRange
from probetrack.site.plan import Site
from probetrack.store.policy import declare_policy
from probetrack.store.schema import define_site_column, metadata

type AreaKind = Literal["floor", "zone"]

_ALL_TIME = "{(,)}"

areas = sa.Table(
    "areas",
    metadata,
    define_site_column(),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("id", sa.Text),  # its id in the plan; NULL once it is removed
    # Unix seconds: all time, except what was rolled up under a plan without this area.
    sa.Column("validity", INT8MULTIRANGE, nullable=False, server_default=_ALL_TIME),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

# The live window that is still open counts only for its uptime so far.
_SELECT_UNMEASURED_TIME = sa.text(f"""
    SELECT CAST('{_ALL_TIME}' AS int8multirange) - coalesce(range_agg(int8range(time, time + CASE
        WHEN live_until - time BETWEEN 0 AND {WINDOW_S} THEN CAST(ceil(listened_s) AS bigint)
        ELSE {WINDOW_S}
    END)), '{{}}') AS validity
    FROM rollups LEFT JOIN totals USING (site)
    WHERE site = :site AND period = {WINDOW_S} AND place = 'site'
""").columns(validity=INT8MULTIRANGE)


def select_keys_by_id(site_key: sa.ColumnElement[int] | int, kind: AreaKind) -> sa.Label[Any]:
    """Select a JSON object of the keys that differ from their ids, or NULL if there are none."""
    query = sa.select(sa.func.jsonb_object_agg(areas.c.id, areas.c.key, type_=JSONB))
    query = query.where(areas.c.site == site_key, areas.c.kind == kind, areas.c.id != areas.c.key)
    return query.label(f"{kind}_keys")


def select_floor_id(
    connection: sa.Connection, site_key: int, floor_key: sa.ColumnElement[str]
) -> sa.ColumnElement[str]:
    """Return an expression for the plan's id of the floor in the column `floor_key`."""
    keys_by_id = connection.scalar(sa.select(select_keys_by_id(site_key, "floor")))
    if not keys_by_id:
        return floor_key
    return sa.case(invert_keys(keys_by_id), value=floor_key, else_=floor_key).label("floor")


def match_areas(old_plan: Site, new_plan: Site) -> AreaMapping:
    """Return the old id of each of `new_plan`'s floors and zones that is not new."""
    old_floor_ids = match_floors(old_plan, new_plan)
    return AreaMapping(old_floor_ids, match_zones(old_plan, new_plan, old_floor_ids))


def register_areas(
    connection: sa.Connection, site_key: int, plan: Site, old_ids: AreaMapping
) -> None:
    """Update the registry to `plan`. `old_ids` is from `match_areas`; other areas are new."""
    new_rows = [
        *_reassign_ids(connection, site_key, "floor", plan.floor_ids, old_ids.floors),
        *_reassign_ids(connection, site_key, "zone", [z.id for z in plan.zones], old_ids.zones),
    ]
    if new_rows:
        validity = connection.scalar(_SELECT_UNMEASURED_TIME, {"site": site_key})
        connection.execute(areas.insert().values(site=site_key, validity=validity), new_rows)


def _reassign_ids(
    connection: sa.Connection,
    site_key: int,
    kind: AreaKind,
    area_ids: list[str],
    old_ids: Mapping[str, str],
) -> list[dict[str, str]]:
    """Update the ids of renamed and removed areas, and return the rows of new areas."""
    is_of_kind = (areas.c.site == site_key) & (areas.c.kind == kind)
    new_ids = {old_id: new_id for new_id, old_id in old_ids.items()}
    new_id = sa.literal(new_ids, JSONB).op("->>", return_type=sa.Text)(areas.c.id)
    update = areas.update().where(is_of_kind, areas.c.id.is_distinct_from(new_id))
    connection.execute(update.values(id=new_id))
    used_keys = set(connection.scalars(sa.select(areas.c.key).where(is_of_kind)))
    rows = []
    for area_id in (area_id for area_id in area_ids if area_id not in old_ids):
        key = _generate_key(area_id, used_keys)
        used_keys.add(key)
        rows.append({"kind": kind, "key": key, "id": area_id})
    return rows


def _generate_key(area_id: str, used_keys: Collection[str]) -> str:
    suffixed_keys = (f"{area_id[:MAX_STEM_LENGTH]}#{number}" for number in itertools.count(2))
    return next(key for key in itertools.chain([area_id], suffixed_keys) if key not in used_keys)


def load_partial_validities(
    connection: sa.Connection, site_key: int, start: int, end: int
) -> dict[str, tuple[TimeRange, ...]]:
    """Return the valid ranges within [start, end) of each zone key that is not valid throughout."""
    time_range = _to_multirange(start, end)
    query = sa.select(areas.c.key, areas.c.validity * time_range).filter_by(
        site=site_key, kind="zone"
    )
    query = query.where(areas.c.id.is_not(None), ~areas.c.validity.contains(time_range))
    return {
        key: tuple((part.lower, part.upper) for part in validity)
        for key, validity in connection.execute(query)
    }


def match_invalid_windows(
    site_key: int, place: sa.ColumnElement[str], window_start: sa.ColumnElement[int]
) -> sa.ColumnElement[bool]:
    """Return a condition that the area `place` is not valid throughout a window."""
    window = sa.func.int8range(window_start, window_start + WINDOW_S)
    is_area = (areas.c.site == site_key) & (areas.c.kind + ":" + areas.c.key == place)
    return sa.exists().where(is_area, ~areas.c.validity.contains(window)).correlate_except(areas)


def extend_validity(
    connection: sa.Connection, site_key: int, plan: Site, start: float, end: float
) -> None:
    """Record that the roll-ups of [start, end) were computed again with the areas of `plan`."""
    time_range = _to_multirange(math.floor(start), math.ceil(end))
    is_in_plan = sa.or_(
        (areas.c.kind == "floor") & areas.c.key.in_(plan.floor_keys),
        (areas.c.kind == "zone") & areas.c.key.in_(plan.zone_keys),
    )
    update = areas.update().filter_by(site=site_key)
    update = update.where(is_in_plan, ~areas.c.validity.contains(time_range))
    connection.execute(update.values(validity=areas.c.validity + time_range))


def _to_multirange(start: int, end: int) -> sa.ColumnElement[Any]:
    return sa.cast(sa.literal([Range(start, end)], INT8MULTIRANGE), INT8MULTIRANGE)
