"""`probetrack count` on the shared captures."""

import polars as pl

from tests.support.servers import run_probetrack


def score_count_command(directory, output_path, *options):
    """Return the error and the interval's coverage on the days of truth.csv."""
    run_probetrack("count", *sorted(directory.glob("*.pcap.gz")), *options, "--out", output_path)
    counts = pl.read_csv(output_path).cast({"time": pl.Int64})
    assert counts.columns == ["time", "people", "low", "high"]
    truth = pl.read_csv(directory / "truth.csv")
    assert len(counts) < len(truth) + 115  # The days between the captures have no rows.
    joined = truth.join(counts, "time", how="left", suffix="_estimated")
    assert joined["people_estimated"].null_count() == 0
    error = (joined["people_estimated"] - joined["people"]).abs().sum() / joined["people"].sum()
    return error, joined["people"].is_between(joined["low"], joined["high"]).mean()


def test_count_is_accurate_on_held_out_days_of_every_period(shared, tmp_path):
    errors, output_path = [], tmp_path / "counts.csv"
    for directory in shared / "counts", shared / "counts-2022", shared / "counts-2023":
        options = "--headcounts", directory / "headcounts.csv"
        error, coverage = score_count_command(directory, output_path, *options)
        unfitted_error, unfitted_coverage = score_count_command(directory, output_path)
        assert error <= unfitted_error
        assert 0.8 <= coverage <= 0.97
        assert unfitted_coverage >= 0.8
        errors.append(error)
    assert errors[0] <= 0.25
    assert sum(errors) / len(errors) <= 0.18


def test_count_rejects_head_counts_outside_the_captures(shared, tmp_path):
    (head_counts_path := tmp_path / "given.csv").write_text("time,people\n1608005600,2\n")
    capture, output_path = shared / "counts/2024-02-15.pcap.gz", tmp_path / "out.csv"
    result = run_probetrack(
        "count", capture, "--headcounts", head_counts_path, "--out", output_path, check=False
    )
    assert result.returncode != 0
    assert "no head count falls within the captures" in result.stderr
    assert not output_path.exists()
