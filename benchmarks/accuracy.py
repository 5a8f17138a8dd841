"""The default tracker's accuracy on the public recordings, through the CLI and public scorer."""

import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w

from benchmarks import report
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import PositionArray
from probetrack.evaluate.scores import TruthArray
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.track.pipeline import Pipeline
from probetrack.track.smoothing.forward_backward import refine_visits
from tests.support.servers import start_server
from tests.support.shared_data import SHARED_DIRECTORY, score_positions

RECORDINGS = SHARED_DIRECTORY / "recordings"
# The best of weighted centroid, nearest fingerprints, random forest and a textbook UKF, each with
# its best settings for the case, as given with the recordings.
BEST_BASELINE_M = {
    "office/steady": 1.85,
    "office/brisk": 3.04,
    "office/phones": 3.07,
    "office/still": 3.30,
    "office/single": 3.07,
    "mall/walks": 8.92,
    "mall/single": 10.14,
}
# By name: the stride at which sniffers are kept, and the minimum RSSI in dBm.
DEGRADATIONS = {
    "6 sniffers": (2, -128),
    "4 sniffers": (3, -128),
    "RSSI of at least -68 dBm": (1, -68),
}
Row = list[object]


def time_command(*arguments: object) -> float:
    """Run a command, and return the seconds that it took."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "probetrack", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def read_csv(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, schema_overrides={"device": pl.String, "floor": pl.String})


def track_and_score(
    directory: Path, case: str, output_path: Path, *options: object
) -> tuple[dict[str, float], float]:
    seconds = time_command(
        "track", directory / "site.toml", directory / f"{case}.csv", *options, "--out", output_path
    )
    return score_positions(output_path, RECORDINGS / directory.name / f"{case}.truth.csv"), seconds


def format_method_error(positions: Path, truth: Path, method: str) -> str:
    """Return the mean error over the truth rows whose matched position came from `method`."""
    estimates = read_csv(positions).select(pl.col("time") - 0.002, "device", "method").sort("time")
    rows = (
        read_csv(truth)
        .sort("time")
        .join_asof(estimates, on="time", by="device", check_sortedness=False)
    )
    rows = rows.filter(pl.col("method") == method)
    if len(rows) < 2:
        return ""
    rows.write_csv(subset_path := positions.with_name("part.csv"))
    return f"{score_positions(positions, subset_path)['mean_m']:.2f}"


def measure_surveyed_cases(temp_directory: Path) -> tuple[list[Row], list[Row], list[Row]]:
    """Return table rows of errors, of the UKF and fallback breakdown, and of run times."""
    errors: list[Row] = []
    method_rows: list[Row] = []
    times: list[Row] = []
    output_path = temp_directory / "positions.csv"
    for name, baseline_m in BEST_BASELINE_M.items():
        directory, case = (RECORDINGS / name).parent, (RECORDINGS / name).name
        model, truth = temp_directory / f"{directory.name}.json", directory / f"{case}.truth.csv"
        if not model.exists():
            survey = "--survey", directory / "survey.csv"
            seconds = time_command("calibrate", directory / "site.toml", *survey, "--out", model)
            times.append([f"`calibrate`, {directory.name}", f"{seconds:.1f}", ""])
            track_and_score(
                directory, case, output_path, "--model", model, "--refine"
            )  # compile the kernels
        live, live_s = track_and_score(directory, case, output_path, "--model", model)
        ukf_fraction = (read_csv(output_path)["method"] == "ukf").to_numpy().mean()
        method_errors = [
            format_method_error(output_path, truth, method) for method in ("ukf", "fingerprint")
        ]
        method_rows.append([name, f"{ukf_fraction:.0%}", *method_errors])
        refined, refined_s = track_and_score(
            directory, case, output_path, "--model", model, "--refine"
        )
        errors.append(
            [name, f"{baseline_m:.2f}", *format_scores(live, None if case == "single" else refined)]
        )
        times.append([f"`track`, {name}", f"{live_s:.1f}", f"{refined_s:.1f}"])
    return errors, method_rows, times


def measure_server_replay(temp_directory: Path) -> str:
    office, served, written = (
        RECORDINGS / "office",
        temp_directory / "served.csv",
        temp_directory / "written.csv",
    )
    model = "--model", temp_directory / "office.json"
    with start_server(temp_directory / "server") as server:
        server.run_command("site", "import", office / "site.toml", "--id", "office", *model)
        server.run_command("replay", office / "steady.csv", "--site", "office")
        served.write_bytes(server.api.get("/sites/office/positions?format=csv").content)
    track_and_score(office, "steady", written, *model)
    result, rows = score_positions(served, office / "steady.truth.csv"), read_csv(served)
    matching_count = len(rows.join(read_csv(written), on=rows.columns, how="semi"))
    return (
        "Replayed into a server and read back over REST, office/steady has a mean error of"
        f" {result['mean_m']:.2f} m with {result['located']:.0%} located. Of its {len(rows)} rows,"
        f" {(rows['method'] == 'ukf').to_numpy().mean():.0%} are from the UKF update, and"
        f" {matching_count} are identical to the output of `track`."
    )


def format_scores(live: dict[str, float], refined: dict[str, float] | None) -> Row:
    columns = ("mean_m", ".2f"), ("right_floor", ".1%"), ("within_accuracy", ".2f")
    return [
        format(s[key], format_spec) if s else ""
        for key, format_spec in columns
        for s in (live, refined)
    ]


def score_live_and_refined(
    directory: Path, case: str, temp_directory: Path, *options: object
) -> Row:
    output_path = temp_directory / "positions.csv"
    live = track_and_score(directory, case, output_path, *options)[0]
    return format_scores(
        live, track_and_score(directory, case, output_path, *options, "--refine")[0]
    )


def measure_unsurveyed_cases(temp_directory: Path) -> Iterator[Row]:
    office, model = RECORDINGS / "office", temp_directory / "learned.json"
    time_command(
        "calibrate", office / "site.toml", "--unlabelled", office / "steady.csv", "--out", model
    )
    yield [
        "office/steady, default model",
        *score_live_and_refined(office, "steady", temp_directory),
    ]
    for case in ("steady", "still"):
        yield [
            f"office/{case}, self-calibrated on steady",
            *score_live_and_refined(office, case, temp_directory, "--model", model),
        ]


def measure_degraded_cases(temp_directory: Path) -> Iterator[Row]:
    office, directory, model = (
        RECORDINGS / "office",
        temp_directory / "office",
        temp_directory / "degraded.json",
    )
    directory.mkdir()
    for name, (sniffer_stride, min_rssi_dbm) in DEGRADATIONS.items():
        site = tomllib.loads((office / "site.toml").read_text())
        site["sniffers"] = (
            site["sniffers"][1::sniffer_stride] if sniffer_stride > 1 else site["sniffers"]
        )
        (directory / "site.toml").write_text(tomli_w.dumps(site))
        has_sniffer = pl.col("sniffer").is_in([sniffer["id"] for sniffer in site["sniffers"]])
        for file in ("survey.csv", "steady.csv"):
            read_csv(office / file).filter(has_sniffer, pl.col("rssi") >= min_rssi_dbm).write_csv(
                directory / file
            )
        time_command(
            "calibrate",
            directory / "site.toml",
            "--survey",
            directory / "survey.csv",
            "--out",
            model,
        )
        yield [
            f"office/steady, {name}",
            *score_live_and_refined(directory, "steady", temp_directory, "--model", model),
        ]


def count_floor_change_delays(positions: PositionArray, truth: TruthArray) -> list[int]:
    """Return, for each change of floor, the number of bursts until it is estimated."""
    order = np.argsort(positions["device"], kind="stable")
    device, floor, estimated_floor = (
        positions["device"][order],
        truth["floor"][order],
        positions["floor"][order],
    )
    changes = np.flatnonzero((np.diff(floor) != 0) & (np.diff(device) == 0)) + 1
    return [int(np.append(estimated_floor[i:] == floor[i:], True).argmax()) + 1 for i in changes]


def measure_simulated_floor_changes() -> Iterator[Row]:
    site = build_venue(40, timezone="UTC")
    surveyor = Simulation(site, Scenario(seed=101, building_seed=101))
    tracking_context = build_tracking_context(
        site, fit_radio_model(site, surveyor.simulate_survey())
    )
    for interval_s in (1, 10):
        scenario = Scenario(
            people=12, seed=101 + interval_s, building_seed=101, duration_s=900, mean_stop_s=30,
            tags=1, tag_interval_s=interval_s, phones=False, fixtures=0, passers_by=0,
        )  # fmt: skip
        run = Simulation(site, scenario).run()
        step = Pipeline(tracking_context).process_readings(run.readings, np.inf)
        truth = run.truth_of(step.positions)
        refined = refine_visits(tracking_context, step.positions, step.bursts)
        for name, rows in (("live", step.positions), ("refined", refined)):
            delays = np.array(count_floor_change_delays(rows, truth))
            yield [
                f"every {interval_s} s, {name}",
                f"{np.hypot(rows['x'] - truth['x'], rows['y'] - truth['y']).mean():.2f}",
                f"{(rows['floor'] == truth['floor']).mean():.1%}",
                f"{(delays <= 2).sum()} of {len(delays)}",
            ]


def main() -> None:
    scores = [
        "Live, m",
        "Refined, m",
        "Correct floor, live",
        "Correct floor, refined",
        "Within accuracy, live",
        "Within accuracy, refined",
    ]
    with tempfile.TemporaryDirectory() as directory:
        errors, method_rows, times = measure_surveyed_cases(Path(directory))
        served = measure_server_replay(Path(directory))
        degraded_rows = [
            *measure_degraded_cases(Path(directory)),
            *measure_unsurveyed_cases(Path(directory)),
        ]
    report.publish_section(
        "accuracy",
        "Accuracy",
        "Mean position error, scored by `shared/score.py`, of `probetrack calibrate --survey`"
        " and `probetrack track` with default settings. The baseline methods use no future"
        " readings, so compare them with the live column. The defaults were tuned on these"
        " recordings.",
        report.format_table(["Case", "Best baseline, m", *scores], errors),
        served,
        "The fraction of live positions from the UKF update, and the mean error of UKF and"
        " fallback positions:",
        report.format_table(["Case", "UKF fraction", "UKF, m", "Fallback, m"], method_rows),
        "With fewer sniffers or a minimum RSSI (both also applied to the survey), and without a"
        " survey:",
        report.format_table(["Case", *scores], degraded_rows),
        "Floor changes are simulated, because no recorded device changes floor. The devices are"
        " tags in a surveyed two-floor venue.",
        report.format_table(
            ["Bursts", "Error, m", "Correct floor", "Floor changes detected within two bursts"],
            measure_simulated_floor_changes(),
        ),
        "Run time of each command, including start-up, with the kernels already compiled:",
        report.format_table(["Command", "Seconds", "With `--refine`"], times),
    )


if __name__ == "__main__":
    main()
