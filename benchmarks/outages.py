"""Occupancy on simulated venues while some of the sniffers are down."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from benchmarks import report
from probetrack.analytics.occupancy_model import (
    PRIOR_OCCUPANCY_MODEL,
    SiteOccupancyModels,
    compute_presence_rates,
)
from probetrack.analytics.periods import HOUR_S, WINDOW_S
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import Floats, Ints
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Site
from tests.support.outages import (
    aggregate_recording,
    compute_true_occupancy,
    remove_readings,
    sum_windows,
)

_LARGE_VENUE = build_venue(1_000)
_SPARSE_VENUE = _LARGE_VENUE.model_copy(update={"sniffers": _LARGE_VENUE.sniffers[::5]})
# Each run's site, people and seed. Seeds under 700 were used for tuning.
DENSE_RUNS = [(build_venue(n), n, seed) for n, seed in ((20, 711), (60, 712), (200, 713))]
SPARSE_RUNS = [(_SPARSE_VENUE, n, seed) for n, seed in ((100, 714), (300, 715))]
# The sniffers fail after this many windows, of which every second one has a head count.
HEALTHY_WINDOW_COUNT = 12
LEVELS = ("Site", "Floors", "Zones")


def list_failures(site: Site, seed: int) -> dict[str, Ints]:
    """Return the indexes of the sniffers that fail in each case."""
    shuffled = np.random.default_rng(seed).permutation(len(site.sniffers))
    x_m = np.array([sniffer.x for sniffer in site.sniffers])
    floors = np.array([sniffer.floor for sniffer in site.sniffers])
    return {
        "None": shuffled[:0],
        "One": shuffled[:1],
        **{f"{n * 25}%, at random": shuffled[: len(shuffled) * n // 4] for n in (1, 2, 3)},
        "The west side": np.flatnonzero(x_m < np.median(x_m)),
        **{f"{name} floor": np.flatnonzero(floors == name) for name in site.floor_ids},
    }


def simulate_failures(
    site: Site, scenario: Scenario
) -> Iterator[tuple[tuple[str, str, bool], Floats]]:
    """Yield (case, level, is_fitted) with its true people, people, low and high, (4, N)."""
    simulation = Simulation(site, scenario)
    survey = simulation.simulate_survey(pause_s=5, walked=False)
    context, truth = build_tracking_context(site, fit_radio_model(site, survey)), simulation.run()
    true_people, counted = compute_true_occupancy(truth), np.arange(0, HEALTHY_WINDOW_COUNT, 2)
    failure_time = truth.start + HEALTHY_WINDOW_COUNT * WINDOW_S
    for case, sniffer_indexes in list_failures(site, scenario.seed).items():
        readings = remove_readings(truth.readings, sniffer_indexes, failure_time)
        sums = sum_windows(site, aggregate_recording(context, readings), truth.start, truth.end)
        rates = compute_presence_rates(sums.stack_features(), sums.values["listened_s"])
        fitted_model = PRIOR_OCCUPANCY_MODEL.fit_head_counts(
            counted * float(WINDOW_S), rates[0, counted], true_people[0, counted]
        )
        for models in {}, {"site": fitted_model}:
            estimate = sums.estimate_occupancy(SiteOccupancyModels(models, has_several_floors=True))
            values = np.array([true_people, *estimate])[:, :, HEALTHY_WINDOW_COUNT:]
            parts = np.split(values, [1, 1 + len(site.floors)], axis=1)
            for level, part in zip(LEVELS, parts, strict=True):
                yield (case, level, bool(models)), part.reshape(4, -1)


def format_score(parts: list[Floats]) -> str:
    values = np.hstack(parts)
    expected, people, low, high = values[:, ~np.isnan(values[1])]
    error = np.abs(people - expected).sum() / expected.sum()
    return f"{error:.0%} ({((low <= expected) & (expected <= high)).mean():.0%})"


def score_runs(runs: list[tuple[Site, int, int]]) -> str:
    results, totals = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for site, people, seed in runs:
        scenario = Scenario(people=people, seed=seed, duration_s=2 * HOUR_S, fixtures=0)
        for (case, level, is_fitted), values in simulate_failures(site, scenario):
            results[case][is_fitted, level].append(values)
            if case != "None":
                totals[is_fitted, level].append(values)
    rows = [
        [case, *map(format_score, cells.values())]
        for case, cells in {**results, "All outages": totals}.items()
    ]
    header = ["Sniffers down", *LEVELS, *(f"{level}, fitted" for level in LEVELS)]
    return report.format_table(header, rows)


def main() -> None:
    report.publish_section(
        "outages",
        "Occupancy while sniffers are down (simulated)",
        "Replays of surveyed two-floor museums, on seeds not used"
        " for tuning. The sniffers fall silent after one hour, and the second hour is scored."
        " Error is the sum of absolute errors over the sum of true counts, in five-minute windows;"
        " in brackets, how often the 90% band held the truth. A floor with no sniffer left is"
        " null, and is not scored. Fitted: six head counts of the site from the first hour.",
        "With the simulator's usual sniffers, whose ranges overlap widely (20, 60 and 200 people):",
        score_runs(DENSE_RUNS),
        f"With {len(_SPARSE_VENUE.sniffers)} sniffers instead of {len(_LARGE_VENUE.sniffers)}, in a"
        " large museum (100 and 300 people):",
        score_runs(SPARSE_RUNS),
    )


if __name__ == "__main__":
    main()
