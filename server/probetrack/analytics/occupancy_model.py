"""Estimate occupancy, with a 90% interval, from rates of scans, steady addresses and signatures.

    people = rates @ weights
    variance = noise_scale**2 * observation_variance + rates @ covariance @ rates

The weights are fitted to head counts by Bayesian linear regression, with a Gaussian mixture prior
and Student's t errors, which limit the effect of a wrong head count. The components are fitted
separately and averaged, so one more count shifts the weights gradually.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probetrack.analytics.aggregation.presence import SCAN_INTERVAL_S, SCANS, SIGNATURE_S, STEADY_S
from probetrack.analytics.areas import FLOOR_PREFIX, WHOLE_SITE, ZONE_PREFIX
from probetrack.analytics.parameters import OCCUPANCY_PARAMETERS as PARAMETERS
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.records import Bools, Floats

# Half-widths of the central 90% and 60% intervals of a standard normal distribution.
Z_90, _Z_60 = 1.645, 0.842


class OccupancyEstimate(NamedTuple):
    people: Floats
    low: Floats
    high: Floats

    def contradicts(self, people: Floats) -> Bools:
        """Return whether each head count is so far from the interval that it may be mistyped."""
        offset, factor = PARAMETERS.implausible_offset_people, PARAMETERS.implausible_factor
        is_too_high = people + offset > factor * (self.high + offset)
        return is_too_high | (factor * (people + offset) < self.low + offset)


def compute_phone_seconds(features: Floats) -> Floats:
    """Return phone presence time at the mean scan rate, from `features` (..., FEATURE_COLUMNS)."""
    return features[..., SCANS] * SCAN_INTERVAL_S + features[..., STEADY_S]


def compute_presence_rates(features: Floats, uptime_s: Floats) -> Floats:
    """Return (..., 3): the mean number of scanning phones, steady devices and signatures.

    `features` (..., FEATURE_COLUMNS) are sums over `uptime_s`. Too little uptime gives NaN.
    """
    seconds = features[..., [SCANS, STEADY_S, SIGNATURE_S]] * [SCAN_INTERVAL_S, 1, 1]
    min_uptime_s = np.where(features[..., SCANS] > 0, PARAMETERS.min_scan_uptime_s, 0)
    has_enough_uptime = uptime_s > min_uptime_s
    return seconds / np.where(has_enough_uptime, uptime_s, np.nan)[..., None]


@dataclass(frozen=True)
class OccupancyModel:
    weights: Floats  # (3,) people per unit of each rate
    covariance: Floats  # (3, 3) of the weights
    noise_scale: float = 1.0  # multiplies the standard deviation of the observation noise
    head_count_total: int = 0
    mean_absolute_error: float = 0.0  # on the fitted head counts

    def estimate_occupancy(self, presence_rates: Floats, uptime_s: Floats) -> OccupancyEstimate:
        people = np.maximum(presence_rates @ self.weights, 0)
        variance = self.noise_scale**2 * _compute_observation_variance(people, uptime_s)
        weight_variance = np.einsum("...i,...i", presence_rates @ self.covariance, presence_rates)
        half_width = Z_90 * np.sqrt(variance + weight_variance)
        return OccupancyEstimate(people, np.maximum(people - half_width, 0), people + half_width)

    def inflate_covariance(self, scale_std: float = PARAMETERS.scale_std) -> OccupancyModel:
        """Return the prior for a subarea, whose scale may differ by `scale_std`."""
        scale_covariance = scale_std**2 * np.outer(self.weights, self.weights)
        return replace(self, covariance=self.covariance + scale_covariance, head_count_total=0)

    def fit_head_counts(
        self, times: Floats, presence_rates: Floats, people: Floats
    ) -> OccupancyModel:
        """Return the posterior, given head counts `people` (N,) taken at `times` (N,).

        `presence_rates` (N, 3) are those of each head count's five-minute window.
        """
        if not len(people):
            return self
        # Each of n head counts within an hour has weight 1/sqrt(n), because their errors are
        # correlated.
        sorted_times = np.sort(times)
        end_indexes = np.searchsorted(sorted_times, times + PARAMETERS.turnover_s / 2)
        start_indexes = np.searchsorted(sorted_times, times - PARAMETERS.turnover_s / 2)
        sample_weights = 1 / np.sqrt(end_indexes - start_indexes)
        posterior = _fit_components(self, presence_rates, people, sample_weights)
        weights, covariance = _merge_components(posterior)
        expected = presence_rates @ weights
        variance = _compute_observation_variance((expected + people) / 2, np.array(WINDOW_S))
        noise_scale = _fit_noise_scale(
            np.abs(people - expected) / np.sqrt(variance),
            sample_weights,
            float(_compute_prior_noise_scale(self, presence_rates, expected)),
        )
        mean_absolute_error = float(np.abs(people - expected).mean())
        return OccupancyModel(weights, covariance, noise_scale, len(people), mean_absolute_error)


def build_prior_model(people_per_steady_device: float) -> OccupancyModel:
    weights = np.array([PARAMETERS.people_per_phone, people_per_steady_device, 0.0])
    return OccupancyModel(weights, np.diag(np.square(PARAMETERS.weight_stds))).inflate_covariance()


PRIOR_OCCUPANCY_MODEL = build_prior_model(people_per_steady_device=1.0)


@dataclass(frozen=True)
class SiteOccupancyModels:
    """A site's fitted models by area key. An area without one derives its model from the site's."""

    models: dict[str, OccupancyModel]
    has_several_floors: bool

    @property
    def head_count_total(self) -> int:
        return sum(model.head_count_total for model in self.models.values())

    def estimate_occupancy(
        self, area_keys: list[str], presence_rates: Floats, uptime_s: Floats
    ) -> OccupancyEstimate:
        """`presence_rates` (A, ..., 3) and `uptime_s` (A, ...) have one row per area key."""
        site_model = self.models.get(WHOLE_SITE.key, PRIOR_OCCUPANCY_MODEL)
        floor_std = PARAMETERS.floor_scale_std * self.has_several_floors
        floor_model, zone_model = (
            site_model.inflate_covariance(floor_std),
            site_model.inflate_covariance(),
        )
        keys, estimates = np.array(area_keys, np.str_), np.empty((3, *uptime_s.shape))
        selections = [(keys == key, model) for key, model in self.models.items()]
        is_unfitted = ~np.isin(keys, list(self.models))
        for prefix, model in (
            (WHOLE_SITE.key, site_model),
            (FLOOR_PREFIX, floor_model),
            (ZONE_PREFIX, zone_model),
        ):
            selections.append((is_unfitted & np.char.startswith(keys, prefix), model))
        for rows, model in selections:
            estimates[:, rows] = model.estimate_occupancy(presence_rates[rows], uptime_s[rows])
        return OccupancyEstimate(*estimates)


def _compute_observation_variance(people: Floats, uptime_s: Floats) -> Floats:
    seconds = np.maximum(uptime_s, 1)
    turnover_count = np.maximum(seconds / PARAMETERS.turnover_s, 1)
    variance_per_person = (
        PARAMETERS.crowd_variance / turnover_count + PARAMETERS.sampling_variance_s / seconds
    )
    drift_variance = (PARAMETERS.drift_std * people) ** 2
    return (people + PARAMETERS.undetected_people) * variance_per_person + drift_variance


class _Mixture(NamedTuple):
    """A Gaussian mixture distribution of the weights."""

    probabilities: Floats  # (K,)
    means: Floats  # (K, 3)
    covariances: Floats  # (K, 3, 3)


def _build_prior_mixture(prior: OccupancyModel) -> _Mixture:
    """Return a narrow and a nominal component, then wide ones whose scales are powers of two."""
    exponents = np.arange(-PARAMETERS.max_scale_exponent, PARAMETERS.max_scale_exponent + 1.0)
    tail = PARAMETERS.scale_tail_ratio ** np.abs(exponents)
    narrow, nominal, wide = PARAMETERS.mixture_probabilities
    scales = np.append([1, 1], 2**exponents)
    std_factors = scales * np.repeat(PARAMETERS.mixture_std_factors, [1, 1, len(exponents)])
    return _Mixture(
        np.append([narrow, nominal], wide * tail / tail.sum()),
        np.outer(scales, prior.weights),
        np.multiply.outer(std_factors**2, prior.covariance),
    )


def _fit_components(
    prior: OccupancyModel, presence_rates: Floats, people: Floats, sample_weights: Floats
) -> _Mixture:
    """Return the posterior mixture, given `presence_rates` (N, 3) and `people` (N,).

    Each component has its own weights and noise, found by expectation-maximisation. Its probability
    follows from the Laplace approximation of its marginal likelihood.
    """
    probabilities, means, covariances = _build_prior_mixture(prior)
    precisions = np.linalg.inv(covariances)
    dof, prior_count = PARAMETERS.error_degrees_of_freedom, PARAMETERS.component_noise_prior_count
    weights, noise_factors = means, np.ones(len(means))

    def compute_variances(weights: Floats) -> Floats:
        expected = weights @ presence_rates.T  # (K, N)
        noise_scales = _compute_prior_noise_scale(prior, presence_rates, expected)
        variances = _compute_observation_variance(expected, np.array(WINDOW_S))
        return noise_scales[:, None] ** 2 * variances

    for _ in range(PARAMETERS.iteration_count):
        variances = compute_variances(weights)
        squared_errors = (people - weights @ presence_rates.T) ** 2 / variances
        row_weights = sample_weights * (dof + 1) / (dof + squared_errors / noise_factors[:, None])
        noise_factors = (prior_count + (row_weights * squared_errors).sum(axis=1)) / (
            prior_count + sample_weights.sum()
        )
        row_precisions = row_weights / variances / noise_factors[:, None]
        weighted_rates = presence_rates.T * row_precisions[:, None, :]  # (K, 3, N)
        posterior_precisions = precisions + weighted_rates @ presence_rates
        posterior_covariances = np.linalg.inv(posterior_precisions)
        gradients = np.matvec(weighted_rates, people - means @ presence_rates.T)
        weights = np.maximum(means + np.matvec(posterior_covariances, gradients), 0)

    # -2 log marginal likelihood, up to a constant.
    variances = compute_variances(weights) * noise_factors[:, None]
    squared_errors = (people - weights @ presence_rates.T) ** 2 / variances
    deviances = (np.log(variances) + (dof + 1) * np.log1p(squared_errors / dof)) @ sample_weights
    deviances += prior_count * (np.log(noise_factors) + 1 / noise_factors)
    deviances += np.vecdot(weights - means, np.matvec(precisions, weights - means))
    deviances += np.linalg.slogdet(covariances)[1] + np.linalg.slogdet(posterior_precisions)[1]
    probabilities = probabilities * np.exp((deviances.min() - deviances) / 2)
    return _Mixture(probabilities / probabilities.sum(), weights, posterior_covariances)


def _merge_components(mixture: _Mixture) -> tuple[Floats, Floats]:
    """Return the mean and covariance of `mixture`, matching the moments of the scale's logarithm.

    On a linear scale, improbable components with large weights would dominate both.
    """
    probabilities, means, covariances = mixture
    # Adding the standard deviation keeps the scale positive when all weights are zero.
    log_scales = np.log(means.sum(axis=1) + np.sqrt(np.linalg.trace(covariances)))
    log_deviations = log_scales - probabilities @ log_scales
    factors = np.exp(-log_deviations)
    means = means * factors[:, None]
    weights = probabilities @ means
    deviations = means - weights + np.outer(log_deviations, weights)
    covariances = covariances * factors[:, None, None] ** 2
    covariances += deviations[:, :, None] * deviations[:, None, :]
    return weights, np.average(covariances, axis=0, weights=probabilities)


def _compute_prior_noise_scale(
    prior: OccupancyModel, presence_rates: Floats, expected: Floats
) -> Floats:
    """Return the noise scale for `expected` (..., N). Variance grows with people per phone."""
    prior_total = (presence_rates @ prior.weights + PARAMETERS.undetected_people).sum()
    thinning_factor = (expected + PARAMETERS.undetected_people).sum(axis=-1) / prior_total
    return np.maximum(prior.noise_scale * np.sqrt(thinning_factor), min(prior.noise_scale, 1))


def _compute_weighted_quantile(values: Floats, fraction: float, sample_weights: Floats) -> float:
    return float(np.quantile(values, fraction, weights=sample_weights, method="inverted_cdf"))


def _fit_noise_scale(errors: Floats, sample_weights: Floats, prior_scale: float) -> float:
    """Return the noise scale at which the interval contains 90% of the normalised `errors`."""
    # The 90% quantile of a small sample is often too low, so the 60% quantile is also used.
    observed_scale = max(
        _compute_weighted_quantile(errors, 0.9, sample_weights) / Z_90,
        _compute_weighted_quantile(errors, 0.6, sample_weights) / _Z_60,
    )
    # Correct for the optimism of in-sample errors.
    observed_scale *= np.sqrt(1 + PARAMETERS.effective_weight_count / sample_weights.sum())
    weights = [float(sample_weights.sum()), PARAMETERS.noise_prior_count]
    return float(np.average([observed_scale, prior_scale], weights=weights))
