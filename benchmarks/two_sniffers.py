"""Position error with two sniffers, in a simulated room and in the real office."""

import numpy as np

from benchmarks import report
from benchmarks.recorded import RECORDINGS, evaluate_case
from probetrack.calibration.fitting import fit_radio_model
from probetrack.evaluate.scores import TruthArray
from probetrack.evaluate.trials import run_trial
from probetrack.files.site_file import read_site
from probetrack.files.survey_file import read_survey
from probetrack.files.truth_file import read_truth
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_empty_room
from probetrack.site.plan import Site

METHODS = ("partitions", "fingerprint", "ukf", "refined")
SEEDS = range(100, 110)
# The two receivers on the south wall, and the two on the west wall. None is in a corner.
OFFICE_PAIRS = (("s11", "s42"), ("s12", "s21"))


def replace_sniffers(site: Site, sniffers: list) -> Site:
    return site.model_copy(update={"sniffers": sniffers})


def compute_centre_error_m(site: Site, truth: TruthArray) -> float:
    x0, y0, x1, y1 = site.bounds_m
    return float(np.hypot(truth["x"] - (x0 + x1) / 2, truth["y"] - (y0 + y1) / 2).mean())


def measure_room_errors_m(seed: int, wall_m: int, *, vary_gains: bool) -> list[float]:
    room = build_empty_room(wall_m, 10 + 8 - wall_m)
    room = replace_sniffers(room, [sniffer for sniffer in room.sniffers if sniffer.y < 4])
    crowd_options = {"people": 12, "tags": 1, "phones": False, "fixtures": 0, "passers_by": 0}
    simulation = Simulation(
        room, Scenario(seed=seed, duration_s=300, mean_stop_s=30, **crowd_options)
    )
    run, tracking_context = (
        simulation.run(),
        build_tracking_context(room, fit_radio_model(room, simulation.simulate_survey(1.5))),
    )
    if not vary_gains:
        run.readings["rssi"] -= run.truth_of(run.readings)["gain_db"]
    truth = run.probes[~run.probes["outside"]]
    errors_m = [
        run_trial(tracking_context, method, run.readings, truth).score.mean_m for method in METHODS
    ]
    return [*errors_m, compute_centre_error_m(room, truth)]


def measure_office_errors_m(pair: tuple[str, str]) -> list[float]:
    office = read_site(RECORDINGS / "office/site.toml")
    site = replace_sniffers(office, [sniffer for sniffer in office.sniffers if sniffer.id in pair])
    tracking_context = build_tracking_context(
        site, fit_radio_model(site, read_survey(RECORDINGS / "office/survey.csv", site))
    )
    errors_m = [
        evaluate_case(tracking_context, method, "office/steady").score.mean_m for method in METHODS
    ]
    truth = read_truth(RECORDINGS / "office/steady.truth.csv", site, {})
    return [*errors_m, compute_centre_error_m(site, truth)]


def main() -> None:
    cases = {
        f"Simulated 10 x 8 m room, {wall_m} m apart, {name}": np.mean(
            [measure_room_errors_m(seed, wall_m, vary_gains=vary_gains) for seed in SEEDS], 0
        )
        for wall_m in (10, 8)
        for name, vary_gains in (
            ("varied transmit power", True),
            ("transmit power as in the survey", False),
        )
    }
    cases |= {f"office/steady, {' and '.join(p)}": measure_office_errors_m(p) for p in OFFICE_PAIRS}
    report.publish_section(
        "two_sniffers",
        "Two sniffers",
        f"Mean error in metres. Each simulated result is the mean of {len(SEEDS)} surveyed rooms,"
        " with sniffers in the two corners of one wall and devices that walk, stop and send one"
        " burst per second. The real office (20.7 x 17.6 m) is calibrated and tracked with only"
        " two receivers on one wall.",
        report.format_table(
            ["Case", *(f"`{method}`" for method in METHODS), "Baseline: room centre"],
            [[case, *(f"{error_m:.2f}" for error_m in row)] for case, row in cases.items()],
        ),
    )


if __name__ == "__main__":
    main()
