"""Viewers' visit counts. Each interval of the calendar is rounded once, from its exact value.

Any other range is the sum of the fewest such intervals, because rounding the exact total of every
range would allow a differencing attack. It is withheld if the intervals that are too small to
disclose could matter. That decision uses only rounded values, so it reveals nothing more.
"""

from itertools import pairwise

import numpy as np

from probetrack.analytics.metrics.area_metrics import MIN_DISCLOSED_COUNT, RollupSums, divide_or_nan
from probetrack.analytics.metrics.footfall_series import FootfallSeries
from probetrack.analytics.periods import (
    DAY_S,
    HOUR_S,
    WEEK_S,
    compute_bin_edges,
    split_into_periods,
)
from probetrack.common.records import Bools, Floats

_COUNT_COLUMNS = ("arrivals", "visits", "passers")
# A total may omit one rounding step, or this fraction of itself.
_MAX_OMITTED_FRACTION = 0.05
_ERROR_STEPS_PER_OCTAVE = 4


def round_bins(sums: RollupSums) -> RollupSums:
    """Round the result of `FootfallSeries.sum_bins`, whose bins must be calendar intervals."""
    values = {**sums.values, **{name: _round_down(sums.values[name]) for name in _COUNT_COLUMNS}}
    # An exact relative error would reveal the exact count.
    relative_error = np.fmax(divide_or_nan(sums.values["error"], sums.values["arrivals"]), 1e-3)
    steps = np.ceil(np.log2(relative_error) * _ERROR_STEPS_PER_OCTAVE)
    values["error"] = values["arrivals"] * np.exp2(steps / _ERROR_STEPS_PER_OCTAVE)
    return sums._replace(values=values)


def round_total(series: FootfallSeries, start: int, end: int, timezone: str) -> RollupSums:
    """Return the rounded sums of [start, end), in whole hours. A withheld count is NaN."""
    shape = (len(series.areas), 1)
    totals = {name: np.zeros((2, *shape)) for name in _COUNT_COLUMNS}
    error = np.zeros(shape)
    for part in split_into_periods(start, end, [WEEK_S, DAY_S, HOUR_S], timezone):
        edges = compute_bin_edges(part.start, part.end, part.period, timezone)
        bins = round_bins(series.sum_bins(edges))
        error += bins.values["error"].sum(axis=1, keepdims=True)
        if part.period != HOUR_S:
            for name, total in totals.items():
                total += _sum_rounded(bins.values[name], bins.values["listened_s"] > 0)
            continue
        day_edges = compute_bin_edges(part.start, part.end, DAY_S, timezone)
        for day_start, day_end in pairwise(day_edges.tolist()):
            hour_edges = compute_bin_edges(day_start, day_end, HOUR_S, timezone)
            is_selected = (hour_edges[:-1] >= part.start) & (hour_edges[:-1] < part.end)
            hours = round_bins(series.sum_bins(hour_edges)).values
            day = round_bins(series.sum_bins(hour_edges[[0, -1]])).values
            for name, total in totals.items():
                total += _sum_hours(hours[name], hours["listened_s"] > 0, is_selected, day[name])
    sums = series.sum_bins(np.array([start, end]))
    counts = {
        name: np.where(is_omission_small(total, omitted), _round_down(total), np.nan)
        for name, (total, omitted) in totals.items()
    }
    return sums._replace(values={**sums.values, **counts, "error": error})


def is_omission_small(total: Floats | float, omitted: Floats | float) -> Bools:
    """Return whether `total` may be shown although it lacks up to `omitted`."""
    limit = np.maximum(MIN_DISCLOSED_COUNT, _MAX_OMITTED_FRACTION * total)
    is_small: Bools = omitted <= limit
    return is_small


def _sum_rounded(counts: Floats, has_uptime: Bools) -> Floats:
    """Return (2, A, 1): the sum of `counts` (A, T), and the most that suppression omits from it.

    Each disclosed count is taken at the middle of its rounding step, so the sum has no bias.
    """
    midpoints = np.where(counts == 0, 0, counts + MIN_DISCLOSED_COUNT / 2)
    omitted = MIN_DISCLOSED_COUNT * (counts == 0)
    sums: Floats = np.where(has_uptime, [midpoints, omitted], 0).sum(axis=2, keepdims=True)
    return sums


def _sum_hours(hours: Floats, has_uptime: Bools, is_selected: Bools, day: Floats) -> Floats:
    """Return `_sum_rounded` of the selected `hours` (A, H) of one `day` (A, 1)."""
    selected, selected_omitted = _sum_rounded(hours, has_uptime & is_selected)
    others, others_omitted = _sum_rounded(hours, has_uptime & ~is_selected)
    day_total, day_omitted = _sum_rounded(day, has_uptime.any(axis=1, keepdims=True))
    # All suppressed hours together hold what the disclosed hours leave of the day.
    remainder = np.maximum(day_total + day_omitted - selected - others, 0)
    excess = np.minimum(others_omitted, remainder)
    # If the other hours are negligible, the day's own total is used: it is rounded only once.
    is_whole_day = (others == 0) & (day_total > 0) & is_omission_small(day_total, excess)
    return np.where(
        is_whole_day, [day_total, excess], [selected, np.minimum(selected_omitted, remainder)]
    )


def _round_down(counts: Floats) -> Floats:
    """The tolerance keeps floating-point error from lowering an exact multiple by one step."""
    return np.floor(counts / MIN_DISCLOSED_COUNT + 1e-6) * MIN_DISCLOSED_COUNT
