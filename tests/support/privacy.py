"""Readings, plans and queries that the privacy tests share."""

import numpy as np

from probetrack.site.plan import Zone
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until
from tests.support.zone_plans import build_rectangle

ADDRESS = "00:00:5e:00:53:01"


def make_stationary_readings(start, device, x, y, burst_count=5):
    return np.concatenate([make_room_burst(start + i, device, x, y) for i in range(burst_count)])


def wait_for_watermark(server, site_id, until):
    status_path = f"/sites/{site_id}/status"
    wait_until(lambda: (server.api.get(status_path).json()["watermark"] or 0) >= until)


def list_devices(server, site_id, route="positions"):
    return {row["device"] for row in server.list_items(f"/sites/{site_id}/{route}")}


def make_plan(width_m=8, *, private=True, zone_id="clinic"):
    zone = Zone(id=zone_id, floor="0", polygon=build_rectangle(0, 0, width_m, 15), private=private)
    return ROOM.model_copy(update={"zones": [zone]})
