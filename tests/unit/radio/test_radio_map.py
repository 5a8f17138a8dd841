import numpy as np
import pytest
import shapely

from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.errors import InputError
from probetrack.radio.building import MAX_WALLS, Building, Points
from probetrack.radio.matching import check_model, resolve_sniffer_models
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Sniffer
from tests.support.calibration_scenarios import (
    compute_true_dbm,
    filter_survey,
    make_grid_survey,
    update_site_sniffer,
)
from tests.support.rooms import ROOM, compute_room_rssi_dbm


@pytest.fixture(scope="module")
def model():
    return fit_radio_model(ROOM, make_grid_survey())


def make_room_with_walls(walls):
    return ROOM.model_copy(update={"floors": [ROOM.floors[0].model_copy(update={"walls": walls})]})


def test_default_model_applies_wall_and_outline_losses():
    tracking_context = build_tracking_context(make_room_with_walls([[(5, -20), (5, 40)]]))
    cells = tracking_context.cells
    free_dbm = np.array(
        [compute_room_rssi_dbm(x, y)[0] for x, y in zip(cells.x_m, cells.y_m, strict=True)]
    )
    outside_distance_m = shapely.distance(
        shapely.box(0, 0, 20, 15), shapely.points(cells.x_m, cells.y_m)
    )

    expected_dbm = free_dbm - 4 * (cells.x_m > 5) - 10 * cells.outside

    is_unambiguous = ~cells.outside | (outside_distance_m > 0.3)
    assert cells.outside[is_unambiguous].any()
    np.testing.assert_allclose(
        tracking_context.radio.cell_dbm[0, is_unambiguous], expected_dbm[is_unambiguous], atol=1e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_wall_counts_agree_with_shapely(seed):
    rng = np.random.default_rng(seed)
    walls, sniffer, devices = (rng.uniform(0, 15, shape) for shape in ((12, 2, 2), 2, (200, 2)))
    rays = shapely.linestrings([[sniffer, device] for device in devices])
    expected_counts = shapely.intersects(rays[:, np.newaxis], shapely.linestrings(walls)).sum(
        axis=1
    )

    building = Building(make_room_with_walls(walls.tolist()))
    counts = building.count_wall_crossings(*sniffer, Points(*devices.T, np.zeros(200, int)))

    assert counts.tolist() == np.minimum(expected_counts, MAX_WALLS).tolist()


def test_map_uncertainty_is_lower_in_the_surveyed_area():
    survey = make_grid_survey(step_m=1.0)
    tracking_context = build_tracking_context(
        ROOM, fit_radio_model(ROOM, filter_survey(survey, survey.x_m < 8))
    )
    std_db, inside, x_m = (
        tracking_context.radio.cell_std_db,
        ~tracking_context.cells.outside,
        tracking_context.cells.x_m,
    )

    assert std_db[:, inside & (x_m < 7)].mean() < 0.7 * std_db[:, x_m > 17].mean()


def test_detection_probability_matches_the_survey_threshold():
    survey = make_grid_survey()
    tracking_context = build_tracking_context(
        ROOM, fit_radio_model(ROOM, filter_survey(survey, survey.readings["rssi"] > -74))
    )
    inside = ~tracking_context.cells.outside
    dbm = compute_true_dbm(tracking_context.cells.x_m, tracking_context.cells.y_m).T[:, inside]

    assert tracking_context.radio.cell_detection_probability[:, inside][dbm > -69].mean() > 0.85
    assert tracking_context.radio.cell_detection_probability[:, inside][dbm < -80].mean() < 0.15


def test_outage_during_a_session_does_not_lower_detection_probability():
    survey = make_grid_survey()
    survey.readings["time"] += 3_600 * (survey.x_m > 10)
    tracking_context = build_tracking_context(
        ROOM,
        fit_radio_model(
            ROOM, filter_survey(survey, (survey.x_m < 10) | (survey.readings["sniffer"] != 1))
        ),
    )

    assert (
        tracking_context.radio.cell_detection_probability[1, ~tracking_context.cells.outside].min()
        > 0.8
    )


def test_added_sniffer_uses_the_site_default_law(model):
    site = ROOM.model_copy(update={"sniffers": [*ROOM.sniffers, Sniffer(id="new", x=10, y=7)]})

    assert build_tracking_context(site, model).radio.usable.all()
    assert resolve_sniffer_models(site, model)[-1].power_dbm == pytest.approx(-52, abs=2)
    assert check_model(site, model) == ["Not in the model, so on the site's default values: new."]


def test_fit_is_invalidated_only_by_a_move_beyond_the_tolerance(model):
    moved, slightly_moved = (update_site_sniffer(ROOM, 0, x=x) for x in (8.0, 1.2))

    fit = resolve_sniffer_models(moved, model)[0]

    assert (fit.x, fit.power_dbm, fit.heard.places) == (8.0, model.usual.power_dbm, [])
    assert "Moved since calibration" in check_model(moved, model)[0]
    assert resolve_sniffer_models(slightly_moved, model)[0] == model.sniffers[0]


def test_site_with_too_many_wall_segments_is_rejected():
    site = make_room_with_walls([[(0, y), (20, y)] for y in np.linspace(1, 14, 5_000)])
    sniffers = [Sniffer(id=f"s{i}", x=i / 100, y=0.5) for i in range(500)]

    with pytest.raises(InputError, match="5,000 wall segments are too many for 500 sniffers"):
        build_tracking_context(site.model_copy(update={"sniffers": sniffers}))
