"""Calibration strategies and self-calibration, on the public recordings."""

import tempfile
import time
from pathlib import Path

from benchmarks import report
from probetrack.calibration.fitting import fit_radio_model
from probetrack.calibration.strategies import PATH_LOSS_STRATEGIES
from probetrack.files.model_file import read_model
from probetrack.files.site_file import read_site
from probetrack.files.survey_file import read_survey
from tests.support.servers import run_probetrack
from tests.support.shared_data import SHARED_DIRECTORY, score_positions

RECORDINGS = SHARED_DIRECTORY / "recordings"
BUILDINGS = ("office", "mall")
OFFICE = RECORDINGS / "office"


def time_calibration(building, output_path, *options):
    start_s = time.perf_counter()
    run_probetrack("calibrate", RECORDINGS / building / "site.toml", *options, "--out", output_path)
    return round(time.perf_counter() - start_s, 1)


def compare_strategies(temp_directory):
    rows, times = {name: [name] for name in (*PATH_LOSS_STRATEGIES, "auto")}, []
    for building in BUILDINGS:
        path, output_path = RECORDINGS / building / "survey.csv", temp_directory / building
        site = read_site(path.with_name("site.toml"))
        survey = read_survey(path, site)
        seconds = time_calibration(building, output_path, "--survey", path)
        times.append(
            f"{seconds} s for the {building}, where it chose `{read_model(output_path).strategy}`"
        )
        for name, row in rows.items():
            model = (
                read_model(output_path)
                if name == "auto"
                else fit_radio_model(site, survey, strategy=name)
            )
            row += [model.quality.held_out_db, model.quality.held_out_m]
    header = ["Strategy", "Office, dB", "Office, m", "Mall, dB", "Mall, m"]
    return report.format_table(
        header, rows.values()
    ), f"The whole `auto` command took {', and '.join(times)}."


def measure_tracking_error_m(temp_directory, case, model, *options):
    output_path, options = (
        temp_directory / "positions.csv",
        [*options, *(["--model", model] if model else [])],
    )
    run_probetrack(
        "track", OFFICE / "site.toml", OFFICE / f"{case}.csv", *options, "--out", output_path
    )
    return score_positions(output_path, OFFICE / f"{case}.truth.csv")["mean_m"]


def measure_self_calibration(temp_directory):
    models = {"default model": (None, ""), "full survey": (temp_directory / "office", "")}
    for case in ("steady", "single"):
        seconds = time_calibration(
            "office", temp_directory / case, "--unlabelled", OFFICE / f"{case}.csv"
        )
        models[f"`--unlabelled {case}.csv`"] = temp_directory / case, seconds
    rows = [
        [
            name,
            seconds,
            measure_tracking_error_m(temp_directory, "steady", model),
            measure_tracking_error_m(temp_directory, "steady", model, "--refine"),
            measure_tracking_error_m(temp_directory, "still", model),
        ]
        for name, (model, seconds) in models.items()
    ]
    return report.format_table(
        ["Model", "Seconds", "steady, live", "steady, refined", "still, live"], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        report.publish_section(
            "calibration",
            "Calibration",
            "Errors at survey points held out of the fit: of a point's mean RSSI (dB), and of"
            " the position from one burst (m). Only `auto` adds the residual map. The mall's site"
            " file has no sniffer positions, so every strategy estimates them there.",
            *compare_strategies(Path(directory)),
            "Mean tracking error in metres in the office, for self-calibration compared with the"
            " default model and the full survey. `single.csv` has 436 bursts from the same walks"
            " as `steady`, each with a new address. No model was fitted on `still`.",
            measure_self_calibration(Path(directory)),
        )
