"""Tables partitioned by the UTC day on which their rows were stored."""

import re
from datetime import UTC, date, datetime, timedelta

import sqlalchemy as sa

from probetrack.store.schema import load_schema

BY_DAY_STORED = "RANGE (stored)"
DAYS_AHEAD = 2
PARTITION_NAME = re.compile(r"(?P<table>\w+)_(?P<day>\d{8})")
_PARTITION_LOCK = 0x7061727473


def list_partitioned_tables() -> list[sa.Table]:
    tables = load_schema().sorted_tables
    return [t for t in tables if t.dialect_options["postgresql"]["partition_by"] == BY_DAY_STORED]


def ensure_partitions(connection: sa.Connection, now: float) -> None:
    """Create the partitions for the day of `now` and the next DAYS_AHEAD days."""
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_PARTITION_LOCK)))
    today = datetime.fromtimestamp(now, UTC).date()
    for table in list_partitioned_tables():
        for day_offset in range(DAYS_AHEAD + 1):
            _ensure_partition(connection, table.name, today + timedelta(day_offset))


def _ensure_partition(connection: sa.Connection, table: str, day: date) -> None:
    name = f"{table}_{day:%Y%m%d}"
    if connection.scalar(sa.select(sa.func.to_regclass(name))) is None:
        # Attached in a second step, which unlike PARTITION OF does not block readers and writers.
        connection.exec_driver_sql(f"CREATE TABLE {name} (LIKE {table} INCLUDING ALL)")
        connection.exec_driver_sql(
            f"ALTER TABLE {table} ATTACH PARTITION {name}"
            f" FOR VALUES FROM ('{day} 00:00Z') TO ('{day + timedelta(1)} 00:00Z')"
        )


def drop_partitions_started_before(connection: sa.Connection, cutoff: float) -> None:
    """Drop every partition that may hold a row stored before `cutoff`."""
    last_day = f"{datetime.fromtimestamp(cutoff, UTC):%Y%m%d}"
    partition_names = sa.text(
        "SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = to_regclass(:table)"
    )
    # While DROP TABLE waits for a slow reader's lock, it blocks every writer.
    connection.exec_driver_sql("SET LOCAL lock_timeout = '300ms'")
    for table in list_partitioned_tables():
        for name in connection.scalars(partition_names, {"table": table.name}).all():
            if (match := PARTITION_NAME.fullmatch(name)) and match["day"] <= last_day:
                connection.exec_driver_sql(f"DROP TABLE IF EXISTS {name}")
