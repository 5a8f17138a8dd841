"""`track`, `count` and `evaluate` on files as users have them."""

import numpy as np
import polars as pl
import pytest

from probetrack.cli.commands.count import count_people
from probetrack.cli.commands.evaluate import evaluate_methods
from probetrack.cli.commands.track import track_recording
from probetrack.common.errors import InputError
from probetrack.files.site_file import write_site
from tests.support.agent_processes import run_sniffer_command
from tests.support.frame_builders import (
    build_multi_interface_pcapng,
    build_pcap,
    build_probe,
    make_address,
)
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings

READINGS = make_room_walks(3, duration_s=30)


@pytest.fixture
def site_path(tmp_path):
    write_site(path := tmp_path / "site.toml", ROOM)
    return path


def build_frames(sniffer_index):
    rows = READINGS[READINGS["sniffer"] == sniffer_index][["time", "device", "rssi"]].tolist()
    return [(time, build_probe(make_address(device), int(rssi))) for time, device, rssi in rows]


@pytest.fixture
def capture_paths(tmp_path):
    paths = [tmp_path / f"{name}.pcap" for name in ROOM.sniffer_ids]
    for index, path in enumerate(paths):
        path.write_bytes(build_pcap(build_frames(index)))
    return paths


def format_address(device):
    return make_address(int(device)).hex("-").upper()


@pytest.mark.parametrize("rssi_dbm", [-1, -35])
def test_a_stuck_sniffer_gives_the_positions_of_a_silent_one(site_path, tmp_path, rssi_dbm):
    readings, outputs = READINGS.copy(), []
    readings["rssi"][readings["sniffer"] == 2] = rssi_dbm
    for rows in (readings, readings[readings["sniffer"] != 2]):
        track_recording(
            site_path, [write_readings(tmp_path / "in.csv", rows)], tmp_path / "out.csv"
        )
        outputs.append((tmp_path / "out.csv").read_text())

    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(("field", "value"), [("rssi", -256), ("time", 5e9)])
def test_track_with_no_usable_reading_fails_and_writes_nothing(site_path, tmp_path, field, value):
    readings = READINGS.copy()
    readings[field] = value

    with pytest.raises(InputError, match="no usable readings"):
        track_recording(
            site_path, [write_readings(tmp_path / "in.csv", readings)], tmp_path / "out.csv"
        )
    assert not (tmp_path / "out.csv").exists()


def test_track_reports_captures_converted_with_different_keys(
    site_path, capture_paths, tmp_path, capsys
):
    merged_path = tmp_path / "all.pcapng"
    merged_path.write_bytes(
        build_multi_interface_pcapng([(f"s{index}", build_frames(index)) for index in (4, 5)])
    )
    arguments = [*capture_paths[:4], merged_path]
    for name, captures in (("a", arguments[:3]), ("b", arguments[3:]), ("both", arguments)):
        (tmp_path / f"{name}.csv").write_text(run_sniffer_command("read", *captures).stdout)

    track_recording(site_path, [tmp_path / "both.csv"], tmp_path / "out.csv")
    assert "share no device" not in capsys.readouterr().err
    assert (
        pl.read_csv(tmp_path / "both.csv")["sniffer"].unique().sort().to_list() == ROOM.sniffer_ids
    )
    track_recording(site_path, [tmp_path / "a.csv", tmp_path / "b.csv"], tmp_path / "out.csv")
    assert "share no device: 's0' and 's3'" in capsys.readouterr().err


def test_evaluate_matches_a_truth_of_addresses_to_captures(
    site_path, capture_paths, tmp_path, capsys
):
    rows = [f"{START_TIME_S + time},{format_address(2)},9,7\n" for time in np.arange(0, 30, 0.5)]
    (truth_path := tmp_path / "truth.csv").write_text("time,mac,x,y\n" + "".join(rows))
    errors = []
    for paths in (capture_paths, [write_readings(tmp_path / "in.csv", READINGS, format_address)]):
        evaluate_methods(site_path, paths, truth_path, methods=["circles"])
        errors.append(capsys.readouterr().out.splitlines()[-1].split()[:4])

    assert errors[0] == errors[1]


def test_count_reads_one_sniffer_of_a_readings_file(capture_paths, tmp_path):
    (path := tmp_path / "in.csv").write_text(run_sniffer_command("read", *capture_paths).stdout)
    count_people([capture_paths[1]], expected_path := tmp_path / "expected.csv")

    count_people([path], output_path := tmp_path / "out.csv", sniffers=["s1"])

    assert output_path.read_text() == expected_path.read_text()
    with pytest.raises(InputError, match=r"several sniffers.*--sniffer"):
        count_people([path], output_path)
    with pytest.raises(InputError, match="'s9' is not one of"):
        count_people([path], output_path, sniffers=["s9"])
