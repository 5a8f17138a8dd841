"""The parameters of an analytics query, and the roll-ups that its privacy policy permits."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.areas import WHOLE_SITE, Area
from probetrack.analytics.metrics.area_metrics import RollupSums
from probetrack.analytics.metrics.dwell import DWELL_BIN_COUNT
from probetrack.analytics.metrics.flows import route_moves
from probetrack.analytics.metrics.heat import HeatCellArray, round_heat_cells
from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY, PrivacyPolicy
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from probetrack.analytics.open_time import list_open_ranges
from probetrack.analytics.periods import (
    DAY_S,
    HOUR_S,
    QUARTER_HOUR_S,
    WEEK_S,
    WINDOW_S,
    compute_bin_edges,
    expand_to_periods,
    split_into_periods,
)
from probetrack.analytics.zones.routes import get_zone_router
from probetrack.common.errors import InputError
from probetrack.common.records import Floats, Ints
from probetrack.store import rollup_queries
from probetrack.store.head_counts import load_occupancy_models
from probetrack.store.rollups import list_sum_periods
from probetrack.store.sites import StoredSite

MAX_RANGE_DAYS = 400
# The limit on stored periods in a series, summed over its areas.
MAX_PERIOD_COUNT = 60_000
_MAX_AUTO_INTERVAL_COUNT = 400
_MIN_DAY_S = 23 * HOUR_S  # the day on which daylight saving time starts
_WINDOWS_PER_QUARTER_HOUR = QUARTER_HOUR_S // WINDOW_S
# Shortest first.
_PERIODS_BY_INTERVAL = {
    "5m": WINDOW_S,
    "15m": QUARTER_HOUR_S,
    "1h": HOUR_S,
    "1d": DAY_S,
    "1w": WEEK_S,
}
_FLOW_SCHEMA = {"from_zone": pl.String, "to_zone": pl.String, "tracked_moves": pl.Int64}


class SumSeries(NamedTuple):
    interval: str  # never "auto"
    bin_edges: Ints  # (T + 1,), in Unix seconds
    sums: RollupSums


@dataclass(frozen=True)
class AnalyticsQuery:
    """Every `load_` method applies `policy` to each stored period before periods are summed."""

    connection: sa.Connection
    site: StoredSite
    policy: PrivacyPolicy = VIEWER_POLICY
    area: Area = WHOLE_SITE
    start: float | None = None
    end: float | None = None
    is_open_time_only: bool = False  # whether sums omit the time outside opening hours

    @cached_property
    def models(self) -> SiteOccupancyModels:
        return load_occupancy_models(self.connection, self.site)

    def resolve_range(self, period_s: int, default_length_s: float = DAY_S) -> tuple[int, int]:
        """Return the range, expanded to whole periods. `end` defaults to the latest stored time."""
        start, end = self.start, self.end
        if end is None:
            latest_time = rollup_queries.load_latest_time(self.connection, self.site.key)
            end = max(latest_time or time.time(), start or 0) + 1e-3
        if start is None:
            start = max(end - default_length_s, 0)
        if end - start > MAX_RANGE_DAYS * DAY_S:
            raise InputError(f"the range is longer than the limit of {MAX_RANGE_DAYS} days")
        return expand_to_periods(start, end, period_s, self.site.plan.timezone)

    def load_total(self, areas: list[Area], start: int, end: int) -> RollupSums:
        """Return the sums over [start, end) as a single interval."""
        return self._load_sums(areas, np.array([start, end]), WEEK_S)

    def load_series(
        self,
        areas: list[Area],
        interval: str,
        skipped_columns: Collection[str] = (),
        default_length_s: float = DAY_S,
        *,
        applies_opening_hours: bool = False,
    ) -> SumSeries:
        """Return the sums in each `interval` of the range. `skipped_columns` may be left NaN.

        With `applies_opening_hours`, intervals of a day or more cover only open time.
        """
        interval, bin_edges = self.resolve_bins(len(areas), interval, WINDOW_S, default_length_s)
        period_s = _PERIODS_BY_INTERVAL.get(interval, WEEK_S)
        is_daily = period_s >= DAY_S and bin_edges[-1] - bin_edges[0] >= _MIN_DAY_S
        query = (
            replace(self, is_open_time_only=True) if applies_opening_hours and is_daily else self
        )
        sums = query._load_sums(areas, bin_edges, period_s, skipped_columns)
        return SumSeries(interval, bin_edges, sums)

    def resolve_bins(
        self, area_count: int, interval: str, min_period_s: int, default_length_s: float = DAY_S
    ) -> tuple[str, Ints]:
        """Return the interval, never "auto", and its bin edges over whole `min_period_s`."""
        start, end = self.resolve_range(min_period_s, default_length_s)
        if interval == "all":
            return interval, np.array([start, end])
        area_count = max(area_count, 1)
        if interval == "auto":
            interval = _select_interval(end - start, area_count)
        period_s = _PERIODS_BY_INTERVAL[interval]
        _validate_series_size(end - start, area_count, period_s)
        return interval, compute_bin_edges(start, end, period_s, self.site.plan.timezone)

    def load_dwell_histograms(self, areas: list[Area], start: int, end: int) -> Floats:
        """Return visit counts, (len(areas), DWELL_BIN_COUNT)."""
        stored = rollup_queries.load_dwell_histograms(self.connection, self.site, areas, start, end)
        histograms = np.zeros((len(areas), DWELL_BIN_COUNT))
        period_histograms = self.policy.round_histograms(stored.visit_counts)
        np.add.at(histograms, stored.area_indexes, period_histograms)
        return histograms

    def load_flows(self, start: int, end: int) -> pl.DataFrame:
        """Return from_zone, to_zone (null is outside) and tracked_moves (null is withheld)."""
        detected_moves = rollup_queries.load_move_counts(self.connection, self.site, start, end)
        move_counts = route_moves(get_zone_router(self.site.plan), detected_moves)
        _, periods = self._load_rounded_periods([WHOLE_SITE], start, end, WEEK_S)
        period_count = int(np.count_nonzero(periods.values["listened_s"]))
        rows = [
            (*move, self.policy.sum_period_counts(period_counts, period_count))
            for move, period_counts in move_counts.items()
        ]
        # A row whose count is rounded to zero would still reveal that one visit made the move.
        table = pl.DataFrame(rows, _FLOW_SCHEMA, orient="row")
        return table.filter(pl.col("tracked_moves").ne_missing(0))

    def load_heat_cells(self, floor: Area, start: int, end: int) -> list[HeatCellArray]:
        """Return each stored period's cells.

        Viewers get none from a period whose peak is under MIN_DISCLOSED_COUNT people.
        """
        cells_by_start = rollup_queries.load_heat_cells(
            self.connection, self.site, str(floor.floor), start, end
        )
        if self.policy.shows_exact_values:
            return list(cells_by_start.values())
        period_edges, sums = self._load_rounded_periods([floor], start, end, WEEK_S)
        (rounded_peaks_s,) = sums.values["peak_s"]
        return [
            round_heat_cells(cells_by_start[period_start])
            for period_start in period_edges[:-1][rounded_peaks_s > 0].tolist()
            if period_start in cells_by_start
        ]

    def _load_sums(
        self,
        areas: list[Area],
        bin_edges: Ints,
        max_period_s: int,
        skipped_columns: Collection[str] = (),
    ) -> RollupSums:
        if self.policy.shows_exact_values:
            return self._load_exact_sums(areas, bin_edges, max_period_s, skipped_columns)
        period_edges, sums = self._load_rounded_periods(
            areas, int(bin_edges[0]), int(bin_edges[-1]), max_period_s, skipped_columns
        )
        if len(period_edges) == len(bin_edges):
            return sums
        bin_indexes = np.searchsorted(bin_edges, period_edges[:-1], "right") - 1
        return sums.merge_intervals(bin_indexes, len(bin_edges) - 1)

    def _load_exact_sums(
        self,
        areas: list[Area],
        bin_edges: Ints,
        max_period_s: int,
        skipped_columns: Collection[str],
    ) -> RollupSums:
        start, end = int(bin_edges[0]), int(bin_edges[-1])
        ranges = list_open_ranges(self.site.plan, start, end) if self.is_open_time_only else None
        return rollup_queries.load_sums(
            self.connection, self.site, areas, bin_edges, max_period_s, skipped_columns, ranges
        )

    def _load_rounded_periods(
        self,
        areas: list[Area],
        start: int,
        end: int,
        max_period_s: int,
        skipped_columns: Collection[str] = (),
    ) -> tuple[Ints, RollupSums]:
        """Return the edges of the stored periods that cover [start, end), and their sums."""
        timezone = self.site.plan.timezone
        period_starts = [
            compute_bin_edges(part.start, part.end, part.period, timezone)[:-1]
            for part in split_into_periods(start, end, list_sum_periods(max_period_s), timezone)
        ]
        period_edges = np.concatenate([*period_starts, [end]])
        if max_period_s > HOUR_S:
            # Whether a day or a week is disclosed depends on its peak and its visits.
            skipped_columns = set(skipped_columns) - {"peak_s", "visits"}
        sums = self._load_exact_sums(areas, period_edges, max_period_s, skipped_columns)
        return period_edges, self.policy.round_sums(sums, self.models)


def _select_interval(length_s: int, area_count: int) -> str:
    """Return the shortest interval that keeps a series within both size limits."""
    max_interval_count = min(
        _MAX_AUTO_INTERVAL_COUNT, MAX_PERIOD_COUNT / _WINDOWS_PER_QUARTER_HOUR / area_count
    )
    for interval, period_s in _PERIODS_BY_INTERVAL.items():
        if length_s / period_s <= max_interval_count:
            return interval
    return "1w"


def _validate_series_size(length_s: int, area_count: int, period_s: int) -> None:
    stored_period_s = WINDOW_S if period_s < HOUR_S else period_s
    if area_count * length_s / stored_period_s > MAX_PERIOD_COUNT:
        note = " (15m counts as 5m)" if period_s == QUARTER_HOUR_S else ""
        raise InputError(
            f"places times intervals is over the limit of {MAX_PERIOD_COUNT:,}{note}:"
            " choose a longer interval, a shorter range or fewer places"
        )
