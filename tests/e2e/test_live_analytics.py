import json
import time

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.store.rollup_queries import STALE_AFTER
from probetrack.store.rollups import totals
from probetrack.store.sites import load_site
from tests.support.batch_feeder import BatchFeeder
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until


def test_current_occupancy_is_live_and_becomes_null_when_sniffers_stop(server, site_id):
    server.add_site(site_id, ROOM)
    feeder, start = BatchFeeder(server.backend, site_id, ROOM), time.time() - 200
    for timestamp in start + np.arange(0, 181, 20):
        bursts = [
            make_room_burst(timestamp + s, d, 4 + d, 7)
            for s in range(0, 20, 2)
            for d in range(1, 8)
        ]
        feeder.send_readings(np.concatenate(bursts), timestamp + 20)

    def get_current_occupancy():
        return server.api.get(f"/sites/{site_id}/analytics/now").json()

    wait_until(lambda: (get_current_occupancy()["time"] or 0) > start + 190)
    response = get_current_occupancy()
    assert not response["stale"]
    assert response["items"][0]["people"] == pytest.approx(7, abs=0.5)

    with server.backend.database.begin() as connection:
        update_totals = totals.update().filter_by(site=load_site(connection, site_id).key)
        connection.execute(update_totals.values(live_updated=sa.func.now() - STALE_AFTER))
    response = get_current_occupancy()
    assert (response["stale"], response["items"][0]["people"]) == (True, None)


def test_one_phones_addresses_are_suppressed_in_the_viewer_feed(server, site_id):
    server.add_site(site_id, ROOM)
    feeder, start = BatchFeeder(server.backend, site_id, ROOM), time.time() - 200
    for timestamp in start + np.arange(0, 181, 20):
        # One phone, which scans every 20 s under a new address.
        readings = make_room_burst(timestamp, 1 + int(timestamp - start), 5, 7)
        readings["randomized"] = True
        feeder.send_readings(readings, timestamp + 20)
    path = f"/sites/{site_id}/analytics/now"
    wait_until(lambda: (server.api.get(path).json()["time"] or 0) > start + 170)

    with server.open_websocket(site_id, server.create_token("viewer")) as socket:
        totals = json.loads(socket.recv(60))

    assert (
        sum(item["time"] > start + 90 for item in server.list_items(f"/sites/{site_id}/devices"))
        >= 5
    )
    assert (totals["devices"], totals["floors"], totals["heat"]) == (None, {"0": None}, [])
