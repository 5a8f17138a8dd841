"""Occupancy, visit and dwell metrics from roll-up sums. An unknown value is null.

Shapes use A for the number of areas and T for the number of intervals.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from probetrack.analytics.aggregation.presence import FEATURE_COLUMNS
from probetrack.analytics.areas import WHOLE_SITE, Area, build_area_table
from probetrack.analytics.metrics.coverage_band import widen_for_outages
from probetrack.analytics.metrics.dwell import MIN_VISIT_COUNT, compute_percentiles
from probetrack.analytics.occupancy_model import (
    OccupancyEstimate,
    SiteOccupancyModels,
    compute_phone_seconds,
    compute_presence_rates,
)
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.records import Floats, Ints

PEOPLE_METRICS = ("people", "low", "high")
DEVICE_METRICS = ("devices", "addresses", "fixtures")
# Viewers see no count under this.
MIN_DISCLOSED_COUNT = 5
# In the current estimate, the previous window's weight falls linearly to zero over this time.
_FADE_S = 120.0


class RollupSums(NamedTuple):
    areas: list[Area]
    lengths_s: Floats | Ints  # (T,), of each interval
    values: Mapping[str, Floats]  # (A, T) for each of SUM_COLUMNS

    def merge_intervals(self, groups: Ints, group_count: int) -> RollupSums:
        """Aggregate the intervals into `group_count` groups. `groups` (T,) has each one's group."""
        values = {name: np.zeros((len(self.areas), group_count)) for name in self.values}
        for name, merged in values.items():
            combine = np.fmax if name == "peak_s" else np.add
            combine.at(merged.T, groups, self.values[name].T)
        return self._replace(
            lengths_s=np.bincount(groups, self.lengths_s, group_count), values=values
        )

    def sum_intervals(self) -> RollupSums:
        values = {
            name: column.max(axis=1, keepdims=True, initial=0)
            if name == "peak_s"
            else column.sum(axis=1, keepdims=True, initial=0)
            for name, column in self.values.items()
        }
        return self._replace(lengths_s=self.lengths_s.sum(keepdims=True), values=values)

    def stack_features(self) -> Floats:
        """Return the presence features, (A, T, len(FEATURE_COLUMNS))."""
        return np.moveaxis(np.array([self.values[name] for name in FEATURE_COLUMNS]), 0, -1)

    def estimate_occupancy(self, models: SiteOccupancyModels) -> OccupancyEstimate:
        """Return the mean number of people with its 90% interval, each (A, T)."""
        features, uptime_s = self.stack_features(), self.values["listened_s"]
        keys = [area.key for area in self.areas]
        rates = compute_presence_rates(features, uptime_s)
        return widen_for_outages(models.estimate_occupancy(keys, rates, uptime_s), self.values)

    def estimate_person_seconds(self, models: SiteOccupancyModels) -> Floats:
        return self.estimate_occupancy(models).people * self.values["listened_s"]

    def estimate_visitor_seconds(self, models: SiteOccupancyModels) -> Floats:
        """Return the person time without that of staff, (A, T)."""
        values = self.values
        visitor_fraction = 1 - divide_or_nan(values["staff_s"], self.compute_phone_seconds())
        visitor_values = {
            **values,
            "steady_s": values["steady_s"] - values["staff_s"],
            "signature_s": values["signature_s"] * np.nan_to_num(visitor_fraction, nan=1),
        }
        return self._replace(values=visitor_values).estimate_person_seconds(models)

    def compute_phone_seconds(self) -> Floats:
        return compute_phone_seconds(self.stack_features())

    def estimate_peak(self, people: Floats) -> Floats:
        """Return the occupancy of the busiest window, given the mean occupancy `people` (A, T)."""
        people_per_phone = divide_or_nan(
            people * self.values["listened_s"], self.compute_phone_seconds()
        )
        return np.maximum(
            people, self.values["peak_s"] / WINDOW_S * np.nan_to_num(people_per_phone)
        )

    def compute_coverage(self) -> Floats:
        return np.minimum(divide_or_nan(self.values["covered_s"], self.lengths_s), 1)

    def build_table(self, **columns: Floats) -> pl.DataFrame:
        """Return one row per area and interval, from `columns` of shape (A, T)."""
        rows = np.repeat(np.arange(len(self.areas)), len(self.lengths_s))
        metrics = {name: column.ravel().round(2) for name, column in columns.items()}
        metrics["coverage"] = np.nan_to_num(self.compute_coverage()).ravel().round(3)
        return build_area_table(self.areas)[rows].hstack(pl.DataFrame(metrics, nan_to_null=True))


def blend_recent_windows(windows: RollupSums, elapsed_s: float) -> RollupSums:
    """Merge the previous window with the current one, which began `elapsed_s` ago."""
    window_weights = np.array([[max(1 - elapsed_s / _FADE_S, 0)], [1]])
    values = {name: column @ window_weights for name, column in windows.values.items()}
    values["addresses"] = windows.values["addresses"].max(axis=1, keepdims=True)
    return RollupSums(windows.areas, np.array([WINDOW_S, elapsed_s]) @ window_weights, values)


def compute_occupancy(sums: RollupSums, models: SiteOccupancyModels) -> pl.DataFrame:
    values, uptime_s = sums.values, sums.values["listened_s"]
    people, low, high = sums.estimate_occupancy(models)
    one_if_known = np.where(np.isnan(people), np.nan, 1)
    phones = divide_or_nan(sums.compute_phone_seconds(), uptime_s) * one_if_known
    fixtures = divide_or_nan(values["fixture_s"], uptime_s) * one_if_known
    return sums.build_table(
        people=people,
        low=low,
        high=high,
        peak=sums.estimate_peak(people),
        devices=phones + fixtures,
        addresses=divide_or_nan(values["addresses"], np.ceil(uptime_s.round() / WINDOW_S))
        * one_if_known,
        fixtures=fixtures,
    )


def compute_tracked_fraction(total: RollupSums, models: SiteOccupancyModels) -> Floats:
    """Return the fraction of person time that tracked visits cover, (A, 1)."""
    return np.minimum(
        divide_or_nan(total.values["visit_s"], total.estimate_visitor_seconds(models)), 1
    )


def compute_visits(sums: RollupSums) -> pl.DataFrame:
    """Return the visit metrics, from the result of `FootfallSeries.sum_bins`."""
    one_if_known = np.where(sums.values["listened_s"] > 0, 1, np.nan)
    visit_count, error = sums.values["arrivals"] * one_if_known, sums.values["error"]
    is_site = np.array([[area == WHOLE_SITE] for area in sums.areas], np.bool_).reshape(-1, 1)
    passers_by = np.where(is_site, sums.values["passers"] * one_if_known, np.nan)
    return sums.build_table(
        visits=visit_count,
        low=np.maximum(visit_count - error, 0),
        high=visit_count + error,
        tracked_visits=sums.values["visits"] * one_if_known,
        passers_by=passers_by,
        capture_rate=divide_or_nan(visit_count, visit_count + passers_by),
    ).with_columns(withheld=(np.isnan(visit_count) & (one_if_known == 1)).ravel())


def compute_dwell(
    total: RollupSums, models: SiteOccupancyModels, histograms: Floats
) -> pl.DataFrame:
    visit_count = histograms.sum(axis=1)
    statistics_s = compute_percentiles(histograms) | {
        "mean_s": divide_or_nan(total.values["visit_s"][:, 0], visit_count)
    }
    has_uptime = total.values["listened_s"][:, 0] > 0
    return total.build_table(
        visits=np.where(has_uptime, visit_count, np.nan),
        share=compute_tracked_fraction(total, models),
        **{
            name: np.where(visit_count >= MIN_VISIT_COUNT, column, np.nan)
            for name, column in statistics_s.items()
        },
    ).with_columns(withheld=has_uptime & (visit_count < MIN_VISIT_COUNT))


def compute_flow_summary(total: RollupSums, models: SiteOccupancyModels) -> pl.DataFrame:
    """Return the number and the tracked fraction of the visits that flows are computed from."""
    has_coverage = pl.col("coverage") > 0
    return total.build_table(
        visits=total.values["visits"], share=compute_tracked_fraction(total, models)
    ).select(
        pl.when(has_coverage).then("visits"),
        "share",
        "coverage",
        withheld=(pl.col("visits") < MIN_VISIT_COUNT) & has_coverage,
    )


def divide_or_nan(numerator: Floats, denominator: Floats | Ints) -> Floats:
    return numerator / np.where(denominator > 0, denominator, np.nan)
