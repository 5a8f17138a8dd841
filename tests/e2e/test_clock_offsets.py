"""A running server aligns plain clients' clocks, and reports their offsets."""

import itertools
import time

import pytest

from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.rooms import ROOM
from tests.support.servers import wait_until


def test_sniffers_route_reports_the_offsets_of_plain_clients(server, site_id):
    server.add_site(site_id, ROOM)
    offsets_s = {"s0": 0, "s1": 0, "s2": 3_600, "s3": -0.7}
    burst_indexes = itertools.count()

    def send_burst_and_list_measured():
        now, device = time.time(), f"phone {next(burst_indexes)}"
        for sniffer_id, offset_s in offsets_s.items():
            fields = {"time": now + offset_s, "device": device, "rssi": -50}
            server.backend.redis.xadd(format_stream_key(site_id, sniffer_id), fields)
        sniffers = server.list_items(f"/sites/{site_id}/sniffers")
        return sniffers if sniffers[2]["readings"] else None

    sniffers = wait_until(send_burst_and_list_measured)

    actual_offsets_s = [sniffer["clock_offset_s"] for sniffer in sniffers]
    assert actual_offsets_s[:4] == pytest.approx([*offsets_s.values()], abs=0.002)
    assert actual_offsets_s[4:] == [None, None]
