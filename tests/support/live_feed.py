"""Positions and readings for tests of the live feed and the dashboard."""

import time

import polars as pl

from probetrack.common.tabular import POSITION_SCHEMA
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.rooms import ROOM, compute_room_rssi_dbm


def make_live_positions(points_m, visits=None, timestamp=None):
    timestamp = time.time() if timestamp is None else timestamp
    rows = [
        (timestamp, f"phone {visit}", x, y, "0", 2.0, "ukf", f"v{visit}")
        for visit, (x, y) in zip(visits or range(len(points_m)), points_m, strict=True)
    ]
    return pl.DataFrame(rows, POSITION_SCHEMA, orient="row")


def send_device_bursts(server, site_id, devices, sniffers=ROOM.sniffer_ids):
    """Send one burst from each of `devices`, {name: (x, y)}, to sniffers positioned as in ROOM."""
    now = time.time()
    with server.backend.redis.pipeline() as pipeline:
        for device, point_m in devices.items():
            for sniffer, rssi in zip(sniffers, compute_room_rssi_dbm(*point_m), strict=True):
                reading = {"time": now, "device": device, "rssi": str(rssi)}
                pipeline.xadd(format_stream_key(site_id, sniffer), reading)
        pipeline.execute()
