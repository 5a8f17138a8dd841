"""Arrivals, zone visits, zone dwell and flows over simulated days, against the ground truth."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa

from benchmarks import report
from probetrack.analytics.aggregation.visits import MIN_STAY_S
from probetrack.analytics.metrics.privacy_policy import OPERATOR_POLICY
from probetrack.analytics.periods import DAY_S, HOUR_S, WINDOW_S
from probetrack.application import analytics_reports
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.head_counts import add_head_count
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import READING
from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.runtime.server import run_embedded_services
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.truth import Stretch, concatenate_stretches
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Site
from probetrack.store.migrate import migrate_database
from probetrack.track.pipeline import Pipeline, Step
from tests.support.rollups import store_steps

# Saturday, the busiest day, at 00:00 UTC.
MIDNIGHT = DEFAULT_START + 3.5 * DAY_S
HEAD_COUNT_HOURS = (10, 12, 14, 16, 18)

type Reports = dict[str, pl.DataFrame]


class Case(NamedTuple):
    seed: int
    venue_size: int  # the argument of `build_venue`
    median_dwell_s: int


class TrackedDay(NamedTuple):
    site: Site
    steps: list[Step]
    truth: Stretch


# Seeds under 800, and venues of other sizes, were used for tuning.
CASES = [
    Case(801, 200, 1_500),
    Case(803, 140, 1_000),
    Case(804, 260, 2_100),
    Case(805, 300, 1_500),
    Case(806, 170, 1_200),
]


def track_day(case: Case) -> TrackedDay:
    """Simulate and track 200 people at the peak, from the key change at 04:00 until midnight."""
    site = build_venue(case.venue_size)
    scenario = Scenario(
        people=200,
        seed=case.seed,
        start=MIDNIGHT + 4 * HOUR_S,
        duration_s=20 * HOUR_S,
        rhythm=True,
        median_dwell_s=case.median_dwell_s,
        staff=12,
        assets=13,
        equipment=6,
        rotators=1,
    )
    simulation = Simulation(site, scenario)
    survey = simulation.simulate_survey(4, pause_s=5, walked=False)
    pipeline = Pipeline(build_tracking_context(site, fit_radio_model(site, survey)))
    steps, truths = [], []
    for stretch in simulation.stretches():
        steps.append(pipeline.process_readings(stretch.readings, stretch.end))
        truths.append(
            stretch._replace(readings=stretch.readings[:0].copy(), probes=stretch.probes[:0].copy())
        )
    steps.append(pipeline.process_readings(np.zeros(0, READING), np.inf))
    return TrackedDay(site, steps, concatenate_stretches(truths))


def compute_true_zones(day: TrackedDay) -> pl.DataFrame:
    """Return each zone's visitors with a stay of at least MIN_STAY_S, and their median dwell."""
    return (
        pl.DataFrame(day.truth.stays)
        .with_columns(seconds=pl.col("leave") - pl.col("enter"))
        .filter(pl.col("seconds") >= MIN_STAY_S)
        .group_by("person", "zone")
        .agg(pl.sum("seconds"))
        .group_by("zone")
        .agg(expected=pl.len(), expected_s=pl.median("seconds"))
        .with_columns(pl.col("zone").replace_strict(dict(enumerate(z.id for z in day.site.zones))))
    )


def compute_true_flows(day: TrackedDay) -> pl.DataFrame:
    zone = pl.col("zone").replace_strict(dict(enumerate(z.id for z in day.site.zones)))
    stays = pl.DataFrame(day.truth.stays).with_columns(zone)
    entries = stays.select(from_zone=pl.col("zone").shift().over("person"), to_zone="zone")
    exits = stays.unique("person", keep="last").select(from_zone="zone", to_zone=None)
    moves = pl.concat([entries, exits], how="vertical_relaxed")
    moves = moves.filter(pl.col("from_zone").ne_missing(pl.col("to_zone")))
    return moves.group_by("from_zone", "to_zone").len("expected")


def compare_reports(query: AnalyticsQuery, day: TrackedDay) -> Reports:
    """Return the reports of the day, each with the true values in the column `expected`."""
    arrival_times = day.truth.people["arrive"][~day.truth.people["outside"]]
    hourly_counts, _ = np.histogram(arrival_times, MIDNIGHT + HOUR_S * np.arange(25))
    hours = analytics_reports.build_visit_report(query, "1h")
    zones = analytics_reports.build_visit_report(query, "all", "zone").table
    dwell = analytics_reports.build_dwell_report(query, "zone").table.select("zone", "median_s")
    flows = analytics_reports.build_flow_report(query).table.join(
        compute_true_flows(day), ["from_zone", "to_zone"], "full", nulls_equal=True, coalesce=True
    )
    return {
        "day": pl.DataFrame([hours.metadata["total"]]).with_columns(expected=len(arrival_times)),
        "hours": hours.table.with_columns(expected=hourly_counts),
        "zones": zones.join(dwell, "zone").join(compute_true_zones(day), "zone"),
        "flows": flows.with_columns(pl.col("moves", "expected").fill_null(0)),
    }


def measure_day(
    connection: sa.Connection, site_id: str, day: TrackedDay
) -> tuple[Reports, Reports]:
    """Return `compare_reports` without head counts, and with those of HEAD_COUNT_HOURS."""
    site = store_steps(connection, site_id, day.site, day.steps)

    def build_query() -> AnalyticsQuery:
        return AnalyticsQuery(
            connection, site, OPERATOR_POLICY, start=MIDNIGHT, end=MIDNIGHT + DAY_S
        )

    prior_reports = compare_reports(build_query(), day)
    for time in MIDNIGHT + HOUR_S * np.array(HEAD_COUNT_HOURS):
        is_in_window = (day.truth.count_times >= time) & (day.truth.count_times < time + WINDOW_S)
        people = day.truth.floor_counts[is_in_window].sum(axis=1).mean()
        add_head_count(connection, site, float(time), float(people), None)
    return prior_reports, compare_reports(build_query(), day)


def format_errors(table: pl.DataFrame, estimate: str, expected: str = "expected") -> str:
    """Format the mean and the maximum absolute relative error, without withheld or empty rows."""
    errors = table.filter(pl.col(expected) > 0).select(
        (pl.col(estimate) / pl.col(expected) - 1).abs()
    )
    return f"{errors.to_series().mean():.0%} ({errors.to_series().max():.0%})"


def format_accuracy(reports: Reports) -> list[str]:
    day, hours, zones, flows = reports.values()
    return [
        f"{day['visits'][0] / day['expected'][0] - 1:+.1%}",
        format_errors(hours, "visits"),
        format_errors(zones, "visits"),
        format_errors(zones, "median_s", "expected_s"),
        f"{zones['median_s'].null_count()} of {len(zones)}",
        f"{(flows['moves'] - flows['expected']).abs().sum() / flows['expected'].sum():.0%}",
        f"{flows.filter(expected=0)['moves'].sum() / flows['moves'].sum():.1%}",
    ]


def format_bands(all_reports: Iterable[Reports]) -> list[str]:
    cells = []
    for tables in zip(*([r["day"], r["hours"], r["zones"]] for r in all_reports), strict=True):
        rows = pl.concat(
            table.select(pl.col("low", "high", "expected").cast(pl.Float64)) for table in tables
        )
        rows = rows.drop_nulls().filter(pl.col("expected") > 0)
        held_fraction = rows["expected"].is_between(rows["low"], rows["high"]).mean()
        half_width = ((rows["high"] - rows["low"]) / 2 / rows["expected"]).median()
        cells.append(f"{held_fraction:.0%} of {len(rows)} (±{half_width:.0%})")
    return cells


def measure_days(days: Iterable[TrackedDay]) -> list[tuple[Reports, Reports]]:
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(Path(directory))
        with run_embedded_services(settings), closing(connect_backend(settings)) as backend:
            migrate_database(backend.database)
            with backend.database.begin() as connection:
                return [measure_day(connection, f"day-{i}", day) for i, day in enumerate(days)]


def publish_results(results: list[tuple[Reports, Reports]]) -> None:
    prior_reports, fitted_reports = zip(*results, strict=True)
    report.publish_section(
        "footfall",
        "Arrivals, zone visits and flows (simulated)",
        "One simulated day in each of five surveyed museums, with 200 visitors at the peak, and 12"
        " staff, 13 assets, 6 pieces of daily equipment and an address rotator, none enrolled."
        " The seeds were not used for tuning. There are no head counts and no earlier days. Errors"
        " are the mean absolute relative error over the open hours or the zones, with the largest"
        " in brackets. A zone's visitor has a stay of 30 s or more in it. The error of flows is"
        " the sum of absolute errors over all true moves; a false move is one that nobody made.",
        report.format_table(
            [
                *("Seed", "Venue size", "Median dwell, s", "Day", "Hours", "Zone visits"),
                *("Zone dwell", "Zones withheld", "Flows", "False moves"),
            ],
            ([*case, *format_accuracy(r)] for case, r in zip(CASES, prior_reports, strict=True)),
        ),
        "How often the 90% band of visits held the truth, and its median half-width. Without head"
        " counts it allows for phones that scan at other rates, which the simulated ones do not.",
        report.format_table(
            ["Head counts", "Days", "Hours", "Zones"],
            [
                [0, *format_bands(prior_reports)],
                [len(HEAD_COUNT_HOURS), *format_bands(fitted_reports)],
            ],
        ),
    )


if __name__ == "__main__":
    publish_results(measure_days(map(track_day, CASES)))
