import time

import numpy as np
import pytest

from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import allocate_readings
from probetrack.site.plan import Zone
from probetrack.site.privacy import Privacy
from probetrack.store.positions import positions
from probetrack.store.runs import LIVE, load_checkpoint_and_journal
from probetrack.store.sites import load_site
from probetrack.worker.loop import SYNC_INTERVAL_S
from tests.support.batch_feeder import BatchFeeder
from tests.support.frame_builders import build_pcap, build_probe, make_address
from tests.support.privacy import (
    ADDRESS,
    list_devices,
    make_stationary_readings,
    wait_for_watermark,
)
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings
from tests.support.servers import wait_until


def test_an_enrolled_device_has_its_name_until_it_is_excluded(server, site_id):
    server.add_site(site_id, ROOM)
    server.run_command("enrol", ADDRESS.upper().replace(":", "-"), "Trolley 4", "--site", site_id)
    feeder, start = BatchFeeder(server.backend, site_id, ROOM), time.time() - 60
    trolley = feeder.compute_pseudonym(ADDRESS)
    for until in (start - 2, start - 1):  # The worker loads the enrolment at its next poll.
        feeder.send_readings(allocate_readings(0), until)
        wait_for_watermark(server, site_id, until)
        time.sleep(SYNC_INTERVAL_S)
    feeder.send_readings(
        np.concatenate(
            [
                make_stationary_readings(start, trolley, 5, 5),
                make_stationary_readings(start, 7, 15, 5),
            ]
        ),
        start + 10,
    )
    wait_for_watermark(server, site_id, start + 10)
    assert list_devices(server, site_id) == {"Trolley 4", f"{7:016x}"}
    evidence = server.api.get(f"/sites/{site_id}/devices/Trolley 4/readings").json()
    assert [measurement["sniffer"] for measurement in evidence["heard"]] == ROOM.sniffer_ids

    server.run_command("exclude", ADDRESS, "--site", site_id)

    assert list_devices(server, site_id) == {f"{7:016x}"}
    wait_until(lambda: list_devices(server, site_id, "devices") == {f"{7:016x}"})
    feeder.send_readings(make_stationary_readings(start + 20, trolley, 5, 5), start + 30)
    wait_for_watermark(server, site_id, start + 30)
    assert list_devices(server, site_id) == {f"{7:016x}"}
    with server.backend.database.connect() as connection:
        key = load_site(connection, site_id).key
        checkpoint, _ = load_checkpoint_and_journal(connection, key, LIVE)
    assert np.int64(7).tobytes() in checkpoint
    assert np.int64(encode_device_name("Trolley 4")).tobytes() not in checkpoint


def test_a_replay_names_and_excludes_addresses_too(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    names = {1: ADDRESS, 2: "00:00:5e:00:53:02", 3: "other"}
    server.api.post(f"/sites/{site_id}/enrolled", json={"address": names[1], "name": "Guard"})
    server.api.post(f"/sites/{site_id}/enrolled", json={"address": names[2], "excluded": True})

    path = write_readings(
        tmp_path / "in.csv", make_room_walks(3, device_count=3, duration_s=5), names.get
    )
    server.run_command("replay", path, "--site", site_id)

    assert list_devices(server, site_id) == {"Guard", "other"}


def test_a_replay_of_captures_names_and_excludes_addresses(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    enrolled, excluded, other = map(make_address, (1, 2, 3))
    path = f"/sites/{site_id}/enrolled"
    server.api.post(path, json={"address": enrolled.hex(":"), "name": "Guard"})
    server.api.post(path, json={"address": excluded.hex(":"), "excluded": True})
    capture_paths = [tmp_path / f"{sniffer_id}.pcap" for sniffer_id in ROOM.sniffer_ids]
    for capture_path in capture_paths:
        frames = [
            (START_TIME_S + 10 * index, build_probe(sender, -60))
            for index, sender in enumerate((enrolled, excluded, other))
        ]
        capture_path.write_bytes(build_pcap(frames))

    server.run_command("replay", *capture_paths, "--site", site_id)

    positions = server.list_items(f"/sites/{site_id}/positions")
    assert [row["time"] - START_TIME_S for row in positions] == [0, 20]
    assert positions[0]["device"] == "Guard"


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"address": "00:00:5e:00:53", "name": "a"}, "not a MAC address"),
        ({"address": ADDRESS}, "either a name or excluded"),
        ({"address": ADDRESS, "name": ADDRESS}, "must not look like an address"),
    ],
)
def test_an_invalid_enrolment_is_rejected_with_its_cause(server, site_id, body, expected_message):
    server.add_site(site_id, ROOM)

    response = server.api.post(f"/sites/{site_id}/enrolled", json=body)

    assert response.status_code == 422
    assert expected_message in response.json()["detail"]


def test_nothing_is_kept_or_shown_inside_a_private_zone(server, site_id):
    clinic = Zone(id="clinic", floor="0", polygon=[(0, 0), (8, 0), (8, 15), (0, 15)], private=True)
    site = ROOM.model_copy(update={"zones": [clinic]})
    server.add_site(site_id, site)
    feeder, start = BatchFeeder(server.backend, site_id, site), time.time() - 500
    leaving_readings = [
        make_stationary_readings(start, 1, 3, 7),
        make_stationary_readings(start + 100, 1, 17, 3),
    ]
    entering_readings = [
        make_stationary_readings(start, 2, 17, 3),
        make_stationary_readings(start + 100, 2, 3, 7),
    ]

    feeder.send_readings(np.concatenate([*leaving_readings, *entering_readings]), start + 110)
    wait_for_watermark(server, site_id, start + 110)

    for refined in (False, True):
        rows = server.list_items(f"/sites/{site_id}/positions", refined=refined)
        assert len(rows) >= 8
        assert min(row["x"] for row in rows) > 8
    wait_until(lambda: list_devices(server, site_id, "devices") == {f"{1:016x}"})
    floor_devices = server.list_items(f"/sites/{site_id}/devices", floor="0")
    assert (len(floor_devices), server.list_items(f"/sites/{site_id}/devices", zone="clinic")) == (
        1,
        [],
    )
    assert server.api.get(f"/sites/{site_id}/devices/{1:016x}").json()["time"] == start + 104
    assert (
        "No position is kept in: clinic" in server.run_command("notice", "--site", site_id).stdout
    )


def test_a_count_only_site_stores_and_serves_no_track(server, site_id):
    site = ROOM.model_copy(update={"privacy": Privacy(profile="count-only")})
    server.add_site(site_id, site)
    start = time.time() - 60

    BatchFeeder(server.backend, site_id, site).send_readings(
        make_stationary_readings(start, 1, 5, 5), start + 10
    )
    wait_for_watermark(server, site_id, start + 10)

    assert server.api.get(f"/sites/{site_id}/status").json()["positions"] == 5
    with server.backend.database.connect() as connection:
        key = load_site(connection, site_id).key
        assert not connection.execute(positions.select().filter_by(site=key)).all()
    for route in ("devices", "positions", f"devices/{1:016x}", f"devices/{1:016x}/track"):
        assert server.api.get(f"/sites/{site_id}/{route}").status_code == 403


def test_reading_a_device_is_audited(server, site_id):
    server.add_site(site_id, ROOM)
    headers = {"Authorization": f"Bearer {server.create_token('operator', site_id)}"}

    for route in ("devices/a/track", "devices/a/track", f"devices/{ADDRESS}", "sniffers"):
        server.api.get(f"/sites/{site_id}/{route}", headers=headers)

    entries = server.list_items(f"/sites/{site_id}/audit")
    assert [(e["who"], e["action"], e["subject"]) for e in entries] == [
        ("operator", "device", "(an address)"),
        ("operator", "track", "a"),
    ]
