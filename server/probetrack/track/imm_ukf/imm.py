"""The interacting multiple model (IMM) filter of Blom and Bar-Shalom (1988).

A track's state is a Gaussian mixture with one component for each motion mode: stationary,
strolling and walking. The components are mixed before every prediction.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import routine
from probetrack.common.records import Floats
from probetrack.locate.likelihood import SCAN_FIELDS, GainEstimate
from probetrack.locate.posterior import Gaussian2D
from probetrack.site.cells import Grid
from probetrack.track.imm_ukf.parameters import PARAMETERS
from probetrack.track.imm_ukf.ukf import (
    GAIN,
    STATE_SIZE,
    VX,
    VY,
    MotionStep,
    X,
    Y,
    compute_motion_step,
)
from probetrack.track.tracker import to_stored_dtype

MODE_COUNT = 3
STATIONARY, STROLLING, WALKING = range(MODE_COUNT)
_MIN_SWITCH_PROBABILITY = 1e-6

# One track's state between bursts. Positions are in site coordinates.
IMM_STATE = np.dtype(
    [
        *SCAN_FIELDS,
        ("mean", "f8", (MODE_COUNT, STATE_SIZE)),
        ("covariance", "f4", (MODE_COUNT, STATE_SIZE, STATE_SIZE)),
        ("mode_probability", "f4", MODE_COUNT),
        # The CUSUM of the log-likelihood ratio of the whole site to the predicted position.
        ("divergence_cusum", "f4"),
        ("layer", "i8"),
        ("is_first_scan", "?"),
        ("weak_burst_count", "u1"),  # consecutive
        # The second most probable layer, so that evidence for it accumulates over several bursts.
        ("alternate_layer", "i8"),
        ("alternate_probability", "f4"),
        ("alternate_variance_m2", "f4"),
        ("alternate_x_m", "f8"),
        ("alternate_y_m", "f8"),
    ],
    align=True,
)
type ImmStateArray = NDArray[Any]  # IMM_STATE
STORED_IMM_STATE = to_stored_dtype(
    IMM_STATE,
    {
        "mode_probability": "share",
        "divergence_cusum": "doubt",
        "is_first_scan": "first_scan",
        "weak_burst_count": "faint_bursts",
        "alternate_layer": "rival_layer",
        "alternate_probability": "rival_share",
        "alternate_variance_m2": "rival_var",
        "alternate_x_m": "rival_x",
        "alternate_y_m": "rival_y",
    },
)


class ModeMixture(NamedTuple):
    """One track's mixture during an update. Positions are relative to the grid's origin."""

    mean: Floats  # (MODE_COUNT, STATE_SIZE)
    covariance: Floats  # (MODE_COUNT, STATE_SIZE, STATE_SIZE)
    probability: Floats  # (MODE_COUNT,)
    # (MODE_COUNT,) the fraction of the predicted position variance that the prediction added
    added_variance_fraction: Floats


def allocate_mixture() -> ModeMixture:
    return ModeMixture(
        mean=np.zeros((MODE_COUNT, STATE_SIZE)),
        covariance=np.zeros((MODE_COUNT, STATE_SIZE, STATE_SIZE)),
        probability=np.zeros(MODE_COUNT),
        added_variance_fraction=np.zeros(MODE_COUNT),
    )


@routine
def compute_mode_motion(mode: int, elapsed_s: float) -> MotionStep:
    return compute_motion_step(
        elapsed_s, PARAMETERS.velocity_stds_m_s[mode], PARAMETERS.velocity_correlation_times_s[mode]
    )


@routine
def mix_modes(state: ImmStateArray, grid: Grid, elapsed_s: float, mixture: ModeMixture) -> None:
    """Load `state` into `mixture` through the IMM mixing step.

    With probability s = 1 - exp(-elapsed_s * mode_switches_per_s) the mode is redrawn from its
    prior, so P(k | j) = (1 - s) [j = k] + s * prior_k. Mode k gets the mean and covariance of the
    stored modes j, weighted by P(k | j) P(j).
    """
    mean, covariance, priors = mixture.mean, mixture.covariance, PARAMETERS.mode_priors
    stored_mean, stored_covariance = state["mean"], state["covariance"]
    stored_probability = state["mode_probability"]
    switch_probability = max(
        -math.expm1(-elapsed_s * PARAMETERS.mode_switches_per_s), _MIN_SWITCH_PROBABILITY
    )
    for k in range(MODE_COUNT):
        unswitched_probability = (1 - switch_probability) * stored_probability[k]
        probability = unswitched_probability + switch_probability * priors[k]
        mixture.probability[k] = probability
        for i in range(STATE_SIZE):
            mean[k, i] = stored_mean[k, i]
            for j in range(STATE_SIZE):
                covariance[k, i, j] = stored_covariance[k, i, j]
        # The moments are accumulated about mode k's stored mean, and then centred.
        for source in range(MODE_COUNT):
            weight = stored_probability[source] * switch_probability * priors[k] / probability
            for i in range(STATE_SIZE):
                mean[k, i] += weight * (stored_mean[source, i] - stored_mean[k, i])
                for j in range(STATE_SIZE):
                    covariance[k, i, j] += weight * (
                        np.float64(stored_covariance[source, i, j])
                        - stored_covariance[k, i, j]
                        + (stored_mean[source, i] - stored_mean[k, i])
                        * (stored_mean[source, j] - stored_mean[k, j])
                    )
        for i in range(STATE_SIZE):
            for j in range(STATE_SIZE):
                shift_i = mean[k, i] - stored_mean[k, i]
                shift_j = mean[k, j] - stored_mean[k, j]
                covariance[k, i, j] -= shift_i * shift_j
        mean[k, X] -= grid.x0_m
        mean[k, Y] -= grid.y0_m

        # The increase in var_x + var_y that the prediction will cause.
        position_variance = covariance[k, X, X] + covariance[k, Y, Y]
        step = compute_mode_motion(k, elapsed_s)
        cross_covariance = covariance[k, X, VX] + covariance[k, Y, VY]
        cross_and_noise = step.velocity_to_position_s * cross_covariance + step.position_variance
        from_velocity = step.velocity_to_position_s**2 * (
            covariance[k, VX, VX] + covariance[k, VY, VY]
        )
        added_variance = max(2 * cross_and_noise + from_velocity, 0.0)
        mixture.added_variance_fraction[k] = added_variance / (position_variance + added_variance)


@routine
def store_mixture(mixture: ModeMixture, grid: Grid, state: ImmStateArray) -> None:
    """Write `mixture` to `state`, making each covariance symmetric from its lower triangle."""
    stored_mean, stored_covariance = state["mean"], state["covariance"]
    stored_probability = state["mode_probability"]
    for k in range(MODE_COUNT):
        stored_probability[k] = mixture.probability[k]
        for i in range(STATE_SIZE):
            stored_mean[k, i] = mixture.mean[k, i]
            for j in range(STATE_SIZE):
                stored_covariance[k, i, j] = mixture.covariance[k, max(i, j), min(i, j)]
        stored_mean[k, X] += grid.x0_m
        stored_mean[k, Y] += grid.y0_m


@routine
def update_mode_probabilities(mixture: ModeMixture, log_likelihoods: Floats) -> None:
    """Apply Bayes' rule: multiply each P(k) by exp(log_likelihoods[k]), and normalise."""
    max_log_likelihood, total = -np.inf, 0.0
    for k in range(MODE_COUNT):
        max_log_likelihood = max(max_log_likelihood, log_likelihoods[k])
    for k in range(MODE_COUNT):
        mixture.probability[k] *= math.exp(log_likelihoods[k] - max_log_likelihood)
        total += mixture.probability[k]
    for k in range(MODE_COUNT):
        mixture.probability[k] /= total


@routine
def combine_modes(mixture: ModeMixture) -> tuple[Gaussian2D, GainEstimate]:
    """Return the mixture's mean and covariance of position and of gain (IMM combination)."""
    mean, covariance = mixture.mean, mixture.covariance
    x_m = y_m = gain_db = var_x = var_y = cov_xy = gain_variance = 0.0
    for k in range(MODE_COUNT):
        x_m += mixture.probability[k] * mean[k, X]
        y_m += mixture.probability[k] * mean[k, Y]
        gain_db += mixture.probability[k] * mean[k, GAIN]
    for k in range(MODE_COUNT):
        dx_m, dy_m = mean[k, X] - x_m, mean[k, Y] - y_m
        probability = mixture.probability[k]
        var_x += probability * (covariance[k, X, X] + dx_m**2)
        var_y += probability * (covariance[k, Y, Y] + dy_m**2)
        cov_xy += probability * (covariance[k, X, Y] + dx_m * dy_m)
        gain_variance += probability * (covariance[k, GAIN, GAIN] + (mean[k, GAIN] - gain_db) ** 2)
    return Gaussian2D(x_m, y_m, var_x, var_y, cov_xy), GainEstimate(gain_db, gain_variance)


@routine
def get_mode_position(mixture: ModeMixture, mode: int, added_variance_m2: float) -> Gaussian2D:
    """Return the marginal position of `mode`, with `added_variance_m2` added on each axis."""
    mean, covariance = mixture.mean, mixture.covariance
    var_x = covariance[mode, X, X] + added_variance_m2
    var_y = covariance[mode, Y, Y] + added_variance_m2
    return Gaussian2D(mean[mode, X], mean[mode, Y], var_x, var_y, covariance[mode, X, Y])


@routine
def condition_on_position(
    mixture: ModeMixture, mode: int, prior: Gaussian2D, updated: Gaussian2D, regression: Floats
) -> None:
    """Propagate a change in the position's moments to the whole state of `mode`.

    With the regression matrix K = Cov(state, position) Cov(prior)^-1:

        mean += K (E(updated) - E(prior))
        covariance += K (Cov(updated) - Cov(prior)) K'

    `regression` (at least 2, STATE_SIZE) is scratch space for K'.
    """
    mean, covariance = mixture.mean, mixture.covariance
    inverse_determinant = 1 / (prior.var_x * prior.var_y - prior.cov_xy**2)
    for i in range(STATE_SIZE):
        cov_ix, cov_iy = covariance[mode, i, X], covariance[mode, i, Y]
        regression[X, i] = inverse_determinant * (cov_ix * prior.var_y - cov_iy * prior.cov_xy)
        regression[Y, i] = inverse_determinant * (cov_iy * prior.var_x - cov_ix * prior.cov_xy)
    delta_xx = updated.var_x - prior.var_x
    delta_yy = updated.var_y - prior.var_y
    delta_xy = updated.cov_xy - prior.cov_xy
    for i in range(STATE_SIZE):
        dx_m, dy_m = updated.x_m - prior.x_m, updated.y_m - prior.y_m
        mean[mode, i] += regression[X, i] * dx_m + regression[Y, i] * dy_m
        product_x = regression[X, i] * delta_xx + regression[Y, i] * delta_xy
        product_y = regression[X, i] * delta_xy + regression[Y, i] * delta_yy
        for j in range(STATE_SIZE):
            covariance[mode, i, j] += product_x * regression[X, j] + product_y * regression[Y, j]


@routine
def set_gain(mixture: ModeMixture, mode: int, mean_db: float, variance_db2: float) -> None:
    """Replace the gain of `mode` with one that is uncorrelated with the rest of the state."""
    for i in range(STATE_SIZE):
        mixture.covariance[mode, GAIN, i] = mixture.covariance[mode, i, GAIN] = 0.0
    mixture.mean[mode, GAIN] = mean_db
    mixture.covariance[mode, GAIN, GAIN] = variance_db2


@routine
def inflate_covariance(mixture: ModeMixture, variance_m2: float) -> None:
    """Add `variance_m2` to each mode's x and y variances, and reset the mode probabilities."""
    for k in range(MODE_COUNT):
        mixture.covariance[k, X, X] += variance_m2
        mixture.covariance[k, Y, Y] += variance_m2
        mixture.probability[k] = PARAMETERS.mode_priors[k]


@routine
def initialize_mixture(mixture: ModeMixture, position: Gaussian2D, gain: GainEstimate) -> None:
    """Set every mode to `position` and `gain`, with its prior velocity and probability."""
    mean, covariance = mixture.mean, mixture.covariance
    for k in range(MODE_COUNT):
        for i in range(STATE_SIZE):
            for j in range(STATE_SIZE):
                covariance[k, i, j] = 0.0
        mean[k, X], mean[k, Y] = position.x_m, position.y_m
        mean[k, VX], mean[k, VY] = 0.0, 0.0
        covariance[k, X, X], covariance[k, Y, Y] = position.var_x, position.var_y
        covariance[k, X, Y] = covariance[k, Y, X] = position.cov_xy
        covariance[k, VX, VX] = covariance[k, VY, VY] = PARAMETERS.velocity_stds_m_s[k] ** 2
        mean[k, GAIN], covariance[k, GAIN, GAIN] = gain.mean_db, gain.variance
        mixture.probability[k] = PARAMETERS.mode_priors[k]
