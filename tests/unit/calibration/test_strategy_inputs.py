import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.errors import InputError
from tests.support.calibration_scenarios import (
    filter_survey,
    make_grid_survey,
    make_unlabelled_traffic,
)
from tests.support.rooms import ROOM

SURVEY = make_grid_survey()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "needs a survey or unlabelled readings"),
        ({"survey": SURVEY, "strategy": "best"}, "no strategy 'best'; choose from auto"),
        ({"survey": SURVEY, "strategy": "densify"}, "needs both"),
        (
            {"unlabelled": make_unlabelled_traffic(1)[0], "strategy": "shared"},
            "uses no unlabelled readings",
        ),
        (
            {"survey": filter_survey(SURVEY, SURVEY.x_m < 4), "strategy": "per-region"},
            "too sparse for the strategy 'per-region', which needs 24 reference points and has 12",
        ),
    ],
)
def test_invalid_strategy_inputs_raise_input_error(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit_radio_model(ROOM, **arguments)
