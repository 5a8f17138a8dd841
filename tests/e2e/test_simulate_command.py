import polars as pl
import pytest

from probetrack.files.head_counts import read_head_counts
from probetrack.files.recordings import read_recording
from probetrack.files.site_file import read_site, write_site
from probetrack.simulate.venue import build_empty_room
from probetrack.site.plan import Sniffer
from tests.support.captures import read_captures
from tests.support.servers import run_probetrack


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    output_path = tmp_path_factory.mktemp("simulated")
    run_probetrack("simulate", "--out", output_path, "--people", 20, "--minutes", 10, "--tags", 0.2)
    return output_path


def test_the_files_calibrate_track_and_match_their_truth_row_for_row(output_directory, tmp_path):
    site = output_directory / "site.toml"
    model = tmp_path / "model"
    output_path = tmp_path / "positions.csv"

    run_probetrack("calibrate", site, "--survey", output_directory / "survey.csv", "--out", model)
    run_probetrack(
        "track", site, output_directory / "readings.csv", "--model", model, "--out", output_path
    )

    positions, truth = (
        pl.read_csv(path, schema_overrides={"device": pl.String, "time": pl.String})
        for path in (output_path, output_directory / "truth.csv")
    )
    joined = positions.join(truth, on=["time", "device"])
    assert len(joined) == len(positions) == len(truth)
    errors_m = (
        (joined["x"] - joined["x_right"]) ** 2 + (joined["y"] - joined["y_right"]) ** 2
    ).sqrt()
    assert errors_m.median() < 2.5 and (joined["floor"] == joined["floor_right"]).mean() > 0.9


def test_the_captures_contain_the_readings(output_directory):
    site = read_site(output_directory / "site.toml")

    captured, names, warnings = read_captures(sorted((output_directory / "captures").iterdir()))

    written = read_recording([output_directory / "readings.csv"], site).readings
    assert names == site.sniffer_ids and not warnings
    captured["time"] = captured["time"].round(6)
    columns = ["time", "sniffer", "rssi", "sequence", "randomized"]
    assert sorted(captured[columns].tolist()) == sorted(written[columns].tolist())


def test_the_head_counts_of_the_zones_add_up_to_the_site(output_directory):
    zone_ids = [zone.id for zone in read_site(output_directory / "site.toml").zones]

    site_counts = read_head_counts(output_directory / "headcounts.csv", "UTC", [])
    zones = read_head_counts(output_directory / "zone-headcounts.csv", "UTC", zone_ids)

    sums = zones.group_by("time").agg(pl.sum("people")).sort("time")["people"]
    assert len(site_counts) == 2 and sums.to_list() == pytest.approx(
        site_counts["people"].to_list(), abs=0.1
    )


def test_a_sniffer_id_cannot_escape_the_output_directory(tmp_path):
    sniffers = [Sniffer(id="../../up", x=1, y=1), Sniffer(id="unplaced")]
    write_site(tmp_path / "own.toml", build_empty_room().model_copy(update={"sniffers": sniffers}))

    run_probetrack(
        "simulate", "--site", tmp_path / "own.toml", "--people", 3, "--out", tmp_path / "o"
    )

    assert [path.parent for path in tmp_path.rglob("*.pcap")] == [tmp_path / "o" / "captures"]


def test_a_nonempty_output_directory_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "site.toml").write_text("mine")

    result = run_probetrack("simulate", "--out", tmp_path, check=False)

    assert result.returncode == 1 and "not an empty folder" in result.stderr
    assert (tmp_path / "site.toml").read_text() == "mine"
