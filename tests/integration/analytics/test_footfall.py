"""Arrivals, flows and viewers' totals, from the stored roll-ups of a crowd with known visits."""

import numpy as np
import pytest
import shapely

from probetrack.analytics.areas import find_area
from probetrack.analytics.metrics.privacy_policy import OPERATOR_POLICY, VIEWER_POLICY
from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.analytics_reports import build_flow_report, build_visit_report
from probetrack.common.records import BURST, MEASUREMENT, POSITION, Bursts
from probetrack.simulate.scenario import DEFAULT_START
from probetrack.simulate.venue import build_venue
from probetrack.track.pipeline import Step
from tests.support.rollups import store_steps

MUSEUM = build_venue(200)
MIDNIGHT = int(DEFAULT_START) - 12 * HOUR_S
HOURLY_ARRIVALS = {9: 23, 10: 90, 11: 150, 12: 130, 13: 140, 14: 150, 15: 90, 16: 15}
DAILY_ARRIVALS = sum(HOURLY_ARRIVALS.values())
SHOP_STAY_S = 100


def generate_positions(rng, day, median_dwell_s, hourly_arrivals=HOURLY_ARRIVALS):
    """Visitors are detected only in the shop and then in a gallery upstairs.

    20 of 23 have a phone, of which 4 keep their address. Every fourth goes to the library.
    """
    arrivals = np.concatenate(
        [hour + (np.arange(count) + 0.5) / count for hour, count in hourly_arrivals.items()]
    )
    zones, parts = {zone.id: zone for zone in MUSEUM.zones}, []
    for index, arrival in enumerate(MIDNIGHT + day * DAY_S + arrivals * HOUR_S):
        if index % 23 in (3, 11, 19):
            continue
        is_steady = index % 23 in (0, 6, 12, 17)
        dwell_s = median_dwell_s * (0.4, 0.7, 1, 1.4, 2.2)[index % 5]
        elapsed_s = np.arange(rng.uniform(0, 40), dwell_s, 40)
        positions = np.zeros(len(elapsed_s), POSITION)
        positions["time"], positions["accuracy"] = arrival + elapsed_s, 1
        positions["device"] = rng.integers(2**60, size=1 if is_steady else len(positions))
        positions["opens"] = not is_steady  # `build_step` reads this as a randomised address.
        gallery = "space" if index % 4 else "library"
        for zone, rows in ("shop", elapsed_s < SHOP_STAY_S), (gallery, elapsed_s >= SHOP_STAY_S):
            centre = shapely.Polygon(zones[zone].polygon).centroid
            positions["x"][rows], positions["y"][rows] = centre.x, centre.y + 1.5
            positions["floor"][rows] = MUSEUM.floor_ids.index(zones[zone].floor)
        parts.append(positions)
    # A neighbour's device shows that the sniffers are online all day.
    neighbour = np.zeros(DAY_S // 60, POSITION)
    neighbour["time"] = MIDNIGHT + day * DAY_S + 60 * np.arange(len(neighbour))
    neighbour["device"], neighbour["outside"], neighbour["accuracy"] = 1, True, 1
    return np.concatenate([*parts, neighbour], dtype=POSITION)


def build_step(positions, watermark=np.inf):
    positions = positions[np.argsort(positions["time"])]
    bursts = np.zeros(len(positions), BURST)
    bursts["randomized"] = positions["opens"]
    online_mask = np.ones(len(MUSEUM.sniffers), np.bool_)
    batch = Bursts(bursts, np.zeros(0, MEASUREMENT))
    return Step(positions, batch, positions[:0], np.zeros(0, int), watermark, online_mask)


@pytest.fixture(scope="module")
def build_query(backend):
    """Day 1 has longer visits than day 0, and people are present at the midnight after day 2."""
    rng = np.random.default_rng(1)
    days = [generate_positions(rng, 0, 1_500), generate_positions(rng, 1, 1_900)]
    days += [
        generate_positions(rng, 2, 1_700, {22: 200, 23: 200}),
        generate_positions(rng, 3, 1_700),
    ]
    with backend.database.connect() as connection:
        site = store_steps(
            connection, "footfall", MUSEUM, [build_step(np.concatenate(days, dtype=POSITION))]
        )

        def build(start_hour, end_hour, policy=OPERATOR_POLICY, zone=None):
            start, end = (MIDNIGHT + hour * HOUR_S for hour in (start_hour, end_hour))
            area = find_area(MUSEUM, None, zone)
            return AnalyticsQuery(connection, site, policy, area, start, end)

        yield build


def get_total(query, interval="all"):
    return build_visit_report(query, interval).metadata["total"]


@pytest.mark.parametrize("policy", [OPERATOR_POLICY, VIEWER_POLICY])
def test_a_days_visits_are_the_same_alone_and_with_other_days(build_query, policy):
    together = build_visit_report(build_query(0, 96, policy), "1d").table
    for day in range(4):
        alone = get_total(build_query(24 * day, 24 * day + 24, policy), "1h")
        assert together.drop("time", "end").row(day, named=True) == alone
    assert together["visits"][0] == pytest.approx(DAILY_ARRIVALS, rel=0.05)
    assert together["low"][0] < DAILY_ARRIVALS < together["high"][0]


@pytest.mark.parametrize("zone", [None, "shop"])
def test_visits_are_additive_over_any_intervals(build_query, zone):
    expected = get_total(build_query(0, 96, zone=zone))["visits"]
    for interval in "5m", "15m", "1h", "1d", "1w":
        visits = build_visit_report(build_query(0, 96, zone=zone), interval).table["visits"]
        assert visits.min() >= 0
        assert visits.sum() == pytest.approx(expected, abs=0.5)
    parts = (0, 11.25), (11.25, 37), (37, 96)
    totals = [get_total(build_query(*hours, zone=zone))["visits"] for hours in parts]
    assert sum(totals) == pytest.approx(expected, abs=0.02)


def test_the_opening_and_closing_hours_have_arrivals_and_not_presence(build_query):
    hours = build_visit_report(build_query(0, 24), "1h").table
    for hour, expected in HOURLY_ARRIVALS.items():
        assert hours["visits"][hour] == pytest.approx(expected, rel=0.2)
        assert hours["low"][hour] < expected < hours["high"][hour]
    assert hours["visits"][:9].sum() == 0
    assert hours["visits"][17:].sum() < 3


def test_visitors_present_at_midnight_count_on_the_day_they_arrived(build_query):
    assert get_total(build_query(48, 72))["visits"] == pytest.approx(400, rel=0.08)
    assert get_total(build_query(72, 80))["visits"] < 15


def test_visitors_who_are_still_present_count_in_the_live_day(backend):
    now = MIDNIGHT + 36 * HOUR_S
    rng = np.random.default_rng(2)
    days = [generate_positions(rng, day, 1_500) for day in range(2)]
    positions = np.concatenate(days, dtype=POSITION)
    with backend.database.connect() as connection:
        steps = [build_step(positions[positions["time"] < now], now)]
        site = store_steps(connection, "footfall-live", MUSEUM, steps, is_live=True)
        total = get_total(
            AnalyticsQuery(connection, site, OPERATOR_POLICY, start=now - 12 * HOUR_S)
        )
    assert total["visits"] == pytest.approx(23 + 90 + 150, rel=0.08)


def test_flows_follow_the_plan_and_are_scaled_to_all_visitors(build_query):
    flows = build_flow_report(build_query(0, 24)).table
    moves = {
        (row[0], row[1]): row[2] for row in flows.select("from_zone", "to_zone", "moves").rows()
    }
    hall_routes = {"entrance": 1, "shop": 1}
    expected = {(None, "entrance"): 1, ("entrance", None): 1}
    for zone, fraction in hall_routes.items():
        expected |= {(zone, "great-hall"): fraction, ("great-hall", zone): fraction}
    for zone, fraction in {"great-hall": 1, "space": 0.75, "library": 0.25}.items():
        expected |= {(zone, "upper-hall"): fraction, ("upper-hall", zone): fraction}
    assert moves == pytest.approx(
        {move: DAILY_ARRIVALS * f for move, f in expected.items()}, rel=0.1
    )
    assert moves[None, "entrance"] == round(get_total(build_query(0, 24))["visits"])
    viewer_flows = build_flow_report(build_query(0, 24, VIEWER_POLICY)).table
    assert viewer_flows["moves"].to_list() == pytest.approx(flows["moves"].to_list(), rel=0.1)


@pytest.mark.parametrize("interval", ["5m", "1h", "all"])
@pytest.mark.parametrize(("zone", "fraction"), [("shop", 1), ("library", 0.25)])
def test_a_viewer_gets_a_zones_daily_visits_rounded_once(build_query, zone, fraction, interval):
    """The shop's mean occupancy is under five in every hour."""
    exact = get_total(build_query(0, 24, zone=zone))["visits"]
    assert exact == pytest.approx(fraction * DAILY_ARRIVALS, rel=0.1)
    assert get_total(build_query(0, 24, VIEWER_POLICY, zone), interval)["visits"] == exact // 5 * 5


@pytest.mark.parametrize("zone", [None, "shop", "library"])
def test_a_viewers_total_over_any_range_is_close_or_withheld(build_query, zone):
    shown_count = 0
    for hours in (8, 20), (0, 12), (13, 37), (11, 14), (15, 34), (16, 22), (5, 90):
        exact = get_total(build_query(*hours, zone=zone))["visits"]
        total = get_total(build_query(*hours, VIEWER_POLICY, zone))
        assert total["withheld"] == (total["visits"] is None)
        if not total["withheld"]:
            shown_count += 1
            assert total["visits"] == pytest.approx(exact, rel=0.05, abs=10)
            assert total["visits"] % 5 == 0
    assert shown_count >= 4


def test_a_viewer_gets_no_sum_of_suppressed_hours(backend):
    """Three people arrive in each hour of the morning, and a crowd in the afternoon."""
    hourly_arrivals = dict.fromkeys(range(5, 12), 3) | {12: 12, 15: 200}
    positions = generate_positions(np.random.default_rng(3), 0, 600, hourly_arrivals)
    with backend.database.connect() as connection:
        site = store_steps(connection, "footfall-quiet", MUSEUM, [build_step(positions)])
        exact, total = (
            get_total(
                AnalyticsQuery(connection, site, policy, start=MIDNIGHT, end=MIDNIGHT + 14 * HOUR_S)
            )
            for policy in (OPERATOR_POLICY, VIEWER_POLICY)
        )
    assert exact["visits"] == pytest.approx(33, rel=0.2)
    assert (total["visits"], total["low"], total["withheld"]) == (None, None, True)
