"""A bootstrap particle filter (sequential importance resampling) on the floor plan.

For each burst, the particles are propagated, weighted by the likelihood of their cells, and
resampled. The random numbers are seeded with the burst's time, so the output is deterministic.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import kernel
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.likelihood_grid import LikelihoodGrid, get_likelihood_grid
from probetrack.locate.posterior import PosteriorWorkspace, create_posterior_workspace
from probetrack.locate.ranges import require_placed_sniffers
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.baselines.cell_update import (
    CELL_UPDATE_FIELDS,
    CELL_UPDATE_STORED_NAMES,
    CellUpdateWorkspace,
    allocate_cell_workspace,
    cap_detection_probability,
    update_cells,
)
from probetrack.track.baselines.particle_motion import (
    PARTICLE,
    MotionConstraints,
    ParticleArray,
    build_motion_constraints,
    extract_bits,
    hash_splitmix64,
    propagate_particles,
    sample_speed,
)
from probetrack.track.tracker import AssignedBursts, TrackStateArray, to_stored_dtype

PARTICLE_COUNT = 5_000
# The probability that the device is anywhere on the site, independently of the particles: its
# minimum, and the gap at which it reaches about 0.5. Particles drawn from this component let the
# filter recover when all the others are in a wrong room, or behind a wall that does not exist.
MIN_REINITIALIZATION_PROBABILITY, REINITIALIZATION_TIME_S = 1e-3, 60.0
_METHOD_INDEX = METHODS.index("particle")
_NO_NODE = -1

# Each of the 64-bit "particles" is one PARTICLE record.
PARTICLE_STATE = np.dtype([*CELL_UPDATE_FIELDS, ("particles", "u8", PARTICLE_COUNT)], align=True)
type ParticleStateArray = NDArray[Any]  # PARTICLE_STATE


class ParticleTracker:
    state_dtype = to_stored_dtype(PARTICLE_STATE, CELL_UPDATE_STORED_NAMES)

    def __init__(self, context: TrackingContext, seed: int = 0) -> None:
        require_placed_sniffers(context, "particle", 1)
        self._context, self._seed = cap_detection_probability(context), np.uint64(seed)
        cells = self._context.cells
        floor_changes_per_s = get_likelihood_grid(self._context).geometry.floor_change_rate_per_s
        self._constraints = build_motion_constraints(cells, floor_changes_per_s)
        self._workspace = allocate_cell_workspace(cells)
        self._cell_nodes = np.where(cells.outside, _NO_NODE, cells.node)

    def update(
        self, states: TrackStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        likelihood_grid = get_likelihood_grid(self._context, assigned.online_mask)
        bursts, measurements = assigned.bursts
        _track_bursts(
            likelihood_grid,
            self._constraints,
            create_posterior_workspace(likelihood_grid.geometry),
            self._workspace,
            self._cell_nodes,
            self._seed,
            states.view(PARTICLE_STATE),
            bursts,
            measurements,
            assigned.state_indexes,
            assigned.is_new_track,
            positions,
        )


@kernel
def _track_bursts(
    likelihood_grid: LikelihoodGrid,
    constraints: MotionConstraints,
    grid_workspace: PosteriorWorkspace,
    workspace: CellUpdateWorkspace,
    cell_nodes: Ints,
    seed: np.uint64,
    states: ParticleStateArray,
    bursts: BurstArray,
    all_measurements: MeasurementArray,
    state_indexes: Ints,
    is_new_track: Bools,
    positions: PositionArray,
) -> None:
    node_cells = likelihood_grid.geometry.nearest_cell.ravel()
    particle_buffer = np.zeros(PARTICLE_COUNT, np.uint64)
    for i in range(len(bursts)):
        state, burst, position_row = states[state_indexes[i]], bursts[i], positions[i]
        is_stale = is_new_track[i] or state["layout_checksum"] != workspace.layout_checksum
        time_ms = np.uint64(round(position_row["time"] * 1000))
        burst_seed = hash_splitmix64(hash_splitmix64(seed) + time_ms)
        stored_particles, reinitialization_probability = state["particles"], 1.0
        particles = particle_buffer[: 0 if is_stale else PARTICLE_COUNT].view(PARTICLE)
        if not is_stale:
            elapsed_s = abs(position_row["time"] - state["time"])
            gap_term = (1 - MIN_REINITIALIZATION_PROBABILITY) / (
                1 + (REINITIALIZATION_TIME_S / elapsed_s) ** 2
            )
            reinitialization_probability = MIN_REINITIALIZATION_PROBABILITY + gap_term
            for p in range(PARTICLE_COUNT):
                particle_buffer[p] = stored_particles[p]
            propagate_particles(constraints, particles, elapsed_s, burst_seed)

        for cell in range(len(workspace.prior)):
            workspace.predicted[cell] = reinitialization_probability * workspace.prior[cell]
        particle_weight = (1 - reinitialization_probability) / PARTICLE_COUNT
        for p in range(len(particles)):
            workspace.predicted[node_cells[particles[p]["node"]]] += particle_weight
        measurements = all_measurements[burst["first"] : burst["first"] + burst["count"]]
        update_cells(
            likelihood_grid,
            grid_workspace,
            workspace,
            state,
            is_stale,
            measurements,
            _METHOD_INDEX,
            position_row,
        )
        _resample_particles(
            workspace,
            node_cells,
            cell_nodes,
            particles,
            reinitialization_probability,
            hash_splitmix64(~burst_seed),
            stored_particles[:].view(PARTICLE),
        )


@kernel
def _resample_particles(
    workspace: CellUpdateWorkspace,
    node_cells: Ints,
    cell_nodes: Ints,
    particles: ParticleArray,
    reinitialization_probability: float,
    random_bits: np.uint64,
    resampled: ParticleArray,
) -> None:
    """Fill in `resampled` by systematic resampling (Kitagawa, 1996) of particles and cells.

    With r = `reinitialization_probability`, a particle has the weight
    (1 - r) / PARTICLE_COUNT * likelihood, and an inside cell has r * prior * likelihood.
    """
    likelihood, prior, r = workspace.likelihood, workspace.prior, reinitialization_probability
    particle_weight = (1 - r) / PARTICLE_COUNT
    total_weight = 0.0
    for p in range(len(particles)):
        total_weight += particle_weight * likelihood[node_cells[particles[p]["node"]]]
    for cell in range(len(prior)):
        total_weight += r * prior[cell] * likelihood[cell] * (cell_nodes[cell] != _NO_NODE)

    # The offset is strictly between 0 and 1, so that rounding cannot change the number of samples.
    accumulator = (extract_bits(random_bits, 0, 16) + 0.5) / 65536
    sample_count, scale = 0, PARTICLE_COUNT / total_weight
    for p in range(len(particles)):
        accumulator += scale * particle_weight * likelihood[node_cells[particles[p]["node"]]]
        while accumulator >= 1:
            resampled[sample_count] = particles[p]
            accumulator -= 1
            sample_count += 1
    for cell in range(len(prior)):
        accumulator += scale * r * prior[cell] * likelihood[cell] * (cell_nodes[cell] != _NO_NODE)
        while accumulator >= 1:
            particle, random_bits = resampled[sample_count], hash_splitmix64(random_bits)
            particle["node"] = cell_nodes[cell]
            particle["speed"] = sample_speed(extract_bits(random_bits, 0, 8))
            particle["x_offset"] = extract_bits(random_bits, 8, 8)
            particle["y_offset"] = extract_bits(random_bits, 16, 8)
            particle["heading"] = extract_bits(random_bits, 24, 8)
            accumulator -= 1
            sample_count += 1
