import numpy as np
import pytest

from probetrack.common.jit import lean_kernel
from probetrack.common.records import MEASUREMENT, METHODS
from probetrack.locate.likelihood_grid import get_likelihood_grid
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.baselines.filterpy_ukf import FilterpyUkf
from probetrack.track.imm_ukf.ukf import (
    SCRATCH_ROW_COUNT,
    STATE_SIZE,
    UNSCENTED,
    FloorRadioMap,
    compute_motion_step,
    predict_state,
    update_state,
)
from probetrack.track.pipeline import Pipeline
from tests.support.rooms import ROOM, compute_room_rssi_dbm, make_room_walks

CONTEXT = build_tracking_context(ROOM)


@pytest.mark.parametrize("seed", range(3))
def test_ukf_kernel_matches_filterpy_with_missing_measurements_and_irregular_steps(seed):
    rng, likelihood_grid, reference = (
        np.random.default_rng(seed),
        get_likelihood_grid(CONTEXT),
        FilterpyUkf(),
    )
    geometry = likelihood_grid.geometry
    radio_map = FloorRadioMap(
        likelihood_grid.cells.rssi_dbm, geometry.nearest_cell[0], geometry.grid.step_m
    )
    compiled_predict, compiled_update = lean_kernel(predict_state), lean_kernel(update_state)
    mean, covariance = np.array([12.0, 9, 0, 0, 0]), np.diag([4.0, 4, 36, 1, 1])
    expected_mean, expected_covariance = mean.copy(), covariance.copy()
    scratch = np.zeros((SCRATCH_ROW_COUNT, STATE_SIZE))
    for _ in range(60):
        step = compute_motion_step(rng.exponential(1.0), rng.uniform(0.02, 1), rng.uniform(0.5, 20))
        measurements = np.zeros(rng.integers(1, 7), MEASUREMENT)
        measurements["sniffer"] = rng.choice(6, len(measurements), replace=False)
        rssi_dbm = rng.normal(compute_room_rssi_dbm(8, 6)[measurements["sniffer"]] - 5, 4)
        observations = np.column_stack([rssi_dbm, rng.uniform(9, 60, len(measurements))])

        compiled_predict(mean, covariance, step)
        log_likelihood = compiled_update(
            mean, covariance, radio_map, UNSCENTED, measurements, observations, scratch
        )
        reference.predict_state(expected_mean, expected_covariance, step)
        expected_log_likelihood = reference.update_state(
            expected_mean, expected_covariance, radio_map, measurements, observations
        )

        assert log_likelihood == pytest.approx(expected_log_likelihood, abs=1e-9)
        np.testing.assert_allclose(mean, expected_mean, rtol=0, atol=1e-9)
        np.testing.assert_allclose(covariance, expected_covariance, rtol=0, atol=1e-9)


def test_ukf_and_ukf_filterpy_methods_give_the_same_positions():
    readings = make_room_walks(seed=1, device_count=3, duration_s=40)
    actual, expected = (
        Pipeline(CONTEXT, method).process_readings(readings, np.inf).positions
        for method in ("ukf", "ukf-filterpy")
    )
    used_ukf = actual["method"] == METHODS.index("ukf")
    assert used_ukf.mean() > 0.5
    assert (used_ukf == (expected["method"] == METHODS.index("ukf-filterpy"))).all()
    for column in ("x", "y", "accuracy"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=0, atol=1e-9)


def test_two_predictions_equal_one_over_the_total_interval():
    factor = np.random.default_rng(0).normal(size=(5, 5))
    mean, covariance = np.arange(5.0), factor @ factor.T
    expected_mean, expected_covariance = mean.copy(), covariance.copy()
    for elapsed_s in (0.7, 2.3):
        predict_state(mean, covariance, compute_motion_step(elapsed_s, 0.8, 6.0))
    predict_state(expected_mean, expected_covariance, compute_motion_step(3.0, 0.8, 6.0))
    np.testing.assert_allclose(mean, expected_mean)
    np.testing.assert_allclose(covariance, expected_covariance)
