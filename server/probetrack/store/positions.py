"""Live positions, each with the measurements that it was computed from."""

from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.common.identifiers import Labels
from probetrack.common.records import METHODS, Bursts, PositionArray
from probetrack.common.tabular import ACCURACY_DECIMALS, COORDINATE_DECIMALS, POSITION_SCHEMA
from probetrack.store import copy
from probetrack.store.areas import select_floor_id
from probetrack.store.partitions import BY_DAY_STORED
from probetrack.store.policy import PROFILE_RETENTION, declare_policy
from probetrack.store.schema import Timestamp, match_any, metadata
from probetrack.store.sites import StoredSite, load_retention_s
from probetrack.store.zone_erasures import match_pending_rows

_FIELD_SEPARATOR = "\t"  # No stored name holds a control character.
# The `readings` column holds one of these for each sniffer, identified by its registry index.
STORED_MEASUREMENT = np.dtype(
    [("rssi", "<f4"), ("sniffer", "<i2"), ("readings", "<u2"), ("frequency", "<u2")]
)


def define_position_columns() -> list[sa.Column[Any]]:
    """Return the column definitions that `positions` and `refined` share."""
    return [
        sa.Column("visit", sa.BigInteger, nullable=False),
        sa.Column("x", sa.Double, nullable=False),
        sa.Column("y", sa.Double, nullable=False),
        sa.Column("accuracy", sa.Double, nullable=False),
        sa.Column("site", sa.Integer, nullable=False),
        sa.Column("model_version", sa.Integer, nullable=False),
    ]


positions = sa.Table(
    "positions",
    metadata,
    # Widest first, which leaves no padding. No foreign key: checking one would halve COPY's rate.
    sa.Column("stored", Timestamp, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("device", sa.BigInteger, nullable=False),
    *define_position_columns(),
    # True on at least one row for each device of a visit, so the visit can be found by device.
    sa.Column("opens", sa.Boolean, nullable=False),
    sa.Column("replayed", sa.Boolean, nullable=False),
    sa.Column("floor", sa.Text, nullable=False),  # the floor's key
    sa.Column("method", sa.Text, nullable=False),
    sa.Column("label", sa.Text),  # the device's name, where it is not a pseudonym
    sa.Column("readings", sa.LargeBinary, nullable=False),
    sa.Index(None, "site", "time"),
    sa.Index(None, "visit"),
    sa.Index(None, "stored", postgresql_using="brin"),
    # Device ids are random, which makes index inserts slow, so only `opens` rows are indexed.
    sa.Index(None, "device", postgresql_where=sa.text("opens")),
    postgresql_partition_by=BY_DAY_STORED,
    # Not by device: only `opens` rows are indexed by it, so that would scan the table.
    info=declare_policy(erase_by=["visit"], retention=[PROFILE_RETENTION], in_backup=True),
)


class Cursor(NamedTuple):
    """A pagination cursor: start at `time`, and skip the first `skip` rows with that time."""

    time: float
    skip: int = 0


def encode_positions(
    site: StoredSite,
    rows: PositionArray,
    bursts: Bursts,
    labels: Labels,
    stored: float,
    *,
    replayed: bool,
) -> copy.EncodedRows:
    row_count = len(rows)
    measurements = bursts.measurements.astype(STORED_MEASUREMENT)
    measurements["sniffer"] = site.to_registry_indexes(measurements["sniffer"])
    names = [labels.get(device) for device in rows["device"].tolist()] if labels else [None]
    return copy.encode_rows(
        {
            "stored": copy.encode_timestamps(np.full(row_count, stored)),
            **encode_position_columns(site, rows),
            "device": copy.encode_numbers(rows["device"], "i8"),
            "opens": copy.encode_numbers(rows["opens"], "u1"),
            "replayed": copy.encode_numbers(np.full(row_count, replayed), "u1"),
            "method": copy.encode_texts(METHODS, rows["method"]),
            "label": copy.encode_texts(names, np.arange(row_count) % len(names)),
            "readings": copy.encode_slices(
                measurements, bursts.rows["first"], bursts.rows["count"]
            ),
        }
    )


def encode_position_columns(site: StoredSite, rows: PositionArray) -> dict[str, copy.EncodedColumn]:
    """Encode the columns that `positions` and `refined` share."""
    return {
        "time": copy.encode_numbers(rows["time"], "f8"),
        "visit": copy.encode_numbers(rows["visit"], "i8"),
        "x": copy.encode_numbers(rows["x"].round(COORDINATE_DECIMALS), "f8"),
        "y": copy.encode_numbers(rows["y"].round(COORDINATE_DECIMALS), "f8"),
        "accuracy": copy.encode_numbers(
            rows["accuracy"].astype(float).round(ACCURACY_DECIMALS), "f8"
        ),
        "site": copy.encode_numbers(np.full(len(rows), site.key), "i4"),
        "model_version": copy.encode_numbers(np.full(len(rows), site.model_version), "i4"),
        "floor": copy.encode_texts(site.plan.floor_keys, rows["floor"]),
    }


def find_device_visits(connection: sa.Connection, site_key: int, devices: list[int]) -> list[int]:
    """Return the ids of the visits of `devices`, oldest first."""
    query = sa.select(positions.c.visit).distinct().where(_match_site_without_index(site_key))
    return sorted(
        connection.scalars(query.where(positions.c.opens, positions.c.device.in_(devices)))
    )


def find_visit_devices(connection: sa.Connection, site_key: int, visits: list[int]) -> list[int]:
    query = sa.select(positions.c.device).distinct().where(match_visits(site_key, visits))
    return list(connection.scalars(query))


def filter_stored_visits(connection: sa.Connection, site_key: int, visits: list[int]) -> list[int]:
    """Return the ids in `visits` that have a stored position."""
    return list(
        connection.scalars(
            sa.select(positions.c.visit).distinct().where(match_visits(site_key, visits))
        )
    )


def load_newest_position(
    connection: sa.Connection, site_key: int, visits: list[int]
) -> pl.DataFrame:
    query = _select_servable(connection, site_key).where(match_visits(site_key, visits[-1:]))
    return read_table(connection, query.order_by(positions.c.time.desc()).limit(1))


def load_page(
    connection: sa.Connection,
    site_key: int,
    start: Cursor,
    end: float,
    limit: int,
    visits: list[int] | None = None,
) -> tuple[pl.DataFrame, Cursor | None]:
    """Return positions before `end` in time order, and where the next page starts."""
    is_selected = positions.c.site == site_key if visits is None else match_visits(site_key, visits)
    query = _select_servable(connection, site_key)
    query = query.where(is_selected, positions.c.time >= start.time, positions.c.time < end)
    query = query.order_by(positions.c.time, positions.c.visit, positions.c.device)
    if visits is None:
        # With stale statistics the planner would sort all that is left of the range for each page.
        connection.exec_driver_sql("SET LOCAL enable_sort = off")
    table = read_table(connection, query.offset(start.skip).limit(limit + 1))
    table = table.sort("time", "visit", maintain_order=True)
    if len(table) <= limit:
        return table, None
    page, time = table.head(limit), table["time"][limit]
    skipped_count = start.skip if time == start.time else 0
    return page, Cursor(time, skipped_count + int((page["time"] == time).sum()))


def match_visits(site_key: int, visits: list[int]) -> sa.ColumnElement[bool]:
    return _match_site_without_index(site_key) & match_any(positions.c.visit, visits)


def _match_site_without_index(site_key: int) -> sa.ColumnElement[bool]:
    """Match the site without its index, which stale statistics would prefer to the visit's."""
    return positions.c.site + 0 == site_key


def _select_servable(connection: sa.Connection, site_key: int) -> sa.Select[Any]:
    """Select positions as users see them, without expired ones or those pending erasure."""

    def format_hex(column: sa.Column[int]) -> sa.ColumnElement[str]:
        return sa.func.lpad(sa.func.to_hex(column), 16, "0", type_=sa.Text)

    formatted_columns = {
        "device": sa.func.coalesce(positions.c.label, format_hex(positions.c.device)),
        "visit": "v" + format_hex(positions.c.visit),
        "floor": select_floor_id(connection, site_key, positions.c.floor),
    }
    query = sa.select(*(formatted_columns.get(name, positions.c[name]) for name in POSITION_SCHEMA))
    # The retention job runs only once a worker holds the site. The subtraction keeps the planner
    # off the index on `stored`.
    retention = timedelta(seconds=load_retention_s(connection, site_key))
    is_retained = sa.func.now() - positions.c.stored < retention
    return query.where(is_retained, ~match_pending_rows(connection, site_key, positions))


def read_table(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    schema: pl.Schema = POSITION_SCHEMA,
) -> pl.DataFrame:
    """Fetch the rows as one delimited string, which is several times faster than row objects."""
    rows = query.subquery()
    line = sa.func.concat_ws(_FIELD_SEPARATOR, *rows.c)
    text = connection.scalar(sa.select(sa.func.string_agg(line, "\n")))
    if text is None:
        return pl.DataFrame(schema=schema)
    return pl.read_csv(
        text.encode(), has_header=False, schema=schema, separator=_FIELD_SEPARATOR, quote_char=None
    )
