"""Refined positions, the queue of visits to refine, and the late readings that refinement uses."""

from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from probetrack.common.records import METHODS, Ints, PositionArray, ReadingArray, allocate_readings
from probetrack.common.tabular import POSITION_SCHEMA
from probetrack.store import copy
from probetrack.store.areas import select_floor_id
from probetrack.store.partitions import BY_DAY_STORED
from probetrack.store.policy import PROFILE_RETENTION, declare_policy
from probetrack.store.positions import define_position_columns, encode_position_columns, read_table
from probetrack.store.schema import Timestamp, define_site_column, match_any, metadata
from probetrack.store.sites import StoredSite
from probetrack.store.zone_erasures import match_pending_rows

_REFINED_METHOD = METHODS.index("refined")
VISITS_PER_TASK = 200

refined = sa.Table(
    "refined",
    metadata,
    # Copied from the live row, so that both expire together.
    sa.Column("stored", Timestamp, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    *define_position_columns(),
    sa.Column("floor", sa.Text, nullable=False),
    sa.Index(None, "visit", "time"),
    sa.Index(None, "stored", postgresql_using="brin"),
    postgresql_partition_by=BY_DAY_STORED,
    info=declare_policy(erase_by=["visit"], retention=[PROFILE_RETENTION], in_backup=True),
)

late_readings = sa.Table(
    "late_readings",
    metadata,
    sa.Column("stored", Timestamp, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("device", sa.BigInteger, nullable=False),
    sa.Column("site", sa.Integer, nullable=False),
    sa.Column("rssi", sa.REAL, nullable=False),
    sa.Column("frequency", sa.Integer, nullable=False),
    sa.Column("sniffer", sa.SmallInteger, nullable=False),  # its index in the sniffer registry
    sa.Index(None, "device"),
    sa.Index(None, "stored", postgresql_using="brin"),
    postgresql_partition_by=BY_DAY_STORED,
    info=declare_policy(erase_by=["device"], retention=[PROFILE_RETENTION], in_backup=True),
)

refinement_tasks = sa.Table(
    "refinement_tasks",
    metadata,
    define_site_column(),
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("run", sa.Text, nullable=False),
    sa.Column("queued", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("visits", ARRAY(sa.BigInteger), nullable=False),
    # Infinite for visits that have ended.
    sa.Column("until", sa.Double, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

# Counts of the ended visits that have more than one position.
refinement_totals = sa.Table(
    "refinement_totals",
    metadata,
    define_site_column(),
    sa.Column("refined", sa.BigInteger, nullable=False),
    sa.Column("skipped", sa.BigInteger, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class RefinementTask(NamedTuple):
    run: str
    queued: datetime
    visits: list[int]
    until: float


def queue_visits(
    connection: sa.Connection, site_key: int, run_id: str, visits: Ints, until: float
) -> None:
    batches = (visits[i : i + VISITS_PER_TASK] for i in range(0, len(visits), VISITS_PER_TASK))
    task = {"site": site_key, "run": run_id, "until": until}
    connection.execute(refinement_tasks.insert(), [task | {"visits": g.tolist()} for g in batches])


def lock_refinement(connection: sa.Connection, site_key: int) -> None:
    """Wait for the task in progress, and keep `pop_task` from starting another."""
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_REFINED_METHOD, site_key)))


def pop_task(connection: sa.Connection, site_key: int) -> RefinementTask | None:
    """Remove and return the oldest task, unless another transaction is refining this site."""
    tasks = refinement_tasks
    if not connection.scalar(
        sa.select(sa.func.pg_try_advisory_xact_lock(_REFINED_METHOD, site_key))
    ):
        return None
    oldest_id = sa.select(sa.func.min(tasks.c.id)).filter_by(site=site_key).scalar_subquery()
    deletion = tasks.delete().where(tasks.c.site == site_key, tasks.c.id == oldest_id)
    row = connection.execute(
        deletion.returning(*(tasks.c[name] for name in RefinementTask._fields))
    ).first()
    return None if row is None else RefinementTask(*row)


def count_tasks(connection: sa.Connection, site_key: int, run_id: str) -> int:
    query = sa.select(sa.func.count(refinement_tasks.c.id)).filter_by(site=site_key, run=run_id)
    return connection.scalar(query) or 0


def add_totals(
    connection: sa.Connection, site_key: int, *, refined_count: int, skipped_count: int
) -> None:
    row = insert(refinement_totals).values(
        site=site_key, refined=refined_count, skipped=skipped_count
    )
    sums = {name: refinement_totals.c[name] + row.excluded[name] for name in ("refined", "skipped")}
    connection.execute(row.on_conflict_do_update(index_elements=["site"], set_=sums))


def load_refined_fraction(connection: sa.Connection, site_key: int) -> float | None:
    row = connection.execute(refinement_totals.select().filter_by(site=site_key)).first()
    return None if row is None else float(row.refined / (row.refined + row.skipped))


def load_last_refined_times(
    connection: sa.Connection, site_key: int, visits: list[int]
) -> dict[int, float]:
    """Return the time of each visit's newest refined row."""
    query = sa.select(refined.c.visit, sa.func.max(refined.c.time)).group_by(refined.c.visit)
    rows = connection.execute(
        query.where(refined.c.site == site_key, match_any(refined.c.visit, visits))
    )
    return {visit: time for visit, time in rows}  # noqa: C416  (a Result has keys, so dict() fails)


def save_refined_positions(
    connection: sa.Connection, site: StoredSite, rows: PositionArray, stored_us: Ints
) -> None:
    columns = {"stored": copy.encode_microseconds(stored_us), **encode_position_columns(site, rows)}
    copy.copy_rows(connection, refined.name, copy.encode_rows(columns))


def merge_refined_positions(
    connection: sa.Connection, site_key: int, page: pl.DataFrame
) -> pl.DataFrame:
    """Replace a page's live positions by their refined ones, where there are any."""
    if page.is_empty():
        return page
    visits = page["visit"].unique()
    visit_ids = visits.str.slice(1).str.to_integer(base=16)
    schema = {name: POSITION_SCHEMA[name] for name in ("time", "x", "y", "floor", "accuracy")}
    columns = {name: refined.c[name] for name in schema}
    floor_id = select_floor_id(connection, site_key, refined.c.floor)
    query = sa.select(refined.c.visit, *(columns | {"floor": floor_id}).values()).where(
        refined.c.site == site_key,
        match_any(refined.c.visit, visit_ids.to_list()),
        refined.c.time.between(page["time"].min(), page["time"].max()),
        ~match_pending_rows(connection, site_key, refined),
    )
    refined_rows = read_table(connection, query, pl.Schema({"visit": pl.Int64(), **schema}))
    refined_rows = refined_rows.with_columns(
        pl.col("visit").replace_strict(visit_ids, visits, return_dtype=pl.String),
        method=pl.lit(METHODS[_REFINED_METHOD]),
    )
    return page.update(refined_rows.unique(["visit", "time"]), on=["visit", "time"])


def encode_late_readings(
    site: StoredSite, readings: ReadingArray, stored: float
) -> copy.EncodedRows:
    return copy.encode_rows(
        {
            "stored": copy.encode_timestamps(np.full(len(readings), stored)),
            "time": copy.encode_numbers(readings["time"], "f8"),
            "device": copy.encode_numbers(readings["device"], "i8"),
            "site": copy.encode_numbers(np.full(len(readings), site.key), "i4"),
            "rssi": copy.encode_numbers(readings["rssi"], "f4"),
            "frequency": copy.encode_numbers(readings["frequency"], "i4"),
            "sniffer": copy.encode_numbers(site.to_registry_indexes(readings["sniffer"]), "i2"),
        }
    )


def load_late_readings(
    connection: sa.Connection, site: StoredSite, devices: Ints, start: float, end: float
) -> ReadingArray:
    names = ("time", "device", "rssi", "frequency", "sniffer")
    query = sa.select(*(late_readings.c[name] for name in names)).where(
        late_readings.c.site == site.key,
        match_any(late_readings.c.device, devices.tolist()),
        late_readings.c.time.between(start, end),
    )
    rows = connection.execute(query).all()
    readings = allocate_readings(len(rows))
    for name, values in zip(names, zip(*rows, strict=True), strict=False):
        readings[name] = values
    readings["sniffer"] = site.to_plan_indexes(readings["sniffer"])
    return readings.compress(readings["sniffer"] >= 0)
