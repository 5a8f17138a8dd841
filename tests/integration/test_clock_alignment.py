"""Commands on files whose sniffers' clocks are wrong."""

import re

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from probetrack.cli.main import app
from probetrack.common.errors import InputError
from probetrack.files.recordings import read_recording
from probetrack.files.site_file import read_site, write_site
from probetrack.files.survey_file import read_survey
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.clocks.restarts import TIMER_PERIOD_S
from tests.support.clock_accuracy import measure_errors_m
from tests.support.clocks import make_traffic, skew_clocks
from tests.support.frame_builders import (
    build_bare_probe,
    build_pcap,
    build_radiotap_header,
    make_address,
)
from tests.support.rooms import ROOM, START_TIME_S, write_readings
from tests.support.shared_data import SHARED_DIRECTORY

RECORDINGS = SHARED_DIRECTORY / "recordings"
READINGS = make_traffic(np.random.default_rng(1), sniffer_count=6, burst_count=100, device_count=5)
requires_recordings = pytest.mark.usefixtures("shared")


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_captures(directory, readings):
    directory.mkdir(exist_ok=True)
    for sniffer in np.unique(readings["sniffer"]):
        frames = [
            (
                time,
                build_radiotap_header(int(rssi), frequency or 2412)
                + build_bare_probe(make_address(device), sequence),
            )
            for time, device, _, rssi, frequency, sequence, *_ in readings[
                readings["sniffer"] == sniffer
            ].tolist()
        ]
        (directory / f"s{sniffer}.pcap").write_bytes(build_pcap(frames))
    return sorted(directory.glob("*.pcap"))


@pytest.mark.parametrize("file_format", ["csv", "pcap"])
def test_track_corrects_and_reports_wrong_clocks(tmp_path, file_format):
    write_site(site_path := tmp_path / "site.toml", ROOM)
    skewed = skew_clocks(READINGS, [0.6, 0, -3_600, 0, 200 - START_TIME_S, 0])
    tables, messages = [], []
    for name, readings in ("true", READINGS), ("skewed", skewed):
        paths = (
            [write_readings(tmp_path / f"{name}.csv", readings)]
            if file_format == "csv"
            else write_captures(tmp_path / name, readings)
        )
        messages.append(run_command("track", site_path, *paths, "--out", tmp_path / "out").stderr)
        tables.append(pl.read_csv(tmp_path / "out").select("time", "x", "y").to_numpy())

    np.testing.assert_allclose(tables[1], tables[0], rtol=0, atol=0.02)
    assert [message.count("The clock of") for message in messages] == [0, 3]
    [offset_text] = re.findall(r"'s0' starts (\S+) s ahead of that of 's1'", messages[1])
    assert float(offset_text) == pytest.approx(0.6, abs=0.005)


def test_a_survey_is_aligned(tmp_path):
    path = write_readings(tmp_path / "survey.csv", skew_clocks(READINGS, [0, 0, 5, 0, -9, 0]))
    pl.read_csv(path).with_columns(x=1, y=1, floor=0).write_csv(path)

    times = read_survey(path, ROOM).readings["time"]

    np.testing.assert_allclose(times, READINGS["time"], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("period_s", "file_count", "message"),
    [(TIMER_PERIOD_S, 1, "wrapped 2 times"), (3_000, 1, "restarted 3"), (3_000, 4, "restarted 3")],
)
def test_count_is_unaffected_by_wraps_and_reboots(tmp_path, period_s, file_count, message):
    readings = make_traffic(
        np.random.default_rng(2), sniffer_count=1, burst_count=1_200, duration_s=12_000
    )
    run_command("count", *write_captures(tmp_path, readings), "--out", tmp_path / "expected.csv")
    elapsed_s = readings["time"] - START_TIME_S
    readings["time"], readings["sniffer"] = elapsed_s % period_s, elapsed_s * file_count // 12_000

    result = run_command(
        "count", *write_captures(tmp_path, readings), "--out", tmp_path / "out.csv"
    )

    expected, actual = (pl.read_csv(tmp_path / name) for name in ("expected.csv", "out.csv"))
    assert actual["people"].mean() == pytest.approx(expected["people"].mean(), rel=0.05)
    assert message in result.stderr


def test_inspect_summarises_each_sniffer(tmp_path):
    paths = write_captures(tmp_path, READINGS)

    lines = run_command("inspect", *paths, "--timezone", "Europe/Paris").stdout.splitlines()

    own = READINGS[READINGS["sniffer"] == 1]
    name, count, date, _, _, _, clock, channel, rssi, _, shared = lines[2].split()
    assert (name, count, date, clock, channel) == ("s1", str(len(own)), "2023-11-14", "agrees", "1")
    assert int(rssi.split("/")[1]) == pytest.approx(np.median(own["rssi"]), abs=1)
    assert (shared, lines[-1]) == ("100%", "No problems found.")


def test_inspect_names_each_fault(tmp_path):
    readings = skew_clocks(READINGS, [0, 0, 0, 0, 0, 2.5])
    sniffers = readings["sniffer"]
    readings["rssi"][sniffers == 0] = -60
    readings["rssi"][sniffers == 1] = 0
    readings["frequency"][sniffers == 2] = 2437
    readings["device"][sniffers == 3] += 1_000
    readings = readings[(sniffers != 4) | (readings["time"] < START_TIME_S + 500)]

    output = run_command("inspect", *write_captures(tmp_path, readings)).stdout

    expected_problems = [
        "'s0' reports -60 dBm in 100%",
        "'s1' has no usable RSSI in 100%",
        "'s2' is on 2437 MHz, and others on 2412 MHz",
        "'s3' shares 0 of its",
        "'s4' covers 4",
    ]
    problems = [line for line in output.splitlines() if line.startswith("Sniffer '")]
    assert all(text in line for text, line in zip(expected_problems, problems, strict=True))
    assert "+2.500 s" in output


def test_inspect_rejects_a_file_with_no_readings(tmp_path):
    (path := tmp_path / "empty.csv").write_text("time,sniffer,device,rssi\n")

    with pytest.raises(InputError, match="no readings"):
        run_command("inspect", path)


@requires_recordings
@pytest.mark.parametrize(
    "case",
    ["mall/walks", "mall/single", "office/steady", "corridors-sparse/survey", "corridors/survey"],
)
def test_public_recordings_are_not_changed(case):
    path = RECORDINGS / f"{case}.csv"

    recording = read_recording([path], read_site(path.with_name("site.toml")))

    assert recording.readings["time"].tolist() == pl.read_csv(path)["time"].to_list()
    assert recording.warnings == []


@requires_recordings
def test_wrong_clocks_do_not_change_the_error_on_a_public_recording():
    context = build_tracking_context(read_site(RECORDINGS / "office/site.toml"))

    recorded_m, unaligned_m, aligned_m = measure_errors_m(context, "office/phones", seed_count=4)

    assert aligned_m == pytest.approx([recorded_m] * 4, abs=0.05)
    assert min(unaligned_m) > recorded_m + 0.5
