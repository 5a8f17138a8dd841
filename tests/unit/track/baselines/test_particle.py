import numpy as np
import pytest

from probetrack.common.records import POSITION
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.cells import build_cells
from probetrack.site.plan import Stairs
from probetrack.track.baselines.particle import ParticleTracker
from probetrack.track.baselines.particle_motion import (
    PARTICLE,
    build_motion_constraints,
    hash_splitmix64,
    propagate_particles,
)
from probetrack.track.bursts import assemble_all_bursts
from probetrack.track.tracker import AssignedBursts
from tests.support.rooms import ROOM, SNIFFER_POSITIONS_M, make_room_walks

STAIRS = Stairs(floors=["0", "1"], polygon=[(17, 0), (20, 0), (20, 3), (17, 3)])


def simulate_particles(walls, duration_s, step_s):
    """Return the final x and floor of particles that start at (5, 7) on the lower of two floors."""
    lower_floor = ROOM.floors[0].model_copy(update={"walls": walls})
    upper_floor = ROOM.floors[0].model_copy(update={"id": "1", "elevation_m": 3})
    site = ROOM.model_copy(update={"floors": [lower_floor, upper_floor], "stairs": [STAIRS]})
    cells = build_cells(site)
    constraints = build_motion_constraints(cells, floor_changes_per_s=0.2)
    start_cell = np.argmin(np.hypot(cells.x_m - 5, cells.y_m - 7) + cells.floor)
    particles = np.zeros(2_000, PARTICLE)
    particles["node"] = cells.node[start_cell]
    particles["heading"], particles["speed"] = np.arange(len(particles)) % 256, 100
    for step in range(round(duration_s / step_s)):
        seed = np.uint64(hash_splitmix64(np.uint64(step)))
        propagate_particles(constraints, particles, step_s, seed)
    final_cells = cells.nearest.ravel()[particles["node"]]
    is_outside = cells.node[final_cells] != particles["node"]
    assert not is_outside.any(), f"{is_outside.sum()} particles are outside the outline"
    return cells.x_m[final_cells], cells.floor[final_cells]


@pytest.mark.parametrize("step_s", [0.5, 60.0])
@pytest.mark.parametrize("wall", [[(10, -1), (10, 16)], [(7, -1), (12, 8), (8, 16)]])
def test_particles_do_not_cross_a_wall_or_reach_the_stairs_behind_it(wall, step_s):
    x_m, floor = simulate_particles([wall], 300, step_s)

    assert 9 < x_m.max() < max(x for x, _ in wall)
    assert (floor == 0).all()


def test_particles_pass_through_a_door_and_reach_the_stairs():
    x_m, floor = simulate_particles([[(10, 0), (10, 6)], [(10, 8), (10, 15)]], 300, 1.0)

    assert (x_m > 10).mean() > 0.2
    assert (floor == 1).mean() > 0.05


def test_particle_displacement_matches_speed():
    x_m, _ = simulate_particles([], 2, 1.0)

    # On a circle of radius 2 m, x has a standard deviation of sqrt(2). Turns reduce it slightly.
    assert x_m.std() == pytest.approx(2**0.5, rel=0.12)


def test_same_seed_is_reproducible_and_different_seeds_differ_by_sampling_noise():
    context, bursts = (
        build_tracking_context(ROOM),
        assemble_all_bursts(make_room_walks(0, device_count=1), len(SNIFFER_POSITIONS_M)),
    )
    burst_indexes = np.arange(len(bursts.rows))
    state_indexes, is_new_track = np.zeros_like(burst_indexes), burst_indexes == 0
    assigned = AssignedBursts(bursts, state_indexes, is_new_track, context.radio.usable)

    def estimate_x_m(seed):
        positions, tracker = np.zeros(len(bursts.rows), POSITION), ParticleTracker(context, seed)
        positions["time"] = bursts.rows["time"]
        tracker.update(np.zeros(1, tracker.state_dtype), assigned, positions)
        return positions["x"]

    assert (estimate_x_m(1) == estimate_x_m(1)).all()
    assert 0 < np.abs(estimate_x_m(1) - estimate_x_m(2)).mean() < 0.3
