import io

import numpy as np
import pytest
import shapely
from scipy.stats import norm, truncnorm

from probetrack.analytics.zones.membership import ZoneMembershipTracker
from probetrack.analytics.zones.probabilities import get_zone_map
from tests.support.zone_plans import (
    TWO_ZONE_SITE,
    build_hall,
    build_positions,
    build_rectangle,
    compute_expected_counts,
)


@pytest.mark.parametrize("x", [44, 48, 50, 51, 55])
def test_probabilities_are_gaussian_in_open_space(x):
    counts = compute_expected_counts(
        get_zone_map(TWO_ZONE_SITE), build_positions(np.full(610, x), 50, 3)
    )
    east = norm.cdf((x - 50) / 3)
    np.testing.assert_allclose(counts / 610, [1 - east, east], atol=0.01)


def test_overlapping_zones_each_count_a_position_on_their_floor():
    zones = get_zone_map(
        build_hall(40, 40, wing=build_rectangle(0, 0, 30, 40), desk=build_rectangle(5, 5, 15, 15))
    )
    np.testing.assert_allclose(
        compute_expected_counts(zones, build_positions(10, 10, 0.5)), [1, 1], atol=1e-5
    )
    assert not compute_expected_counts(zones, build_positions(10, 10, 0.5, floor=1)).any()
    passer_by = build_positions(10, 10, 0.5)
    passer_by["outside"] = True
    assert not compute_expected_counts(zones, passer_by).any()


@pytest.mark.parametrize("noise_m", [2, 5, 12])
def test_uncertain_positions_of_a_uniform_crowd_give_uniform_counts(noise_m):
    """The positions are exact posteriors of a crowd that fills a 20 m room, in 4 m zones."""
    rng = np.random.default_rng(1)
    observed = rng.uniform(0, 20, (2, 20_000)) + rng.normal(0, noise_m, (2, 20_000))
    knots = np.linspace(observed.min(), observed.max(), 60)
    moments = truncnorm.stats(-knots / noise_m, (20 - knots) / noise_m, knots, noise_m)
    mean, variance = (np.interp(observed, knots, moment) for moment in moments)
    tiles = {
        f"{x} {y}": build_rectangle(x, y, x + 4, y + 4)
        for x in range(0, 20, 4)
        for y in range(0, 20, 4)
    }

    counts = compute_expected_counts(
        get_zone_map(build_hall(20, 20, **tiles)), build_positions(*mean, variance.mean(0) ** 0.5)
    )

    assert counts.sum() == pytest.approx(20_000, rel=1e-3)
    np.testing.assert_allclose(counts, 800, rtol=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_an_exact_position_matches_point_in_polygon(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    spokes = np.c_[np.cos(angles), np.sin(angles)]
    stars = [rng.uniform(0, 30, 2) + spokes * rng.uniform(1, 12, (9, 1)) for _ in range(20)]
    zones = get_zone_map(
        build_hall(30, 30, **{f"z{i}": star.tolist() for i, star in enumerate(stars)})
    )
    points = rng.uniform(0, 30, (500, 2))

    memberships = zones.compute_probabilities(build_positions(*points.T, 0))

    actual = np.zeros((500, 20), bool)
    actual[memberships.row, memberships.zone] = True
    polygons = np.array([shapely.Polygon(s) for s in stars])
    point_geometries = shapely.points(points)[:, None]
    is_unambiguous = shapely.distance(shapely.boundary(polygons), point_geometries) > 0.1
    np.testing.assert_array_equal(
        actual[is_unambiguous], shapely.contains(polygons, point_geometries)[is_unambiguous]
    )


def test_probabilities_over_two_thousand_zones_sum_to_one():
    tiles = {
        f"{x} {y}": build_rectangle(x, y, x + 2, y + 2)
        for x in range(0, 100, 2)
        for y in range(0, 80, 2)
    }
    memberships = get_zone_map(build_hall(100, 80, **tiles)).compute_probabilities(
        build_positions(np.linspace(1, 99, 300), 40, 15)
    )
    np.testing.assert_allclose(np.bincount(memberships.row, memberships.probability), 1, atol=1e-2)


def test_invalid_positions_and_sites_without_zones_give_no_probabilities():
    invalid = build_positions([np.nan, 1e30, 10, -500], 10, [1, 1, np.inf, 1])
    assert not len(get_zone_map(TWO_ZONE_SITE).compute_probabilities(invalid).row)
    no_zones = get_zone_map(build_hall(10, 10))
    assert not len(no_zones.compute_probabilities(build_positions(5, 5, 1)).row)
    assert not no_zones.is_possibly_private(build_positions(5, 5, 1)).any()
    assert not len(ZoneMembershipTracker(no_zones).process_positions(build_positions(5, 5, 1)))


def test_a_position_in_or_near_a_private_zone_may_be_private():
    zones = get_zone_map(
        build_hall(
            60, 60, ["wc"], wc=build_rectangle(20, 20, 26, 26), shop=build_rectangle(0, 0, 60, 60)
        )
    )
    positions = build_positions([23, 23, 27, 27, 40], 23, [0.5, 25, 2, 0.2, 2])
    assert zones.is_possibly_private(positions).tolist() == [True, True, True, False, False]
    positions["floor"] = 1
    assert not zones.is_possibly_private(positions).any()


def format_crossings(crossings, site=TWO_ZONE_SITE):
    return [
        ("+" if crossing["entered"] else "-") + site.zones[crossing["zone"]].id
        for crossing in crossings
    ]


def test_a_walk_crosses_once_and_is_dated_to_the_crossing():
    x = np.linspace(20, 80, 121)
    positions = build_positions(
        x + np.random.default_rng(2).normal(0, 1, 121), 50, 1.5, interval_s=0.5
    )
    membership = ZoneMembershipTracker(get_zone_map(TWO_ZONE_SITE))

    crossings = np.concatenate(
        [membership.process_positions(positions), membership.end_visits(np.array([1]))]
    )

    assert sorted(format_crossings(crossings)) == ["+east", "+west", "-east", "-west"]
    np.testing.assert_allclose(crossings["time"][1:3], positions["time"][60], atol=4)
    assert crossings["time"][3] == positions["time"][-1]
    assert not len(membership.create_checkpoint()["zone_visits"])


def test_one_accurate_distant_position_changes_the_zone():
    crossings = ZoneMembershipTracker(get_zone_map(TWO_ZONE_SITE)).process_positions(
        build_positions([20, 80], 50, 2, interval_s=60)
    )
    assert format_crossings(crossings) == ["+west", "-west", "+east"]


@pytest.mark.parametrize("interval_s", [0.5, 10])
@pytest.mark.parametrize("boundary_offset_m", [0, 1, 2, 4])
def test_hysteresis_suppresses_crossings_of_a_stationary_device_at_a_boundary(
    boundary_offset_m, interval_s
):
    x, y = np.random.default_rng(3).normal([[50 + boundary_offset_m], [50]], 2, (2, 20_000))
    crossings = ZoneMembershipTracker(get_zone_map(TWO_ZONE_SITE)).process_positions(
        build_positions(x, y, 2, interval_s=interval_s)
    )
    raw_crossing_count = np.count_nonzero(np.diff(x > 50))
    assert np.count_nonzero(crossings["entered"]) < raw_crossing_count / 200


def test_a_small_move_changes_the_zone_after_a_stationary_day():
    x = np.append(np.full(8_640, 48), np.full(12, 52))
    positions = build_positions(x, 50, 2)
    crossings = ZoneMembershipTracker(get_zone_map(TWO_ZONE_SITE)).process_positions(positions)
    assert sorted(format_crossings(crossings[1:])) == ["+east", "-west"]
    assert crossings["time"][1:].tolist() == [positions["time"][8_640]] * 2


def test_a_zone_about_as_small_as_the_uncertainty_is_entered():
    site = build_hall(60, 60, stall=build_rectangle(27, 27, 33, 33))
    x, y = 30 + np.random.default_rng(4).normal(0, 1.5, (2, 30))
    assert format_crossings(
        ZoneMembershipTracker(get_zone_map(site)).process_positions(build_positions(x, y, 3)), site
    ) == ["+stall"]


@pytest.mark.parametrize("seed", range(3))
def test_crossings_are_independent_of_batching_and_checkpoints(seed):
    rng = np.random.default_rng(seed)
    visit = rng.integers(0, 30, 2_000)
    x = 50 + 30 * np.sin(np.arange(2_000) / 100 + visit) + rng.normal(0, 3, 2_000)
    positions = build_positions(x, 50, 3, interval_s=0.3, visit=visit)
    zones = get_zone_map(TWO_ZONE_SITE)
    expected = ZoneMembershipTracker(zones).process_positions(positions)

    membership, parts = ZoneMembershipTracker(zones), []
    for chunk in np.split(positions, np.sort(rng.integers(0, 2_000, 40))):
        parts.append(membership.process_positions(chunk))
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **membership.create_checkpoint())
        membership = ZoneMembershipTracker(zones)
        membership.restore_checkpoint(np.load(io.BytesIO(file.getvalue())))

    assert len(expected) > 100
    assert 0 not in expected["visit"]
    assert np.concatenate(parts).tolist() == expected.tolist()


def test_stays_follow_zone_ids_through_a_change_of_plan():
    before = ZoneMembershipTracker(get_zone_map(TWO_ZONE_SITE))
    before.process_positions(build_positions([20, 80], 50, 1, visit=[1, 2]))
    changed = build_hall(
        100, 100, east=build_rectangle(50, 0, 100, 100), corner=build_rectangle(0, 0, 5, 5)
    )
    after = ZoneMembershipTracker(get_zone_map(changed))

    after.restore_checkpoint(before.create_checkpoint())

    assert after.list_open_stays()[["visit", "zone"]].tolist() == [(2, 0)]
    assert format_crossings(after.end_visits(np.array([1, 2, 3])), changed) == ["-east"]
