"""The read side of the roll-ups.

Values are exact. `application.analytics_query` applies the privacy policy to them.
Shapes use A for the number of areas and T for the number of intervals.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS
from probetrack.analytics.area_keys import AreaMapping, get_stored_key
from probetrack.analytics.areas import Area
from probetrack.analytics.metrics.area_metrics import RollupSums
from probetrack.analytics.metrics.dwell import DWELL_BIN_COUNT
from probetrack.analytics.metrics.heat import HEAT_CELL, HeatCellArray
from probetrack.analytics.periods import (
    WEEK_S,
    WINDOW_S,
    TimeRange,
    compute_overlaps_s,
    intersect_ranges,
    split_into_periods,
)
from probetrack.common.records import Floats, Ints
from probetrack.store.areas import load_partial_validities
from probetrack.store.rollups import (
    CALENDAR_PERIODS,
    UPTIME_COLUMNS,
    dwell_rollups,
    flow_rollups,
    heat_rollups,
    list_sum_periods,
    rollups,
    totals,
)
from probetrack.store.schema import match_any
from probetrack.store.sites import StoredSite

# Live roll-ups are stale if no sniffer has advanced them for this long.
STALE_AFTER = timedelta(seconds=60)
# The header of a one-dimensional array in PostgreSQL's binary format.
_ARRAY_HEADER_BYTES = 20
# A row's area and time are transferred as one integer: area_index * _AREA_STRIDE + time + offset.
_AREA_STRIDE = 2**40
# The week of 1 January 1970 starts at a negative time.
_TIME_OFFSET_S = WEEK_S


class RollupProgress(NamedTuple):
    """The Unix time that the roll-ups reach, by source. None if a source has added nothing."""

    live_until: float | None = None
    replayed_until: float | None = None
    is_live_fresh: bool = False  # whether `live_until` was updated within STALE_AFTER


class DwellHistograms(NamedTuple):
    """One histogram for each of N pairs of area and stored period."""

    area_indexes: Ints  # (N,)
    visit_counts: Floats  # (N, DWELL_BIN_COUNT)


def load_latest_time(connection: sa.Connection, site_key: int) -> float | None:
    """Return the latest time in the roll-ups, whether live or replayed."""
    query = sa.select(sa.func.greatest(totals.c.live_until, totals.c.replayed_until))
    latest_time: float | None = connection.scalar(query.where(totals.c.site == site_key))
    return latest_time


def load_rollup_progress(connection: sa.Connection, site_key: int) -> RollupProgress:
    is_fresh = totals.c.live_updated > sa.func.now() - STALE_AFTER
    query = sa.select(totals.c.live_until, totals.c.replayed_until, is_fresh.is_(True))
    row = connection.execute(query.where(totals.c.site == site_key)).first()
    return RollupProgress(*row) if row else RollupProgress()


def load_sums(
    connection: sa.Connection,
    site: StoredSite,
    areas: list[Area],
    bin_edges: Ints,
    max_period_s: int,
    skipped_columns: Collection[str] = (),
    time_ranges: Sequence[TimeRange] | None = None,
) -> RollupSums:
    """Return each area's sums in the intervals between `bin_edges` (T + 1,).

    Stored periods up to `max_period_s` are read, and none of them may straddle an inner edge.
    `skipped_columns` are not read, and are NaN. `time_ranges` restricts the intervals to those
    whole windows. A zone has no uptime outside its validity.
    """
    start, end = int(bin_edges[0]), int(bin_edges[-1])
    time_ranges = [(start, end)] if time_ranges is None else time_ranges
    has_zones = any(area.zone for area in areas)
    validities = load_partial_validities(connection, site.key, start, end) if has_zones else {}
    indexes_by_validity: dict[tuple[TimeRange, ...], list[int]] = {}
    for index, area in enumerate(areas):
        zone_key = site.plan.get_zone_key(area.zone) if area.zone else ""
        indexes_by_validity.setdefault(validities.get(zone_key, ((start, end),)), []).append(index)
    values = {name: np.zeros((len(areas), len(bin_edges) - 1)) for name in SUM_COLUMNS}
    for validity, indexes in indexes_by_validity.items():
        ranges = intersect_ranges(time_ranges, validity)
        whole_windows = [(first - first % WINDOW_S, last) for first, last in ranges]
        row_filter = _match_ranges(site, whole_windows, list_sum_periods(max_period_s))
        group_areas = [areas[index] for index in indexes]
        group = _load_area_sums(
            connection, site, group_areas, row_filter, bin_edges, skipped_columns
        )
        _deduct_uptime(group, [first for first, _ in ranges], bin_edges)
        for name, column in group.items():
            values[name][indexes] = column
    return RollupSums(areas, compute_overlaps_s(time_ranges, bin_edges), values)


def _deduct_uptime(values: dict[str, Floats], range_starts: list[int], bin_edges: Ints) -> None:
    """Deduct the uptime that the window of a zone's creation already had, in place."""
    for start in range_starts:
        if elapsed_s := start % WINDOW_S:
            bin_index = np.searchsorted(bin_edges, start, side="right") - 1
            fraction = 1 - elapsed_s / np.maximum(values["listened_s"][:, bin_index], elapsed_s)
            for name in UPTIME_COLUMNS:
                values[name][:, bin_index] *= fraction


def _load_area_sums(
    connection: sa.Connection,
    site: StoredSite,
    areas: list[Area],
    row_filter: sa.ColumnElement[bool],
    bin_edges: Ints,
    skipped_columns: Collection[str],
) -> dict[str, Floats]:
    values = dict.fromkeys(skipped_columns, np.full((len(areas), len(bin_edges) - 1), np.nan))
    # A zone's uptime is stored in the rows of its floor.
    uptime_areas = list(dict.fromkeys(area.uptime_area for area in areas))
    inherited_columns = () if uptime_areas == areas else UPTIME_COLUMNS
    own_columns = [
        name for name in SUM_COLUMNS if name not in (*inherited_columns, *skipped_columns)
    ]
    values |= _load_binned_columns(connection, site, row_filter, areas, bin_edges, own_columns)
    if inherited_columns:
        uptimes = _load_binned_columns(
            connection, site, row_filter, uptime_areas, bin_edges, inherited_columns
        )
        uptime_indexes = [uptime_areas.index(area.uptime_area) for area in areas]
        values |= {name: column[uptime_indexes] for name, column in uptimes.items()}
    return values


def load_dwell_histograms(
    connection: sa.Connection, site: StoredSite, areas: list[Area], start: int, end: int
) -> DwellHistograms:
    """`start` and `end` must be boundaries of local hours, as for flows and heat."""
    columns = dwell_rollups.c
    indexes_by_key = {get_stored_key(site.plan, area): index for index, area in enumerate(areas)}
    query = (
        sa.select(columns.place, sa.func.array_agg(columns.bin), sa.func.array_agg(columns.visits))
        .where(columns.place.in_(indexes_by_key), _match_range(dwell_rollups, site, start, end))
        .group_by(columns.place, columns.period, columns.time)
    )
    rows = connection.execute(query).all()
    histograms = np.zeros((len(rows), DWELL_BIN_COUNT))
    for histogram, (_, bins, visit_counts) in zip(histograms, rows, strict=True):
        histogram[bins] = visit_counts
    area_indexes = np.array([indexes_by_key[row.place] for row in rows], np.int64)
    return DwellHistograms(area_indexes, histograms)


def load_move_counts(
    connection: sa.Connection, site: StoredSite, start: int, end: int
) -> dict[tuple[str | None, str | None], tuple[Ints, Floats]]:
    """Return the periods' starts and move counts by (from_zone, to_zone). None is outside."""
    columns = flow_rollups.c
    query = (
        sa.select(
            columns.from_zone, columns.to_zone, *map(sa.func.array_agg, columns["time", "moves"])
        )
        .where(_match_range(flow_rollups, site, start, end))
        .group_by(columns.from_zone, columns.to_zone)
    )
    zone_ids = {"": None, **AreaMapping.to_ids(site.plan).zones}
    return {
        (zone_ids.get(from_zone, from_zone), zone_ids.get(to_zone, to_zone)): (
            np.array(times),
            np.array(move_counts, np.float64),
        )
        for from_zone, to_zone, times, move_counts in connection.execute(query)
    }


def load_heat_cells(
    connection: sa.Connection, site: StoredSite, floor: str, start: int, end: int
) -> dict[int, HeatCellArray]:
    """Return each stored period's cells, by the period's start."""
    query = sa.select(heat_rollups.c.time, heat_rollups.c.cells).where(
        heat_rollups.c.floor == site.plan.get_floor_key(floor),
        _match_range(heat_rollups, site, start, end),
    )
    return {time: np.frombuffer(cells, HEAT_CELL) for time, cells in connection.execute(query)}


def _match_range(table: sa.Table, site: StoredSite, start: int, end: int) -> sa.ColumnElement[bool]:
    """Return a filter for the fewest of the site's rows that cover [start, end) exactly."""
    conditions = (
        (table.c.period == period) & table.c.time.between(part_start, part_end - 1)
        for period, part_start, part_end in split_into_periods(
            start, end, CALENDAR_PERIODS, site.plan.timezone
        )
    )
    return (table.c.site == site.key) & sa.or_(sa.false(), *conditions)


def _match_ranges(
    site: StoredSite, time_ranges: Sequence[TimeRange], periods: list[int]
) -> sa.ColumnElement[bool]:
    """Like `_match_range` for `rollups`, as a join, because there may be thousands of ranges."""
    parts = [
        part
        for start, end in time_ranges
        for part in split_into_periods(start, end, periods, site.plan.timezone)
    ]
    if all(
        period == WINDOW_S and start % WINDOW_S == 0 and end - start == WINDOW_S
        for period, start, end in parts
    ):
        # Postgres would run the join below as a scan of each area's windows for every part.
        is_listed = match_any(rollups.c.time, [start for _, start, _ in parts])
        return (rollups.c.site == site.key) & (rollups.c.period == WINDOW_S) & is_listed
    columns = np.array(parts, np.int64).reshape(-1, 3).T.tolist()
    arrays = (sa.literal(column, sa.ARRAY(sa.BigInteger)) for column in columns)
    part = sa.func.unnest(*arrays).table_valued("period", "start", "stop").render_derived()
    is_in_part = (rollups.c.time >= part.c.start) & (rollups.c.time < part.c.stop)
    return (rollups.c.site == site.key) & (rollups.c.period == part.c.period) & is_in_part


def _load_binned_columns(
    connection: sa.Connection,
    site: StoredSite,
    row_filter: sa.ColumnElement[bool],
    areas: list[Area],
    bin_edges: Ints,
    column_names: Sequence[str],
) -> dict[str, Floats]:
    """Return each column's sums, (A, T). For `peak_s` it is the maximum."""
    area_keys = sa.literal([get_stored_key(site.plan, area) for area in areas], sa.ARRAY(sa.Text))
    requested = (
        sa.func.unnest(area_keys).table_valued("key", with_ordinality="number").render_derived()
    )
    area_offset = (requested.c.number - 1) * sa.literal(_AREA_STRIDE, sa.BigInteger)
    columns = [
        area_offset + rollups.c.time + _TIME_OFFSET_S,
        *(rollups.c[name] for name in column_names),
    ]
    # Whole columns as binary arrays are many times faster than rows of Python objects.
    query = sa.select(*(sa.func.array_send(sa.func.array_agg(column)) for column in columns))
    query = query.where(rollups.c.place == requested.c.key, row_filter)
    encoded_keys, *encoded_columns = _fetch_binary_row(connection, query)

    area_indexes, offset_times = np.divmod(_decode_array(encoded_keys, ">i8"), _AREA_STRIDE)
    bin_count = len(bin_edges) - 1
    bin_indexes = np.searchsorted(bin_edges, offset_times - _TIME_OFFSET_S, side="right") - 1
    flat_indexes = area_indexes * bin_count + bin_indexes
    sums = np.zeros((len(column_names), len(areas), bin_count))
    for name, encoded, column_sums in zip(column_names, encoded_columns, sums, strict=True):
        combine = np.maximum if name == "peak_s" else np.add
        combine.at(column_sums.reshape(-1), flat_indexes, _decode_array(encoded, ">f8"))
    return dict(zip(column_names, sums, strict=True))


def _fetch_binary_row(
    connection: sa.Connection, query: sa.ClauseElement
) -> tuple[bytes | None, ...]:
    """Use the driver's binary cursor: SQLAlchemy would transfer megabytes as hexadecimal text."""
    compiled, driver = query.compile(connection), connection.connection.driver_connection
    assert driver is not None
    with driver.cursor(binary=True) as cursor:
        return tuple(cursor.execute(str(compiled), compiled.params).fetchone())


def _decode_array(encoded: bytes | None, big_endian_dtype: str) -> NDArray[Any]:
    """Decode the result of `array_send` to native byte order. NULL gives an empty array."""
    body = memoryview(encoded or b"")[_ARRAY_HEADER_BYTES:]
    elements = np.frombuffer(body, [("length", ">i4"), ("value", big_endian_dtype)])
    return elements["value"].astype(big_endian_dtype.removeprefix(">"))
