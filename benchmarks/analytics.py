"""Analytics on simulated venues: accuracy and query time through the API, and the worker's cost."""

import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import sqlalchemy as sa

from benchmarks import report, synthetic_crowd
from probetrack.analytics.aggregation.aggregator import RollupAggregator, RollupDelta
from probetrack.analytics.aggregation.presence import FIXTURE_AFTER_S
from probetrack.analytics.aggregation.visits import MIN_STAY_S
from probetrack.analytics.periods import DAY_S, HOUR_S, WEEK_S, WINDOW_S, get_period_bounds
from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.records import BURST, MEASUREMENT, POSITION, READING, Bursts
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.truth import COUNT_INTERVAL_S, Stretch, concatenate_stretches
from probetrack.simulate.venue import build_venue
from probetrack.store.rollup_writes import add_rollup_delta
from probetrack.store.rollups import dwell_rollups, flow_rollups, heat_rollups, rollups
from probetrack.store.sites import load_site
from probetrack.track.pipeline import Pipeline, Step
from tests.support.servers import Server, start_server

START = DEFAULT_START - 4 * HOUR_S
# Seeds under 700 were used for tuning.
SCENARIOS = [
    *(Scenario(people=20, seed=seed, start=START, duration_s=12 * HOUR_S) for seed in (701, 702)),
    *(Scenario(people=200, seed=seed, start=START, duration_s=3 * HOUR_S) for seed in (703, 704)),
    Scenario(people=2_000, seed=705, start=START, duration_s=1_800, median_dwell_s=400),
]
MAX_HEAD_COUNTS = 6
# The site on which queries are timed.
QUARTER_SITE_ID, QUARTER_SCENARIO, QUARTER_WEEK_COUNT = "quarter", SCENARIOS[2], 13
# Distributes consecutive indexes like pseudonyms.
HASH_MULTIPLIER = 0x9E3779B97F4A7C1
QUERIES = [
    "now",
    "occupancy",
    "occupancy?interval=5m",
    "occupancy?interval=5m&format=csv",
    "occupancy?interval=1h&by=zone",
    "occupancy?interval=1d&by=zone",
    "week",
    "visits?interval=1h",
    "visits?interval=1h&by=zone",
    "visits?interval=all&by=zone",
    "dwell?by=zone",
    "flows",
    "heatmap",
]


def store_delta(server: Server, site_id: str, delta: RollupDelta) -> None:
    with server.backend.database.begin() as connection:
        add_rollup_delta(connection, load_site(connection, site_id), delta, is_live=False)


def merge_deltas(deltas: list[RollupDelta]) -> RollupDelta:
    latest_times, *table_groups = zip(*deltas, strict=True)
    sums, dwell, flows, heat = (
        pl.concat(table for table in group if table is not None) for group in table_groups
    )
    return RollupDelta(max(latest_times), sums.group_by("time", "place").sum(), dwell, flows, heat)


def simulate_site(server: Server, site_id: str, scenario: Scenario) -> tuple[Stretch, RollupDelta]:
    """Track and store `scenario`, after an empty period that is long enough to detect fixtures."""
    site = build_venue(scenario.people)
    simulation = Simulation(site, scenario)
    survey = simulation.simulate_survey(
        4 if scenario.people < 1_000 else 10, pause_s=5, walked=False
    )
    context = build_tracking_context(site, fit_radio_model(site, survey))
    pipeline = Pipeline(context)
    aggregator = RollupAggregator(site, context.radio.usable, is_live=False)
    empty_s = FIXTURE_AFTER_S + 2 * WINDOW_S
    warm_up = replace(scenario, people=0, start=scenario.start - empty_s, duration_s=empty_s)
    truth_stretches, deltas = [], []
    for stretch in itertools.chain(simulation.stretches(warm_up), simulation.stretches()):
        step = pipeline.process_readings(stretch.readings, stretch.end)
        deltas.append(aggregator.process_step(step))
        if stretch.start >= scenario.start:
            truth_stretches.append(stretch._replace(readings=stretch.readings[:0].copy()))
    deltas.append(aggregator.process_step(pipeline.process_readings(np.zeros(0, READING), np.inf)))
    merged_delta = merge_deltas([delta for delta in deltas if delta is not None])
    server.add_site(site_id, site)
    store_delta(server, site_id, merged_delta)
    return concatenate_stretches(truth_stretches), merged_delta


def score_occupancy(server: Server, site_id: str, truth: Stretch, seed: int) -> list[str]:
    """Score all windows with the prior, then the second half with head counts from the first."""
    site_counts = truth.floor_counts.sum(axis=1, keepdims=True)
    samples_per_window = int(WINDOW_S / COUNT_INTERVAL_S)
    # (areas, windows) for the site, the floors and the zones.
    true_means = [
        counts.reshape(-1, samples_per_window, counts.shape[1]).mean(axis=1).T
        for counts in (site_counts, truth.floor_counts, truth.zone_counts)
    ]
    true_site_means = true_means[0][0]
    middle_window = len(true_site_means) // 2

    def score_windows(first_window: int) -> list[str]:
        path, start = f"/sites/{site_id}/analytics/occupancy", truth.start + first_window * WINDOW_S
        parameters = {"from": start, "to": truth.end, "interval": "5m"}
        scores = []
        for grouping, means in zip(({}, {"by": "floor"}, {"by": "zone"}), true_means, strict=True):
            estimates = pl.DataFrame(server.list_items(path, **parameters, **grouping))
            people, low, high = (estimates[name].to_numpy() for name in ("people", "low", "high"))
            expected = means[:, first_window:].ravel()
            relative_error = np.abs(people - expected).sum() / expected.sum()
            is_in_interval = (low <= expected) & (expected <= high)
            scores.append(f"{relative_error:.1%} ({is_in_interval.mean():.0%})")
        return scores

    prior_scores = [*score_windows(0), score_windows(middle_window)[0]]
    for window in np.random.default_rng(seed).permutation(middle_window)[:MAX_HEAD_COUNTS].tolist():
        head_count = {"time": truth.start + window * WINDOW_S, "people": true_site_means[window]}
        server.api.post(f"/sites/{site_id}/headcounts", json=head_count).raise_for_status()
    return [*prior_scores, *score_windows(middle_window)]


def score_visits(server: Server, site_id: str, truth: Stretch) -> list[str]:
    def query_route(route: str, **extra_parameters: str) -> dict:
        parameters = {"from": truth.start, "to": truth.end, **extra_parameters}
        response = server.api.get(f"/sites/{site_id}/analytics/{route}", params=parameters)
        return response.raise_for_status().json()

    def compute_recorded_duration_s(rows: np.ndarray, start_field: str) -> np.ndarray:
        return rows["leave"].clip(max=truth.end) - rows[start_field].clip(min=truth.start)

    is_passer_by = truth.people["outside"]
    true_dwell_s = compute_recorded_duration_s(truth.people[~is_passer_by], "arrive")
    (dwell,) = query_route("dwell")["items"]
    total = query_route("visits")["total"]
    true_zone_dwell = (
        pl.DataFrame(truth.stays)
        .with_columns(true_s=compute_recorded_duration_s(truth.stays, "enter"))
        .filter(pl.col("true_s") >= MIN_STAY_S)
        .group_by("person", "zone")
        .agg(pl.sum("true_s"))
        .group_by("zone")
        .agg(pl.median("true_s"))
    )
    zones = pl.DataFrame(query_route("dwell", by="zone")["items"], infer_schema_length=None)
    # The truth identifies a zone by its index in the plan.
    zones = zones.drop("zone").with_row_index("zone").cast({"zone": pl.Int32})
    zones = zones.join(true_zone_dwell, "zone").drop_nulls("median_s")
    zone_error = (zones["median_s"] / zones["true_s"] - 1).abs().median()
    return [
        f"{dwell['median_s'] / np.median(true_dwell_s) - 1:+.0%}",
        f"{dwell['visits']:.0f} ({dwell['share']:.0%})",
        f"{zone_error:.0%} ({len(zones)})" if len(zones) else "withheld",
        f"{total['visits'] / len(true_dwell_s) - 1:+.0%}",
        f"{total['passers_by'] / is_passer_by.sum():.0%}",
    ]


def store_quarter(server: Server, scenario: Scenario, delta: RollupDelta) -> int:
    """Fill QUARTER_WEEK_COUNT weeks with repetitions of `delta`, and return their start."""
    server.add_site(QUARTER_SITE_ID, build_venue(scenario.people))
    length_s = int(scenario.duration_s)
    is_in_scenario = pl.col("time").is_between(START, START + length_s, closed="left")
    sums, dwell, flows, heat = (
        table.filter(is_in_scenario) for table in (delta.sums, delta.dwell, delta.flows, delta.heat)
    )
    hour_start = pl.col("time") // HOUR_S * HOUR_S
    hourly_heat = heat.group_by(hour_start, "floor", "x", "y").agg(pl.sum("seconds"))
    week_start, _ = get_period_bounds(START, WEEK_S, "UTC")
    shifts_s = range(week_start - int(START), week_start - int(START) + WEEK_S, length_s)
    week_tables = (
        pl.concat(table.with_columns(pl.col("time") + shift_s) for shift_s in shifts_s)
        for table in (sums, dwell, flows, hourly_heat)
    )
    latest_time = week_start + QUARTER_WEEK_COUNT * WEEK_S - 1
    store_delta(server, QUARTER_SITE_ID, RollupDelta(latest_time, *week_tables))
    with server.backend.database.begin() as connection:
        site_key = load_site(connection, QUARTER_SITE_ID).key
        week_indexes = sa.func.generate_series(1, QUARTER_WEEK_COUNT - 1)
        weeks = week_indexes.table_valued("week_index").render_derived()
        for table in rollups, dwell_rollups, flow_rollups, heat_rollups:
            shifted_columns = (
                column + weeks.c.week_index * WEEK_S if column.name == "time" else column
                for column in table.c
            )
            copies = sa.select(*shifted_columns).select_from(table.join(weeks, sa.true()))
            copies = copies.where(table.c.site == site_key)
            connection.execute(table.insert().from_select(table.c, copies))
        connection.execute(sa.text("ANALYZE"))
    return week_start


def time_queries(server: Server, quarter_start: int) -> list[list[object]]:
    """Time each of QUERIES over 90 days, in a range that is aligned to no stored period."""
    start = quarter_start + 1_234
    time_range, rows = f"from={start}&to={start + 90 * DAY_S}", []
    for query in QUERIES:
        separator = "&" if "?" in query else "?"
        url, times_ms = f"/sites/{QUARTER_SITE_ID}/analytics/{query}{separator}{time_range}", []
        for _ in range(5):
            start_time = time.perf_counter()
            response = server.api.get(url).raise_for_status()
            times_ms.append((time.perf_counter() - start_time) * 1e3)
        is_csv = "csv" in query
        row_count = response.text.count("\n") - 1 if is_csv else len(response.json()["items"])
        rows.append(
            [f"`{query}`", f"{row_count:,}", f"{np.median(times_ms):.0f}", f"{max(times_ms):.0f}"]
        )
    return rows


def measure_cpu_fraction(bursts_per_s: int, *, new_addresses: bool) -> float:
    """Return the fraction of one core that RollupAggregator uses, at ten steps per second."""
    rng, site = np.random.default_rng(1), synthetic_crowd.HALL
    device_count, bursts_per_step = 200_000, bursts_per_s // 10
    online_mask = np.ones(len(site.sniffers), np.bool_)
    aggregator = RollupAggregator(site, online_mask, is_live=True)
    device_positions_m = rng.uniform(
        0, (synthetic_crowd.WIDTH_M, synthetic_crowd.DEPTH_M), (device_count, 2)
    )
    cpu_time_s, step_count, warm_up_step_count = 0.0, 400, 200
    for step_index in range(step_count):
        positions, bursts = np.zeros(bursts_per_step, POSITION), np.zeros(bursts_per_step, BURST)
        burst_indexes = step_index * bursts_per_step + np.arange(bursts_per_step)
        device_indexes = burst_indexes % device_count
        positions["time"] = START + burst_indexes / max(bursts_per_s, 1)
        positions["accuracy"] = 4
        positions["x"], positions["y"] = device_positions_m[device_indexes].T
        address_indexes = burst_indexes if new_addresses else device_indexes
        positions["device"] = address_indexes * HASH_MULTIPLIER
        bursts["randomized"] = new_addresses
        bursts["signature"] = 1 + burst_indexes % synthetic_crowd.SIGNATURE_COUNT
        batch, watermark = Bursts(bursts, np.zeros(0, MEASUREMENT)), START + (step_index + 1) / 10
        step = Step(positions, batch, positions[:0], np.zeros(0, int), watermark, online_mask)
        start_time = time.process_time()
        aggregator.process_step(step)
        if step_index >= warm_up_step_count:
            cpu_time_s += time.process_time() - start_time
    return cpu_time_s / ((step_count - warm_up_step_count) / 10)


def main() -> None:
    occupancy_rows, visit_rows, deltas = [], [], {}
    with tempfile.TemporaryDirectory() as directory, start_server(Path(directory)) as server:
        for scenario in SCENARIOS:
            site_id, labels = f"venue-{scenario.seed}", [f"{scenario.people:,}", scenario.seed]
            truth, deltas[scenario] = simulate_site(server, site_id, scenario)
            occupancy_rows.append(
                [*labels, *score_occupancy(server, site_id, truth, scenario.seed)]
            )
            visit_rows.append([*labels, *score_visits(server, site_id, truth)])
        quarter_start = store_quarter(server, QUARTER_SCENARIO, deltas[QUARTER_SCENARIO])
        query_rows = time_queries(server, quarter_start)
    steady_cpu = measure_cpu_fraction(25_000, new_addresses=False)
    rotating_cpu = measure_cpu_fraction(25_000, new_addresses=True)
    idle_cpu = measure_cpu_fraction(0, new_addresses=False)
    levels = ["Site", "Floors", "Zones"]
    fitted_levels = [f"{level}, fitted" for level in levels]
    report.publish_section(
        "analytics",
        "Occupancy, dwell and query time (simulated)",
        "Simulated two-floor museums, surveyed, on seeds not used for tuning: 12 hours of 20"
        " people, 3 hours of 200, and half an hour of 2,000 with short visits. The simulated"
        " phones and the usual scan rate come from the same eleven real phones, so the figures"
        " with no head counts flatter. Error is the sum of absolute errors over the sum of true"
        " counts, in five-minute windows; in brackets, how often the 90% band held the truth."
        " Fitted: up to six head counts of the site from the first half, scored on the second.",
        report.format_table(
            ["People", "Seed", *levels, "Site, second half", *fitted_levels],
            occupancy_rows,
        ),
        "Dwell is compared with each visitor's time within the recording. For zones it is the"
        " median error over those that are not withheld, against stays of 30 s or more.",
        report.format_table(
            [
                "People",
                "Seed",
                "Median dwell",
                "Visits followed (share)",
                "Zone dwell (zones)",
                "Visits",
                "Passers-by found",
            ],
            visit_rows,
        ),
        "Queries over 90 days of the 200-person venue (22 zones), busy round the clock, by HTTP.",
        report.format_table(["Query", "Rows", "Median, ms", "Slowest of 5, ms"], query_rows),
        f"At 25,000 bursts a second, working out the roll-ups takes {steady_cpu:.0%} of a core with"
        f" 200,000 steady devices, and {rotating_cpu:.0%} with a new address for each burst."
        f" For an idle site it takes {idle_cpu:.2%}.",
    )


if __name__ == "__main__":
    main()
