"""Occupancy, visit, dwell, flow and heat map reports. docs/analytics.md defines each metric."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from probetrack.analytics.areas import WHOLE_SITE, list_subareas
from probetrack.analytics.metrics import area_metrics, heat
from probetrack.analytics.metrics.area_metrics import (
    DEVICE_METRICS,
    PEOPLE_METRICS,
    RollupSums,
    divide_or_nan,
)
from probetrack.analytics.metrics.dwell import MIN_VISIT_COUNT, PERCENTILES, build_octave_histogram
from probetrack.analytics.periods import WEEK_S
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.current_occupancy import estimate_current_occupancy
from probetrack.application.footfall import load_footfall_series
from probetrack.application.head_counts import describe_model_basis
from probetrack.application.passers_by import mask_unknown_passers_by
from probetrack.common.records import Ints

# Sums that occupancy reports do not use, and therefore do not load.
_VISIT_COLUMNS = ("passers", "visits", "visit_s")
_DEFAULT_WEEK_RANGE_S = 4 * WEEK_S
_HOURS_PER_WEEK = 7 * 24


class Report(NamedTuple):
    table: pl.DataFrame
    metadata: dict[str, Any]  # the JSON response's other keys, in order


def build_current_report(query: AnalyticsQuery) -> Report:
    latest_time, is_stale, table = estimate_current_occupancy(
        query.connection, query.site, query.policy
    )
    if query.area.zone is not None:
        table = table.filter(zone=query.area.zone)
    elif query.area.floor is not None:
        table = table.filter(floor=query.area.floor)
    return _build_report(query, table, None, time=latest_time, stale=is_stale)


def build_occupancy_report(
    query: AnalyticsQuery, interval: str = "auto", subarea_kind: str | None = None
) -> Report:
    areas = list_subareas(query.site.plan, query.area, subarea_kind)
    interval, bin_edges, sums = query.load_series(
        areas, interval, _VISIT_COLUMNS, applies_opening_hours=True
    )
    table = query.policy.suppress_small_counts(
        area_metrics.compute_occupancy(sums, query.models),
        metrics=PEOPLE_METRICS + DEVICE_METRICS,
        counts=("peak", *DEVICE_METRICS),
    )
    table = _add_time_columns(table, bin_edges)
    return _build_report(query, table, _get_range(bin_edges), interval=interval)


def build_week_report(query: AnalyticsQuery) -> Report:
    """Return the mean occupancy for each local weekday and hour."""
    _, bin_edges, sums = query.load_series(
        [query.area], "1h", _VISIT_COLUMNS, _DEFAULT_WEEK_RANGE_S
    )
    utc_starts = pl.from_epoch(pl.Series(bin_edges[:-1]))
    local_starts = utc_starts.dt.convert_time_zone(query.site.plan.timezone)
    days_since_monday = local_starts.dt.weekday().to_numpy().astype(int) - 1
    hours_of_week = days_since_monday * 24 + local_starts.dt.hour().to_numpy()
    week_sums = sums.merge_intervals(hours_of_week, _HOURS_PER_WEEK)
    day_indexes, hours = np.divmod(np.arange(_HOURS_PER_WEEK), 24)
    table = area_metrics.compute_occupancy(week_sums, query.models).select(
        pl.Series("weekday", day_indexes + 1), pl.Series("hour", hours), *PEOPLE_METRICS, "coverage"
    )
    table = query.policy.suppress_small_counts(table, PEOPLE_METRICS)
    return _build_report(query, table, _get_range(bin_edges))


def build_visit_report(
    query: AnalyticsQuery, interval: str = "auto", subarea_kind: str | None = None
) -> Report:
    areas = list_subareas(query.site.plan, query.area, subarea_kind)
    interval, bin_edges = query.resolve_bins(len(areas), interval, query.policy.visit_period_s)
    start, end = _get_range(bin_edges)
    # The last area is that of the total. It is the only one if there is no `subarea_kind`.
    series = load_footfall_series(query, list(dict.fromkeys([*areas, query.area])), bin_edges)
    total_sums = query.policy.sum_footfall_range(series, start, end, query.site.plan.timezone)
    totals = _build_visit_table(query, total_sums)
    table = totals
    if interval != "all":
        table = _build_visit_table(query, query.policy.sum_footfall_bins(series, bin_edges))
    table = _add_time_columns(table.head(len(areas) * (len(bin_edges) - 1)), bin_edges)
    table = mask_unknown_passers_by(query, table, bin_edges)
    total = mask_unknown_passers_by(query, totals, bin_edges[[0, -1]]).row(-1, named=True)
    return _build_report(query, table, (start, end), interval=interval, total=total)


def _build_visit_table(query: AnalyticsQuery, sums: RollupSums) -> pl.DataFrame:
    table = query.policy.suppress_small_counts(
        area_metrics.compute_visits(sums),
        metrics=("visits", "low", "high", "capture_rate"),
        counts=("tracked_visits", "passers_by"),
    )
    # The capture rate would reveal a suppressed passer-by count.
    return table.with_columns(pl.when(pl.col("passers_by").is_not_null()).then("capture_rate"))


def build_dwell_report(query: AnalyticsQuery, subarea_kind: str | None = None) -> Report:
    policy, areas = query.policy, list_subareas(query.site.plan, query.area, subarea_kind)
    start, end = query.resolve_range(policy.journey_period_s)
    histograms = query.load_dwell_histograms(areas, start, end)
    total = query.load_total(areas, start, end)
    table = area_metrics.compute_dwell(total, query.models, histograms)
    table = policy.suppress_small_counts(table, ("visits", "share", "mean_s", *PERCENTILES))
    octave_bins = []
    if subarea_kind is None and histograms.sum() >= MIN_VISIT_COUNT:
        octaves = build_octave_histogram(histograms[0])
        octave_bins = policy.suppress_small_counts(octaves, ["visits"]).to_dicts()
    return _build_report(query, table, (start, end), histogram=octave_bins)


def build_flow_report(query: AnalyticsQuery) -> Report:
    start, end = query.resolve_range(query.policy.journey_period_s)
    total = query.load_total([WHOLE_SITE], start, end)
    series = load_footfall_series(query, [WHOLE_SITE], np.array([start, end]))
    footfall = query.policy.sum_footfall_range(series, start, end, query.site.plan.timezone).values
    visits_per_tracked_visit = divide_or_nan(footfall["arrivals"], footfall["visits"]).item()
    tracked_moves = pl.col("tracked_moves")
    moves = (tracked_moves * visits_per_tracked_visit).fill_nan(None)
    step = query.policy.count_step
    table = query.load_flows(start, end).with_columns(
        moves=((moves / step).round() * step).cast(pl.Int64),
        fraction=(tracked_moves / tracked_moves.sum().over("from_zone")).round(3),
        withheld=moves.is_null(),
    )
    if query.area != WHOLE_SITE:
        zone_ids = [area.zone for area in list_subareas(query.site.plan, query.area, "zone")]
        table = table.filter(pl.any_horizontal(pl.col("from_zone", "to_zone").is_in(zone_ids)))
    if total.values["visits"].sum() < MIN_VISIT_COUNT:
        table = table.clear()
    table = table.select("from_zone", "to_zone", "moves", "fraction", "withheld", "tracked_moves")
    table = table.sort("from_zone", "to_zone")
    summary = area_metrics.compute_flow_summary(total, query.models)
    summary = query.policy.suppress_small_counts(summary, ("visits", "share"))
    return _build_report(query, table, (start, end), **summary.row(0, named=True))


def build_heat_map_report(query: AnalyticsQuery) -> Report:
    plan = query.site.plan
    start, end = query.resolve_range(query.policy.journey_period_s)
    floors = list_subareas(plan, query.area.uptime_area, "floor")
    total = query.load_total(floors, start, end)
    cells_by_floor = [query.load_heat_cells(floor, start, end) for floor in floors]
    table, disclosed_fraction = heat.build_heat_map(
        plan, total, query.models, cells_by_floor, query.policy.min_heat_cell_minutes
    )
    if query.area.zone is not None:
        table = heat.filter_cells_by_zone(table, plan, query.area.zone)
    return _build_report(
        query,
        table,
        (start, end),
        cell_m=heat.compute_cell_size_m(plan),
        coverage=round(float(np.nan_to_num(total.compute_coverage()).mean()), 3),
        share=disclosed_fraction,
    )


def _build_report(
    query: AnalyticsQuery, table: pl.DataFrame, time_range: tuple[int, int] | None, **metadata: Any
) -> Report:
    if time_range is not None:
        metadata["from"], metadata["to"] = time_range
    metadata |= {"timezone": query.site.plan.timezone, "basis": describe_model_basis(query.models)}
    return Report(table, metadata)


def _get_range(bin_edges: Ints) -> tuple[int, int]:
    return int(bin_edges[0]), int(bin_edges[-1])


def _add_time_columns(table: pl.DataFrame, bin_edges: Ints) -> pl.DataFrame:
    """Prepend `time` and `end` to a table that is ordered by area, then interval."""
    area_count = len(table) // max(len(bin_edges) - 1, 1)
    times = {"time": np.tile(bin_edges[:-1], area_count), "end": np.tile(bin_edges[1:], area_count)}
    return pl.DataFrame(times).cast(pl.Float64).hstack(table)
