import tracemalloc

import numpy as np
import pytest

from probetrack.common.records import METHODS, NO_VISIT, Bursts
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.pipeline import Pipeline
from probetrack.track.smoothing.forward_backward import refine_visits
from probetrack.track.smoothing.streaming import MAX_BUFFERED_BURSTS, StreamingSmoother
from tests.support.rooms import ROOM, make_room_walks
from tests.support.tracking_scenarios import (
    STAIRS_POSITION_M,
    TWO_FLOOR_SITE,
    compute_elliptical_path_m,
    compute_path_rssi_dbm,
    compute_position_errors_m,
    compute_two_floor_rssi_dbm,
    generate_noisy_readings,
    run_tracker,
)

TRACKING_CONTEXT, TWO_FLOOR_TRACKING_CONTEXT = (
    build_tracking_context(ROOM),
    build_tracking_context(TWO_FLOOR_SITE),
)
REFINED = METHODS.index("refined")


def simulate_circuit(burst_count, period_s=0.5):
    times = np.arange(burst_count) * period_s
    return generate_noisy_readings(
        compute_path_rssi_dbm(compute_elliptical_path_m(times)) - 6, times, noise_db=4
    ), compute_elliptical_path_m(times)


@pytest.mark.parametrize("period_s", [0.5, 2, 2.9])
def test_refined_error_is_lower_than_live_error(period_s):
    readings, path_m = simulate_circuit(300, period_s)
    step = run_tracker(TRACKING_CONTEXT, readings)
    refined = refine_visits(TRACKING_CONTEXT, step.positions, step.bursts)
    assert (
        compute_position_errors_m(refined, path_m).mean()
        < 0.85 * compute_position_errors_m(step.positions, path_m).mean()
    )
    assert (refined["method"] == REFINED).all()
    for column in ("time", "device", "visit", "opens"):
        assert (refined[column] == step.positions[column]).all()


@pytest.mark.parametrize("period_s", [4, 10])
def test_a_moving_device_with_sparse_bursts_is_not_smoothed_as_stationary(period_s):
    readings, path_m = simulate_circuit(300, period_s)
    step = run_tracker(TRACKING_CONTEXT, readings)
    refined = refine_visits(TRACKING_CONTEXT, step.positions, step.bursts)
    assert (
        compute_position_errors_m(refined, path_m).mean()
        < 1.05 * compute_position_errors_m(step.positions, path_m).mean()
    )


def test_rows_may_come_in_any_order_and_visits_do_not_affect_each_other():
    step = run_tracker(TRACKING_CONTEXT, make_room_walks(2))
    refined = refine_visits(TRACKING_CONTEXT, step.positions, step.bursts)
    subset = np.flatnonzero(step.positions["device"] % 2 == 1)
    subset = np.random.default_rng(0).permutation(subset)
    bursts = Bursts(step.bursts.rows[subset], step.bursts.measurements)
    assert (
        refine_visits(TRACKING_CONTEXT, step.positions[subset], bursts) == refined[subset]
    ).all()


def test_passers_by_and_single_burst_visits_keep_their_positions():
    step = run_tracker(
        TRACKING_CONTEXT,
        generate_noisy_readings(compute_path_rssi_dbm([(5, 5)] * 3), [0, 1, 2], devices=[1, 2, 3]),
    )
    live = step.positions
    live["visit"][1] = NO_VISIT
    expected = live.copy()
    expected["method"][[0, 2]] = REFINED
    assert (refine_visits(TRACKING_CONTEXT, live, step.bursts) == expected).all()


def test_refinement_corrects_a_wrong_floor_and_keeps_a_true_floor_change():
    floors = np.repeat([0, 1], 30)
    x_m = np.maximum(STAIRS_POSITION_M[0] - np.abs(np.arange(-30, 30)) * 0.8, 5)
    rssi_dbm = [
        compute_two_floor_rssi_dbm(x, STAIRS_POSITION_M[1], f)
        for x, f in zip(x_m, floors, strict=True)
    ]
    step = run_tracker(
        TWO_FLOOR_TRACKING_CONTEXT, generate_noisy_readings(rssi_dbm, np.arange(60.0))
    )
    step.positions["floor"][:5] = 1
    assert (
        refine_visits(TWO_FLOOR_TRACKING_CONTEXT, step.positions, step.bursts)["floor"] == floors
    ).all()


def test_memory_does_not_grow_with_a_visits_length():
    peak_bytes = []
    for burst_count in (800, 800, 4_000):
        step = run_tracker(TRACKING_CONTEXT, simulate_circuit(burst_count)[0])
        tracemalloc.start()
        refine_visits(TRACKING_CONTEXT, step.positions, step.bursts)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 2 * peak_bytes[1]


def test_a_long_visit_is_refined_incrementally_with_each_row_once():
    readings, path_m = simulate_circuit(2_000)
    pipeline = Pipeline(TRACKING_CONTEXT)
    smoother = StreamingSmoother(TRACKING_CONTEXT)
    outputs = []
    batches = np.split(readings, 20)
    for batch, watermark in zip(
        batches, [*(p["time"][0] for p in batches[1:]), np.inf], strict=True
    ):
        outputs.append(smoother.process_step(pipeline.process_readings(batch, watermark)))
    refined, step = np.concatenate(outputs), run_tracker(TRACKING_CONTEXT, readings)
    assert max(map(len, outputs)) < MAX_BUFFERED_BURSTS + 100
    assert (refined["time"] == step.positions["time"]).all()
    single_batch_error_m = compute_position_errors_m(
        refine_visits(TRACKING_CONTEXT, step.positions, step.bursts), path_m
    ).mean()
    assert compute_position_errors_m(refined, path_m).mean() == pytest.approx(
        single_batch_error_m, rel=0.05
    )
    assert not len(smoother.get_buffered_devices())
