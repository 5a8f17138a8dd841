"""The HMM forward algorithm over grid nodes and motion modes: the forward pass of refinement.

belief_t is proportional to likelihood_t * (T belief_t-1), where T is the transition operator of
`track.grid_motion`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import kernel, vector_kernel
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Floats,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.fast_math import f32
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
from probetrack.track.grid_motion import (
    MOTION_MODE_COUNT,
    MOTION_MODE_PRIORS,
    GridWindow,
    TransitionGrid,
    TransitionGridBuilder,
    apply_likelihood,
    propagate_belief,
)
from probetrack.track.tracker import AssignedBursts, TrackStateArray, to_stored_dtype

_METHOD_INDEX = METHODS.index("hmm")
# Between bursts a track stores only its most probable nodes, and one background value for all the
# others, so that the state's size is independent of the site's.
MAX_STORED_NODES = 1_024

HMM_STATE = np.dtype(
    [
        *CELL_UPDATE_FIELDS,
        ("node_count", "i4"),
        ("background_belief", "f4"),
        ("node", "u4", MAX_STORED_NODES),
        (
            "belief",
            "u2",
            (MOTION_MODE_COUNT, MAX_STORED_NODES),
        ),  # bfloat16: the upper half of a float32
    ],
    align=True,
)
type HmmStateArray = NDArray[Any]  # HMM_STATE


class HmmTracker:
    state_dtype = to_stored_dtype(
        HMM_STATE,
        CELL_UPDATE_STORED_NAMES | {"node_count": "kept", "background_belief": "elsewhere"},
    )

    def __init__(self, context: TrackingContext) -> None:
        require_placed_sniffers(context, "hmm", 1)
        self._context = cap_detection_probability(context)
        cells = self._context.cells
        full_window = GridWindow(np.arange(len(cells.nearest)), slice(None), slice(None))
        floor_changes_per_s = get_likelihood_grid(self._context).geometry.floor_change_rate_per_s
        self._transitions = TransitionGridBuilder(cells, floor_changes_per_s).build_grid(
            full_window
        )
        self._workspace = allocate_cell_workspace(cells)
        self._node_arrays = np.zeros((MOTION_MODE_COUNT + 2, cells.nearest.size), f32)

    def update(
        self, states: TrackStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        likelihood_grid = get_likelihood_grid(self._context, assigned.online_mask)
        bursts, measurements = assigned.bursts
        _track_bursts(
            likelihood_grid,
            self._transitions,
            create_posterior_workspace(likelihood_grid.geometry),
            self._workspace,
            self._node_arrays,
            states.view(HMM_STATE),
            bursts,
            measurements,
            assigned.state_indexes,
            assigned.is_new_track,
            positions,
        )


@kernel
def _track_bursts(
    likelihood_grid: LikelihoodGrid,
    transitions: TransitionGrid,
    grid_workspace: PosteriorWorkspace,
    workspace: CellUpdateWorkspace,
    node_arrays: Floats,
    states: HmmStateArray,
    bursts: BurstArray,
    all_measurements: MeasurementArray,
    state_indexes: Ints,
    is_new_track: Bools,
    positions: PositionArray,
) -> None:
    belief, scratch = node_arrays[:MOTION_MODE_COUNT], node_arrays[MOTION_MODE_COUNT:]
    node_cells = likelihood_grid.geometry.nearest_cell.ravel()
    # These share one scratch row, because they are never needed at the same time.
    node_mass = node_likelihood = scratch[0]
    for i in range(len(bursts)):
        state, burst, position_row = states[state_indexes[i]], bursts[i], positions[i]
        is_stale = is_new_track[i] or state["layout_checksum"] != workspace.layout_checksum
        if is_stale:
            state["node_count"], state["background_belief"] = 0, 1.0
        _decompress_belief(state, belief)
        if not is_stale:
            elapsed_s = abs(position_row["time"] - state["time"])
            propagate_belief(transitions, belief, elapsed_s, False, scratch)
        total_mass = _compute_node_mass(transitions, belief, node_mass)
        for node in range(len(node_cells)):
            if transitions.prior[node] > 0:
                workspace.predicted[node_cells[node]] = node_mass[node] / total_mass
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
        for node in range(len(node_cells)):
            node_likelihood[node] = workspace.likelihood[node_cells[node]]
        apply_likelihood(transitions, belief, node_likelihood)
        _compress_belief(transitions, belief, node_mass, state)


@vector_kernel
def _compute_node_mass(transitions: TransitionGrid, belief: Floats, mass: Floats) -> float:
    """Fill in `mass` (nodes,) with prior * belief, summed over the modes, and return its sum."""
    total_mass, prior = f32(0), transitions.prior
    for node in range(len(mass)):
        mass[node] = 0
    for mode in range(MOTION_MODE_COUNT):
        for node in range(len(mass)):
            mass[node] += MOTION_MODE_PRIORS[mode] * prior[node] * belief[mode, node]
    for node in range(len(mass)):
        total_mass += mass[node]
    return float(total_mass)


@vector_kernel
def _compress_belief(
    transitions: TransitionGrid, belief: Floats, mass: Floats, state: HmmStateArray
) -> None:
    """Store the nodes whose mass exceeds a threshold, which is doubled until they fit."""
    threshold = f32(1e-8 * _compute_node_mass(transitions, belief, mass))
    count_above = len(mass) + MAX_STORED_NODES
    while count_above > MAX_STORED_NODES:
        threshold, count_above = f32(2) * threshold, 0
        for node in range(len(mass)):
            count_above += mass[node] > threshold
    stored_nodes, stored_bits, belief_bits = state["node"], state["belief"], belief.view(np.uint32)
    node_count, background_mass, background_prior = 0, 0.0, 1e-30
    for node in range(len(mass)):
        if mass[node] > threshold:
            stored_nodes[node_count] = node
            node_count += 1
        else:
            background_mass += mass[node]
            background_prior += transitions.prior[node]
    for mode in range(MOTION_MODE_COUNT):
        for k in range(node_count):
            # Round to the nearest bfloat16.
            stored_bits[mode, k] = (belief_bits[mode, stored_nodes[k]] + 0x8000) >> 16
    state["node_count"] = node_count
    state["background_belief"] = background_mass / background_prior


@kernel
def _decompress_belief(state: HmmStateArray, belief: Floats) -> None:
    stored_nodes, stored_bits, belief_bits = state["node"], state["belief"], belief.view(np.uint32)
    background_belief = state["background_belief"]
    for mode in range(MOTION_MODE_COUNT):
        for node in range(belief.shape[1]):
            belief[mode, node] = background_belief
        for k in range(state["node_count"]):
            belief_bits[mode, stored_nodes[k]] = np.uint32(stored_bits[mode, k]) << 16
