import io
import json
import time

import polars as pl
import pytest

from probetrack.stream.batches import pack_records
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, format_stream_key, pack_batch
from tests.support.position_tables import read_positions, to_sorted_rows
from tests.support.rooms import (
    ROOM,
    compute_room_rssi_dbm,
    make_room_burst,
    make_room_walks,
    write_readings,
)
from tests.support.servers import WAIT_TIMEOUT_S, run_probetrack, wait_until
from tests.support.shared_data import score_positions


def test_a_replay_stores_and_serves_what_track_writes(server, shared, site_id, tmp_path):
    office, model, output_path = (
        shared / "recordings/office",
        tmp_path / "model",
        tmp_path / "out.csv",
    )
    site, readings = office / "site.toml", office / "steady.csv"
    run_probetrack("calibrate", site, "--survey", office / "survey.csv", "--out", model)
    run_probetrack("track", site, readings, "--model", model, "--out", output_path)
    written = read_positions(output_path).drop_nulls("visit")
    server.run_command("site", "import", site, "--id", site_id, "--model", model)

    with server.open_websocket(site_id) as socket:
        assert json.loads(socket.recv()) == {"type": "snapshot", "positions": [], "gone": []}
        server.run_command("replay", readings, "--site", site_id)
        pushed, ended_visits = [], set()
        while ended_visits != set(written["visit"]):
            message = json.loads(socket.recv(WAIT_TIMEOUT_S))
            pushed += message["positions"] if message["type"] == "update" else []
            ended_visits.update(message["gone"])

    exported = server.api.get(f"/sites/{site_id}/positions?format=csv").content
    assert to_sorted_rows(read_positions(io.BytesIO(exported))) == to_sorted_rows(written)
    assert to_sorted_rows(pl.DataFrame(pushed)) == to_sorted_rows(written)
    device_track = to_sorted_rows(written.filter(device="straight_05"))
    assert server.list_items(f"/sites/{site_id}/devices/straight_05/track") == device_track
    assert server.api.get(f"/sites/{site_id}/devices/straight_05").json() == device_track[-1]
    assert (
        server.api.get(f"/sites/{site_id}/devices/{device_track[-1]['visit']}").json()
        == device_track[-1]
    )
    result = score_positions(output_path, office / "steady.truth.csv")
    assert result["mean_m"] <= 1.7
    assert result["located"] >= 0.99
    assert (written["method"] == "ukf").mean() >= 0.8

    assert "nothing new" in server.run_command("replay", readings, "--site", site_id).stderr
    assert server.api.get(f"/sites/{site_id}/positions?format=csv").content == exported


def test_concatenated_pages_equal_the_whole_range(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    readings = make_room_walks(1, device_count=9, duration_s=20)
    readings["time"] = readings["time"].round()  # So that pages end among rows with one time.
    server.run_command("replay", write_readings(tmp_path / "in.csv", readings), "--site", site_id)
    all_rows = server.list_items(f"/sites/{site_id}/positions")
    start, end = all_rows[10]["time"], all_rows[-10]["time"]

    paged, query = [], {"from": start, "to": end, "limit": 3}
    while True:
        page = server.api.get(f"/sites/{site_id}/positions", params=query).json()
        paged += page["items"]
        if page["next"] is None:
            break
        query["cursor"] = page["next"]

    assert paged == [row for row in all_rows if start <= row["time"] < end]


def test_replay_hashes_addresses_in_any_notation(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    addresses = {1: "AA:BB:CC:00:11:22", 2: "aabb.cc00.1122", 3: "aa-bb-cc-00-11-23"}
    path = write_readings(
        tmp_path / "in.csv", make_room_walks(2, device_count=3, duration_s=5), addresses.get
    )

    assert "Hashed" in server.run_command("replay", path, "--site", site_id).stderr

    devices = {row["device"] for row in server.list_items(f"/sites/{site_id}/positions")}
    assert len(devices) == 2
    assert not any("aabbcc" in device or len(device) != 16 for device in devices)


@pytest.mark.parametrize("age_s", [0, 86_400 * 400])
def test_any_redis_client_can_be_a_sniffer(server, site_id, age_s):
    server.add_site(site_id, ROOM)
    timestamp = round(time.time() - age_s, 3)
    with server.backend.redis.pipeline() as pipe:
        for name, rssi in zip(ROOM.sniffer_ids, compute_room_rssi_dbm(5, 10), strict=True):
            pipe.xadd(
                format_stream_key(site_id, name),
                {"time": timestamp, "device": "cart 7", "rssi": str(rssi)},
            )
        pipe.execute()

    [position] = wait_until(lambda: server.list_items(f"/sites/{site_id}/devices"))

    assert (position["device"], position["time"]) == ("cart 7", timestamp)
    assert (position["x"], position["y"]) == pytest.approx((5, 10), abs=2.5)


def test_bad_input_is_counted_and_affects_no_other_device(server, site_id):
    server.add_site(site_id, ROOM)
    now = time.time()
    valid, invalid_rssi, invalid_time = (
        make_room_burst(now - 1, 1, 5, 10),
        make_room_burst(now - 1, 2, 9, 9),
        make_room_burst(now + 1e6, 3, 9, 9),
    )
    invalid_rssi["rssi"] = 7
    with server.backend.redis.pipeline() as pipe:
        pipe.xadd(format_stream_key(site_id, "s0"), {BATCH_FIELD: b"PTB\x01 cut short"})
        pipe.xadd(format_stream_key(site_id, "s0"), {"time": "noon", "device": "a", "rssi": -50})
        pipe.xadd(
            format_stream_key(site_id, "unplanned"), {"time": now, "device": "a", "rssi": -50}
        )
        for i, name in enumerate(ROOM.sniffer_ids):
            records = b"".join(
                pack_records(part[i : i + 1]) for part in (valid, invalid_rssi, invalid_time)
            )
            batch = pack_batch(Batch(9, 1, now, records, {"note": "\0", "rate": float("nan")}))
            for _ in range(2):
                pipe.xadd(format_stream_key(site_id, name), {BATCH_FIELD: batch})
        pipe.execute()

    def get_sniffer_health():
        sniffers = {s["id"]: s for s in server.list_items(f"/sites/{site_id}/sniffers")}
        return "unplanned" in sniffers and sniffers

    [position] = wait_until(lambda: server.list_items(f"/sites/{site_id}/positions"))
    sniffers = wait_until(get_sniffer_health)
    assert position["device"] == f"{1:016x}"
    assert sniffers["s0"]["readings"] == 1
    assert sniffers["s0"]["skipped"] == {
        "damaged_batch": 2,
        "resent_batch": 1,
        "impossible_rssi": 1,
        "impossible_time": 1,
    }
    assert sniffers["unplanned"]["state"] == "unknown"
    assert sniffers["unplanned"]["skipped"] == {"unknown_sniffer": 1}
