import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.radio.tracking_context import build_tracking_context
from tests.support.positioning import make_room_survey
from tests.support.rooms import ROOM


@pytest.fixture(scope="session")
def surveyed():
    """The tracking context of ROOM with a surveyed model, which supports every method."""
    return build_tracking_context(ROOM, fit_radio_model(ROOM, make_room_survey()))
