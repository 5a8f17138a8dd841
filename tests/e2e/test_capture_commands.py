"""The `read`, `track` and `replay` commands on capture files."""

import csv

from tests.support.agent_processes import run_sniffer_command
from tests.support.frame_builders import build_pcap, build_probe, find_leaks, make_address
from tests.support.rooms import ROOM, START_TIME_S, compute_room_rssi_dbm
from tests.support.sample_captures import CAPTURE_FILES, SAMPLE_FRAMES


def test_read_prints_readings_that_match_only_under_one_key(tmp_path):
    path, key_file = tmp_path / "door.pcap.gz", tmp_path / "key"
    path.write_bytes(CAPTURE_FILES["gzip"])
    key_file.write_text("secret")

    output = run_sniffer_command("read", path, "--key-file", key_file).stdout
    piped_result = run_sniffer_command(
        "read", "-", "--key-file", key_file, "--sniffer", "door", input=CAPTURE_FILES["pcapng"]
    )
    invalid_result = run_sniffer_command("read", key_file, check=False)

    rows = list(csv.DictReader(output.splitlines()))
    assert [(float(row["time"]), row["sniffer"], int(row["rssi"])) for row in rows] == [
        (timestamp, "door", -40 - index) for index, (timestamp, _) in enumerate(SAMPLE_FRAMES)
    ]
    assert len({row["device"] for row in rows}) == 3
    assert not find_leaks(output.encode(), map(make_address, range(3)))
    assert piped_result.stdout == output
    assert rows[0]["device"] not in run_sniffer_command("read", path).stdout
    assert (invalid_result.returncode, invalid_result.stdout) == (1, "")


def test_replay_of_captures_stores_once_what_track_writes(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    paths = [tmp_path / f"{name}.pcap" for name in ROOM.sniffer_ids]
    for path, rssi in zip(paths, compute_room_rssi_dbm(5, 10), strict=True):
        path.write_bytes(
            build_pcap(
                [(START_TIME_S + i, build_probe(make_address(1), round(rssi))) for i in range(5)]
            )
        )
    server.run_command("site", "export", site_id, "--out", tmp_path / "site.toml")
    server.run_command("track", tmp_path / "site.toml", *paths, "--out", tmp_path / "out.csv")

    server.run_command("replay", *paths, "--site", site_id)

    assert "nothing new" in server.run_command("replay", *paths, "--site", site_id).stderr
    stored = server.api.get(f"/sites/{site_id}/positions?format=csv").text
    assert stored == (tmp_path / "out.csv").read_text()
    assert len(stored.splitlines()) == 1 + 5
