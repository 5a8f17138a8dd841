"""The particle filter's motion model: a correlated random walk in fixed-point arithmetic.

A particle never crosses a wall, rarely enters an obstacle, and changes floor only on stairs.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import kernel, repeatable_kernel, routine
from probetrack.common.records import Ints
from probetrack.site.cells import Cells

PARTICLE = np.dtype(
    [
        ("node", "u4"),
        ("x_offset", "u1"),  # within the node's square, in 1/256 of the grid step
        ("y_offset", "u1"),
        ("heading", "u1"),  # anticlockwise from east, in 1/256 of a turn
        ("speed", "u1"),  # in SPEED_UNIT_M_S
    ]
)
type ParticleArray = NDArray[Any]  # PARTICLE

# How a particle with a given speed covers one time interval.
STEP_PARAMETERS = np.dtype(
    [
        ("step_count", "i4"),
        ("step_length", "i4"),  # in 1/256 of the grid step
        ("turn_probability", "i4"),  # per step, in units of 2^-12
        ("floor_change_probability", "i4"),  # per step on stairs, in units of 2^-20
    ]
)
type StepParametersArray = NDArray[Any]  # STEP_PARAMETERS

SPEED_UNIT_M_S = 0.01
STATIONARY_PRIOR, MAX_SPEED_M_S = 0.3, 1.6
SPEED_CHANGES_PER_S, TURNS_PER_M = 0.06, 0.1
# A longer path is truncated, which bounds the cost of one update.
MAX_STEP_COUNT = 10

# The cosine and sine of each heading, in units of 2^-16.
_HEADINGS_RAD = np.arange(256) * (2 * np.pi / 256)
_COSINES = np.round(65536 * np.cos(_HEADINGS_RAD)).astype(np.int32)
_SINES = np.round(65536 * np.sin(_HEADINGS_RAD)).astype(np.int32)


class MotionConstraints(NamedTuple):
    """The floor plan's constraints at each node, flattened in (floor, row, column) order."""

    step_m: float
    column_count: int
    nodes_per_floor: int
    acceptance: Ints  # (nodes, 4) probability of accepting a step east, west, north, south; of 128
    exit_masks: Ints  # (nodes,) a bit for each floor that stairs lead to and that has a cell here
    floor_changes_per_s: float  # on stairs


def build_motion_constraints(cells: Cells, floor_changes_per_s: float) -> MotionConstraints:
    shape, is_inside = cells.nearest.shape, ~cells.outside
    floor_count, row_count, column_count = shape
    prior, exit_masks = np.zeros(shape), np.zeros(shape, np.uint64)
    prior.flat[cells.node[is_inside]] = cells.prior[is_inside]
    exit_masks.flat[cells.node] = cells.exits
    acceptance_columns = []
    for axis, walls in ((2, cells.wall_east), (1, cells.wall_north)):
        for shift, is_blocked in ((-1, walls), (1, np.roll(walls, 1, axis))):
            # Metropolis acceptance, min(1, prior ratio): the prior is the stationary distribution.
            prior_ratio = np.roll(prior, shift, axis) / prior.clip(1e-300)
            acceptance_columns.append((128 * prior_ratio.clip(0, 1) * ~is_blocked).round().ravel())
    floor_bits = np.uint64(1) << np.arange(floor_count, dtype=np.uint64).reshape(-1, 1, 1)
    exit_masks &= (floor_bits * (prior > 0)).sum(axis=0)
    return MotionConstraints(
        step_m=cells.grid.step_m,
        column_count=column_count,
        nodes_per_floor=row_count * column_count,
        acceptance=np.column_stack(acceptance_columns).astype(np.uint8),
        exit_masks=exit_masks.ravel(),
        floor_changes_per_s=floor_changes_per_s,
    )


@kernel
def hash_splitmix64(counter: np.uint64) -> np.uint64:
    """Return 64 pseudorandom bits for `counter` (SplitMix64; Steele, Lea and Flood, 2014)."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@routine
def extract_bits(bits: np.uint64, first_bit: int, bit_count: int) -> int:
    return int((np.int64(bits) >> first_bit) & ((1 << bit_count) - 1))


@routine
def sample_speed(random_byte: int) -> int:
    """Return a speed in SPEED_UNIT_M_S: zero with STATIONARY_PRIOR, otherwise skewed to slow."""
    quantile = max(random_byte / 256 - STATIONARY_PRIOR, 0.0) / (1 - STATIONARY_PRIOR)
    return int(quantile > 0) * int((0.1 + 0.9 * quantile**2) * MAX_SPEED_M_S / SPEED_UNIT_M_S)


@repeatable_kernel
def propagate_particles(
    constraints: MotionConstraints, particles: ParticleArray, elapsed_s: float, seed: np.uint64
) -> None:
    """Advance `particles` in place by `elapsed_s`. The same `seed` gives the same result."""
    parameters_by_speed = _compute_step_parameters(constraints, elapsed_s)
    moving_indexes, moving_count = np.empty(len(particles), np.uint32), 0
    speed_change_threshold = -65536 * math.expm1(-SPEED_CHANGES_PER_S * elapsed_s)
    for p in range(len(particles)):
        particle, random_bits = particles[p], hash_splitmix64(seed + np.uint64(p))
        if extract_bits(random_bits, 0, 16) < speed_change_threshold:
            particle["speed"] = sample_speed(extract_bits(random_bits, 16, 8))
            particle["heading"] = extract_bits(random_bits, 24, 8)
        moving_indexes[moving_count] = p
        moving_count += particle["speed"] > 0
    # The inner loop is over particles, whose steps are independent, so the CPU can pipeline them.
    for step_number in range(1, MAX_STEP_COUNT + 1):
        seed = hash_splitmix64(seed)
        previous_count, moving_count = moving_count, 0
        for p in moving_indexes[:previous_count]:
            parameters = parameters_by_speed[particles[p]["speed"]]
            random_bits = hash_splitmix64(seed + np.uint64(p))
            _step_particle(constraints, particles[p], parameters, random_bits)
            moving_indexes[moving_count] = p
            moving_count += step_number < parameters["step_count"]


@kernel
def _compute_step_parameters(
    constraints: MotionConstraints, elapsed_s: float
) -> StepParametersArray:
    """Return a row for each speed. A step is shorter than the grid's, so it cannot skip a wall."""
    parameters_by_speed = np.empty(256, STEP_PARAMETERS)
    for speed in range(len(parameters_by_speed)):
        parameters = parameters_by_speed[speed]
        distance_cells = speed * SPEED_UNIT_M_S * elapsed_s / constraints.step_m
        step_count = min(int(distance_cells) + 1, MAX_STEP_COUNT)
        step_length_cells = min(distance_cells / step_count, 0.99)
        floor_change_probability = min(
            constraints.floor_changes_per_s * elapsed_s / step_count, 1.0
        )
        parameters["step_count"] = step_count
        parameters["step_length"] = 256 * step_length_cells + 0.5
        parameters["turn_probability"] = 4096 * TURNS_PER_M * step_length_cells * constraints.step_m
        parameters["floor_change_probability"] = 2**20 * floor_change_probability + 0.5
    return parameters_by_speed


@routine
def _step_particle(
    constraints: MotionConstraints,
    particle: ParticleArray,
    parameters: StepParametersArray,
    random_bits: np.uint64,
) -> None:
    """Move one particle along x and then along y. A rejected move reflects its heading.

    Booleans are used as factors in place of branches, which the CPU would mispredict.
    """
    node, heading = np.int64(particle["node"]), np.int64(particle["heading"])
    x_offset, y_offset = np.int64(particle["x_offset"]), np.int64(particle["y_offset"])
    step_length, random_byte = int(parameters["step_length"]), extract_bits(random_bits, 0, 8)

    # A turn draws a uniform heading. Otherwise the heading gets triangular noise in -7..7.
    is_turning = extract_bits(random_bits, 8, 12) < parameters["turn_probability"]
    heading += random_byte if is_turning else (random_byte & 7) - ((random_byte >> 3) & 7)
    heading &= 255
    dx = _project_step(step_length, _COSINES[heading])
    dy = _project_step(step_length, _SINES[heading])

    column_delta = (x_offset + dx) >> 8
    acceptance = constraints.acceptance[np.uint32(node), int(dx < 0)]
    is_accepted = (column_delta == 0) | (extract_bits(random_bits, 20, 7) < acceptance)
    node += column_delta * is_accepted
    particle["x_offset"] = (x_offset + dx * is_accepted) & 255
    heading += (128 - 2 * heading) * (1 - is_accepted)

    row_delta = (y_offset + dy) >> 8
    acceptance = constraints.acceptance[np.uint32(node), 2 + (dy < 0)]
    is_accepted = (row_delta == 0) | (extract_bits(random_bits, 27, 7) < acceptance)
    node += row_delta * is_accepted * constraints.column_count
    particle["y_offset"] = (y_offset + dy * is_accepted) & 255

    is_on_stairs = constraints.exit_masks[np.uint32(node)] != 0
    if is_on_stairs & (extract_bits(random_bits, 34, 20) < parameters["floor_change_probability"]):
        floor = _sample_exit_floor(constraints.exit_masks[node], extract_bits(random_bits, 54, 10))
        node = floor * constraints.nodes_per_floor + node % constraints.nodes_per_floor
    particle["node"] = node
    particle["heading"] = (heading * (2 * is_accepted - 1)) & 255


@routine
def _project_step(step_length: int, cosine: int) -> int:
    """Return `step_length * cosine`, rounded, for a `cosine` in units of 2^-16."""
    return (step_length * cosine + 2**15) >> 16


@routine
def _sample_exit_floor(exit_mask: np.uint64, random_value: int) -> int:
    """Return the index of one set bit of `exit_mask`, selected by `random_value`."""
    exit_count = 0
    for floor in range(64):
        exit_count += extract_bits(exit_mask, floor, 1)
    exits_to_skip, floor = random_value % exit_count, -1
    while exits_to_skip >= 0:
        floor += 1
        exits_to_skip -= extract_bits(exit_mask, floor, 1)
    return floor
