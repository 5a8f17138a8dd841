"""Head counts, and the occupancy models that were fitted to them."""

from collections.abc import Mapping

import numpy as np
import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from probetrack.analytics.aggregation.presence import FEATURE_COLUMNS
from probetrack.analytics.area_keys import AreaMapping, get_stored_key
from probetrack.analytics.areas import Area, list_areas
from probetrack.analytics.occupancy_model import OccupancyModel, SiteOccupancyModels
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.errors import NotFoundError
from probetrack.store.areas import match_invalid_windows
from probetrack.store.policy import declare_policy
from probetrack.store.rollups import UPTIME_COLUMNS, rollups
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import StoredSite

head_counts = sa.Table(
    "head_counts",
    metadata,
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    define_site_column(primary_key=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("place", sa.Text, nullable=False),
    sa.Column("people", sa.Double, nullable=False),
    sa.Column("confirmed", sa.Boolean, server_default="true", nullable=False),
    sa.UniqueConstraint("site", "time", "place"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

people_models = sa.Table(
    "people_models",
    metadata,
    define_site_column(),
    sa.Column("place", sa.Text, primary_key=True),
    sa.Column("weights", ARRAY(sa.Double), nullable=False),
    sa.Column("covariance", ARRAY(sa.Double, dimensions=2), nullable=False),
    sa.Column("noise", sa.Double, nullable=False),
    sa.Column("head_counts", sa.Integer, nullable=False),
    sa.Column("input_digest", sa.Text),  # the same in all of a site's rows
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

_LOADED_SCHEMA = {
    "id": pl.Int64,
    "time": pl.Float64,
    "area_key": pl.String,
    "confirmed": pl.Boolean,
} | dict.fromkeys(["people", *FEATURE_COLUMNS, *UPTIME_COLUMNS], pl.Float64)


def upsert_head_counts(
    connection: sa.Connection, site: StoredSite, counts: pl.DataFrame, *, is_confirmed: bool
) -> list[int]:
    """Store `counts` (time, people, zone), unique by time and zone, and return each row's id."""
    rows = [
        {
            "site": site.key,
            "time": time,
            "people": people,
            "place": get_stored_key(site.plan, Area(None, zone)),
        }
        for time, people, zone in counts.select("time", "people", "zone").iter_rows()
    ]
    statement = insert(head_counts).values(confirmed=is_confirmed)
    upsert = statement.on_conflict_do_update(
        index_elements=["site", "time", "place"],
        set_={"people": statement.excluded.people, "confirmed": statement.excluded.confirmed},
    )
    stored = connection.execute(upsert.returning(*head_counts.c["time", "place", "id"]), rows)
    id_by_key = {(row.time, row.place): row.id for row in stored}
    return [id_by_key[row["time"], row["place"]] for row in rows]


def delete_head_count(connection: sa.Connection, site_key: int, head_count_id: int) -> None:
    statement = head_counts.delete().filter_by(site=site_key, id=head_count_id)
    if not connection.execute(statement).rowcount:
        raise NotFoundError(f"there is no head count {head_count_id}")


def has_head_counts(connection: sa.Connection, site_key: int) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(head_counts.c.site == site_key))))


def load_head_counts(
    connection: sa.Connection,
    site: StoredSite,
    *,
    head_count_ids: list[int] | None = None,
    time_range: tuple[float, float] | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> pl.DataFrame:
    """Return head counts, newest first, with the features and uptime of the nearest window."""
    feature_rows, uptime_rows = rollups.alias(), rollups.alias()
    uptime_keys = {
        get_stored_key(site.plan, area): get_stored_key(site.plan, area.uptime_area)
        for area in list_areas(site.plan)
    }
    uptime_key: sa.ColumnElement[str] = sa.literal(uptime_keys, sa.JSON).op("->>")(
        head_counts.c.place
    )
    window_index = sa.cast(sa.func.floor(head_counts.c.time / WINDOW_S + 0.5), sa.BigInteger)
    is_invalid = match_invalid_windows(site.key, head_counts.c.place, window_index * WINDOW_S)
    uptime_key = sa.case((~is_invalid, uptime_key))
    query = sa.select(
        *head_counts.c["id", "time", "place", "confirmed", "people"],
        *(sa.func.coalesce(feature_rows.c[name], 0) for name in FEATURE_COLUMNS),
        *(sa.func.coalesce(uptime_rows.c[name], 0) for name in UPTIME_COLUMNS),
    ).select_from(head_counts)
    for table, area_key in (feature_rows, head_counts.c.place), (uptime_rows, uptime_key):
        join_condition = sa.and_(
            table.c.site == site.key,
            table.c.period == WINDOW_S,
            table.c.time == window_index * WINDOW_S,
            table.c.place == area_key,
        )
        query = query.outerjoin(table, join_condition)
    query = query.where(head_counts.c.site == site.key)
    if head_count_ids is not None:
        id_array = sa.literal(head_count_ids, ARRAY(sa.BigInteger))
        query = query.where(head_counts.c.id == sa.any_(id_array))
    if time_range is not None:
        start, end = time_range
        query = query.where(head_counts.c.time >= start, head_counts.c.time < end)
    query = query.order_by(head_counts.c.time.desc(), head_counts.c.id).offset(offset).limit(limit)
    rows = [tuple(row) for row in connection.execute(query)]
    counts = pl.DataFrame(rows, _LOADED_SCHEMA, orient="row")
    return counts.with_columns(pl.col("area_key").replace(AreaMapping.to_ids(site.plan).places))


def replace_occupancy_models(
    connection: sa.Connection, site: StoredSite, models_by_area_key: Mapping[str, OccupancyModel]
) -> None:
    places = AreaMapping.to_keys(site.plan).places
    rows = [
        {
            "site": site.key,
            "place": places.get(area_key, area_key),
            "weights": model.weights.tolist(),
            "covariance": model.covariance.tolist(),
            "noise": model.noise_scale,
            "head_counts": model.head_count_total,
        }
        for area_key, model in models_by_area_key.items()
    ]
    connection.execute(people_models.delete().filter_by(site=site.key))
    if rows:
        connection.execute(people_models.insert(), rows)


def load_input_digest(connection: sa.Connection, site_key: int) -> str | None:
    query = sa.select(people_models.c.input_digest).filter_by(site=site_key).limit(1)
    digest: str | None = connection.scalar(query)
    return digest


def store_input_digest(connection: sa.Connection, site_key: int, digest: str) -> None:
    connection.execute(people_models.update().filter_by(site=site_key).values(input_digest=digest))


def load_occupancy_models(connection: sa.Connection, site: StoredSite) -> SiteOccupancyModels:
    area_keys = AreaMapping.to_ids(site.plan).places
    models = {
        area_keys.get(row.place, row.place): OccupancyModel(
            np.array(row.weights), np.array(row.covariance), row.noise, row.head_counts
        )
        for row in connection.execute(sa.select(people_models).filter_by(site=site.key))
    }
    return SiteOccupancyModels(models, has_several_floors=len(site.plan.floors) > 1)
