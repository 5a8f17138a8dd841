"""The default tracker's grid (point-mass) update, with the IMM's Gaussians as the prior.

The posterior at each cell is prior * likelihood. Moment matching turns it back into Gaussians, as
in assumed density filtering.
"""

import math

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import Bools, Floats
from probetrack.locate.layers import get_layer_floor, is_outside_layer
from probetrack.locate.likelihood import LOG_LIKELIHOOD, GainEstimate
from probetrack.locate.likelihood_grid import CellGeometry
from probetrack.locate.posterior import (
    Gaussian2D,
    Posterior,
    PosteriorWorkspace,
    compute_posterior,
    find_nearest_cell,
    select_blocks_near,
)
from probetrack.track.imm_ukf.imm import (
    MODE_COUNT,
    STATIONARY,
    WALKING,
    ImmStateArray,
    ModeMixture,
    combine_modes,
    condition_on_position,
    get_mode_position,
    initialize_mixture,
    set_gain,
)
from probetrack.track.imm_ukf.parameters import PARAMETERS
from probetrack.track.imm_ukf.update_selection import UpdateSelection

# Keeps the sum of the mode probabilities positive when every likelihood underflows.
_MIN_MODE_LIKELIHOOD = 1e-30


@routine
def select_predicted_blocks(
    geometry: CellGeometry,
    mixture: ModeMixture,
    state: ImmStateArray,
    elapsed_s: float,
    exclusive: bool,
    block_mask: Bools,
) -> None:
    """Add the blocks of cells near the modes and the alternate hypothesis to `block_mask`.

    If `exclusive`, only the blocks near the modes remain selected.
    """
    for block in range(len(block_mask) if exclusive else 0):
        block_mask[block] = False
    layer = int(state["layer"])
    for k in range(MODE_COUNT):
        position = get_mode_position(mixture, k, _compute_grid_variance_m2(geometry, layer))
        select_blocks_near(geometry, layer, position, block_mask)
    if state["alternate_probability"] and not exclusive:
        alternate_position = _predict_alternate_position(geometry, state, elapsed_s)
        select_blocks_near(geometry, int(state["alternate_layer"]), alternate_position, block_mask)


@routine
def apply_wall_penalty(
    geometry: CellGeometry,
    grid_workspace: PosteriorWorkspace,
    mixture: ModeMixture,
    layer: int,
    elapsed_s: float,
) -> None:
    """Lower the log-likelihood of each cell that walls separate from the predicted position.

    A cell is reachable if one of the two L-shaped paths to it (x first, or y first) has no wall.
    """
    if len(geometry.cumulative_walls) == 0 or is_outside_layer(layer):
        return
    floor = get_layer_floor(layer)
    # Cumulative wall counts: two nodes in a row or column have equal counts if no wall is between.
    walls_west, walls_south = (
        geometry.cumulative_walls[0, floor],
        geometry.cumulative_walls[1, floor],
    )
    position, _ = combine_modes(mixture)
    added_variance_fraction, steps_per_m = 0.0, 1 / geometry.grid.step_m
    for k in range(MODE_COUNT):
        added_variance_fraction += mixture.probability[k] * mixture.added_variance_fraction[k]
    # The penalty decays with elapsed_s, because the device may have walked around the wall.
    penalty = (
        PARAMETERS.wall_penalty
        * added_variance_fraction
        / (1 + (elapsed_s / PARAMETERS.wall_detour_s) ** 2)
    )
    start_cell = find_nearest_cell(geometry, floor, position.x_m, position.y_m)
    start_row = int(geometry.y_m[start_cell] * steps_per_m + 0.5)
    start_column = int(geometry.x_m[start_cell] * steps_per_m + 0.5)
    for block in range(geometry.layer_start[layer], geometry.layer_start[layer + 1]):
        first_cell = geometry.block_start[block]
        end_cell = (
            geometry.block_start[block + 1] if grid_workspace.selected_blocks[block] else first_cell
        )
        for cell in range(first_cell, end_cell):
            row = int(geometry.y_m[cell] * steps_per_m + 0.5)
            column = int(geometry.x_m[cell] * steps_per_m + 0.5)
            is_x_first_open = walls_west[start_row, start_column] == walls_west[start_row, column]
            is_x_first_open &= walls_south[start_row, column] == walls_south[row, column]
            is_y_first_open = walls_south[start_row, start_column] == walls_south[row, start_column]
            is_y_first_open &= walls_west[row, start_column] == walls_west[row, column]
            is_blocked = not (is_x_first_open | is_y_first_open)
            grid_workspace.cell_results[LOG_LIKELIHOOD, cell] -= penalty * is_blocked


@routine
def match_mode_moments(
    geometry: CellGeometry,
    grid_workspace: PosteriorWorkspace,
    max_log_likelihood: float,
    mixture: ModeMixture,
    layer: int,
    prior_gain: GainEstimate,
    use_rssi: bool,
    scratch: Floats,
) -> float:
    """Give each mode the moments of its grid posterior, and update the mode probabilities.

    Return the mixture's marginal likelihood, relative to exp(`max_log_likelihood`).
    """
    marginal_likelihood = 0.0
    for k in range(MODE_COUNT):
        prior = get_mode_position(mixture, k, _compute_grid_variance_m2(geometry, layer))
        # Earlier updates applied the floor plan's prior to the variance from before this
        # prediction, so it is raised to the power of the fraction that is new.
        plan_exponent = mixture.added_variance_fraction[k]
        result = compute_posterior(
            geometry, grid_workspace, max_log_likelihood, layer, prior, plan_exponent
        )
        condition_on_position(mixture, k, prior, result.position, scratch)
        if use_rssi:
            set_gain(mixture, k, prior_gain.mean_db + result.gain.mean_db, result.gain.variance)
        mixture.probability[k] *= result.mass / result.prior_mass + _MIN_MODE_LIKELIHOOD
        marginal_likelihood += mixture.probability[k]
    for k in range(MODE_COUNT):
        mixture.probability[k] /= marginal_likelihood
    return marginal_likelihood


@routine
def select_layer_hypothesis(
    geometry: CellGeometry,
    grid_workspace: PosteriorWorkspace,
    max_log_likelihood: float,
    mixture: ModeMixture,
    state: ImmStateArray,
    track_mass: float,
    selection: UpdateSelection,
) -> None:
    """Compare the track with one hypothesis per layer, and keep the two most probable.

    A layer's hypothesis sums three terms: reinitialization anywhere in the layer, a transition
    from the track's layer, and the previous alternate hypothesis. If the best one has more
    posterior mass than the track, the track restarts from it. The second becomes the alternate.

    `track_mass` is the result of `match_mode_moments`, or zero for a new track.
    """
    elapsed_s, prior_gain, flat_prior = selection.elapsed_s, selection.gain, selection.flat_prior
    reinitialization_probability = selection.reinitialization_probability
    has_track, track_layer = track_mass != 0, int(state["layer"])
    alternate_probability = np.float64(state["alternate_probability"]) if has_track else 0.0
    track_mass *= (1 - alternate_probability) * (1 - reinitialization_probability)

    best = second = Posterior(0.0, 1.0, flat_prior, prior_gain)
    best_layer = second_layer = track_layer
    for layer in range(len(geometry.layer_start) - 1):
        hypothesis = compute_posterior(
            geometry, grid_workspace, max_log_likelihood, layer, flat_prior, 1.0
        )
        if hypothesis.mass == 0:
            continue
        mass = hypothesis.mass * reinitialization_probability / geometry.prior_total
        hypothesis = Posterior(mass, 1.0, hypothesis.position, hypothesis.gain)
        if has_track and layer != track_layer:
            prior = get_mode_position(mixture, WALKING, _compute_grid_variance_m2(geometry, layer))
            transition_probability = _compute_transition_probability(
                geometry, track_layer, layer, prior, elapsed_s
            )
            transition = compute_posterior(
                geometry, grid_workspace, max_log_likelihood, layer, prior, 1.0
            )
            transition_probability *= 1 - mixture.probability[STATIONARY]
            weight = transition_probability / _estimate_prior_mass(geometry, prior)
            hypothesis = _merge_posteriors(hypothesis, transition, weight)
        if alternate_probability and layer == state["alternate_layer"]:
            prior = _predict_alternate_position(geometry, state, elapsed_s)
            alternate = compute_posterior(
                geometry, grid_workspace, max_log_likelihood, layer, prior, 0.5
            )
            weight = alternate_probability / alternate.prior_mass
            hypothesis = _merge_posteriors(hypothesis, alternate, weight)
        if layer == track_layer and hypothesis.mass < track_mass:
            continue
        if hypothesis.mass > best.mass:
            second, second_layer = best, best_layer
            best, best_layer = hypothesis, layer
        elif hypothesis.mass > second.mass:
            second, second_layer = hypothesis, layer

    # Written as a negation so that a NaN track_mass also restarts the track.
    if not track_mass >= best.mass:
        if track_mass > second.mass and best_layer != track_layer:
            track_position, _ = combine_modes(mixture)
            second = Posterior(track_mass, 1.0, track_position, prior_gain)
            second_layer = track_layer
        gain = GainEstimate(prior_gain.mean_db + best.gain.mean_db, best.gain.variance)
        initialize_mixture(mixture, best.position, gain)
        state["layer"], track_mass = best_layer, best.mass
        best, best_layer = second, second_layer

    # `best` is now the most probable hypothesis other than the track.
    probability, position = best.mass / (best.mass + track_mass), best.position
    is_retained = probability > PARAMETERS.min_alternate_probability
    state["alternate_layer"] = best_layer
    state["alternate_probability"] = probability * is_retained
    state["alternate_x_m"] = geometry.grid.x0_m + position.x_m
    state["alternate_y_m"] = geometry.grid.y0_m + position.y_m
    state["alternate_variance_m2"] = (position.var_x + position.var_y) / 2


@routine
def _predict_alternate_position(
    geometry: CellGeometry, state: ImmStateArray, elapsed_s: float
) -> Gaussian2D:
    """Predict the alternate hypothesis as an isotropic random walk."""
    layer = int(state["alternate_layer"])
    variance_m2 = state["alternate_variance_m2"] + _compute_grid_variance_m2(geometry, layer)
    variance_m2 += PARAMETERS.alternate_diffusion_m2_per_s * elapsed_s
    x_m = state["alternate_x_m"] - geometry.grid.x0_m
    y_m = state["alternate_y_m"] - geometry.grid.y0_m
    return Gaussian2D(x_m, y_m, variance_m2, variance_m2, 0.0)


@routine
def _compute_grid_variance_m2(geometry: CellGeometry, layer: int) -> float:
    """Return the variance to add to a Gaussian so that it is not narrower than the cell spacing."""
    step_m = geometry.grid.step_m
    spacing_m = max(2 * step_m, 2.0) if is_outside_layer(layer) else step_m
    return spacing_m**2 / 3


@routine
def _estimate_prior_mass(geometry: CellGeometry, position: Gaussian2D) -> float:
    """Approximate the sum, over the cells, of the floor plan's prior times a unit-peak Gaussian."""
    area_m2 = 2 * math.pi * math.sqrt(position.var_x * position.var_y - position.cov_xy**2)
    return min(area_m2 / geometry.grid.step_m**2 / 2, geometry.prior_total)


@routine
def _compute_transition_probability(
    geometry: CellGeometry,
    source_layer: int,
    target_layer: int,
    position: Gaussian2D,
    elapsed_s: float,
) -> float:
    """Return the probability that a moving device at `position` has moved to `target_layer`."""
    source_floor, target_floor = get_layer_floor(source_layer), get_layer_floor(target_layer)
    max_probability = PARAMETERS.max_layer_transition_probability
    if source_floor == target_floor:
        return min(PARAMETERS.outline_crossings_per_s * elapsed_s, max_probability)
    if is_outside_layer(source_layer) or is_outside_layer(target_layer):
        return 0.0
    cell = find_nearest_cell(geometry, source_floor, position.x_m, position.y_m)
    target_floor_bit = (geometry.stairs_exits[cell] >> np.uint64(target_floor)) & np.uint64(1)
    if target_floor_bit == 0:
        return 0.0
    proximity = math.exp(
        -(geometry.stairs_distance_m[cell] ** 2) / (position.var_x + position.var_y)
    )
    return min(geometry.floor_change_rate_per_s * elapsed_s, max_probability) * proximity


@routine
def _merge_posteriors(first: Posterior, second: Posterior, second_weight: float) -> Posterior:
    """Return the mass and moments of `first + second_weight * second`.

    For mass fractions p and q and a difference d between the means, the covariance is
    p Cov(first) + q Cov(second) + p q d d'.
    """
    mass = first.mass + second_weight * second.mass
    p = first.mass / mass
    q = 1 - p
    first_position, second_position = first.position, second.position
    dx_m = second_position.x_m - first_position.x_m
    dy_m = second_position.y_m - first_position.y_m
    gain_delta_db = second.gain.mean_db - first.gain.mean_db
    position = Gaussian2D(
        first_position.x_m + q * dx_m,
        first_position.y_m + q * dy_m,
        p * first_position.var_x + q * second_position.var_x + p * q * dx_m**2,
        p * first_position.var_y + q * second_position.var_y + p * q * dy_m**2,
        p * first_position.cov_xy + q * second_position.cov_xy + p * q * dx_m * dy_m,
    )
    gain_variance = p * first.gain.variance + q * second.gain.variance + p * q * gain_delta_db**2
    gain = GainEstimate(first.gain.mean_db + q * gain_delta_db, gain_variance)
    return Posterior(mass, 1.0, position, gain)
