import numpy as np
import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.calibration.scans import group_into_scans
from probetrack.calibration.self_calibration import fit_unlabelled_scans
from probetrack.common.errors import InputError
from probetrack.radio.model import Noise, RadioModel
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.pipeline import Pipeline
from tests.support.calibration_scenarios import (
    SNIFFER_OFFSETS_DB,
    compute_true_dbm,
    make_grid_survey,
    make_unlabelled_traffic,
)
from tests.support.rooms import ROOM, SNIFFER_POSITIONS_M


def compute_mean_error_m(model):
    readings, x, y = make_unlabelled_traffic(99, 300)
    steps = Pipeline(build_tracking_context(ROOM, model), "fingerprint").process_recording(readings)
    positions = np.concatenate([step.positions for step in steps])
    return np.hypot(positions["x"] - x, positions["y"] - y).mean()


def test_self_calibration_from_single_bursts_approaches_survey_accuracy():
    model = fit_radio_model(ROOM, unlabelled=make_unlabelled_traffic(1)[0])

    assert compute_mean_error_m(model) < 0.75 * compute_mean_error_m(RadioModel())
    assert compute_mean_error_m(model) < 1.25 * compute_mean_error_m(
        fit_radio_model(ROOM, make_grid_survey())
    )
    assert not any("does not fit" in note for note in model.quality.notes)


def test_accurate_model_is_not_replaced():
    survey_model = fit_radio_model(ROOM, make_grid_survey(), strategy="per-sniffer")
    accurate_model = survey_model.model_copy(
        update={"noise": Noise(shadow_db=0.5, fading_db=1.5, scan_db=2.6)}
    )

    result = fit_unlabelled_scans(
        ROOM, accurate_model, group_into_scans(make_unlabelled_traffic(2, 400)[0])
    )

    assert result.model is None
    assert result.displacements == []


def test_model_that_contradicts_the_survey_is_rejected():
    other_building = make_unlabelled_traffic(
        3, 400, rssi_function=lambda x, y: compute_true_dbm(x, y) - 2 * SNIFFER_OFFSETS_DB
    )[0]

    result = fit_unlabelled_scans(
        ROOM, fit_radio_model(ROOM, make_grid_survey()), group_into_scans(other_building)
    )

    assert result.model is None
    assert "held-out survey points" in result.outcome


def test_displaced_sniffer_is_detected():
    moved = make_unlabelled_traffic(
        4,
        600,
        rssi_function=lambda x, y: compute_true_dbm(x, y, [(14, 8), *SNIFFER_POSITIONS_M[1:]]),
    )[0]

    result = fit_unlabelled_scans(
        ROOM, fit_radio_model(ROOM, make_grid_survey()), group_into_scans(moved)
    )

    assert [displacement.sniffer for displacement in result.displacements] == [0]


@pytest.mark.parametrize(
    ("readings", "expected_message"),
    [
        (make_unlabelled_traffic(5, 20)[0], "needs 100 bursts"),
        (make_unlabelled_traffic(5)[0][::6], "3 sniffers with known positions, and has 1"),
        (make_unlabelled_traffic(5)[0][:0], "3 sniffers with known positions, and has 0"),
    ],
)
def test_insufficient_traffic_raises_input_error(readings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit_radio_model(ROOM, unlabelled=readings)
