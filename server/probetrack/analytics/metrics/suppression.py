"""Disclosure control for viewers: round each stored sum to a multiple of MIN_DISCLOSED_COUNT.

Rounding query results would allow a differencing attack: many rounded results over overlapping
ranges narrow down a small count. Sums are therefore rounded before any metric is computed, so no
difference of results reveals more than the rounded sums.
"""

import numpy as np

from probetrack.analytics.metrics.area_metrics import MIN_DISCLOSED_COUNT, RollupSums, divide_or_nan
from probetrack.analytics.metrics.coverage_band import widen_for_outages
from probetrack.analytics.metrics.dwell import BINS_PER_OCTAVE
from probetrack.analytics.occupancy_model import OccupancyEstimate, SiteOccupancyModels
from probetrack.analytics.periods import HOUR_S, WINDOW_S
from probetrack.common.records import Floats

# One phone shows about this many addresses in five minutes.
_ADDRESSES_PER_PHONE = 10.0
# The interval depends slightly on the proportions of the three rates, which viewers may not see.
_DEFAULT_RATE_PROPORTIONS = np.array([0.9, 0.1, 0.4])
_MEAN_STEPS_PER_OCTAVE = 4 * BINS_PER_OCTAVE


class RoundedSums(RollupSums):
    """Holds rounded person and phone time, without the features that would reveal them."""

    def estimate_occupancy(self, models: SiteOccupancyModels) -> OccupancyEstimate:
        keys, uptime_s = [area.key for area in self.areas], self.values["listened_s"]
        proportions = np.broadcast_to(
            _DEFAULT_RATE_PROPORTIONS, (len(keys), 1, len(_DEFAULT_RATE_PROPORTIONS))
        )
        unit_estimate = models.estimate_occupancy(keys, proportions, np.ones((len(keys), 1)))
        people_per_unit = unit_estimate.people.clip(1e-9)
        people = divide_or_nan(self.values["person_s"], uptime_s)
        _, low, high = models.estimate_occupancy(
            keys, (people / people_per_unit)[..., None] * proportions, uptime_s
        )
        rounding_error = divide_or_nan(self.values["rounding_error_s"], uptime_s)
        estimate = OccupancyEstimate(
            people, np.maximum(low - rounding_error, 0), np.maximum(high, people) + rounding_error
        )
        return widen_for_outages(estimate, self.values)

    def estimate_visitor_seconds(self, models: SiteOccupancyModels) -> Floats:
        return np.where(self.values["listened_s"] > 0, self.values["visitor_s"], np.nan)

    def compute_phone_seconds(self) -> Floats:
        return self.values["phone_s"]

    def estimate_peak(self, people: Floats) -> Floats:
        return np.maximum(people, self.values["peak_s"] / WINDOW_S)


def round_to_privacy_step(counts: Floats, unit: Floats | float = 1.0) -> Floats:
    """Round to the nearest multiple of MIN_DISCLOSED_COUNT * `unit`. Smaller values become 0."""
    step = MIN_DISCLOSED_COUNT * np.maximum(unit, 1e-9)
    return np.where(counts >= step * (1 - 1e-3), np.floor(counts / step + 0.5) * step, 0)


def round_sums(sums: RollupSums, models: SiteOccupancyModels) -> RoundedSums:
    """Round `sums`, each of whose intervals must be one stored period."""
    values, people = sums.values, sums.estimate_occupancy(models).people
    uptime_s = np.where(np.isnan(people), 0, values["listened_s"])
    peak, visits = sums.estimate_peak(people), _floor_to_privacy_step(values["visits"])
    # A step of five people over a whole day would hide a small shop entirely. Longer periods use a
    # step of five person-hours, which is no finer than their hours, and are disclosed only if they
    # are known to include five people.
    unit_s = np.minimum(uptime_s, HOUR_S)
    is_disclosed = (sums.lengths_s < 2 * HOUR_S) | (round_to_privacy_step(peak) > 0) | (visits > 0)
    log2_mean_s = np.log2(np.fmax(divide_or_nan(values["visit_s"], values["visits"]), 1))
    mean_s = np.exp2(np.round(log2_mean_s * _MEAN_STEPS_PER_OCTAVE) / _MEAN_STEPS_PER_OCTAVE)
    rounded_values = {
        "person_s": round_to_privacy_step(people * uptime_s, unit_s) * is_disclosed,
        "visitor_s": round_to_privacy_step(sums.estimate_visitor_seconds(models), unit_s)
        * is_disclosed,
        "phone_s": round_to_privacy_step(sums.compute_phone_seconds(), unit_s) * is_disclosed,
        "fixture_s": round_to_privacy_step(values["fixture_s"], unit_s) * is_disclosed,
        "addresses": round_to_privacy_step(
            values["addresses"], _ADDRESSES_PER_PHONE * np.ceil(unit_s / WINDOW_S)
        )
        * is_disclosed,
        "peak_s": round_to_privacy_step(peak) * WINDOW_S,
        "passers": round_to_privacy_step(values["passers"]),
        "visits": visits,
        "visit_s": visits * mean_s,
        "rounding_error_s": MIN_DISCLOSED_COUNT / 2 * unit_s,
        "listened_s": uptime_s,
        "covered_s": values["covered_s"],
        "missed_s": values["missed_s"],
    }
    return RoundedSums(sums.areas, sums.lengths_s, rounded_values)


def round_histograms(histograms: Floats) -> Floats:
    """Keep every fifth visit along the last axis with weight 5. Percentiles barely change."""
    visits = histograms.sum(axis=-1, keepdims=True)
    cumulative = histograms.cumsum(axis=-1) * _floor_to_privacy_step(visits) / np.maximum(visits, 1)
    retained: Floats = np.diff(np.floor(cumulative / MIN_DISCLOSED_COUNT + 0.5), axis=-1, prepend=0)
    return retained * MIN_DISCLOSED_COUNT


def _floor_to_privacy_step(visits: Floats) -> Floats:
    """Round down, so that a count under MIN_VISIT_COUNT is never rounded up to it."""
    return np.floor(visits / MIN_DISCLOSED_COUNT) * MIN_DISCLOSED_COUNT
