import math

import numpy as np
import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.calibration.scans import group_into_scans
from probetrack.common.errors import InputError
from probetrack.common.records import allocate_readings
from probetrack.radio.fingerprints import extract_survey_fingerprints
from probetrack.radio.matching import resolve_sniffer_models
from probetrack.radio.survey import Survey
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Sniffer
from tests.support.calibration_scenarios import (
    SNIFFER_OFFSETS_DB,
    compute_true_dbm,
    filter_survey,
    make_grid_survey,
    update_site_sniffer,
)
from tests.support.rooms import ROOM, SNIFFER_POSITIONS_M


def compute_map_error_db(model, rssi_function=compute_true_dbm, site=ROOM):
    tracking_context = build_tracking_context(site, model)
    residuals_db = tracking_context.radio.cell_dbm.T - rssi_function(
        tracking_context.cells.x_m, tracking_context.cells.y_m
    )
    return np.abs(residuals_db[~tracking_context.cells.outside]).mean()


@pytest.mark.parametrize(
    "strategy", ["per-sniffer", "positions", "per-floor", "per-region", "auto"]
)
def test_per_sniffer_strategies_recover_the_true_law(strategy):
    model = fit_radio_model(ROOM, make_grid_survey(), strategy=strategy)

    assert compute_map_error_db(model) < 0.6
    # The mean of four scans with 2 dB of noise has a mean absolute error of 0.8 dB.
    assert model.quality.held_out_db == pytest.approx(0.85, abs=0.15)
    assert model.quality.held_out_m < 3
    assert model.quality.notes == []


def test_simpler_strategies_have_the_error_of_their_omitted_parameters():
    shared, empirical = (
        fit_radio_model(ROOM, make_grid_survey(), strategy=s) for s in ("shared", "empirical")
    )

    assert shared.usual.exponent == pytest.approx(2.2, abs=0.15)
    assert shared.quality.held_out_db == pytest.approx(np.abs(SNIFFER_OFFSETS_DB).mean(), abs=0.4)
    assert {(fit.power_dbm, fit.exponent) for fit in empirical.sniffers} == {(-40, 2.5)}
    assert empirical.quality.held_out_db > 8


def test_regional_laws_and_the_residual_model_shadowing():
    def compute_shadowed_dbm(x, y):
        return compute_true_dbm(x, y) + 5 * np.sin(np.c_[x] / 4 + np.arange(6)) * np.cos(
            np.c_[y] / 5
        )

    single_law_error_db, regional_error_db, auto_error_db = (
        compute_map_error_db(
            fit_radio_model(ROOM, make_grid_survey(compute_shadowed_dbm, 1.5), strategy=strategy),
            compute_shadowed_dbm,
        )
        for strategy in ("per-sniffer", "per-region", "auto")
    )

    assert auto_error_db < regional_error_db < 0.8 * single_law_error_db


def test_held_out_error_is_not_lowered_by_overfitting():
    noise_db = np.random.default_rng(1).normal(0, 5, (48, 6)).repeat(4, axis=0)

    model = fit_radio_model(ROOM, make_grid_survey(lambda x, y: compute_true_dbm(x, y) + noise_db))

    assert model.quality.held_out_db > 0.95 * np.abs(noise_db).mean()


def test_unknown_positions_and_floors_are_estimated():
    upstairs = ROOM.floors[0].model_copy(update={"id": "1", "elevation_m": 4.0})
    unplaced = [Sniffer(id=sniffer.id) for sniffer in ROOM.sniffers]
    site = ROOM.model_copy(update={"floors": [*ROOM.floors, upstairs], "sniffers": unplaced})
    floors = np.array([0, 1, 0, 1, 0, 1])

    def make_rssi_function(floor):
        up_m = 1.3 + 4 * (floors - floor)
        return lambda x, y: compute_true_dbm(x, y, up_m=up_m) - 12 * (floors != floor)

    floor_surveys = [make_grid_survey(make_rssi_function(floor)) for floor in (0, 1)]
    floor_surveys[1].floor[:] = 1
    floor_surveys[1].readings["time"] += 400

    model = fit_radio_model(site, Survey(*map(np.concatenate, zip(*floor_surveys, strict=True))))

    assert [int(fit.floor) for fit in model.sniffers] == floors.tolist()
    for fit, position_m in zip(model.sniffers, SNIFFER_POSITIONS_M, strict=True):
        assert math.dist((fit.x, fit.y), position_m) < 1.5


def test_device_gains_are_removed_from_the_map():
    survey = make_grid_survey(
        lambda x, y: compute_true_dbm(x, y) + np.where(x > 10, 5, -5)[:, np.newaxis],
        device=lambda x, y: x > 10,
    )

    model = fit_radio_model(ROOM, survey)

    fingerprints = extract_survey_fingerprints(ROOM, model)
    assert compute_map_error_db(model) < 0.8
    assert (
        np.abs(fingerprints.dbm - compute_true_dbm(fingerprints.x_m, fingerprints.y_m)).mean() < 1.2
    )


def test_band_offset_is_estimated():
    survey = make_grid_survey(scans_per_point=6)
    is_5_ghz = np.arange(len(survey.x_m)) // 6 % 3 == 0
    survey.readings["frequency"] = np.where(is_5_ghz, 5180, 2412)
    survey.readings["rssi"] -= 11 * is_5_ghz

    model = fit_radio_model(ROOM, survey)

    assert model.band_db[:2] == pytest.approx((0, -11), abs=0.4)
    assert compute_map_error_db(model) < 0.6


def test_displaced_sniffer_is_reported_and_a_plan_correction_keeps_its_fit():
    model = fit_radio_model(update_site_sniffer(ROOM, 0, x=15.0, y=9.0), make_grid_survey())

    (note,) = model.quality.notes
    assert note.startswith("Sniffer s0 does not fit its position")
    assert resolve_sniffer_models(ROOM, model)[0] == model.sniffers[0]
    assert compute_map_error_db(model) < 0.7


def test_bursts_merge_into_one_scan_unless_they_share_a_sniffer():
    readings = allocate_readings(5)
    readings["time"], readings["sniffer"] = [0, 0.1, 0.6, 1.1, 5], [0, 0, 1, 1, 2]
    readings["rssi"] = [-50, -60, -70, -71, -80]

    rssi_dbm = group_into_scans(readings).to_rssi_matrix(3)

    nan = np.nan
    np.testing.assert_equal(rssi_dbm, [[-55, -70, nan], [nan, -71, nan], [nan, nan, -80]])


@pytest.mark.parametrize("seed", range(12))
def test_random_sparse_survey_gives_a_finite_model_or_input_error(seed):
    rng, survey = np.random.default_rng(seed), make_grid_survey()
    survey.readings["rssi"] = rng.uniform(-127, -1, len(survey.x_m))
    survey.readings["device"] = rng.integers(1 + seed % 3 * 20, size=len(survey.x_m))
    survey.readings["frequency"] = rng.choice(
        [0, 2412, 5180, 6000][: 1 + seed % 4], len(survey.x_m)
    )
    site = update_site_sniffer(ROOM, 0, x=None, y=None, floor=None)
    survey = filter_survey(survey, rng.permutation(len(survey.x_m))[: 1 + seed**2])

    if seed < 2:
        with pytest.raises(InputError, match="too sparse"):
            fit_radio_model(site, survey)
    else:
        radio = build_tracking_context(site, fit_radio_model(site, survey)).radio
        assert np.isfinite(
            [radio.cell_dbm, radio.cell_std_db, radio.cell_detection_probability]
        ).all()
