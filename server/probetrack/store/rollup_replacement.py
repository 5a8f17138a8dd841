"""Replace the roll-ups of a time range, and derive the longer periods that contain it again."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import sqlalchemy as sa

from probetrack.analytics.aggregation.aggregator import RollupDelta
from probetrack.analytics.periods import HOUR_S, WINDOW_S, get_period_bounds
from probetrack.store.input_windows import UNKNOWN_RUN, input_windows
from probetrack.store.rollup_derivation import (
    derive_calendar_periods,
    list_rollup_tables,
    match_rows,
)
from probetrack.store.rollup_writes import add_rollup_delta, lock_rollups
from probetrack.store.rollups import rollups, totals
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite


def replace_rollups(
    connection: sa.Connection, site: StoredSite, start: int, end: int, deltas: Sequence[RollupDelta]
) -> None:
    """Replace [start, end) by the part of `deltas` that is in it.

    `start` must begin a local hour, and `end` a window. If `end` is within an hour, the tables
    that have no shorter period keep that hour.
    """
    lock_rollups(connection, site.key)
    hour_end = get_period_bounds(end, HOUR_S, site.plan.timezone)[0]
    for table in list_rollup_tables():
        period, table_end = (WINDOW_S, end) if table is rollups else (HOUR_S, hour_end)
        connection.execute(table.delete().where(match_rows(table, site, period, start, table_end)))
    if deltas:
        delta = _merge_deltas(deltas, start, end, hour_end)
        add_rollup_delta(connection, site, delta, is_live=False)
    derive_calendar_periods(connection, site, start, end)
    save_replayed_time(connection, site.key)


def save_replayed_time(connection: sa.Connection, site_key: int) -> None:
    """Set `replayed_until` to the end of the replays that remain."""
    latest = sa.select(sa.func.max(input_windows.c.last)).filter_by(site=site_key)
    replayed = latest.where(input_windows.c.run.not_in([LIVE, UNKNOWN_RUN])).scalar_subquery()
    unattributed = latest.filter_by(run=UNKNOWN_RUN).scalar_subquery()
    earlier = sa.case((totals.c.replayed_until <= unattributed, totals.c.replayed_until))
    update = totals.update().filter_by(site=site_key)
    connection.execute(update.values(replayed_until=sa.func.greatest(replayed, earlier)))


def _merge_deltas(
    deltas: Sequence[RollupDelta], start: int, end: int, hour_end: int
) -> RollupDelta:
    tables: dict[str, Any] = {}
    for name, values in zip(RollupDelta._fields, zip(*deltas, strict=True), strict=True):
        if parts := [value for value in values if isinstance(value, pl.DataFrame)]:
            is_in_range = pl.col("time").is_between(
                start, end if name == "sums" else hour_end, "left"
            )
            table = pl.concat(parts, how="vertical_relaxed").filter(is_in_range)
            tables[name] = table if len(table) or name == "sums" else None
    tables["sums"] = tables["sums"].group_by("time", "place").sum()
    return deltas[0]._replace(latest_online_time=0, **tables)
