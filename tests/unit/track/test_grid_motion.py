import numpy as np
import pytest

from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.cells import build_cells, compute_node_positions_m
from probetrack.track.grid_motion import (
    MOTION_MODE_COUNT,
    MOTION_MODE_PRIORS,
    GridWindow,
    TransitionGridBuilder,
    propagate_belief,
)
from tests.support.rooms import ROOM

TRACKING_CONTEXT = build_tracking_context(ROOM)


@pytest.mark.parametrize("elapsed_s", [0.2, 1.0])
def test_backward_propagation_is_the_adjoint_of_forward_propagation(elapsed_s):
    rows, columns = (
        slice(count // 2, count // 2 + 4) for count in TRACKING_CONTEXT.cells.nearest.shape[1:]
    )
    transition_grid = TransitionGridBuilder(TRACKING_CONTEXT.cells, 0.0).build_grid(
        GridWindow(np.array([0]), rows, columns)
    )
    rng = np.random.default_rng(0)
    forward, backward = rng.random((2, MOTION_MODE_COUNT, 16), np.float32)
    propagated_forward, propagated_backward, scratch = (
        forward.copy(),
        backward.copy(),
        np.zeros((2, 16), np.float32),
    )
    # The two sides differ slightly, because both directions diffuse along x before y.
    propagate_belief(transition_grid, propagated_forward, elapsed_s, False, scratch)
    propagate_belief(transition_grid, propagated_backward, elapsed_s, True, scratch)
    prior = np.outer(MOTION_MODE_PRIORS, transition_grid.prior)
    assert (prior * propagated_forward * backward).sum() == pytest.approx(
        (prior * forward * propagated_backward).sum(), rel=1e-3
    )


def test_a_wall_blocks_most_of_the_probability_mass():
    floor = ROOM.floors[0].model_copy(update={"walls": [[(10.2, -1), (10.2, 16)]]})
    mass_east = []
    for cells in (build_cells(ROOM.model_copy(update={"floors": [floor]})), TRACKING_CONTEXT.cells):
        transition_grid = TransitionGridBuilder(cells, 0.0).build_grid(
            GridWindow(np.array([0]), slice(None), slice(None))
        )
        is_east = compute_node_positions_m(cells.grid)[0] > 10.2
        belief = np.tile(~is_east, (MOTION_MODE_COUNT, 1)).astype(np.float32)
        propagate_belief(
            transition_grid, belief, 0.2, False, np.zeros((2, len(is_east)), np.float32)
        )
        mass_east.append(MOTION_MODE_PRIORS @ belief[:, is_east] @ transition_grid.prior[is_east])
    assert mass_east[0] < mass_east[1] / 10
