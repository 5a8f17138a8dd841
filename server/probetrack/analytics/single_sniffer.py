"""Occupancy near a single sniffer, where only an RSSI threshold separates inside from outside."""

from typing import NamedTuple

import numpy as np

from probetrack.analytics.aggregation.presence import (
    FIXTURE_S,
    STEADY_S,
    PresenceEstimator,
    PresenceFeatures,
)
from probetrack.analytics.aggregation.uptime import sum_uptime_by_window
from probetrack.analytics.occupancy_model import (
    OccupancyEstimate,
    build_prior_model,
    compute_presence_rates,
)
from probetrack.analytics.periods import DAY_S, HOUR_S, WINDOW_S, floor_to_window
from probetrack.analytics.retrospective import (
    MAX_SILENCE_S,
    PresenceInterpolator,
    smooth_presence_rates,
)
from probetrack.common.records import (
    POSITION,
    BurstArray,
    Floats,
    Ints,
    PositionArray,
    ReadingArray,
)
from probetrack.site.days import DaySchedule
from probetrack.track.bursts import BurstAssembler

# The threshold's Gaussian prior, and the prior weight of a steady device, were chosen on the
# captures of benchmarks.counts. The weight is below the server's, because interpolation detects
# more of each device's time.
DEFAULT_THRESHOLD_DBM, _THRESHOLD_STD_DB = -70.0, 3.5
_PRIOR_MODEL = build_prior_model(people_per_steady_device=0.9)
THRESHOLDS_DBM = DEFAULT_THRESHOLD_DBM + np.arange(-15, 16, 5)
# Bursts within this RSSI difference may be one device's. It is large because probes on an adjacent
# channel are received much weaker.
_SAME_DEVICE_TOLERANCE_DB = 40.0
# One sniffer can hardly detect movement, so this must exceed the length of a long visit.
_FIXTURE_AFTER_S = 6.0 * HOUR_S
# A gap up to this long between readings is an empty room, not an outage.
_MAX_GAP_S = 2.0 * HOUR_S
_MIN_UPTIME_S = 60.0
# Head counts become outdated as phones, equipment and the sniffer's position change.
_HALF_WEIGHT_AGE_S = 365.0 * DAY_S


class OccupancySeries(NamedTuple):
    time: Ints  # the start of each window in which the sniffer was online
    estimate: OccupancyEstimate
    threshold_dbm: float
    head_count_total: int  # the number of head counts within those windows


class _WindowSums(NamedTuple):
    windows: Ints  # (W,)
    sums: Floats  # (W, K)


class SingleSnifferCounter:
    """Processes a recording in chunks, and keeps only sums for each five-minute window."""

    def __init__(self, timezone: str, times: Floats, people: Floats) -> None:
        """`times` and `people` are head counts, and may be empty."""
        self._head_count_times = times
        self._head_count_people = people
        self._burst_assembler = BurstAssembler(1)
        self._estimators = {
            threshold_dbm: PresenceEstimator(DaySchedule(timezone), MAX_SILENCE_S, _FIXTURE_AFTER_S)
            for threshold_dbm in (
                THRESHOLDS_DBM.tolist() if len(times) else [DEFAULT_THRESHOLD_DBM]
            )
        }
        self._interpolators = {dbm: PresenceInterpolator() for dbm in self._estimators}
        self._feature_sums: dict[float, list[_WindowSums]] = {dbm: [] for dbm in self._estimators}
        self._uptime_sums: list[_WindowSums] = []
        # The latest reading time before the watermark, if any, and all those after it.
        self._reading_times: Floats = np.zeros(0)

    def process_readings(self, readings: ReadingArray, watermark: float) -> None:
        """Process `readings`. No later call has one before `watermark`, which ends at infinity."""
        reading_times = np.union1d(self._reading_times, readings["time"])
        if final_count := int(np.searchsorted(reading_times, watermark)):
            self._uptime_sums.append(_sum_uptime(reading_times[:final_count]))
        self._reading_times = reading_times[max(final_count - 1, 0) :]
        bursts = self._burst_assembler.assemble_bursts(readings, watermark)
        rssi_dbm = bursts.measurements["rssi"]
        positions = _build_signal_space_positions(bursts.rows, rssi_dbm)
        for threshold_dbm, estimator in self._estimators.items():
            is_inside = rssi_dbm >= threshold_dbm
            features = estimator.extract_features(
                positions[is_inside], bursts.rows[is_inside], watermark
            )
            self._feature_sums[threshold_dbm].append(
                _sum_features(features, int(is_inside.sum()), self._interpolators[threshold_dbm])
            )

    def estimate_occupancy(self) -> OccupancySeries:
        windows = np.unique(np.concatenate([part.windows for part in self._uptime_sums]))
        uptime_s = np.maximum(_sum_by_window(self._uptime_sums, windows).sums[:, 0], _MIN_UPTIME_S)
        rates_by_threshold = {}
        for threshold_dbm, parts in self._feature_sums.items():
            rates = compute_presence_rates(_sum_by_window(parts, windows).sums, uptime_s)
            people = _PRIOR_MODEL.estimate_occupancy(rates, uptime_s).people
            rates_by_threshold[threshold_dbm] = smooth_presence_rates(windows, rates, people)
        return _fit_thresholds(
            windows, uptime_s, rates_by_threshold, self._head_count_times, self._head_count_people
        )


def _build_signal_space_positions(bursts: BurstArray, rssi_dbm: Floats) -> PositionArray:
    """Return positions in a one-dimensional space whose x axis is RSSI.

    PresenceEstimator compares only distances with `accuracy`, so any unit is valid for both.
    """
    positions = np.zeros(len(bursts), POSITION)
    positions["time"], positions["device"] = bursts["time"], bursts["device"]
    positions["x"], positions["accuracy"] = rssi_dbm, _SAME_DEVICE_TOLERANCE_DB
    return positions


def _sum_features(
    features: PresenceFeatures, burst_count: int, interpolator: PresenceInterpolator
) -> _WindowSums:
    """Sum `features` by window, replacing the steady time with the interpolated presence."""
    positions, values = features.positions, features.values
    is_fixture = values[:burst_count, FIXTURE_S] > 0
    steady_windows, steady_s = interpolator.interpolate_presence(
        positions[:burst_count][~is_fixture]
    )
    burst_windows = floor_to_window(positions["time"])
    windows = np.union1d(burst_windows, steady_windows)
    total = _sum_by_window([_WindowSums(burst_windows, values)], windows)
    window_indexes = np.searchsorted(windows, steady_windows)
    total.sums[:, STEADY_S] = np.bincount(window_indexes, steady_s, len(windows))
    return total


def _fit_thresholds(
    windows: Ints,
    uptime_s: Floats,
    rates_by_threshold: dict[float, Floats],
    times: Floats,
    people: Floats,
) -> OccupancySeries:
    """Fit one model per RSSI threshold to the head counts, and average the models' estimates.

    With n head counts and e = mean absolute error + 0.01, a model's weight is its threshold's prior
    density times (min(e) / e) ** sqrt(n).
    """
    nearest_windows = floor_to_window(times + WINDOW_S / 2)
    usable = np.isin(nearest_windows, windows)
    prior_estimate = _PRIOR_MODEL.estimate_occupancy(
        rates_by_threshold[DEFAULT_THRESHOLD_DBM], uptime_s
    )
    if not usable.any():
        return OccupancySeries(windows, prior_estimate, DEFAULT_THRESHOLD_DBM, 0)
    window_indexes = np.searchsorted(windows, nearest_windows[usable])
    estimates, errors = [], []
    for threshold_rates in rates_by_threshold.values():
        model = _PRIOR_MODEL.fit_head_counts(
            times[usable], threshold_rates[window_indexes], people[usable]
        )
        estimates.append(model.estimate_occupancy(threshold_rates, uptime_s))
        errors.append(model.mean_absolute_error + 0.01)
    # Averaging thresholds that fit about equally well has less variance than selecting one.
    model_weights = (min(errors) / np.array(errors)) ** np.sqrt(usable.sum())
    z_scores = (THRESHOLDS_DBM - DEFAULT_THRESHOLD_DBM) / _THRESHOLD_STD_DB
    model_weights *= np.exp(-(z_scores**2) / 2)
    fitted_estimate = np.average(estimates, axis=0, weights=model_weights)
    fit_weights = _compute_fit_weights(windows, times[usable])
    estimate = OccupancyEstimate(
        *(fit_weights * fitted_estimate + (1 - fit_weights) * np.array(prior_estimate))
    )
    return OccupancySeries(
        windows,
        estimate,
        float(np.average(THRESHOLDS_DBM, weights=model_weights)),
        len(window_indexes),
    )


def _compute_fit_weights(windows: Ints, head_count_times: Floats) -> Floats:
    """Return the fit's weight against the prior's, by the time to the nearest head count."""
    times = np.concatenate([[-np.inf], np.sort(head_count_times), [np.inf]])
    next_indexes = np.searchsorted(times, windows)
    ages_s: Floats = np.minimum(windows - times[next_indexes - 1], times[next_indexes] - windows)
    weights: Floats = 1 / (1 + (ages_s / _HALF_WEIGHT_AGE_S) ** 2)
    return weights


def _sum_by_window(parts: list[_WindowSums], windows: Ints) -> _WindowSums:
    sums = np.zeros((len(windows), parts[0].sums.shape[1]))
    for part in parts:
        np.add.at(sums, np.searchsorted(windows, part.windows), part.sums)
    return _WindowSums(windows, sums)


def _sum_uptime(reading_times: Floats) -> _WindowSums:
    """Return the uptime in each window, from the distinct times of readings."""
    long_gaps = np.flatnonzero(
        (np.diff(reading_times) > WINDOW_S) & (np.diff(reading_times) <= _MAX_GAP_S)
    )
    filler_times = [
        np.arange(reading_times[i], reading_times[i + 1], WINDOW_S / 2) for i in long_gaps
    ]
    # Duplicate each time, so that an isolated reading also produces a window.
    reading_times = np.sort(np.concatenate([reading_times, reading_times, *filler_times]))
    return _WindowSums(
        *sum_uptime_by_window(reading_times, WINDOW_S, np.ones((len(reading_times) - 1, 1)))
    )
