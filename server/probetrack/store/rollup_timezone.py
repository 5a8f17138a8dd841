"""Move the stored hours, days and weeks to the boundaries of a site's new time zone.

Sums are derived again from their five-minute windows. Dwell, flows and heat have no windows, so
where the offset changes by a fraction of an hour, each stored hour is divided between the two new
hours in proportion to the sums of its windows.
"""

from itertools import batched

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.aggregation.aggregator import RollupDelta
from probetrack.analytics.areas import FLOOR_PREFIX, WHOLE_SITE
from probetrack.analytics.metrics.heat import HEAT_CELL
from probetrack.analytics.periods import HOUR_S, WEEK_S, WINDOW_S, get_period_bounds
from probetrack.store.rollup_derivation import derive_calendar_periods
from probetrack.store.rollup_writes import add_rollup_delta, lock_rollups
from probetrack.store.rollups import dwell_rollups, flow_rollups, heat_rollups, rollups
from probetrack.store.sites import StoredSite

_HOURS_PER_BATCH = 168


def realign_rollups(connection: sa.Connection, site: StoredSite) -> None:
    """`site` has the new time zone. No total changes."""
    lock_rollups(connection, site.key)
    query = sa.select(rollups.c.time).filter_by(site=site.key, period=HOUR_S).distinct()
    if not (hour_starts := sorted(connection.scalars(query))):
        return
    bounds = {start: get_period_bounds(start, HOUR_S, site.plan.timezone) for start in hour_starts}
    split_times = [(start, end) for start, (first, end) in bounds.items() if first != start]
    for batch in batched(split_times, _HOURS_PER_BATCH, strict=False):
        add_rollup_delta(
            connection, site, _pop_split_hours(connection, site, dict(batch)), is_live=False
        )
    # The margin includes the rows of the old time zone's first week.
    derive_calendar_periods(
        connection, site, hour_starts[0] - WEEK_S - HOUR_S, hour_starts[-1] + 2 * HOUR_S
    )


def _pop_split_hours(
    connection: sa.Connection, site: StoredSite, split_times: dict[int, int]
) -> RollupDelta:
    """Delete the hours that start at the keys of `split_times`, and return them in two parts."""

    def pop_rows(table: sa.Table, place: sa.ColumnElement[str] | str, weight: str) -> pl.DataFrame:
        """Add the columns `split_time` and `fraction`, which is the part of `weight` before it."""
        split_time = sa.cast(sa.case(split_times, value=table.c.time), sa.BigInteger)
        first_weight = sa.func.sum(
            rollups.c[weight] * sa.cast(rollups.c.time < split_time, sa.Integer)
        )
        fraction = sa.select(first_weight / sa.func.nullif(sa.func.sum(rollups.c[weight]), 0))
        fraction = fraction.where(
            rollups.c.site == site.key,
            rollups.c.period == WINDOW_S,
            rollups.c.place == place,
            rollups.c.time.between(table.c.time, table.c.time + HOUR_S - 1),
        )
        columns = [
            *(column for column in table.c if column.name not in ("site", "period")),
            split_time.label("split_time"),
            sa.func.coalesce(fraction.correlate(table).scalar_subquery(), 0.5).label("fraction"),
        ]
        is_split = (
            (table.c.site == site.key) & (table.c.period == HOUR_S) & table.c.time.in_(split_times)
        )
        rows = [tuple(row) for row in connection.execute(sa.select(*columns).where(is_split))]
        connection.execute(table.delete().where(is_split))
        return pl.DataFrame(rows, [column.name for column in columns], orient="row")

    dwell = pop_rows(dwell_rollups, dwell_rollups.c.place, "visits")
    flows = pop_rows(flow_rollups, WHOLE_SITE.key, "visits")
    heat = pop_rows(heat_rollups, FLOOR_PREFIX + heat_rollups.c.floor, "peak_s")
    return RollupDelta(
        latest_online_time=0,
        sums=pl.DataFrame(),
        dwell=_split_counts(dwell.sort("bin"), "visits", "place") if len(dwell) else None,
        flows=_split_counts(flows, "moves", "from_zone") if len(flows) else None,
        heat=_split_heat(heat) if len(heat) else None,
    )


def _split_counts(rows: pl.DataFrame, name: str, group_name: str) -> pl.DataFrame:
    """Round cumulative counts instead of each count, which keeps each part's total right."""
    total, fraction = pl.col(name).cum_sum().over("time", group_name), pl.col("fraction")
    first_count = (total * fraction).round() - ((total - pl.col(name)) * fraction).round()
    return _split_rows(rows, name, first_count.cast(pl.Int64))


def _split_heat(rows: pl.DataFrame) -> pl.DataFrame:
    cells = [np.frombuffer(packed_cells, HEAT_CELL) for packed_cells in rows["cells"]]
    row_indexes = np.repeat(np.arange(len(rows)), list(map(len, cells)))
    cell_rows = rows.drop("cells")[row_indexes].hstack(pl.DataFrame(np.concatenate(cells)))
    cell_rows = cell_rows.cast({"seconds": pl.Float64})
    return _split_rows(cell_rows, "seconds", pl.col("seconds") * pl.col("fraction"))


def _split_rows(rows: pl.DataFrame, name: str, first_value: pl.Expr) -> pl.DataFrame:
    """Keep `first_value` of the column `name` at `time`, and move the rest to `split_time`."""
    first = rows.with_columns(first_value.alias(name))
    second = rows.with_columns(pl.col(name) - first[name], time="split_time")
    return pl.concat([first, second]).filter(pl.col(name) > 0).drop("split_time", "fraction")
