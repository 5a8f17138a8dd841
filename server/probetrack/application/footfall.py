"""Load the roll-ups that arrivals are estimated from. docs/analytics.md defines the metric."""

from collections.abc import Sequence

import numpy as np

from probetrack.analytics.areas import WHOLE_SITE, Area
from probetrack.analytics.metrics.area_metrics import RollupSums, divide_or_nan
from probetrack.analytics.metrics.footfall import (
    POOLED_DAY_COUNT,
    DailyFootfall,
    estimate_daily_footfall,
)
from probetrack.analytics.metrics.footfall_series import FootfallSeries, build_footfall_series
from probetrack.analytics.periods import DAY_S, WINDOW_S, TimeRange, compute_bin_edges
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.common.records import Floats, Ints
from probetrack.store import rollup_queries

_SKIPPED_COLUMNS = ("fixture_s", "addresses", "peak_s")


def load_footfall_series(
    query: AnalyticsQuery, areas: list[Area], bin_edges: Ints
) -> FootfallSeries:
    """Return the exact arrivals of the days that overlap `bin_edges`, in windows where needed."""
    timezone, margin_s = query.site.plan.timezone, (POOLED_DAY_COUNT + 1) * DAY_S
    start, end = int(bin_edges[0]), int(bin_edges[-1])
    day_edges = compute_bin_edges(max(start - margin_s, 0), end + margin_s, DAY_S, timezone)
    areas_with_site = [WHOLE_SITE, *(area for area in areas if area != WHOLE_SITE)]
    days = _load_sums(query, areas_with_site, day_edges, DAY_S)

    live_until = rollup_queries.load_rollup_progress(query.connection, query.site.key).live_until
    is_open = (day_edges[:-1] <= (live_until or -np.inf)) & ((live_until or 0) < day_edges[1:])
    boundaries = day_edges.copy()
    boundaries[1:][is_open] = (live_until or 0) // WINDOW_S * WINDOW_S
    boundary_people = _load_visitors_before(query, areas_with_site, boundaries)
    daily = estimate_daily_footfall(days, query.models, boundary_people, is_open)

    rows = [areas_with_site.index(area) for area in areas]
    inner_edges = np.setdiff1d(bin_edges, day_edges)
    split_days = np.unique(np.searchsorted(day_edges, inner_edges) - 1)
    window_runs = []
    for run in np.split(split_days, np.flatnonzero(np.diff(split_days) > 1) + 1):
        if len(run):
            edges = np.arange(day_edges[run[0]], day_edges[run[-1] + 1] + 1, WINDOW_S)
            window_runs.append((edges[:-1], _load_sums(query, areas, edges, WINDOW_S)))
    return build_footfall_series(
        day_edges,
        days._replace(areas=areas, values={name: v[rows] for name, v in days.values.items()}),
        DailyFootfall(*(column[rows] for column in daily)),
        window_runs,
        query.models,
    )


def _load_visitors_before(query: AnalyticsQuery, areas: list[Area], times: Ints) -> Floats:
    """Return the mean number of visitors in the window before each of `times`; 0 in an outage."""
    starts = times - WINDOW_S
    edges = np.union1d(starts, times)
    windows = _load_sums(
        query,
        areas,
        edges,
        WINDOW_S,
        [(start, start + WINDOW_S) for start in np.unique(starts).tolist()],
    )
    people = divide_or_nan(
        windows.estimate_visitor_seconds(query.models), windows.values["listened_s"]
    )
    return np.nan_to_num(people[:, np.searchsorted(edges, starts)])


def _load_sums(
    query: AnalyticsQuery,
    areas: list[Area],
    bin_edges: Ints,
    period_s: int,
    time_ranges: Sequence[TimeRange] | None = None,
) -> RollupSums:
    return rollup_queries.load_sums(
        query.connection, query.site, areas, bin_edges, period_s, _SKIPPED_COLUMNS, time_ranges
    )
