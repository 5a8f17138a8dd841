"""Release 0.1.0's site, model and checkpoint open through `Run`. See ../released."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.files.model_file import read_model
from probetrack.files.site_file import read_site
from probetrack.store.runs import LIVE, request_run, save_checkpoint
from probetrack.store.sites import load_site
from tests.support.batch_feeder import BatchFeeder
from tests.support.rooms import START_TIME_S, make_room_walks
from tests.support.runs import load_live_run
from tests.support.servers import start_server

RELEASE = Path(__file__).parents[1] / "released" / "0.1.0"
CHECKPOINT_TIME, END_TIME = START_TIME_S + 30, START_TIME_S + 4_000


def store_released_checkpoint(backend, site_id):
    """The fixture has no stream offsets or sniffer state, so its header is that of a new run."""
    header = {"offsets": {}, "intake": {"sniffers": {}, "watermark": CHECKPOINT_TIME}, "labels": []}
    checkpoint = io.BytesIO()
    with np.load(RELEASE / "checkpoint.npz") as arrays:
        np.savez(checkpoint, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    with backend.database.begin() as connection:
        site_key = load_site(connection, site_id).key
        request_run(connection, site_key, LIVE)
        save_checkpoint(connection, site_key, LIVE, memoryview(checkpoint.getvalue()), {})


def test_tracks_and_counts_continue_from_the_checkpoint(tmp_path):
    site, readings = read_site(RELEASE / "site.toml"), make_room_walks(11)

    def process_readings(site_id, readings, until=END_TIME):
        run = load_live_run(server.backend, site_id)
        BatchFeeder(server.backend, site_id, site).send_readings(readings, until)
        run.poll_streams(until)
        run.prepare_commit(checkpoint=True)()
        period = {"from": CHECKPOINT_TIME, "to": END_TIME, "limit": 1_000}
        positions = server.list_items(f"/sites/{site_id}/positions", **period)
        with server.backend.database.connect() as connection:
            query = sa.text("SELECT sum(steady_s) FROM rollups WHERE site = :site")
            device_time_s = connection.scalar(query, {"site": load_site(connection, site_id).key})
        return positions, device_time_s

    with start_server(tmp_path, with_worker=False) as server:
        for site_id in ("uninterrupted", "upgraded"):
            server.add_site(site_id, site, read_model(RELEASE / "model.json"))
        store_released_checkpoint(server.backend, "upgraded")
        earlier = readings["time"] < CHECKPOINT_TIME
        _, earlier_s = process_readings("uninterrupted", readings[earlier], CHECKPOINT_TIME)
        expected, total_s = process_readings("uninterrupted", readings[~earlier])
        actual, actual_s = process_readings("upgraded", readings[~earlier])

    assert [row["visit"] for row in actual] == [row["visit"] for row in expected]
    errors_m = [
        np.hypot(a["x"] - e["x"], a["y"] - e["y"]) for a, e in zip(actual, expected, strict=True)
    ]
    assert np.mean(errors_m) < 0.1
    assert actual_s == pytest.approx(total_s - earlier_s, rel=0.01)
    assert actual_s > 100
