"""A zone that becomes private loses its earlier positions."""

import time

import numpy as np
import pytest

from probetrack.common.identifiers import encode_device_name
from probetrack.files.site_file import write_site
from probetrack.stream.entries import START_OFFSET
from probetrack.stream.feed import read_feed
from probetrack.stream.keys import get_enrolled_key
from tests.support.batch_feeder import BatchFeeder
from tests.support.live_site import ADDRESS, WEST, LiveSite
from tests.support.privacy import (
    list_devices,
    make_plan,
    make_stationary_readings,
    wait_for_watermark,
)
from tests.support.rooms import ROOM
from tests.support.servers import wait_until

# Far enough from device 2 that sampling noise never withholds its newest position.
CLINIC_WIDTH_M = 4


def test_site_import_erases_and_reports_earlier_positions(server, site_id, tmp_path):
    server.add_site(site_id, make_plan(CLINIC_WIDTH_M, private=False))
    start = time.time() - 60
    readings = np.concatenate(
        [make_stationary_readings(start, 1, 2, 2), make_stationary_readings(start, 2, 18, 2)]
    )
    BatchFeeder(server.backend, site_id, ROOM).send_readings(readings, start + 10)
    wait_for_watermark(server, site_id, start + 10)
    wait_until(lambda: len(list_devices(server, site_id, "devices")) == 2)
    write_site(tmp_path / "site.toml", make_plan(CLINIC_WIDTH_M))
    # The reference is a site whose zone was private before the same readings arrived.
    reference_id = f"{site_id}-reference"
    server.add_site(reference_id, make_plan(CLINIC_WIDTH_M))
    BatchFeeder(server.backend, reference_id, ROOM).send_readings(readings, start + 10)
    wait_for_watermark(server, reference_id, start + 10)
    expected_rows = server.list_items(f"/sites/{reference_id}/positions")
    server.api.delete(f"/sites/{reference_id}")

    output = server.run_command("site", "import", tmp_path / "site.toml", "--id", site_id).stderr

    assert f"Now private: clinic. Erased {10 - len(expected_rows)} earlier positions." in output
    assert server.list_items(f"/sites/{site_id}/positions") == expected_rows
    assert (
        list_devices(server, site_id) == list_devices(server, site_id, "devices") == {f"{2:016x}"}
    )
    assert server.api.get(f"/sites/{site_id}/devices/{1:016x}").status_code == 404
    messages, _ = read_feed(server.backend.redis, site_id, START_OFFSET)
    assert {device for m in messages for device in m.positions["device"]} == {f"{2:016x}"}


@pytest.mark.parametrize(
    ("route", "body"), [("enrolled", {"excluded": True}), ("enrolled/remove", {})]
)
def test_an_erased_device_has_no_raw_readings_in_redis(server, site_id, route, body):
    site, key = LiveSite(server, site_id), get_enrolled_key(site_id, encode_device_name("cart 7"))
    site.simulate_until(lambda: server.backend.redis.exists(key), {site.cart: WEST})
    wait_for_watermark(server, site_id, site.now)

    site.post_json(route, address=ADDRESS, **body)

    assert not server.backend.redis.exists(key)
