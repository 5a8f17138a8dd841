"""The write side of the roll-ups: add a delta to the stored rows of every period."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS, RollupDelta
from probetrack.analytics.metrics.heat import HEAT_CELL, aggregate_heat_cells, compute_cell_size_m
from probetrack.analytics.periods import WINDOW_S, get_period_bounds
from probetrack.store.rollups import (
    CALENDAR_PERIODS,
    UPTIME_COLUMNS,
    dwell_rollups,
    flow_rollups,
    heat_rollups,
    rollups,
    totals,
)
from probetrack.store.sites import StoredSite, refresh_timezone

_AGGREGATES = [f"max({name})" if name == "peak_s" else f"sum({name})" for name in SUM_COLUMNS]
# A period is recomputed from the next shorter one, not incremented. That keeps `peak_s` a maximum,
# and carries over the limit on each window's uptime.
_RECOMPUTE_PERIODS = sa.text(f"""
    INSERT INTO rollups (site, period, place, time, {", ".join(SUM_COLUMNS)})
    SELECT :site, :period, changed.area_key, changed.start_time, aggregates.*
    FROM unnest(CAST(:area_keys AS text[]), CAST(:starts AS bigint[]), CAST(:ends AS bigint[]))
        AS changed (area_key, start_time, end_time),
    LATERAL (
        SELECT {", ".join(_AGGREGATES)}
        FROM rollups WHERE site = :site AND period = :source_period AND place = changed.area_key
            AND time >= changed.start_time AND time < changed.end_time
    ) AS aggregates
    ON CONFLICT (site, period, place, time)
    DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in SUM_COLUMNS)}
""")


def add_burst_counts(
    connection: sa.Connection, site_key: int, inside_count: int, outside_count: int
) -> None:
    counts = {"positions": inside_count, "passer_by_bursts": outside_count}
    statement = insert(totals).values(site=site_key, **counts)
    updates = {name: totals.c[name] + statement.excluded[name] for name in counts}
    connection.execute(statement.on_conflict_do_update(index_elements=["site"], set_=updates))


def lock_rollups(connection: sa.Connection, site_key: int) -> None:
    """Block other writers of the site's roll-ups and totals until the transaction ends."""
    add_burst_counts(connection, site_key, 0, 0)


def add_rollup_delta(
    connection: sa.Connection, site: StoredSite, delta: RollupDelta, *, is_live: bool
) -> None:
    lock_rollups(connection, site.key)
    site = refresh_timezone(connection, site)
    if len(delta.sums):
        _add_sums(connection, site, delta.sums)
    for table, rows in (dwell_rollups, delta.dwell), (flow_rollups, delta.flows):
        if rows is not None and len(rows):
            key_names = [column.name for column in table.primary_key if column.name != "site"]
            period_rows = _assign_calendar_periods(rows, site.plan.timezone).drop("end")
            _increment_rows(connection, table, site.key, period_rows.group_by(key_names).sum())
    if delta.heat is not None:
        _add_heat(connection, site, delta.heat)
    if delta.latest_online_time > 0:
        _save_progress(connection, site.key, delta.latest_online_time, is_live=is_live)


def _save_progress(
    connection: sa.Connection, site_key: int, latest_time: float, *, is_live: bool
) -> None:
    initial_values: dict[str, Any]
    if is_live:
        # No maximum is taken: the live time must follow a clock that is set back.
        initial_values = updates = {"live_until": latest_time, "live_updated": sa.func.now()}
    else:
        # Replays come in any order.
        initial_values = {"replayed_until": latest_time}
        updates = {"replayed_until": sa.func.greatest(totals.c.replayed_until, latest_time)}
    statement = insert(totals).values(site=site_key, **initial_values)
    connection.execute(statement.on_conflict_do_update(index_elements=["site"], set_=updates))


def _add_sums(connection: sa.Connection, site: StoredSite, sums: pl.DataFrame) -> None:
    # Two runs may cover the same window, but its uptime cannot exceed its length.
    upper_limits = dict.fromkeys(UPTIME_COLUMNS, WINDOW_S)
    _increment_rows(connection, rollups, site.key, sums.with_columns(period=WINDOW_S), upper_limits)
    source_period = WINDOW_S
    for period in reversed(CALENDAR_PERIODS):
        changed = _assign_period(sums.select("place", "time"), period, site.plan.timezone).unique()
        parameters = {
            "site": site.key,
            "period": period,
            "source_period": source_period,
            "area_keys": changed["place"].to_list(),
            "starts": changed["time"].to_list(),
            "ends": changed["end"].to_list(),
        }
        connection.execute(_RECOMPUTE_PERIODS, parameters)
        source_period = period


def _increment_rows(
    connection: sa.Connection,
    table: sa.Table,
    site_key: int,
    rows: pl.DataFrame,
    upper_limits: Mapping[str, float] = {},
) -> None:
    """Insert `rows`. Where a key exists, add to its values, up to each column's upper limit."""
    arrays = (sa.literal(column.to_list(), sa.ARRAY(table.c[column.name].type)) for column in rows)
    source = sa.select(sa.literal(site_key), *map(sa.func.unnest, arrays))
    statement = insert(table).from_select(["site", *rows.columns], source)
    updates: dict[str, Any] = {
        column.name: column + statement.excluded[column.name]
        for column in table.c
        if not column.primary_key
    }
    updates |= {name: sa.func.least(updates[name], limit) for name, limit in upper_limits.items()}
    connection.execute(statement.on_conflict_do_update(constraint=table.primary_key, set_=updates))


def _add_heat(connection: sa.Connection, site: StoredSite, heat: pl.DataFrame) -> None:
    """Merge `heat` with the stored cells here, because SQL cannot add to the packed column."""
    key_names = ("site", "period", "floor", "time")
    period_rows = _assign_calendar_periods(heat, site.plan.timezone)
    cells_by_key = {}
    for group_key, rows in period_rows.group_by("period", "floor", "time"):
        cells = rows.select("x", "y", "seconds").to_numpy(structured=True)
        cells_by_key[site.key, *group_key] = cells.astype(HEAT_CELL)
    query = sa.select(heat_rollups).where(sa.tuple_(*heat_rollups.c[key_names]).in_(cells_by_key))
    for *key_values, packed_cells in connection.execute(query):
        key = tuple(key_values)
        cells_by_key[key] = np.append(np.frombuffer(packed_cells, HEAT_CELL), cells_by_key[key])
    cell_m = compute_cell_size_m(site.plan)
    merged_rows = [
        dict(zip(key_names, key, strict=True), cells=aggregate_heat_cells(cells, cell_m).tobytes())
        for key, cells in cells_by_key.items()
    ]
    statement = insert(heat_rollups)
    upsert = statement.on_conflict_do_update(
        index_elements=key_names, set_={"cells": statement.excluded.cells}
    )
    connection.execute(upsert, merged_rows)


def _assign_calendar_periods(rows: pl.DataFrame, timezone: str) -> pl.DataFrame:
    """Return a copy of `rows` for each of CALENDAR_PERIODS."""
    return pl.concat(_assign_period(rows, period, timezone) for period in CALENDAR_PERIODS)


def _assign_period(rows: pl.DataFrame, period: int, timezone: str) -> pl.DataFrame:
    """Set each `time` to the start of its period, and add the columns `end` and `period`."""
    times, inverse = np.unique(rows["time"].to_numpy(), return_inverse=True)
    bounds = [get_period_bounds(time, period, timezone) for time in times.tolist()]
    starts, ends = np.array(bounds).T
    return rows.with_columns(time=starts[inverse], end=ends[inverse], period=period)
