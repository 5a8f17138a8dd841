"""Replace or delete the positions of a time range, with the rows that are derived from them.

New positions are staged in a temporary table. Only the visits that differ are then rewritten, so
the others keep their refined tracks, and a few late readings cost few writes.
"""

import math

import numpy as np
import sqlalchemy as sa

from probetrack.store.positions import positions
from probetrack.store.refined import late_readings, queue_visits

STAGING_TABLE = "staged_positions"

_COLUMN_NAMES = ", ".join(positions.c.keys())
_IN_RANGE = "site = :site AND time >= :start AND time < :end"
_SUMMARIZE_VISITS = """
    SELECT visit, count(*) AS row_count, bit_xor(hash_record_extended(
        (time, device, x, y, accuracy, floor, method, model_version, readings), 0
    )) AS checksum
    FROM {table} WHERE {condition} GROUP BY visit
"""
_FIND_CHANGED_VISITS = f"""
    INSERT INTO changed_visits SELECT visit, staged.row_count
    FROM ({_SUMMARIZE_VISITS.format(table="positions", condition=_IN_RANGE)}) AS existing
    FULL JOIN ({_SUMMARIZE_VISITS.format(table=STAGING_TABLE, condition="true")}) AS staged
        USING (visit)
    WHERE (existing.row_count, existing.checksum)
        IS DISTINCT FROM (staged.row_count, staged.checksum)
"""
_IS_CHANGED = "visit IN (SELECT visit FROM changed_visits)"
# Lookups by device, and so exclusions, find a visit only through a row with `opens`. The addition
# to `site` prevents a scan of the site's index.
_REOPEN_REMAINING_ROWS = f"""
    UPDATE positions SET opens = true WHERE site + 0 = :site AND (visit, device, time) IN (
        SELECT visit, device, min(time) FROM positions
        WHERE site = :site AND time >= :day_start AND time < :day_end AND {_IS_CHANGED}
        GROUP BY visit, device
    )
    RETURNING visit
"""
# No visit is longer than a key day.
_MAX_VISIT_S = 2 * 86_400


def create_staging_table(connection: sa.Connection) -> None:
    """Create STAGING_TABLE until the transaction ends."""
    # Not `LIKE positions`, whose lock would keep expired partitions from being dropped.
    columns = ", ".join(f"{c.name} {c.type.compile(connection.dialect)}" for c in positions.c)
    connection.exec_driver_sql(f"CREATE TEMPORARY TABLE {STAGING_TABLE} ({columns}) ON COMMIT DROP")


def replace_positions(
    connection: sa.Connection, site_key: int, start: float, end: float, origin: str
) -> None:
    """Replace the positions of [start, end) by the staged ones, and queue their refinement.

    The caller must hold the site's refinement lock.
    """
    parameters = {"site": site_key, "start": start, "end": end}
    parameters |= {"day_start": start - _MAX_VISIT_S, "day_end": end + _MAX_VISIT_S}
    for statement in (
        "CREATE TEMPORARY TABLE changed_visits (visit bigint, row_count bigint)",
        _FIND_CHANGED_VISITS,
        "ANALYZE changed_visits",
        f"DELETE FROM positions WHERE {_IN_RANGE} AND {_IS_CHANGED}",
        f"DELETE FROM refined WHERE site = :site AND {_IS_CHANGED}",
    ):
        connection.execute(sa.text(statement), parameters)
    visits = set(connection.scalars(sa.text(_REOPEN_REMAINING_ROWS), parameters))
    connection.exec_driver_sql(
        f"INSERT INTO positions ({_COLUMN_NAMES})"
        f" SELECT {_COLUMN_NAMES} FROM {STAGING_TABLE} WHERE {_IS_CHANGED}"
    )
    query = "SELECT visit FROM changed_visits WHERE row_count > 1"
    visits.update(connection.scalars(sa.text(query)))
    connection.exec_driver_sql("DROP TABLE changed_visits")
    if visits:
        queue_visits(connection, site_key, origin, np.array(sorted(visits)), math.inf)
    # They are now part of the bursts, to which refinement would add them again.
    is_in_range = (late_readings.c.time >= start) & (late_readings.c.time < end)
    connection.execute(late_readings.delete().filter_by(site=site_key).where(is_in_range))
