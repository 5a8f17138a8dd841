"""The methods that use the survey or the radio map, against textbook implementations."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsRegressor

from probetrack.locate.nearest import NEIGHBOUR_COUNT
from probetrack.radio.fingerprints import extract_survey_fingerprints
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.baselines.ekf import EkfTracker
from probetrack.track.imm_ukf import ukf
from tests.support.positioning import run_positioning_method
from tests.support.rooms import (
    ROOM,
    SNIFFER_POSITIONS_M,
    START_TIME_S,
    compute_room_rssi_dbm,
    make_room_burst,
)

TRACKING_CONTEXT = build_tracking_context(ROOM)
GRID_M = np.mgrid[0.25:20:0.5, 0.25:15:0.5].reshape(2, -1).T
GRID_DBM = compute_room_rssi_dbm(*GRID_M.T).T
# The variance of a reading, plus that of an uncalibrated radio map.
VARIANCE_DB2 = TRACKING_CONTEXT.radio.noise_db**2 + (TRACKING_CONTEXT.radio.cell_std_db**2).mean()


def simulate_bursts(path, noise_db):
    readings = np.concatenate(
        [make_room_burst(START_TIME_S + 2 * i, 1, *position_m) for i, position_m in enumerate(path)]
    )
    readings["rssi"] += np.random.default_rng(5).normal(0, noise_db, len(readings))
    return readings, readings["rssi"].reshape(len(path), len(SNIFFER_POSITIONS_M))


def estimate_positions_m(tracking_context, method, readings):
    rows = run_positioning_method(tracking_context, method, readings)
    return np.column_stack([rows["x"], rows["y"]])


def compute_likelihood(rssi_dbm):
    """Return the likelihood of each point of GRID_M, with Gaussian noise and an unknown gain."""
    residual_db = rssi_dbm - GRID_DBM
    return np.exp(-residual_db.var(axis=1) * len(SNIFFER_POSITIONS_M) / (2 * VARIANCE_DB2))


def test_nearest_matches_the_scikit_learn_regressor(surveyed):
    readings, rssi_dbm = simulate_bursts(np.linspace((1, 1), (19, 12), 30), 3)
    survey = extract_survey_fingerprints(ROOM, surveyed.model)
    regressor = KNeighborsRegressor(NEIGHBOUR_COUNT, weights="distance")

    expected = regressor.fit(survey.dbm, np.column_stack([survey.x_m, survey.y_m])).predict(
        rssi_dbm
    )

    np.testing.assert_allclose(
        estimate_positions_m(surveyed, "nearest", readings), expected, atol=1e-3
    )


def test_partitions_approximate_the_posterior_mean():
    readings, rssi_dbm = simulate_bursts(np.random.default_rng(0).uniform(1, (19, 14), (60, 2)), 4)
    expected = [np.average(GRID_M, axis=0, weights=compute_likelihood(row)) for row in rssi_dbm]

    distance_m = np.linalg.norm(
        estimate_positions_m(TRACKING_CONTEXT, "partitions", readings) - expected, axis=1
    )

    assert distance_m.mean() < 1


@pytest.mark.parametrize("method", ["hmm", "particle"])
def test_cell_filters_approximate_a_dense_forward_filter(method):
    readings, rssi_dbm = simulate_bursts(np.linspace((4, 4), (16, 10), 30), 4)
    transition = np.exp(-cdist(GRID_M, GRID_M, "sqeuclidean") / (2 * 0.9**2))
    transition /= transition.sum(axis=1, keepdims=True)
    belief, filtered, memoryless = np.ones(len(GRID_M)), [], []
    for row in rssi_dbm:
        belief = belief @ transition * compute_likelihood(row)
        belief /= belief.sum()
        filtered.append(belief @ GRID_M)
        memoryless.append(np.average(GRID_M, axis=0, weights=compute_likelihood(row)))

    actual = estimate_positions_m(TRACKING_CONTEXT, method, readings)

    distance_m = np.linalg.norm(actual - filtered, axis=1).mean()
    assert distance_m < 0.9
    assert distance_m < np.linalg.norm(actual - memoryless, axis=1).mean() / 2


@pytest.mark.parametrize("method", ["hmm", "particle"])
def test_cell_filters_recover_from_a_jump_and_ignore_one_off_channel_burst(method):
    readings, _ = simulate_bursts([(3, 3)] * 15 + [(17, 12)] * 15, 0)
    readings["rssi"][10 * len(SNIFFER_POSITIONS_M) : 11 * len(SNIFFER_POSITIONS_M)] = -110

    actual = estimate_positions_m(TRACKING_CONTEXT, method, readings)

    assert np.linalg.norm(actual[9:15] - (3, 3), axis=1).max() < 1.5
    assert np.linalg.norm(actual[20:] - (17, 12), axis=1).max() < 2


def test_ekf_update_matches_the_textbook_equations():
    """The map is bilinear, so the grid's interpolation reproduces it exactly."""
    rng = np.random.default_rng(0)
    intercept, slope_x, slope_y, cross_term = rng.normal(0, (1, 2, 2, 0.3), (4, 4)).T
    y_m, x_m = np.mgrid[:20, :20].reshape(2, 1, -1)
    rssi_dbm = (
        intercept[:, None]
        + slope_x[:, None] * x_m
        + slope_y[:, None] * y_m
        + cross_term[:, None] * x_m * y_m
    )
    emission = ukf.FloorRadioMap(rssi_dbm, np.arange(400).reshape(20, 20), 1.0)
    mean, covariance_root = np.array([9.4, 8.5, 1, 0.3, 0]), rng.normal(0, 1, (5, 5))
    covariance, (x, y, gain) = covariance_root @ covariance_root.T, mean[:3]
    predicted = intercept + slope_x * x + slope_y * y + cross_term * x * y + gain
    observed = np.column_stack([predicted + rng.normal(0, 3, 4), np.full(4, 9.0)])
    jacobian = np.column_stack(
        [slope_x + cross_term * y, slope_y + cross_term * x, np.ones(4), np.zeros((4, 2))]
    )
    innovation_covariance = jacobian @ covariance @ jacobian.T + 9 * np.eye(4)
    kalman_gain = covariance @ jacobian.T @ np.linalg.inv(innovation_covariance)
    expected_mean = mean + kalman_gain @ (observed[:, 0] - predicted)
    expected_covariance = covariance - kalman_gain @ jacobian @ covariance
    measurements, scratch = (
        make_room_burst(START_TIME_S, 1, 0, 0)[:4],
        np.zeros((ukf.SCRATCH_ROW_COUNT, 5)),
    )

    ukf.update_state(
        mean, covariance, emission, EkfTracker.sigma_point_scheme, measurements, observed, scratch
    )

    np.testing.assert_allclose(mean, expected_mean, atol=1e-3)
    np.testing.assert_allclose(covariance, expected_covariance, atol=1e-3)
