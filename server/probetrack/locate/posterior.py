"""Moments of a burst's grid posterior, summed over only the blocks with significant mass."""

import math
from typing import NamedTuple

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import Bools, Floats, MeasurementArray
from probetrack.locate.fast_math import exp, f32
from probetrack.locate.likelihood import (
    GAIN_PRECISION,
    GAIN_SHIFT,
    LIKELIHOOD_ROW_COUNT,
    LOG_LIKELIHOOD,
    GainEstimate,
    Scan,
    compute_detection_log_likelihood,
    compute_log_likelihood,
)
from probetrack.locate.likelihood_grid import (
    MAX_X,
    MAX_Y,
    MIN_X,
    MIN_Y,
    CellGeometry,
    LikelihoodGrid,
)

# A block is pruned if its log-posterior is this far below the best block's.
PRUNING_LOG_RATIO = 9.0
# `select_blocks_near` selects the blocks within this many standard deviations.
GATE_SIGMAS = 3.0
_FLAT_PRIOR_VARIANCE_M2 = 1e12


class PosteriorWorkspace(NamedTuple):
    """Preallocated arrays, reused for each burst."""

    selected_blocks: Bools  # (B,) the blocks whose cells are evaluated
    block_results: Floats  # (LIKELIHOOD_ROW_COUNT, B)
    cell_results: Floats  # (LIKELIHOOD_ROW_COUNT, C), valid only in the selected blocks


class Gaussian2D(NamedTuple):
    """A Gaussian over position, relative to the grid's origin."""

    x_m: float
    y_m: float
    var_x: float
    var_y: float
    cov_xy: float


class Posterior(NamedTuple):
    """The posterior within one layer, reduced to its mass and moments."""

    mass: float  # the sum of prior times likelihood
    prior_mass: float
    position: Gaussian2D
    gain: GainEstimate  # `mean_db` is relative to the prior mean


def create_posterior_workspace(geometry: CellGeometry) -> PosteriorWorkspace:
    block_count, cell_count = len(geometry.block_log_prior), len(geometry.x_m)
    return PosteriorWorkspace(
        np.zeros(block_count, np.bool_),
        np.zeros((LIKELIHOOD_ROW_COUNT, block_count), np.float32),
        np.zeros((LIKELIHOOD_ROW_COUNT, cell_count), np.float32),
    )


@routine
def find_nearest_cell(geometry: CellGeometry, floor: int, x_m: float, y_m: float) -> int:
    """Return the index of the cell inside the floor's outline that is nearest to (x_m, y_m)."""
    grid = geometry.grid
    row = min(max(int(y_m / grid.step_m + 0.5), 0), grid.rows - 1)
    column = min(max(int(x_m / grid.step_m + 0.5), 0), grid.columns - 1)
    return int(np.int64(geometry.nearest_cell[floor, row, column]))


@routine
def select_plausible_blocks(
    likelihood_grid: LikelihoodGrid,
    measurements: MeasurementArray,
    scan: Scan,
    gain: GainEstimate,
    workspace: PosteriorWorkspace,
) -> Gaussian2D:
    """Select the blocks whose log-posterior is within PRUNING_LOG_RATIO of the best block's.

    Return a flat prior centred on a corner of the best block, which keeps float32 offsets small.
    """
    selected, scores, geometry = (
        workspace.selected_blocks,
        workspace.block_results,
        likelihood_grid.geometry,
    )
    log_prior, bounds_m = geometry.block_log_prior, geometry.block_bounds_m
    compute_log_likelihood(
        likelihood_grid.blocks, measurements, scan, gain, 0, len(selected), scores
    )
    best_block, best_score = 0, -np.inf
    for block in range(len(selected)):
        score = scores[LOG_LIKELIHOOD, block] + log_prior[block]
        if score > best_score:
            best_block, best_score = block, np.float64(score)
    for block in range(len(selected)):
        selected[block] = (
            scores[LOG_LIKELIHOOD, block] + log_prior[block] > best_score - PRUNING_LOG_RATIO
        )
    return Gaussian2D(
        np.float64(bounds_m[MIN_X, best_block]),
        np.float64(bounds_m[MIN_Y, best_block]),
        _FLAT_PRIOR_VARIANCE_M2,
        _FLAT_PRIOR_VARIANCE_M2,
        0.0,
    )


@routine
def compute_log_marginal_likelihood(
    geometry: CellGeometry, workspace: PosteriorWorkspace, reference: float
) -> float:
    """Return the burst's log marginal likelihood under the site's prior, minus `reference`.

    This reads the block likelihoods that `select_plausible_blocks` left in `workspace`.
    """
    total = f32(0)
    for block in range(len(workspace.selected_blocks)):
        score = workspace.block_results[LOG_LIKELIHOOD, block] + geometry.block_log_prior[block]
        total += exp(min(score - f32(reference), f32(30)))
    return math.log(total / geometry.prior_total)


@routine
def select_blocks_near(
    geometry: CellGeometry, layer: int, gaussian: Gaussian2D, selected: Bools
) -> None:
    """Add to `selected` the blocks of `layer` within GATE_SIGMAS of `gaussian`."""
    bounds_m = geometry.block_bounds_m
    for block in range(geometry.layer_start[layer], geometry.layer_start[layer + 1]):
        distance_x_m = max(
            bounds_m[MIN_X, block] - gaussian.x_m, gaussian.x_m - bounds_m[MAX_X, block], 0.0
        )
        distance_y_m = max(
            bounds_m[MIN_Y, block] - gaussian.y_m, gaussian.y_m - bounds_m[MAX_Y, block], 0.0
        )
        selected[block] |= (
            distance_x_m**2 / gaussian.var_x + distance_y_m**2 / gaussian.var_y < GATE_SIGMAS**2
        )


@routine
def evaluate_selected_blocks(
    likelihood_grid: LikelihoodGrid,
    measurements: MeasurementArray,
    scan: Scan,
    gain: GainEstimate,
    use_rssi: bool,
    workspace: PosteriorWorkspace,
) -> float:
    """Evaluate the likelihood in the selected blocks' cells, and return its maximum log.

    With `use_rssi` false, only detections and missed detections count.
    """
    block_start = likelihood_grid.geometry.block_start
    model, selected = likelihood_grid.cells, workspace.selected_blocks
    max_log_likelihood = -np.inf
    first, stop = _find_selected_range(selected, 0, len(selected))
    while first < stop:
        start, end = block_start[first], block_start[stop]
        if use_rssi:
            range_maximum = compute_log_likelihood(
                model, measurements, scan, gain, start, end, workspace.cell_results
            )
        else:
            range_maximum = compute_detection_log_likelihood(
                model, measurements, scan, start, end, workspace.cell_results
            )
        max_log_likelihood = max(max_log_likelihood, float(range_maximum))
        first, stop = _find_selected_range(selected, stop, len(selected))
    return max_log_likelihood


@routine
def _find_selected_range(selected: Bools, first: int, end: int) -> tuple[int, int]:
    """Return the next half-open range of selected blocks in `first:end`; empty if there is none."""
    while first < end and not selected[first]:
        first += 1
    stop = first
    while stop < end and selected[stop]:
        stop += 1
    return first, stop


@routine
def compute_posterior(
    geometry: CellGeometry,
    workspace: PosteriorWorkspace,
    max_log_likelihood: float,
    layer: int,
    gaussian: Gaussian2D,
    site_prior_exponent: float,
) -> Posterior:
    """Return the mass and moments of one layer's posterior over the selected cells.

        weight = gaussian(cell) * site_prior(cell)^site_prior_exponent * likelihood(cell)

    `gaussian` has a peak of 1, and the likelihood is divided by exp(`max_log_likelihood`). The
    position variance includes that of a uniform distribution over one cell, step_m^2 / 12.
    """
    x_m = geometry.x_m
    y_m = geometry.y_m
    log_prior = geometry.log_prior
    cell_results = workspace.cell_results
    scale = 0.5 / (gaussian.var_x * gaussian.var_y - gaussian.cov_xy**2)
    # The coefficients of the Gaussian's quadratic form.
    xx = f32(scale * gaussian.var_y)
    yy = f32(scale * gaussian.var_x)
    xy = f32(-2 * scale * gaussian.cov_xy)
    x0_m = f32(gaussian.x_m)
    y0_m = f32(gaussian.y_m)
    log_offset = f32(max_log_likelihood)
    exponent = f32(site_prior_exponent)
    prior_mass = mass = f32(0)
    sum_x = sum_y = sum_xx = sum_yy = sum_xy = f32(0)
    sum_shift = sum_shift_squared = sum_precision = f32(0)
    end_block = geometry.layer_start[layer + 1]
    first, stop = _find_selected_range(
        workspace.selected_blocks, geometry.layer_start[layer], end_block
    )
    while first < stop:
        first_cell, end_cell = geometry.block_start[first], geometry.block_start[stop]
        for cell in range(np.uint64(first_cell), np.uint64(end_cell)):
            dx, dy, shift_db = x_m[cell] - x0_m, y_m[cell] - y0_m, cell_results[GAIN_SHIFT, cell]
            log_cell_prior = exponent * log_prior[cell] - dx * (xx * dx + xy * dy) - yy * dy * dy
            prior_mass += exp(log_cell_prior)
            weight = exp(log_cell_prior + cell_results[LOG_LIKELIHOOD, cell] - log_offset)
            mass += weight
            sum_x += weight * dx
            sum_y += weight * dy
            sum_xx += weight * dx * dx
            sum_yy += weight * dy * dy
            sum_xy += weight * dx * dy
            sum_shift += weight * shift_db
            sum_shift_squared += weight * shift_db * shift_db
            sum_precision += weight * cell_results[GAIN_PRECISION, cell]
        first, stop = _find_selected_range(workspace.selected_blocks, stop, end_block)
    if mass == 0:
        return Posterior(0.0, 1.0, gaussian, GainEstimate(0.0, 1.0))
    total_mass = np.float64(mass)
    mean_dx_m, mean_dy_m, shift_db = sum_x / total_mass, sum_y / total_mass, sum_shift / total_mass
    cell_variance = geometry.grid.step_m**2 / 12
    var_x = max(sum_xx / total_mass - mean_dx_m**2, 0.0)
    var_y = max(sum_yy / total_mass - mean_dy_m**2, 0.0)
    max_covariance = math.sqrt(var_x * var_y)
    cov_xy = min(max(sum_xy / total_mass - mean_dx_m * mean_dy_m, -max_covariance), max_covariance)
    return Posterior(
        total_mass,
        np.float64(prior_mass),
        Gaussian2D(
            x0_m + mean_dx_m, y0_m + mean_dy_m, var_x + cell_variance, var_y + cell_variance, cov_xy
        ),
        GainEstimate(
            shift_db,
            max(sum_shift_squared / total_mass - shift_db**2, 0.0) + total_mass / sum_precision,
        ),
    )
