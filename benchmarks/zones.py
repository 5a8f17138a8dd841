"""Zone counts and zone membership, compared with a point-in-polygon test."""

import time

import numpy as np
import polars as pl

from benchmarks import report
from probetrack.analytics.zones.membership import ZoneMembershipTracker
from probetrack.analytics.zones.probabilities import get_zone_map
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import NO_VISIT
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.track.pipeline import Pipeline
from tests.support.zone_plans import compute_expected_counts

SEED = 501
SCENARIOS = {
    "Phones": {"people": 200},
    "Tags, every second": {"people": 20, "tags": 1.0, "phones": False, "tag_interval_s": 1},
    "Tags, every 20 s": {"people": 60, "tags": 1.0, "phones": False, "tag_interval_s": 20},
}


def simulate_positions(options, seed):
    """Return the zone map, the positions inside the site, and their ground truth."""
    site = build_venue(200)
    simulation = Simulation(site, Scenario(seed=seed, duration_s=1800, passers_by=0, **options))
    tracking_context, run = (
        build_tracking_context(site, fit_radio_model(site, simulation.simulate_survey())),
        simulation.run(),
    )
    positions = np.concatenate(
        [step.positions for step in Pipeline(tracking_context).process_recording(run.readings)]
    )
    positions = positions.compress(positions["visit"] != NO_VISIT)
    true_positions, probes = positions.copy(), run.truth_of(positions)
    true_positions["x"] = probes["x"]
    true_positions["y"] = probes["y"]
    true_positions["floor"] = probes["floor"]
    return get_zone_map(site), positions, true_positions


def find_containing_zones(zones, positions):
    """Return whether each zone holds each position's point, (N, Z)."""
    points = positions.copy()
    points["accuracy"] = 0
    memberships = zones.compute_probabilities(points)
    inside = np.zeros((len(points), len(zones.ids)), bool)
    inside[memberships.row, memberships.zone] = True
    return inside


def compute_membership(zones, positions):
    """Return whether each position's visit was a member of each zone at its time, (N, Z)."""
    inside = np.zeros((len(positions), len(zones.ids)), bool)
    for timestamp, _, visit, zone, entered in (
        ZoneMembershipTracker(zones).process_positions(positions).tolist()
    ):
        inside[(positions["visit"] == visit) & (positions["time"] >= timestamp), zone] = entered
    return inside


def count_entries(positions, inside):
    table = pl.DataFrame(inside).with_columns(visit=positions["visit"])
    zones = pl.exclude("visit")
    entry_counts = table.select((zones & ~zones.shift(fill_value=False).over("visit")).sum())
    return int(entry_counts.to_numpy().sum())


def format_membership_row(name, zones, positions, true_positions):
    truth, row = find_containing_zones(zones, true_positions), [name]
    for inside in find_containing_zones(zones, positions), compute_membership(zones, positions):
        row += [f"{count_entries(positions, inside) / count_entries(positions, truth):.2f}"]
        row += [f"{(inside == truth).all(axis=1).mean():.0%}"]
    return row


def format_count_row(name, zones, positions, true_positions):
    truth = find_containing_zones(zones, true_positions).sum(axis=0)
    started = time.process_time()
    expected = compute_expected_counts(zones, positions)
    rate = len(positions) / (time.process_time() - started)
    counts = find_containing_zones(zones, positions).sum(axis=0), expected
    errors = [f"{np.abs(count - truth).sum() / truth.sum():.1%}" for count in counts]
    return [name, *errors, f"{round(rate, -4):,.0f}"]


def main():
    cases = {name: simulate_positions(options, SEED) for name, options in SCENARIOS.items()}
    report.publish_section(
        "zones",
        "Zones (simulated)",
        "30 minutes in a simulated, surveyed two-floor museum. The count error is the absolute"
        " error in each zone's number of positions, summed over zones and divided by the true"
        " total. A position is either assigned to the zone that contains its point estimate, or"
        " divided among zones by probability.",
        report.format_table(
            [
                "Devices",
                "Count error, point estimate",
                "Count error, probabilistic",
                "Positions per CPU second",
            ],
            [format_count_row(name, *case) for name, case in cases.items()],
        ),
        "The entry ratio is reported zone entries divided by true entries. Above 1 indicates"
        " spurious transitions at boundaries, and below 1 missed short stays. Accuracy is the"
        " fraction of positions whose membership is correct for every zone.",
        report.format_table(
            [
                "Devices",
                "Entry ratio, point estimate",
                "Accuracy",
                "Entry ratio, with hysteresis",
                "Accuracy",
            ],
            [format_membership_row(name, *case) for name, case in cases.items() if "Tags" in name],
        ),
    )


if __name__ == "__main__":
    main()
