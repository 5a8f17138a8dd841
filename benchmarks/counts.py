"""`probetrack count` on real captures with true head counts."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import report
from tests.support.captures import read_captures
from tests.support.servers import run_probetrack
from tests.support.shared_data import SHARED_DIRECTORY

DIRECTORY_BY_PERIOD = {
    "2022": SHARED_DIRECTORY / "counts-2022",
    "2023": SHARED_DIRECTORY / "counts-2023",
    "2024": SHARED_DIRECTORY / "counts",
}


def run_count_command(captures: list[Path], head_counts: pl.DataFrame | None) -> pl.DataFrame:
    with tempfile.TemporaryDirectory() as directory:
        head_counts_path, output_path = Path(directory, "given.csv"), Path(directory, "out.csv")
        options = []
        if head_counts is not None:
            head_counts.write_csv(head_counts_path)
            options = ["--headcounts", head_counts_path]
        run_probetrack("count", *captures, *options, "--out", output_path)
        return pl.read_csv(output_path).cast({"time": pl.Int64})


def join_with_truth(truth: pl.DataFrame, counts: pl.DataFrame) -> pl.DataFrame:
    """Join `counts` to `truth`. A missing window scores as zero, with the truth not covered."""
    paired = truth.rename({"people": "truth"}).join(counts, "time", how="left")
    return paired.with_columns(
        error=(pl.col("people").fill_null(0) - pl.col("truth")).abs(),
        covered=pl.col("truth").is_between("low", "high").fill_null(value=False),
    )


def compute_error(paired: pl.DataFrame) -> float:
    return paired["error"].sum() / paired["truth"].sum()


def compute_baseline_error(
    captures: list[Path], head_counts: pl.DataFrame, truth: pl.DataFrame
) -> float:
    """Return the error of linear regression on the number of distinct addresses."""
    readings = read_captures(captures).readings
    observations = pl.DataFrame(
        {"time": readings["time"] // 300 * 300, "device": readings["device"]}
    )
    addresses = observations.cast({"time": pl.Int64}).group_by("time").n_unique()
    training, held_out = (
        table.join(addresses, "time", how="left").fill_null(0) for table in (head_counts, truth)
    )
    predicted = np.polyval(
        np.polyfit(training["device"], training["people"], 1), held_out["device"].to_numpy()
    ).clip(0)
    return np.abs(predicted - held_out["people"].to_numpy()).sum() / held_out["people"].sum()


def main() -> None:
    period_rows, day_rows, errors = [], [], []
    for period, directory in DIRECTORY_BY_PERIOD.items():
        captures = sorted(directory.glob("*.pcap.gz"))
        head_counts, truth = (
            pl.read_csv(directory / name) for name in ("headcounts.csv", "truth.csv")
        )
        days = head_counts.with_columns(day=pl.col("time") // 86_400)
        first, second = days.partition_by("day", include_key=False)
        cross_validated = pl.concat(
            join_with_truth(held_out, run_count_command(captures, training))
            for held_out, training in ((first, second), (second, first))
        )
        fitted, unfitted = (
            join_with_truth(truth, run_count_command(captures, given))
            for given in (head_counts, None)
        )
        errors.append(
            [
                *map(compute_error, (fitted, unfitted, cross_validated)),
                compute_baseline_error(captures, head_counts, truth),
            ]
        )
        occupied = fitted.filter(pl.col("truth") > 0)
        period_rows.append(
            [
                period,
                *(f"{error:.2f}" for error in errors[-1]),
                *(f"{table['covered'].mean():.0%}" for table in (fitted, occupied, unfitted)),
                f"{(occupied['high'] - occupied['low']).mean():.1f}",
            ]
        )
        date = pl.from_epoch("time").dt.date()
        for day in occupied.select(date.unique().sort()).to_series():
            day_errors = (compute_error(table.filter(date == day)) for table in (fitted, unfitted))
            day_rows.append([day, *(f"{error:.2f}" for error in day_errors)])
    period_rows.append(["Mean", *(f"{error:.2f}" for error in np.mean(errors, axis=0)), *[""] * 4])
    header = [
        "Period",
        "Error",
        "No head counts",
        "Cross-validated",
        "Regression on addresses",
        "Coverage",
        "When occupied",
        "With no head counts",
        "Interval width, people",
    ]
    report.publish_section(
        "counts",
        "People counts from real captures",
        "One ESP32 sniffer in a teaching lab of up to 18 people, counted by the authors of"
        " tomas-fryza/probe-request-project (Brno University of Technology, MIT licence). Each"
        " period has two days of head counts, and is scored on three or four other days, which in"
        " 2023 are seven to ten months later. Error is the sum of absolute errors divided by the"
        " sum of true counts, in five-minute windows. Cross-validated: fitted to one day of head"
        " counts and scored on the other. Coverage is the fraction of windows whose 90% interval"
        " contains the true count.",
        report.format_table(header, period_rows),
        "The defaults of `count` were chosen on these periods, including the scored days, so expect"
        " larger errors elsewhere. Most of the lab's stable addresses are computers that run only"
        " during classes. Head counts can increase the error on a day with fewer devices per person"
        " than the counted days had.",
        report.format_table(["Scored day", "Error", "No head counts"], day_rows),
    )


if __name__ == "__main__":
    main()
