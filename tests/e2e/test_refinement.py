import time

import numpy as np
import pytest

from probetrack.files.site_file import write_site
from probetrack.site.tracking import Tracking
from probetrack.worker.stages.refinement import SEGMENT_S
from tests.support.batch_feeder import BatchFeeder
from tests.support.position_tables import read_positions, to_sorted_rows
from tests.support.rooms import ROOM, make_room_burst, make_room_walks, write_readings
from tests.support.servers import run_probetrack, wait_until


def test_the_server_refines_a_replay_as_track_does(server, site_id, tmp_path):
    site, output_path = tmp_path / "site.toml", tmp_path / "out.csv"
    write_site(site, ROOM)
    readings = write_readings(tmp_path / "in.csv", make_room_walks(4))
    run_probetrack("track", site, readings, "--refine", "--out", output_path)
    server.add_site(site_id, ROOM)

    server.run_command("replay", readings, "--site", site_id)

    served = server.list_items(f"/sites/{site_id}/positions", refined=True)
    served.sort(key=lambda row: (row["time"], row["device"]))
    written = to_sorted_rows(read_positions(output_path).drop_nulls("visit"))
    assert served == [pytest.approx(row, abs=0.011) for row in written]
    assert {row["method"] for row in served} == {"refined"}
    assert server.api.get(f"/sites/{site_id}/status").json()["refined_share"] == 1


def test_an_open_visit_is_refined_in_chunks(server, site_id):
    server.add_site(site_id, ROOM)
    feeder = BatchFeeder(server.backend, site_id, ROOM)
    start = time.time() // 86_400 * 86_400 - 12 * 3600  # Noon, far from a key change.

    for chunk_index in range(3):
        times = start + chunk_index * SEGMENT_S + np.arange(0, SEGMENT_S, 30)
        feeder.send_readings(
            np.concatenate([make_room_burst(t, 1, 6, 6) for t in times]), times[-1] + 30
        )

    def get_methods_once_refined():
        methods = [
            row["method"] for row in server.list_items(f"/sites/{site_id}/positions", refined=True)
        ]
        return methods.count("refined") > 80 and methods

    assert wait_until(get_methods_once_refined)[-1] != "refined"
    assert len(server.list_items(f"/sites/{site_id}/devices")) == 1


def test_a_late_reading_changes_no_live_position_but_improves_the_refined_one(server, site_id):
    site = ROOM.model_copy(update={"tracking": Tracking(visit_timeout_s=30)})
    server.add_site(site_id, site)
    feeder, start = BatchFeeder(server.backend, site_id, site), time.time() - 200
    readings = np.concatenate([make_room_burst(start + i, 1, 16, 11) for i in range(8)])
    on_time = readings["sniffer"] == 1
    feeder.send_readings(readings[on_time], start + 10)
    live = wait_until(lambda: server.list_items(f"/sites/{site_id}/positions"))

    feeder.send_readings(readings[~on_time], start + 100)

    wait_until(lambda: server.api.get(f"/sites/{site_id}/status").json()["refined_share"])
    assert server.list_items(f"/sites/{site_id}/positions") == live
    refined = server.list_items(f"/sites/{site_id}/positions", refined=True)[-1]
    assert np.hypot(live[-1]["x"] - 16, live[-1]["y"] - 11) > 4
    assert np.hypot(refined["x"] - 16, refined["y"] - 11) < 2
    assert server.api.get(f"/sites/{site_id}/status").json()["dropped"] == {"late": 40}
