"""The measurement update over grid cells that the `hmm` and `particle` methods share."""

import math
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probetrack.common.jit import repeatable_kernel
from probetrack.common.records import Floats, MeasurementArray, PositionArray
from probetrack.locate.fast_math import exp, f32, log
from probetrack.locate.fingerprint import inflate_radius_m, write_position
from probetrack.locate.layers import get_layer_floor, is_outside_layer
from probetrack.locate.likelihood import (
    LOG_LIKELIHOOD,
    OFF_CHANNEL_ATTENUATION_DB,
    SCAN_FIELDS,
    GainEstimate,
    Scan,
    compute_max_residual_db,
    update_scan,
)
from probetrack.locate.likelihood_grid import LikelihoodGrid
from probetrack.locate.posterior import (
    PosteriorWorkspace,
    compute_posterior,
    evaluate_selected_blocks,
    find_nearest_cell,
    select_plausible_blocks,
)
from probetrack.radio.tracking_context import TrackingContext
from probetrack.site.cells import OUTSIDE_PRIOR, Cells
from probetrack.track.imm_ukf.parameters import PARAMETERS
from probetrack.track.imm_ukf.update_selection import get_reset_gain
from probetrack.track.tracker import TrackStateArray

# The fields of a track's state that `update_cells` maintains.
CELL_UPDATE_FIELDS = [
    *SCAN_FIELDS,
    ("gain_db", "f8"),
    ("gain_variance", "f8"),
    ("outside_probability", "f8"),
    ("layout_checksum", "i8"),
    ("cell", "i4"),  # of the latest position
    ("weak_burst_count", "i4"),  # consecutive
]
CELL_UPDATE_STORED_NAMES = {
    "outside_probability": "outside",
    "layout_checksum": "layout",
    "weak_burst_count": "faint_bursts",
}

# Tuned on the office recording.
DETECTION_PROBABILITY_CAP = 0.7
OUTLINE_CROSSINGS_PER_S = 0.002
# A weak burst was probably sent on an adjacent channel, and carries almost no information.
WEAK_BURST_WEIGHT = 1e-3
# The weight, in the accuracy radius, of the radio map's error, which more bursts do not reduce.
BIAS_WEIGHT = 1.0
# A block of cells with a lower predicted probability is skipped, unless the burst selects it.
MIN_BLOCK_PROBABILITY = 1e-4
_MIN_LIKELIHOOD = 1e-12


class CellUpdateWorkspace(NamedTuple):
    """Arrays of shape (cells,), in single precision."""

    prior: Floats  # sums to 1 over the inside cells, and to 1 over the outside cells
    predicted: Floats  # input of `update_cells`: the prediction, given that the device is inside
    likelihood: Floats  # output of `update_cells`: about 1 at its maximum
    layout_checksum: int  # of the cells; a state from another floor plan is invalid


def cap_detection_probability(context: TrackingContext) -> TrackingContext:
    """Return `context` with detection probabilities of at most DETECTION_PROBABILITY_CAP.

    Above the cap, a missed detection is frame loss and not evidence of position. These filters
    keep the full likelihood of every burst, so noise in that probability would accumulate.
    """
    capped = np.minimum(context.radio.cell_detection_probability, DETECTION_PROBABILITY_CAP)
    return replace(context, radio=context.radio._replace(cell_detection_probability=capped))


def allocate_cell_workspace(cells: Cells) -> CellUpdateWorkspace:
    outside_flags = cells.outside.astype(int)
    prior = (cells.prior / np.bincount(outside_flags, cells.prior)[outside_flags]).astype(f32)
    layout_bytes = repr(cells.grid).encode() + cells.node.tobytes() + outside_flags.tobytes()
    return CellUpdateWorkspace(
        prior, np.zeros_like(prior), np.zeros_like(prior), zlib.crc32(layout_bytes)
    )


@repeatable_kernel
def update_cells(
    likelihood_grid: LikelihoodGrid,
    grid_workspace: PosteriorWorkspace,
    workspace: CellUpdateWorkspace,
    state: TrackStateArray,
    is_new_track: bool,
    measurements: MeasurementArray,
    method_index: int,
    position_row: PositionArray,
) -> None:
    """Apply Bayes' rule at each cell: the posterior is proportional to predicted * likelihood.

    Writes `workspace.likelihood`, the CELL_UPDATE_FIELDS of `state`, and the moments of the most
    probable layer to `position_row`. Inside and outside form a two-state Markov chain.
    """
    gain, outside_probability = GainEstimate(0.0, likelihood_grid.gain_variance), OUTSIDE_PRIOR
    if not is_new_track:
        elapsed_s = abs(position_row["time"] - state["time"])
        gain_variance = state["gain_variance"] + PARAMETERS.gain_drift_db2_per_s * elapsed_s
        gain = GainEstimate(
            float(state["gain_db"]), min(gain_variance, likelihood_grid.gain_variance)
        )
        outside_probability += (state["outside_probability"] - outside_probability) * math.exp(
            -OUTLINE_CROSSINGS_PER_S * (elapsed_s + 0.1)
        )
    time = float(position_row["time"])
    scan = update_scan(
        state, is_new_track, time, measurements, PARAMETERS.scan_half_weight_interval_s
    )

    is_weak = False
    if not is_new_track and state["outside_probability"] > 0.5:
        gain = get_reset_gain(likelihood_grid)
    elif not is_new_track:
        max_residual_db = compute_max_residual_db(
            likelihood_grid.cells, int(state["cell"]), measurements
        )
        is_weak = max_residual_db < gain.mean_db - OFF_CHANNEL_ATTENUATION_DB
    state["weak_burst_count"] = state["weak_burst_count"] + 1 if is_weak else 0
    if state["weak_burst_count"] > PARAMETERS.max_weak_burst_count:
        gain = get_reset_gain(likelihood_grid)
    elif is_weak:
        scan = Scan(WEAK_BURST_WEIGHT, scan.previous_measurement_count)

    # Select the blocks that either the burst or the prediction makes probable.
    flat_prior = select_plausible_blocks(likelihood_grid, measurements, scan, gain, grid_workspace)
    geometry, cell_scores = likelihood_grid.geometry, grid_workspace.cell_results
    predicted, likelihood = workspace.predicted, workspace.likelihood
    block_starts, layer_count = geometry.block_start, len(geometry.layer_start) - 1
    for layer in range(layer_count):
        conditional, side_probability = (
            (workspace.prior, outside_probability)
            if is_outside_layer(layer)
            else (predicted, 1 - outside_probability)
        )
        for block in range(geometry.layer_start[layer], geometry.layer_start[layer + 1]):
            block_probability = f32(0)
            for cell in range(np.uint64(block_starts[block]), np.uint64(block_starts[block + 1])):
                predicted[cell] = conditional[cell] * f32(side_probability)
                block_probability += predicted[cell]
                likelihood[cell] = _MIN_LIKELIHOOD
            grid_workspace.selected_blocks[block] |= block_probability > MIN_BLOCK_PROBABILITY

    max_log_likelihood = evaluate_selected_blocks(
        likelihood_grid, measurements, scan, gain, True, grid_workspace
    )
    for block in range(len(grid_workspace.selected_blocks)):
        if grid_workspace.selected_blocks[block]:
            for cell in range(np.uint64(block_starts[block]), np.uint64(block_starts[block + 1])):
                likelihood[cell] += exp(cell_scores[LOG_LIKELIHOOD, cell] - f32(max_log_likelihood))
                cell_scores[LOG_LIKELIHOOD, cell] += log(predicted[cell] + f32(1e-20))

    max_mass = total_mass = outside_mass = 0.0
    for layer in range(layer_count):
        result = compute_posterior(
            geometry, grid_workspace, max_log_likelihood, layer, flat_prior, 0.0
        )
        total_mass += result.mass
        outside_mass += result.mass * is_outside_layer(layer)
        if result.mass > max_mass:
            max_mass, position = result.mass, result.position
            write_position(likelihood_grid, layer, position, method_index, position_row)
            state["gain_db"] = gain.mean_db + result.gain.mean_db
            state["gain_variance"] = result.gain.variance
            state["cell"] = find_nearest_cell(
                geometry, get_layer_floor(layer), position.x_m, position.y_m
            )
    if not is_new_track:
        bias_variance_m2 = (
            likelihood_grid.bias_variance[state["cell"]] * likelihood_grid.radius_scale**2
        )
        radius_m = float(position_row["accuracy"])
        position_row["accuracy"] = inflate_radius_m(radius_m, bias_variance_m2, BIAS_WEIGHT)
    state["outside_probability"] = outside_mass / total_mass
    state["layout_checksum"] = workspace.layout_checksum
