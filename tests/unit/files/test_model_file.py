import json

import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.cli.models import load_model
from probetrack.common.errors import InputError
from probetrack.files.model_file import read_model, write_model
from tests.support.calibration_scenarios import make_grid_survey
from tests.support.rooms import ROOM

MODEL = fit_radio_model(ROOM, make_grid_survey())


def test_model_file_round_trip(tmp_path):
    write_model(tmp_path / "model", MODEL)

    assert read_model(tmp_path / "model") == MODEL


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"format": 1', '"format": 2, "novel": 1', "format=2 is newer than 1"),
        ('"format": 1,', "", "format: the key is missing"),
        ('"id": "s', '"id": "t', r"other sniffers \(t0, t1, t2, t3, t4 and 1 more\)"),
        ('"floor": "0"', '"floor": "G"', r"other floors \(G\)"),
        ('"id": "s1"', '"id": "s0"', "an id is used twice"),
        ('"places": [0,', '"places": [999,', "not in `places`"),
        ('"places": [0,', '"places": [', "must have equal lengths"),
        ('"blend_m": 5.0', '"blend_m": NaN', "blend_m"),
        ("{", "\x80", "not a model file"),
    ],
)
def test_corrupt_or_mismatched_model_file_raises_input_error(tmp_path, old, new, expected_message):
    text = json.dumps(MODEL.model_dump(mode="json"))
    assert old in text
    (tmp_path / "model").write_text(text.replace(old, new))

    with pytest.raises(InputError, match=expected_message):
        load_model(tmp_path / "model", ROOM)
