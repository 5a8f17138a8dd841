import itertools

import numpy as np
import pytest
from scipy import stats

from probetrack.common.records import MEASUREMENT
from probetrack.locate.fast_math import exp, log
from probetrack.locate.likelihood import (
    DEGREES_OF_FREEDOM,
    LIKELIHOOD_ROW_COUNT,
    LOG_LIKELIHOOD,
    RESIDUAL_MODE,
    RESIDUAL_SCALE_ABOVE,
    RESIDUAL_SCALE_BELOW,
    SCAN_FIELDS,
    GainEstimate,
    MeasurementModel,
    Scan,
    compute_detection_log_likelihood,
    compute_log_likelihood,
    update_scan,
)
from probetrack.locate.likelihood_grid import compute_missed_detection_table

SNIFFER_COUNT, CELL_COUNT = 5, 7


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    rssi_dbm, std_db, detection_probability = rng.uniform(
        [[[-80]], [[3]], [[0.05]]], [[[-50]], [[7]], [[0.9]]], (3, SNIFFER_COUNT, CELL_COUNT)
    )
    log_odds = np.log(detection_probability / (1 - detection_probability))
    tables = (
        rssi_dbm,
        1 / std_db,
        log_odds - np.log(std_db),
        compute_missed_detection_table(log_odds),
    )
    return MeasurementModel(*(table.astype(np.float32) for table in tables))


def make_measurements(sniffers, rssi_dbm=-60):
    measurements = np.zeros(len(sniffers), MEASUREMENT)
    measurements["sniffer"], measurements["rssi"], measurements["readings"] = sniffers, rssi_dbm, 1
    return measurements


def evaluate_detections(model, sniffers, previous_count=0):
    out = np.zeros((LIKELIHOOD_ROW_COUNT, CELL_COUNT), np.float32)
    compute_detection_log_likelihood(
        model, make_measurements(sniffers), Scan(1.0, previous_count), 0, CELL_COUNT, out
    )
    return out[LOG_LIKELIHOOD]


def test_fast_exp_and_log_are_within_their_stated_error():
    for value in np.linspace(-50, 30, 400, dtype=np.float32):
        assert exp(value) == pytest.approx(np.exp(value), rel=1e-4)
        assert log(np.exp(value)) == pytest.approx(value, abs=1e-4)


def test_detection_probabilities_of_all_sniffer_subsets_sum_to_one(model):
    subsets = (
        subset
        for size in range(SNIFFER_COUNT + 1)
        for subset in itertools.combinations(range(SNIFFER_COUNT), size)
    )
    np.testing.assert_allclose(
        sum(np.exp(evaluate_detections(model, subset)) for subset in subsets), 1, atol=2e-3
    )


def test_missed_detections_count_once_for_a_scan_of_several_bursts(model):
    sum_over_bursts = (
        evaluate_detections(model, [3])
        + evaluate_detections(model, [0, 4], 1)
        + evaluate_detections(model, [1], 3)
    )
    np.testing.assert_allclose(sum_over_bursts, evaluate_detections(model, [0, 1, 3, 4]), atol=1e-4)


def test_rssi_likelihood_is_a_two_piece_t_distribution(model: MeasurementModel):
    measurements, out = (
        make_measurements([0, 2, 3], [-52, -71, -90]),
        np.zeros((LIKELIHOOD_ROW_COUNT, CELL_COUNT), np.float32),
    )
    compute_log_likelihood(
        model, measurements, Scan(1.0, 0), GainEstimate(-3.0, 1e-9), 0, CELL_COUNT, out
    )

    inverse_std = model.inverse_std[measurements["sniffer"]]
    residual_db = measurements["rssi"][:, None] + 3 - model.rssi_dbm[measurements["sniffer"]]
    z = residual_db * inverse_std - RESIDUAL_MODE
    scale = np.where(z > 0, RESIDUAL_SCALE_ABOVE, RESIDUAL_SCALE_BELOW)
    density = stats.t.pdf(z / scale, DEGREES_OF_FREEDOM) * inverse_std
    difference = (
        out[LOG_LIKELIHOOD]
        - evaluate_detections(model, measurements["sniffer"])
        - np.log(density).sum(axis=0)
    )
    assert np.ptp(difference) < 5e-3


def test_a_scan_ends_when_a_sniffer_repeats_or_after_a_gap():
    state = np.zeros(1, SCAN_FIELDS)[0]
    bursts = [(0.0, [0, 1]), (0.4, [2]), (0.8, [1, 3]), (1.2, [0]), (2.4, [4])]
    scans: list[Scan] = [
        update_scan(state, time == 0, time, make_measurements(sniffers), 0.8)
        for time, sniffers in bursts
    ]
    assert [scan.previous_measurement_count for scan in scans] == [0, 2, 0, 2, 0]
    assert scans[0].weight == scans[1].weight == 1 > scans[2].weight == scans[3].weight
