"""Viewers get no exact activity from the health routes."""

import re
import time

from probetrack.store import calibration
from probetrack.store.sites import load_site
from tests.support.live_feed import send_device_bursts
from tests.support.rooms import ROOM
from tests.support.servers import wait_until


def list_non_null_fields(document):
    return {name for name, value in document.items() if value is not None}


def test_exact_activity_requires_the_operator_role(server, site_id):
    server.add_site(site_id, ROOM)
    tokens = {role: server.create_token(role, site_id) for role in ("viewer", "operator")}

    def get_as_role(role, path):
        url = server.url + path if path == "/metrics" else f"/sites/{site_id}{path}"
        headers = {"Authorization": f"Bearer {tokens[role]}"}
        return server.api.get(url, headers=headers).raise_for_status()

    send_device_bursts(server, site_id, {"cart": (5, 5)})
    wait_until(lambda: get_as_role("operator", "/status").json()["positions"])
    with server.backend.database.begin() as connection:
        check = calibration.CalibrationCheck(
            time.time(), time.time() + 3_600, "It has 3 such bursts.", []
        )
        calibration.save_check(connection, load_site(connection, site_id).key, check)

    assert [s["readings"] for s in get_as_role("operator", "/sniffers").json()["items"]] == [1] * 6
    assert f'readings_total{{site="{site_id}"}} 6.0' in get_as_role("operator", "/metrics").text
    assert get_as_role("operator", "/calibration").json()["outcome"]
    for sniffer in get_as_role("viewer", "/sniffers").json()["items"]:
        assert list_non_null_fields(sniffer) == {"id", "state", "joined"}
    status = get_as_role("viewer", "/status").json()
    assert list_non_null_fields(status) == {"worker", "watermark", "lag_s"}
    assert status["lag_s"].is_integer()
    metric_names = re.findall(r"(?m)^probetrack_(\w+)", get_as_role("viewer", "/metrics").text)
    assert metric_names == ["worker_up", "watermark_timestamp_seconds", "lag_seconds"]
    assert get_as_role("viewer", "/calibration").json()["outcome"] is None
