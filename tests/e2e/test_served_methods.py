"""Positioning methods in a running server."""

import io

import numpy as np
import polars as pl
import pytest

from probetrack.common.records import METHODS
from tests.support.positioning import run_positioning_method
from tests.support.rooms import ROOM, make_room_walks, write_readings

READINGS = make_room_walks(3, device_count=4, duration_s=25)


# One method for each kind of state. The worker has no method-specific code.
@pytest.mark.parametrize("method", ["nearest", "range-kalman", "hmm", "particle"])
def test_server_positions_match_the_offline_pipeline(server, site_id, surveyed, method, tmp_path):
    expected = np.sort(run_positioning_method(surveyed, method, READINGS), order="time")
    expected = expected[~expected["outside"]]
    tracking = ROOM.tracking.model_copy(update={"method": method})
    server.add_site(site_id, ROOM.model_copy(update={"tracking": tracking}), surveyed.model)

    server.run_command("replay", write_readings(tmp_path / "in.csv", READINGS), "--site", site_id)

    exported = server.api.get(f"/sites/{site_id}/positions?format=csv").content
    stored = pl.read_csv(io.BytesIO(exported)).sort("time")
    assert stored["method"].to_list() == [METHODS[index] for index in expected["method"]]
    for axis in "xy":
        np.testing.assert_allclose(np.sort(stored[axis]), np.sort(expected[axis]), atol=1e-3)
