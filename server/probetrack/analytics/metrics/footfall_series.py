"""Arrivals in consecutive days and windows, and their sums over any intervals.

Shapes use A for the number of areas and T for the number of intervals.
"""

from typing import NamedTuple

import numpy as np

from probetrack.analytics.areas import Area
from probetrack.analytics.metrics.area_metrics import RollupSums, divide_or_nan
from probetrack.analytics.metrics.footfall import (
    DailyFootfall,
    compute_arrival_fractions,
    compute_timing_variance,
)
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.records import Floats, Ints

_STORED_COLUMNS = ("visits", "passers", "listened_s", "covered_s")


class FootfallSeries(NamedTuple):
    """Each interval is a whole day, or a window of a day that is split."""

    areas: list[Area]
    edges: Ints  # (T + 1,)
    values: dict[str, Floats]  # (A, T) for "arrivals" and each of _STORED_COLUMNS
    day_edges: Ints
    relative_error: Floats  # (A, days)

    def sum_bins(self, bin_edges: Ints) -> RollupSums:
        """Return `values` between `bin_edges`, and "error", the half-width of the 90% interval.

        Every one of `bin_edges` must be in `edges`.
        """
        # A segment is the part of a bin that lies in one day.
        is_inner = (self.day_edges > bin_edges[0]) & (self.day_edges < bin_edges[-1])
        segment_edges = np.union1d(bin_edges, self.day_edges[is_inner])
        day_indexes = np.searchsorted(self.day_edges, segment_edges[:-1], "right") - 1
        arrivals = _sum_between(self.values["arrivals"], self.edges, segment_edges)
        day_arrivals = _sum_between(self.values["arrivals"], self.edges, self.day_edges)
        # The errors of the daily totals are mostly common to all days, so they add linearly.
        total_error = arrivals * self.relative_error[:, day_indexes]
        timing_variance = compute_timing_variance(arrivals, day_arrivals[:, day_indexes])
        values = {
            name: _sum_between(column, self.edges, bin_edges)
            for name, column in self.values.items()
        }
        values["error"] = np.sqrt(
            _sum_between(total_error, segment_edges, bin_edges) ** 2
            + _sum_between(timing_variance, segment_edges, bin_edges)
        )
        return RollupSums(self.areas, np.diff(bin_edges), values)


def build_footfall_series(
    day_edges: Ints,
    days: RollupSums,
    daily: DailyFootfall,
    window_runs: list[tuple[Ints, RollupSums]],
    models: SiteOccupancyModels,
) -> FootfallSeries:
    """`window_runs` has the start times and sums of the windows of each run of split days."""
    is_whole_day = np.ones(len(day_edges) - 1, np.bool_)
    starts, parts = [], []
    for window_starts, windows in window_runs:
        day_indexes = np.searchsorted(day_edges, window_starts, "right") - 1
        is_whole_day[day_indexes] = False
        offsets = (window_starts - day_edges[day_indexes]) // WINDOW_S
        untracked_visits = _distribute_untracked_visits(
            daily, windows, day_indexes, offsets, models
        )
        starts.append(window_starts)
        parts.append({**windows.values, "arrivals": windows.values["visits"] + untracked_visits})
    day_values = {**days.values, "arrivals": days.values["visits"] + daily.untracked_visits}
    starts.append(day_edges[:-1][is_whole_day])
    parts.append({name: column[:, is_whole_day] for name, column in day_values.items()})
    all_starts = np.concatenate(starts)
    order = np.argsort(all_starts)
    values = {
        name: np.hstack([part[name] for part in parts])[:, order]
        for name in ("arrivals", *_STORED_COLUMNS)
    }
    edges = np.append(all_starts[order], day_edges[-1])
    return FootfallSeries(days.areas, edges, values, day_edges, daily.relative_error)


def _distribute_untracked_visits(
    daily: DailyFootfall,
    windows: RollupSums,
    day_indexes: Ints,
    offsets: Ints,
    models: SiteOccupancyModels,
) -> Floats:
    """Return the untracked arrivals (A, T) of `windows`, given each one's day and index in it."""
    days = slice(day_indexes[0], day_indexes[-1] + 1)
    rows = day_indexes - day_indexes[0]
    # (A, days, windows). Days differ in length, and the padding is treated as an outage.
    people = np.full((len(windows.areas), rows[-1] + 1, offsets.max() + 1), np.nan)
    tracked_visits = np.zeros_like(people)
    people[:, rows, offsets] = divide_or_nan(
        windows.estimate_visitor_seconds(models), windows.values["listened_s"]
    )
    tracked_visits[:, rows, offsets] = windows.values["visits"]
    fractions = compute_arrival_fractions(
        people, tracked_visits, daily.start_people[:, days], daily.mean_dwell_s[:, days]
    )[:, rows, offsets]
    return np.where(fractions > 0, fractions * daily.untracked_visits[:, day_indexes], 0)


def _sum_between(values: Floats, edges: Ints, bin_edges: Ints) -> Floats:
    """Sum `values` (A, len(edges) - 1) between `bin_edges`. Equal edges give 0."""
    indexes = np.searchsorted(edges, bin_edges)
    sums = np.add.reduceat(np.pad(values, [(0, 0), (0, 1)]), indexes, axis=1)[:, :-1]
    return np.where(np.diff(indexes) > 0, sums, 0)
