import json
import time
from datetime import UTC, datetime

import httpx
import pytest

from probetrack.site.plan import Sniffer
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.frame_builders import NETWORK_NAME, find_leaks, make_address
from tests.support.rooms import ROOM, compute_room_rssi_dbm
from tests.support.servers import WAIT_TIMEOUT_S, wait_until

ACCESS_POINTS = [f"e0:55:3d:00:00:0{i}" for i in range(6)]
PHONE_ADDRESS, TABLET_ADDRESS = make_address(1).hex(":"), make_address(2).hex(":")


def add_source(server, site_id, kind, plan=ROOM, **overrides):
    server.add_site(site_id, plan)
    request_body = {"name": "old gear", "kind": kind, "delay_s": 5, **overrides}
    return server.api.post(f"/sites/{site_id}/sources", json=request_body).raise_for_status().json()


def post_json(url, body):
    return httpx.post(url, content=json.dumps(body), timeout=WAIT_TIMEOUT_S, trust_env=False)


def build_find3_scan(scanner, wifi):
    return {"t": 1_520_424_248_897, "f": "family", "d": scanner, "s": {"wifi": wifi}, "gps": {}}


def dump_site_keys(server, site_id):
    client = server.backend.redis
    client.config_set("rdbcompression", "no")
    keys = client.keys(f"probetrack:{{{site_id}}}:*")
    return b"".join(key + (client.dump(key) or b"") for key in keys)


def test_unsynchronized_find3_scanners_give_one_position_per_scan(server, site_id):
    url = add_source(server, site_id, "find3")["url"]
    for position_m in ((5, 10), (6, 10)):
        for name, rssi in zip(ROOM.sniffer_ids, compute_room_rssi_dbm(*position_m), strict=True):
            response = post_json(
                f"{url}/passive",
                build_find3_scan(name.upper(), {PHONE_ADDRESS: round(rssi), "x": -1}),
            )
            assert response.json()["success"] is True
            time.sleep(0.1)
    assert not find_leaks(dump_site_keys(server, site_id), [make_address(1)])

    def get_both_positions():
        positions = server.list_items(f"/sites/{site_id}/positions")
        return len(positions) >= 2 and positions

    first, second = wait_until(get_both_positions)

    assert first["device"] == second["device"]
    assert (first["x"], first["y"]) == pytest.approx((5, 10), abs=2.5)
    health = server.list_items(f"/sites/{site_id}/sniffers")
    assert [(status["state"], status["readings"], status["skipped"]) for status in health] == [
        ("healthy", 2, {})
    ] * 6


def build_meraki_report(secret, timestamp):
    iso_time = datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    rssi_by_access_point = zip(ACCESS_POINTS, compute_room_rssi_dbm(15, 4), strict=True)
    location = {
        "x": "NaN",
        "lat": None,
        "time": iso_time,
        "rssiRecords": [
            {"apMac": access_point, "rssi": round(rssi)}
            for access_point, rssi in rssi_by_access_point
        ],
    }
    latest = {"time": iso_time, "nearestApMac": ACCESS_POINTS[0], "nearestApRssi": "-47"}
    personal_fields = {
        "ssid": NETWORK_NAME.decode(),
        "ipv4": "192.0.2.9",
        "userId": "ann",
        "ipv6": None,
    }
    observations = [
        {
            "clientMac": PHONE_ADDRESS,
            "locations": [location],
            "latestRecord": latest,
            **personal_fields,
        },
        {"clientMac": TABLET_ADDRESS, "locations": [], "latestRecord": latest},
        {"clientMac": make_address(3).hex(":"), "latestRecord": latest | {"nearestApRssi": "NaN"}},
        {"clientMac": None, "locations": None, "latestRecord": None},
    ]
    reporting_access_points = [
        {"mac": ACCESS_POINTS[4], "name": "s4"},
        {"mac": ACCESS_POINTS[5], "serial": "s5"},
    ]
    data = {
        "networkId": "L_1",
        "observations": observations,
        "reportingAps": reporting_access_points,
    }
    return {"version": "3.0", "secret": secret, "type": "WiFi", "data": data}


def test_delayed_meraki_reports_give_positions(server, site_id):
    sniffer_ids = [*(access_point.upper() for access_point in ACCESS_POINTS[:4]), "s4", "s5"]
    sniffers = [
        Sniffer(**dict(sniffer) | {"id": sniffer_id})
        for sniffer, sniffer_id in zip(ROOM.sniffers, sniffer_ids, strict=True)
    ]
    plan = ROOM.model_copy(update={"sniffers": sniffers})
    source = add_source(server, site_id, "meraki", plan, validator="abc123", delay_s=120)
    assert httpx.get(source["url"], trust_env=False).text == "abc123"
    timestamp = int(time.time()) - 117

    assert post_json(source["url"], build_meraki_report(source["secret"], timestamp)).is_success

    assert not find_leaks(dump_site_keys(server, site_id), map(make_address, range(4)))
    positions = wait_until(lambda: server.list_items(f"/sites/{site_id}/positions"))
    most_accurate = min(positions, key=lambda position: position["accuracy"])
    assert most_accurate["time"] == timestamp
    assert (most_accurate["x"], most_accurate["y"]) == pytest.approx((15, 4), abs=2.5)
    health = server.list_items(f"/sites/{site_id}/sniffers")
    assert [status["readings"] for status in health] == [2, 1, 1, 1, 1, 1]
    assert health[0]["skipped"] == {"impossible_rssi": 1}


def test_each_source_has_its_own_secret_and_errors_contain_no_address(server, site_id):
    meraki_source = add_source(server, site_id, "meraki", validator="v")
    instructions = server.run_command("source", "add", "find3", "--site", site_id).stdout
    find3_url = f"{instructions.partition('-server ')[2].split()[0]}/passive"
    report = build_meraki_report(meraki_source["secret"], time.time())

    responses = [
        post_json(meraki_source["url"], report | {"secret": find3_url.split("/")[-2]}),
        post_json(
            find3_url.replace(find3_url.split("/")[-2], meraki_source["secret"]),
            build_find3_scan("s0", {PHONE_ADDRESS: -50}),
        ),
        post_json(meraki_source["url"], report | {"version": "2.1"}),
        post_json(meraki_source["url"], report | {"data": {"observations": {PHONE_ADDRESS: 1}}}),
        post_json(find3_url, build_find3_scan(None, {PHONE_ADDRESS: -50})),
        post_json(find3_url, [PHONE_ADDRESS]),
        post_json(meraki_source["url"], report | {"type": "BLE"}),
    ]
    server.api.delete(f"/sites/{site_id}/sources/find3")
    responses.append(post_json(find3_url, build_find3_scan("s0", {PHONE_ADDRESS: -50})))

    assert [response.status_code for response in responses] == [
        403,
        403,
        422,
        422,
        422,
        422,
        200,
        403,
    ]
    assert not find_leaks(b"".join(response.content for response in responses), [make_address(1)])
    assert not server.backend.redis.keys(format_stream_key(site_id, "*"))
    assert server.list_items(f"/sites/{site_id}/sources") == [
        {"name": "old gear", "kind": "meraki", "delay_s": 5}
    ]
