"""What each kind of non-visitor adds to the roll-ups of a simulated day."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks import report
from probetrack.analytics.aggregation.aggregator import RollupAggregator
from probetrack.analytics.aggregation.presence import SCAN_INTERVAL_S
from probetrack.analytics.categories import Category, DeviceCategories
from probetrack.analytics.parameters import OCCUPANCY_PARAMETERS
from probetrack.analytics.periods import HOUR_S
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import READING
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.radios import RadioKind
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Site
from probetrack.track.pipeline import Pipeline, Step

# Seeds under 700 were used for tuning.
SCENARIO = Scenario(
    people=200,
    seed=711,
    start=DEFAULT_START - 4 * HOUR_S,
    duration_s=12 * HOUR_S,
    rhythm=True,
    fixtures=0,
    staff=12,
    assets=13,
    equipment=10,
    rotators=2,
)
VISITOR_KINDS = [RadioKind.RANDOMIZING, RadioKind.STEADY]


class TrackedDay(NamedTuple):
    site: Site
    steps: list[Step]
    kinds: list[np.ndarray]  # the RadioKind of each step's positions
    categories: DeviceCategories  # of the staff and assets


def track_day(scenario: Scenario) -> TrackedDay:
    site = build_venue(scenario.people)
    simulation = Simulation(site, scenario)
    survey = simulation.simulate_survey(4, pause_s=5, walked=False)
    pipeline = Pipeline(build_tracking_context(site, fit_radio_model(site, survey)))
    steps, kind_by_device = [], {}
    for stretch in simulation.stretches():
        steps.append(pipeline.process_readings(stretch.readings, stretch.end))
        kind_by_device.update(stretch.probes[["device", "kind"]].tolist())
    steps.append(pipeline.process_readings(np.zeros(0, READING), np.inf))
    kinds = [np.array([kind_by_device[d] for d in s.positions["device"].tolist()]) for s in steps]
    category_by_kind = {RadioKind.STAFF: Category.STAFF, RadioKind.ASSET: Category.ASSET}
    radios = simulation.non_visitor_radios[["address", "kind"]].tolist()
    categories = {d: category_by_kind[kind] for d, kind in radios if kind in category_by_kind}
    return TrackedDay(site, steps, kinds, categories)


def sum_day(
    day: TrackedDay, kinds: Iterable[RadioKind], categories: DeviceCategories
) -> np.ndarray:
    """Return the visitor hours, staff hours and tracked visits, from the radios of `kinds`."""
    usable = np.ones(len(day.site.sniffers), np.bool_)
    aggregator = RollupAggregator(day.site, usable, is_live=False, categories=categories)
    tables = []
    for step, step_kinds in zip(day.steps, day.kinds, strict=True):
        is_kept = np.isin(step_kinds, list(kinds))
        bursts = step.bursts._replace(rows=step.bursts.rows[is_kept])
        kept_step = step._replace(positions=step.positions[is_kept], bursts=bursts)
        if (delta := aggregator.process_step(kept_step)) is not None:
            tables.append(delta.sums.filter(place="site"))
    total = pl.concat(tables, how="vertical_relaxed").sum().row(0, named=True)
    scan_s = total["scans"] * SCAN_INTERVAL_S * OCCUPANCY_PARAMETERS.people_per_phone
    visitor_s = scan_s + total["steady_s"] - total["staff_s"]
    return np.array([visitor_s / HOUR_S, total["staff_s"] / HOUR_S, total["visits"]])


def list_results(day: TrackedDay, scenario: Scenario) -> list[list[str]]:
    shift_h = scenario.shift_hours[1] - scenario.shift_hours[0]
    staff_h = scenario.staff * shift_h
    cases = [
        (f"{scenario.staff} staff, enrolled", RadioKind.STAFF, day.categories, staff_h),
        (f"{scenario.staff} staff, unenrolled", RadioKind.STAFF, {}, staff_h),
        (f"{scenario.assets} moving assets, enrolled", RadioKind.ASSET, day.categories, 0),
        (f"{scenario.assets} moving assets, unenrolled", RadioKind.ASSET, {}, 0),
        (f"{scenario.equipment} devices switched on each morning", RadioKind.EQUIPMENT, {}, 0),
        (f"{scenario.rotators} address rotators", RadioKind.ROTATOR, {}, 0),
    ]
    baseline = sum_day(day, VISITOR_KINDS, {})
    rows = [
        ["Visitors alone", f"{baseline[0]:.1f}", f"{baseline[1]:.1f} (0)", f"{baseline[2]:.0f}"]
    ]
    for name, kind, categories, true_staff_h in cases:
        visitor_h, added_staff_h, visits = (
            sum_day(day, [*VISITOR_KINDS, kind], categories) - baseline
        )
        staff_text = f"{added_staff_h:+.1f} ({true_staff_h:.0f})"
        rows.append([name, f"{visitor_h:+.1f}", staff_text, f"{visits:+.0f}"])
    return rows


def main() -> None:
    report.publish_section(
        "categories",
        "Staff, assets, equipment and address rotators (simulated)",
        "One day from 08:00 to 20:00 in a simulated, surveyed museum for 200 people, on a seed not"
        " used for tuning. Each row after the first is the change in the day's totals when those"
        " devices are added to the same visitors. The correct change in visitor hours and tracked"
        " visits is 0.",
        report.format_table(
            ["Devices", "Visitor hours", "Staff hours (true)", "Tracked visits"],
            list_results(track_day(SCENARIO), SCENARIO),
        ),
    )


if __name__ == "__main__":
    main()
