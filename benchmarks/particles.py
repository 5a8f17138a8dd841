"""How often the particle filter diverges, with a correct floor plan and with false walls."""

import numpy as np

from benchmarks import report
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import Floats
from probetrack.evaluate.trials import run_trial
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Site
from probetrack.track.baselines.particle import PARTICLE_COUNT

VENUE = build_venue(100)
WALKS_PER_BUILDING, WALK_DURATION_S = 10, 300
DIVERGENCE_THRESHOLD_M, FAILURE_DURATION_S = 5.0, 60.0
METHODS = ("particle", "ukf")


def add_false_walls(site: Site, rng: np.random.Generator) -> Site:
    """Add five random axis-aligned walls of 4 to 10 m to each floor of the plan."""
    floors = []
    for floor in site.floors:
        centres_m = rng.uniform(site.bounds_m[:2], site.bounds_m[2:], (5, 2))
        half_extents_m = np.eye(2)[rng.integers(0, 2, 5)] * rng.uniform(2, 5, (5, 1))
        walls = np.stack([centres_m - half_extents_m, centres_m + half_extents_m], axis=1).tolist()
        walls = [[tuple(end) for end in wall] for wall in walls]
        floors.append(floor.model_copy(update={"walls": [*floor.walls, *walls]}))
    return site.model_copy(update={"floors": floors})


def compute_longest_divergence_s(times: Floats, errors_m: Floats) -> float:
    """Return the longest interval in which no error is within DIVERGENCE_THRESHOLD_M."""
    converged_times = times[errors_m <= DIVERGENCE_THRESHOLD_M]
    return float(np.diff(converged_times, prepend=times[0], append=times[-1]).max())


def evaluate_walks(seeds: range, *, false_walls: bool) -> list[list[object]]:
    results = {method: [] for method in METHODS}
    for seed in seeds:
        population = {"people": 60, "tags": 1, "phones": False, "fixtures": 0, "passers_by": 0}
        simulation = Simulation(
            VENUE, Scenario(seed=seed, duration_s=WALK_DURATION_S, mean_stop_s=30, **population)
        )
        run = simulation.run()
        probes_by_device = [
            run.probes[run.probes["device"] == d] for d in np.unique(run.probes["device"])
        ]
        # Keep the devices that are present throughout and change floor.
        walks = [
            probes
            for probes in probes_by_device
            if np.ptp(probes["time"]) > 0.95 * WALK_DURATION_S and np.ptp(probes["floor"])
        ]
        assert len(walks) >= WALKS_PER_BUILDING
        truth = np.concatenate(walks[:WALKS_PER_BUILDING])
        readings = run.readings[np.isin(run.readings["device"], truth["device"])]
        plan = add_false_walls(VENUE, np.random.default_rng(seed)) if false_walls else VENUE
        context = build_tracking_context(plan, fit_radio_model(plan, simulation.simulate_survey()))
        for method in METHODS:
            trial = run_trial(context, method, readings, truth)
            for device in np.unique(truth["device"]):
                is_device = truth["device"] == device
                divergence_s = compute_longest_divergence_s(
                    truth["time"][is_device], trial.errors_m[is_device]
                )
                results[method].append((divergence_s, trial.score.mean_m, 1000 / trial.fixes_per_s))
    rows = []
    for method, metrics in results.items():
        divergence_s, mean_error_m, update_ms = np.transpose(metrics)
        rows.append(
            [
                "ten false walls" if false_walls else "correct",
                f"`{method}`",
                f"{(divergence_s >= FAILURE_DURATION_S).sum()} of {len(divergence_s)}",
                f"{divergence_s.max():.0f}",
                f"{mean_error_m.mean():.2f}",
                f"{update_ms.mean():.3f}",
            ]
        )
    return rows


def main() -> None:
    header = ["Plan", "Method", "Failed", "Longest divergence (s)", "Mean error (m)", "Update (ms)"]
    rows = evaluate_walks(range(100, 110), false_walls=False)
    rows += evaluate_walks(range(110, 115), false_walls=True)
    report.publish_section(
        "particles",
        "Filter divergence (simulated)",
        f"Walks of {WALK_DURATION_S} s that each change floor, with one burst per second, in a"
        f" two-floor museum with rooms, doors and {len(VENUE.sniffers)} sniffers. Each group of"
        f" {WALKS_PER_BUILDING} walks has its own radio environment, survey and false walls. A"
        f" filter has diverged while it is more than {DIVERGENCE_THRESHOLD_M:.0f} m from the true"
        f" position or on the wrong floor, and has failed after {FAILURE_DURATION_S:.0f} s of"
        f" continuous divergence. `particle` has {PARTICLE_COUNT:,} particles.",
        report.format_table(header, rows),
    )


if __name__ == "__main__":
    main()
