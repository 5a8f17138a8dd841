"""Delete rows as their tables' policies declare: by device, and by age."""

from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from probetrack.site.privacy import DAY_S, MAX_RETENTION_DAYS, Privacy
from probetrack.store.partitions import list_partitioned_tables
from probetrack.store.policy import RetentionRule, get_policy
from probetrack.store.positions import find_device_visits, find_visit_devices
from probetrack.store.reading_blocks import erase_block_devices
from probetrack.store.schema import load_schema, match_any


def erase_devices(connection: sa.Connection, site_key: int, devices: list[int]) -> None:
    """Delete the rows of `devices`, and every row of their visits."""
    ids_by_column = {"device": devices, "visit": find_device_visits(connection, site_key, devices)}
    # A linked address's readings would otherwise bring the visit back in a recomputation.
    linked_devices = find_visit_devices(connection, site_key, ids_by_column["visit"])
    for table in load_schema().sorted_tables:
        for column in get_policy(table).erase_by:
            if column == "devices":
                erase_block_devices(connection, site_key, [*devices, *linked_devices])
            elif ids := ids_by_column[column]:
                deletion = table.delete().filter_by(site=site_key)
                connection.execute(deletion.where(match_any(table.c[column], ids)))


def delete_expired_rows(
    connection: sa.Connection, site_key: int, privacy: Privacy, now: float, margin_s: float = 0
) -> None:
    """Enforce every table's retention rules for one site.

    Rows are deleted `margin_s` before they expire. Under the longest retention period, the
    partitioned tables are left to `drop_partitions_started_before`, which is much cheaper.
    """
    has_longest_retention = privacy.retention_s == MAX_RETENTION_DAYS * DAY_S
    skipped_tables = list_partitioned_tables() if has_longest_retention else []
    for table in load_schema().sorted_tables:
        if table in skipped_tables:
            continue
        for rule in get_policy(table).retention:
            if rule.max_age == timedelta(0):
                is_expired = _match_until(table.c[rule.time_column], now)
            else:
                cutoff = now + margin_s - _get_max_age_s(rule, privacy)
                is_expired = _match_until(table.c[rule.time_column], cutoff)
                is_expired &= table.c.site == site_key
            if rule.if_not_null is not None:
                is_expired &= table.c[rule.if_not_null].is_not(None)
            connection.execute(table.delete().where(is_expired))


def _get_max_age_s(rule: RetentionRule, privacy: Privacy) -> float:
    return privacy.retention_s if rule.max_age == "profile" else rule.max_age.total_seconds()


def _match_until(column: sa.ColumnElement[Any], cutoff: float) -> sa.ColumnElement[bool]:
    """Return `column <= cutoff` for a timestamp column, or for one in Unix seconds."""
    is_timestamp = isinstance(column.type, sa.DateTime)
    return column <= (datetime.fromtimestamp(cutoff, UTC) if is_timestamp else cutoff)
