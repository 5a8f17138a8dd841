"""Derive the stored hours, days and weeks again from the next shorter period."""

from itertools import pairwise

import numpy as np
import sqlalchemy as sa

from probetrack.analytics.metrics.heat import HEAT_CELL, aggregate_heat_cells, compute_cell_size_m
from probetrack.analytics.periods import WINDOW_S, expand_to_periods, get_period_bounds
from probetrack.store.rollups import CALENDAR_PERIODS, heat_rollups, rollups
from probetrack.store.schema import metadata
from probetrack.store.sites import StoredSite


def derive_calendar_periods(
    connection: sa.Connection, site: StoredSite, start: int, end: int
) -> None:
    """Replace the periods that overlap [start, end), except each table's shortest."""
    for table in list_rollup_tables():
        periods = [*([WINDOW_S] if table is rollups else []), *reversed(CALENDAR_PERIODS)]
        for source_period, period in pairwise(periods):
            bounds = expand_to_periods(start, end, period, site.plan.timezone)
            _derive_period(connection, site, table, source_period, period, *bounds)


def list_rollup_tables() -> list[sa.Table]:
    return [table for name, table in metadata.tables.items() if name.endswith("rollups")]


def match_rows(
    table: sa.Table, site: StoredSite, period: int, start: int, end: int
) -> sa.ColumnElement[bool]:
    columns = table.c
    return (
        (columns.site == site.key)
        & (columns.period == period)
        & columns.time.between(start, end - 1)
    )


def _derive_period(
    connection: sa.Connection,
    site: StoredSite,
    table: sa.Table,
    source_period: int,
    period: int,
    start: int,
    end: int,
) -> None:
    """Replace the rows of `period` in [start, end) by aggregates of those of `source_period`."""
    connection.execute(table.delete().where(match_rows(table, site, period, start, end)))
    query = sa.select(table.c.time).where(match_rows(table, site, source_period, start, end))
    times = connection.scalars(query.distinct())
    for bounds in {get_period_bounds(time, period, site.plan.timezone) for time in times}:
        is_source = match_rows(table, site, source_period, *bounds)
        if table is heat_rollups:
            _derive_heat(connection, site, is_source, period, bounds[0])
            continue
        keys = [column for column in table.primary_key if column.name not in ("period", "time")]
        values = [column for column in table.c if not column.primary_key]
        aggregates = (sa.func.max(c) if c.name == "peak_s" else sa.func.sum(c) for c in values)
        source = sa.select(
            sa.literal(period), sa.literal(bounds[0], sa.BigInteger), *keys, *aggregates
        )
        names = ["period", "time", *(column.name for column in (*keys, *values))]
        connection.execute(
            table.insert().from_select(names, source.where(is_source).group_by(*keys))
        )


def _derive_heat(
    connection: sa.Connection,
    site: StoredSite,
    is_source: sa.ColumnElement[bool],
    period: int,
    time: int,
) -> None:
    columns, cell_m = heat_rollups.c, compute_cell_size_m(site.plan)
    query = sa.select(columns.floor, sa.func.string_agg(columns.cells, b"")).where(is_source)
    for floor, packed_cells in connection.execute(query.group_by(columns.floor)).all():
        cells = aggregate_heat_cells(np.frombuffer(packed_cells, HEAT_CELL), cell_m).tobytes()
        row = {"site": site.key, "period": period, "floor": floor, "time": time, "cells": cells}
        connection.execute(heat_rollups.insert().values(row))
