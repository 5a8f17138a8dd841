"""The throughput of the UKF kernel against filterpy and dynamax, and of the complete tracker."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import report
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.jit import lean_kernel
from probetrack.common.records import MEASUREMENT, POSITION, Bursts, Floats, MeasurementArray
from probetrack.files.recordings import read_recording
from probetrack.files.site_file import read_site
from probetrack.files.survey_file import read_survey
from probetrack.locate.likelihood_grid import get_likelihood_grid
from probetrack.radio.tracking_context import TrackingContext, build_tracking_context
from probetrack.track.baselines.filterpy_ukf import FilterpyUkf
from probetrack.track.imm_ukf.tracker import UkfTracker
from probetrack.track.imm_ukf.ukf import (
    SCRATCH_ROW_COUNT,
    STATE_SIZE,
    UNSCENTED,
    FloorRadioMap,
    MotionStep,
    compute_motion_step,
    predict_state,
    update_state,
)
from probetrack.track.pipeline import Pipeline
from probetrack.track.smoothing.forward_backward import refine_visits
from probetrack.track.tracker import AssignedBursts
from tests.support.shared_data import REPOSITORY_ROOT, SHARED_DIRECTORY

DEVICE_COUNT, STEP_COUNT, NOISE_VARIANCE_DB2 = 2_000, 50, 30.0
FILTERPY_DEVICE_COUNT = 10
INITIAL_COVARIANCE = np.diag([4.0, 4.0, 36.0, 1.0, 1.0])
RECORDING_REPEAT_COUNT = 20


def measure_cpu_time_s(function: Callable[[], object]) -> float:
    """Return the minimum CPU time of three calls, after a warm-up call that compiles."""
    durations_s = []
    for _ in range(4):
        started_s = time.process_time()
        function()
        durations_s.append(time.process_time() - started_s)
    return min(durations_s[1:])


def run_filters(
    means: Floats,
    covariances: Floats,
    step: MotionStep,
    radio_map: FloorRadioMap,
    measurements: MeasurementArray,
    observations: Floats,
    scratch: Floats,
) -> None:
    """Shapes: means (devices, STATE_SIZE) and observations (devices, steps, sniffers, 2)."""
    for step_index in range(observations.shape[1]):
        for device in range(len(means)):
            burst = observations[device, step_index]
            update_state(
                means[device],
                covariances[device],
                radio_map,
                UNSCENTED,
                measurements,
                burst,
                scratch,
            )
            predict_state(means[device], covariances[device], step)


def run_dynamax(
    initial_means: Floats, step: MotionStep, radio_map: FloorRadioMap, rssi_dbm: Floats
) -> tuple[Floats, float]:
    """Run dynamax_ukf.py in an isolated environment; return its final means and its CPU time."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(
            input_path,
            initial_means=initial_means,
            covariance=INITIAL_COVARIANCE,
            motion=step,
            rssi_dbm=rssi_dbm,
            noise_variance_db2=NOISE_VARIANCE_DB2,
            map_dbm=radio_map.rssi_dbm.T[radio_map.node_cells],
            step_m=radio_map.step_m,
        )
        script_path = REPOSITORY_ROOT / "benchmarks" / "dynamax_ukf.py"
        uv_path = shutil.which("uv") or REPOSITORY_ROOT / ".uv/bin/uv"  # where `make` installs it
        uv_run = uv_path, "run", "--quiet", "--no-project", "--isolated", "--with", "dynamax"
        subprocess.run([*uv_run, "python", "-I", script_path, input_path, output_path], check=True)
        with np.load(output_path) as output:
            return output["means"], float(output["duration_s"])


def measure_ukf_throughput(context: TrackingContext) -> list[list[object]]:
    likelihood_grid, rng = get_likelihood_grid(context), np.random.default_rng(0)
    geometry, step = likelihood_grid.geometry, compute_motion_step(0.5, 0.3, 8.0)
    radio_map = FloorRadioMap(
        likelihood_grid.cells.rssi_dbm, geometry.nearest_cell[0], geometry.grid.step_m
    )
    sniffer_count = len(radio_map.rssi_dbm)
    measurements = np.zeros(sniffer_count, MEASUREMENT)
    measurements["sniffer"] = range(sniffer_count)
    cells = rng.choice(np.flatnonzero(~context.cells.outside), DEVICE_COUNT)
    initial_means = np.column_stack(
        [geometry.x_m[cells], geometry.y_m[cells], np.zeros((DEVICE_COUNT, 3))]
    )
    mean_rssi_dbm = radio_map.rssi_dbm.T[cells, np.newaxis]
    rssi_dbm = rng.normal(mean_rssi_dbm, 5, (DEVICE_COUNT, STEP_COUNT, sniffer_count))
    observations = np.stack([rssi_dbm, np.full_like(rssi_dbm, NOISE_VARIANCE_DB2)], axis=-1)
    kernel_means = initial_means.copy()
    filterpy_means = initial_means[:FILTERPY_DEVICE_COUNT].copy()
    compiled_filters = lean_kernel(run_filters)

    def run_kernel() -> None:
        kernel_means[:] = initial_means
        covariances = np.tile(INITIAL_COVARIANCE, (DEVICE_COUNT, 1, 1))
        scratch = np.zeros((SCRATCH_ROW_COUNT, STATE_SIZE))
        compiled_filters(
            kernel_means, covariances, step, radio_map, measurements, observations, scratch
        )

    def run_filterpy() -> None:
        filterpy_means[:], ukf = initial_means[:FILTERPY_DEVICE_COUNT], FilterpyUkf()
        for mean, bursts in zip(filterpy_means, observations, strict=False):
            covariance = INITIAL_COVARIANCE.copy()
            for burst in bursts:
                ukf.update_state(mean, covariance, radio_map, measurements, burst)
                ukf.predict_state(mean, covariance, step)

    kernel_steps_per_s = DEVICE_COUNT * STEP_COUNT / measure_cpu_time_s(run_kernel)
    filterpy_steps_per_s = FILTERPY_DEVICE_COUNT * STEP_COUNT / measure_cpu_time_s(run_filterpy)
    dynamax_means, dynamax_duration_s = run_dynamax(initial_means, step, radio_map, rssi_dbm)
    dynamax_steps_per_s = DEVICE_COUNT * STEP_COUNT / dynamax_duration_s
    implementations = [
        ("probetrack", kernel_steps_per_s, kernel_means),
        ("dynamax, jit and vmap, single precision", dynamax_steps_per_s, dynamax_means),
        ("filterpy", filterpy_steps_per_s, filterpy_means),
    ]
    rows = []
    for name, steps_per_s, final_means in implementations:
        speedup = kernel_steps_per_s / steps_per_s
        difference_m = np.median(abs(final_means - kernel_means[: len(final_means)])[:, :2])
        rows.append([name, f"{steps_per_s:,.0f}", f"{speedup:,.1f}", f"{difference_m:.0e}"])
    return rows


def measure_tracker_throughput(
    context: TrackingContext, recording_path: Path, *, new_addresses: bool
) -> list[object]:
    readings = read_recording([recording_path], context.site).readings
    result, tracker = Pipeline(context).process_readings(readings, np.inf), UkfTracker(context)
    burst_count = len(result.positions)
    devices = np.arange(burst_count) if new_addresses else result.positions["device"]
    _, first_indexes, state_indexes = np.unique(devices, return_index=True, return_inverse=True)
    is_new_track = np.isin(np.arange(burst_count), first_indexes)
    assigned = AssignedBursts(
        Bursts(np.tile(result.bursts.rows, RECORDING_REPEAT_COUNT), result.bursts.measurements),
        np.tile(state_indexes, RECORDING_REPEAT_COUNT),
        np.tile(is_new_track, RECORDING_REPEAT_COUNT),
        result.online_mask,
    )
    states = np.zeros(burst_count, tracker.state_dtype)
    positions = np.zeros(burst_count * RECORDING_REPEAT_COUNT, POSITION)
    live_duration_s = measure_cpu_time_s(partial(tracker.update, states, assigned, positions))
    live_bursts_per_s = len(positions) / live_duration_s
    name = f"{recording_path.parent.name}/{recording_path.stem}"
    if new_addresses:
        return [f"{name}, every burst a new track", f"{live_bursts_per_s:,.0f}", ""]
    run_refinement = partial(refine_visits, context, result.positions, result.bursts)
    refined_bursts_per_s = burst_count / measure_cpu_time_s(run_refinement)
    return [name, f"{live_bursts_per_s:,.0f}", f"{refined_bursts_per_s:,.0f}"]


def load_calibrated_context(directory: Path) -> TrackingContext:
    site = read_site(directory / "site.toml")
    return build_tracking_context(
        site, fit_radio_model(site, read_survey(directory / "survey.csv", site))
    )


def main() -> None:
    office, mall = (
        SHARED_DIRECTORY / "recordings" / "office",
        SHARED_DIRECTORY / "recordings" / "mall",
    )
    contexts = {directory: load_calibrated_context(directory) for directory in (office, mall)}
    cases = (
        (office, "single"),
        (mall, "single"),
        (office, "steady"),
        (office, "phones"),
        (mall, "walks"),
    )
    report.publish_section(
        "kernels",
        "Tracking kernels",
        "Steps per CPU second, where a step is one predict and update of a five-state UKF with"
        " 12 sniffers on the office's radio map. All three implementations run the same model on"
        " the same readings. dynamax runs in an isolated environment that `uv` installs.",
        report.format_table(
            ["UKF", "Steps per second", "Speedup of probetrack", "Median difference, m"],
            measure_ukf_throughput(contexts[office]),
        ),
        "Bursts per CPU second of the complete default tracker, which runs three filters per"
        " burst, and of refinement. The office has 12 sniffers; the mall has 150 on three floors.",
        report.format_table(
            ["Case", "Live", "Refinement"],
            [
                measure_tracker_throughput(
                    contexts[directory], directory / f"{case}.csv", new_addresses=case == "single"
                )
                for directory, case in cases
            ],
        ),
    )


if __name__ == "__main__":
    main()
