"""The transition model of the hidden Markov model (HMM) over grid nodes and motion modes.

A belief has shape (MOTION_MODE_COUNT, nodes). It is stored as a ratio to the prior, so an
uninformative belief is all ones. A device is stationary, strolling or walking. When moving, it
diffuses, or follows one of the grid's four headings, as people do in aisles and corridors.
"""

import math
from typing import NamedTuple

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import Floats, Ints
from probetrack.locate.fast_math import f32
from probetrack.site.cells import Cells

# Mode 0 is stationary. Each speed then has five directions: diffusion, east, west, north, south.
SPEED_COUNT, DIRECTION_COUNT = 2, 5
MOTION_MODE_COUNT = 1 + SPEED_COUNT * DIRECTION_COUNT
SPEEDS_M_S = (0.35, 1.2)
DIFFUSION_M2_PER_S = (0.1, 0.9)
MODE_SWITCHES_PER_S, TURNS_PER_M = 0.007, 0.15
# After a gap of this length, a device that has switched mode may be anywhere.
REINITIALIZATION_TIME_S = 100.0
MIN_REINITIALIZATION_PROBABILITY = 1e-4
STATIONARY_PRIOR = 0.3
SPEED_PRIOR = (1 - STATIONARY_PRIOR) / SPEED_COUNT
# Given a speed: the prior of diffusion, and of each heading.
DIFFUSION_PRIOR = 0.4
HEADING_PRIOR = (1 - DIFFUSION_PRIOR) / 4
_DIRECTION_PRIORS = [SPEED_PRIOR * DIFFUSION_PRIOR, *[SPEED_PRIOR * HEADING_PRIOR] * 4]
MOTION_MODE_PRIORS = np.array([STATIONARY_PRIOR, *_DIRECTION_PRIORS * SPEED_COUNT], f32)
# Over a longer gap a heading has little predictive value, so all directions diffuse.
MAX_HEADING_GAP_S = 3.0
# Not zero, because floor plans have errors, and doors that are narrower than a cell.
WALL_PERMEABILITY = 0.01
# Stability limits of the explicit schemes, for one pass.
_MAX_DIFFUSION_RATE = 0.25
_MAX_COURANT_NUMBER = 0.9


class GridWindow(NamedTuple):
    """The same rectangle of grid nodes on each of `floors`."""

    floors: Ints
    rows: slice
    columns: slice


class TransitionGrid(NamedTuple):
    """The priors and connections of a window's nodes, flattened in (floor, row, column) order."""

    step_m: float
    column_count: int
    nodes_per_floor: int  # the number of nodes on one floor
    prior: Floats  # (nodes,) the prior, zero where there is no cell
    inverse_prior: Floats  # (nodes,) zero where the prior is zero
    # (levels, 2, nodes) to the node 2 ** level steps east (axis 0) or north (axis 1)
    conductance: Floats
    stair_conductance: Floats  # (floors - 1, nodes) to the node 1, 2, ... floors later
    floor_changes_per_s: float  # on stairs


class TransitionGridBuilder:
    """Builds the `TransitionGrid` of any window of a site, without the band outside."""

    def __init__(self, cells: Cells, floor_changes_per_s: float) -> None:
        self._step_m = cells.grid.step_m
        self._floor_changes_per_s = floor_changes_per_s
        shape, is_inside = cells.nearest.shape, ~cells.outside
        prior = np.zeros(shape, f32)
        prior.flat[cells.node[is_inside]] = cells.prior[is_inside] / cells.prior[is_inside].max()
        self._prior = prior
        self._exit_masks = np.zeros(shape, np.uint64)
        self._exit_masks.flat[cells.node] = cells.exits
        self._conductance = np.array(
            [
                np.minimum(prior, np.roll(prior, -1, axis)) * np.where(walls, WALL_PERMEABILITY, 1)
                for axis, walls in ((2, cells.wall_east), (1, cells.wall_north))
            ],
            f32,
        )

    def build_grid(self, window: GridWindow) -> TransitionGrid:
        floors = window.floors
        row_count, column_count = self._prior[0, window.rows, window.columns].shape
        prior = self._prior[window].ravel()
        node_count, nodes_per_floor = len(prior), row_count * column_count

        level_count = (max(row_count, column_count) // 2).bit_length()
        conductance = np.zeros((level_count, 2, node_count), f32)
        adjacent = conductance[0].reshape(2, len(floors), row_count, column_count)
        adjacent[:] = self._conductance[:, floors, window.rows, window.columns]
        # No edge leaves the window.
        adjacent[0, :, :, -1] = adjacent[1, :, -1, :] = 0
        # An edge of one level consists of two edges of the level below, and has their minimum.
        for level in range(1, level_count):
            for axis, stride in enumerate((1, column_count)):
                halves, offset = conductance[level - 1, axis], stride << (level - 1)
                conductance[level, axis, :-offset] = np.minimum(halves[:-offset], halves[offset:])

        stair_conductance = np.zeros((len(floors) - 1, node_count), f32)
        for floor_offset in range(1, len(floors)):
            exit_masks = self._exit_masks[floors[:-floor_offset], window.rows, window.columns]
            target_floors = floors[floor_offset:, np.newaxis].astype(np.uint64)
            is_connected = (exit_masks.reshape(-1, nodes_per_floor) >> target_floors) & np.uint64(1)
            offset = floor_offset * nodes_per_floor
            min_prior = np.minimum(prior[:-offset], prior[offset:])
            stair_conductance[floor_offset - 1, : len(min_prior)] = min_prior * is_connected.ravel()

        inverse_prior = np.divide(1, prior, np.zeros_like(prior), where=prior > 0)
        return TransitionGrid(
            self._step_m,
            column_count,
            nodes_per_floor,
            prior,
            inverse_prior,
            conductance,
            stair_conductance,
            self._floor_changes_per_s,
        )


@routine
def propagate_belief(
    transitions: TransitionGrid, belief: Floats, elapsed_s: float, backward: bool, scratch: Floats
) -> None:
    """Apply the HMM's transition operator to `belief` in place, or its adjoint if `backward`.

    The operator switches modes, and then diffuses or advects each mode. `belief` must have the
    normalisation that `apply_likelihood` gives it. `scratch` has shape (2, nodes).
    """
    if not backward:
        _switch_modes(belief, elapsed_s, scratch)
    for speed_index in range(SPEED_COUNT):
        diffusion_mode = 1 + speed_index * DIRECTION_COUNT
        variance_steps2 = 2 * DIFFUSION_M2_PER_S[speed_index] * elapsed_s / transitions.step_m**2
        direction_count = DIRECTION_COUNT if elapsed_s <= MAX_HEADING_GAP_S else 1
        if direction_count == 1:
            # Diffuse the mean over the directions once. The last loop copies it to the headings.
            _average_directions(belief, speed_index, scratch[0])
            _combine_linearly(belief[diffusion_mode], 0.0, scratch[0], 1.0, scratch[0], 0.0)
        for direction in range(direction_count):
            values = belief[diffusion_mode + direction]
            if direction == 0:
                _diffuse_belief(transitions, values, variance_steps2, elapsed_s, scratch[0])
            else:
                distance_steps = SPEEDS_M_S[speed_index] * elapsed_s / transitions.step_m
                axis = (direction - 1) // 2
                is_east_or_north = direction % 2 == 1
                is_positive = is_east_or_north != backward
                _advect_belief(transitions, values, axis, is_positive, distance_steps, scratch[0])
        for direction in range(direction_count, DIRECTION_COUNT):
            values = belief[diffusion_mode + direction]
            _combine_linearly(values, 0.0, belief[diffusion_mode], 1.0, scratch[0], 0.0)
    if backward:
        _switch_modes(belief, elapsed_s, scratch)


@routine
def apply_likelihood(transitions: TransitionGrid, belief: Floats, likelihood: Floats) -> None:
    """Multiply `belief` by `likelihood` (nodes,), and normalise its mass to that of the prior."""
    prior, posterior_mass, prior_mass = transitions.prior, f32(0), f32(0)
    for mode in range(MOTION_MODE_COUNT):
        mode_prior = MOTION_MODE_PRIORS[mode]
        for node in range(len(prior)):
            posterior_mass += mode_prior * prior[node] * likelihood[node] * belief[mode, node]
    for node in range(len(prior)):
        prior_mass += prior[node]
    scale = prior_mass / posterior_mass
    for mode in range(MOTION_MODE_COUNT):
        for node in range(len(prior)):
            belief[mode, node] *= scale * likelihood[node]


@routine
def _switch_modes(belief: Floats, elapsed_s: float, scratch: Floats) -> None:
    """Mix the modes at each node. A switch redraws the mode; a turn redraws only the direction."""
    mode_mean, direction_mean = scratch[0], scratch[1]
    switch_probability = -math.expm1(-elapsed_s * MODE_SWITCHES_PER_S)
    # A uniform term, which grows with elapsed_s, lets the filter recover from a wrong position.
    uniform_term = f32(
        min(MIN_REINITIALIZATION_PROBABILITY + (elapsed_s / REINITIALIZATION_TIME_S) ** 2, 1.0)
    )
    for node in range(belief.shape[1]):
        mode_mean[node] = uniform_term
    for mode in range(MOTION_MODE_COUNT):
        mode_prior = MOTION_MODE_PRIORS[mode]
        for node in range(belief.shape[1]):
            mode_mean[node] += mode_prior * belief[mode, node]
    stationary = belief[0]
    _combine_linearly(
        stationary, 1 - switch_probability, mode_mean, switch_probability, mode_mean, 0.0
    )
    for speed_index in range(SPEED_COUNT):
        turn_probability = (1 - switch_probability) * -math.expm1(
            -elapsed_s * SPEEDS_M_S[speed_index] * TURNS_PER_M
        )
        _average_directions(belief, speed_index, direction_mean)
        for direction in range(DIRECTION_COUNT):
            _combine_linearly(
                belief[1 + speed_index * DIRECTION_COUNT + direction],
                1 - switch_probability - turn_probability,
                mode_mean,
                switch_probability,
                direction_mean,
                turn_probability,
            )


@routine
def _average_directions(belief: Floats, speed_index: int, mean: Floats) -> None:
    """Fill in `mean` (nodes,) with the prior-weighted mean over the directions of one speed."""
    diffusion = 1 + speed_index * DIRECTION_COUNT
    east, west, north, south = diffusion + 1, diffusion + 2, diffusion + 3, diffusion + 4
    for n in range(belief.shape[1]):
        heading_sum = belief[east, n] + belief[west, n] + belief[north, n] + belief[south, n]
        mean[n] = f32(DIFFUSION_PRIOR) * belief[diffusion, n] + f32(HEADING_PRIOR) * heading_sum


@routine
def _combine_linearly(x: Floats, a: float, y: Floats, b: float, z: Floats, c: float) -> None:
    """Set x = a * x + b * y + c * z, in single precision."""
    for n in range(len(x)):
        x[n] = f32(a) * x[n] + f32(b) * y[n] + f32(c) * z[n]


@routine
def _diffuse_belief(
    transitions: TransitionGrid,
    values: Floats,
    variance_steps2: float,
    elapsed_s: float,
    flux: Floats,
) -> None:
    """Diffuse `values` (nodes,) by a variance in squared grid steps, by explicit differences.

    The stride doubles at each level, so the cost is logarithmic in the variance. With several
    floors, the exchange on stairs is applied between two halves of the diffusion.
    """
    inverse_prior = transitions.inverse_prior
    pass_count = 2 if len(transitions.stair_conductance) else 1
    for pass_index in range(pass_count):
        remaining_variance = variance_steps2 / pass_count
        for level in range(len(transitions.conductance)):
            rate = min(remaining_variance / (2 * 4**level), _MAX_DIFFUSION_RATE)
            remaining_variance -= rate * 2 * 4**level
            for axis in range(2 if rate > 1e-9 else 0):
                stride = (transitions.column_count if axis else 1) << level
                conductance = transitions.conductance[level, axis]
                _exchange_mass(values, conductance, inverse_prior, stride, rate, flux)
        for floor_gap in range(0 if pass_index else len(transitions.stair_conductance)):
            rate = min(transitions.floor_changes_per_s * elapsed_s, _MAX_DIFFUSION_RATE)
            stride = transitions.nodes_per_floor * (floor_gap + 1)
            conductance = transitions.stair_conductance[floor_gap]
            _exchange_mass(values, conductance, inverse_prior, stride, rate, flux)


@routine
def _exchange_mass(
    values: Floats,
    conductance: Floats,
    inverse_prior: Floats,
    stride: int,
    rate: float,
    flux: Floats,
) -> None:
    """Apply one mass-conserving diffusion step between each node n and node n + `stride`."""
    offset, edge_count = np.uint64(stride), np.uint64(max(len(values) - stride, 0))
    for n in range(edge_count):
        flux[n] = f32(rate) * conductance[n] * (values[n + offset] - values[n])
    for n in range(edge_count):
        values[n] += flux[n] * inverse_prior[n]
    for n in range(edge_count):
        values[n + offset] -= flux[n] * inverse_prior[n + offset]


@routine
def _advect_belief(
    transitions: TransitionGrid,
    values: Floats,
    axis: int,
    is_positive: bool,
    distance_steps: float,
    flux: Floats,
) -> None:
    """Shift `values` (nodes,) along `axis` with the first-order upwind scheme.

    Mass that runs into an obstacle is dropped, because a person would not have taken that path.
    """
    conductance, inverse_prior = transitions.conductance[0, axis], transitions.inverse_prior
    stride = transitions.column_count if axis else 1
    source_offset = np.uint64(0 if is_positive else stride)
    target_offset = np.uint64(stride if is_positive else 0)
    edge_count = np.uint64(len(values) - stride)
    pass_count = int(distance_steps / _MAX_COURANT_NUMBER) + 1
    courant_number = f32(distance_steps / pass_count)
    for _ in range(pass_count):
        for n in range(edge_count):
            flux[n] = courant_number * conductance[n] * values[n + source_offset]
        for n in range(np.uint64(len(values))):
            values[n] *= f32(1) - courant_number
        for n in range(edge_count):
            values[n + target_offset] += flux[n] * inverse_prior[n + target_offset]
