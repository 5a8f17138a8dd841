"""Staff, assets, equipment and address rotators, in synthetic crowds with known ground truth."""

import io

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS, RollupAggregator
from probetrack.analytics.areas import WHOLE_SITE
from probetrack.analytics.categories import Category
from probetrack.analytics.metrics.area_metrics import RollupSums
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from tests.support.synthetic_steps import (
    ALL_ONLINE,
    HOUR_S,
    KEY_CHANGE_TIME,
    NOON,
    SITE,
    build_bursts,
    generate_phone_bursts,
    generate_steps,
    sum_deltas,
)

NINE, FIVE_PM, DAY_S = NOON - 3 * HOUR_S, NOON + 5 * HOUR_S, 24 * HOUR_S
MODELS = SiteOccupancyModels({}, has_several_floors=True)


def create_aggregator(categories=frozendict(), site=SITE):
    return RollupAggregator(site, ALL_ONLINE, is_live=False, categories=categories)


def restore_aggregator(aggregator, categories=frozendict(), site=SITE):
    file, restored = io.BytesIO(), create_aggregator(categories, site)
    np.savez(file, allow_pickle=False, **aggregator.create_checkpoint())
    restored.restore_checkpoint(dict(np.load(io.BytesIO(file.getvalue()))))
    return restored


def aggregate_in_steps(parts, step_s=1_800, categories=frozendict(), restart=False):
    times = np.concatenate(parts)["time"]
    watermarks = [*np.arange(times.min() + step_s, times.max() + step_s, step_s), np.inf]
    aggregator, deltas = create_aggregator(categories), []
    for step in generate_steps(parts, watermarks):
        deltas.append(aggregator.process_step(step))
        aggregator = restore_aggregator(aggregator, categories) if restart else aggregator
    return deltas


def estimate_hours(deltas):
    """Return the site's person hours and visitor hours."""
    total = sum_deltas(deltas).filter(place="site").sum()
    values = {name: total[name].to_numpy()[:, None].astype(float) for name in SUM_COLUMNS}
    sums = RollupSums([WHOLE_SITE], total["listened_s"].to_numpy(), values)
    person_s, visitor_s = (
        sums.estimate_person_seconds(MODELS),
        sums.estimate_visitor_seconds(MODELS),
    )
    return person_s.item() / HOUR_S, visitor_s.item() / HOUR_S


def build_walker(device, start, end, **overrides):
    """Return the bursts of a device that changes zone every 10 minutes."""
    times = np.arange(start, end, 50.0) + device % 50 / 10
    return build_bursts(times, device, 10 + 20 * ((times - start) // 600 % 2), **overrides)


def build_stationary(device, start, end, interval_s=45.0, **overrides):
    """Return the bursts of a device on the border of two zones, with position noise."""
    times = np.arange(start, end, interval_s)
    x, y = np.random.default_rng(device).normal(0, 1, (2, len(times))) + np.c_[[20, 10]]
    return build_bursts(times, device, x, y, signature=3, **overrides)


def build_rotator(duration_s, period_s=1.0, signature=7, jitter=0.1, seed=0):
    """One burst in 20 is lost, and one in 20 is located far away."""
    rng = np.random.default_rng(seed)
    slots = np.arange(duration_s / period_s)
    slots = slots[rng.random(len(slots)) > 0.05]
    times = NOON + (slots + rng.uniform(0, jitter, len(slots))) * period_s
    error_std_m = np.where(rng.random(len(slots)) < 0.05, 6, 1.5)
    x, y = rng.normal(0, error_std_m, (2, len(slots))) + np.c_[[30, 15]]
    devices = rng.integers(2**62, size=len(slots))
    return build_bursts(times, devices, x, y, randomized=True, signature=signature)


@pytest.mark.parametrize("is_enrolled", [False, True])
def test_twelve_staff_phones_count_in_occupancy_but_not_in_visits_dwell_or_flows(is_enrolled):
    arrivals = np.linspace(NINE, FIVE_PM - 1_800, 100)
    visitors = [build_walker(100 + i, time, time + 1_500) for i, time in enumerate(arrivals)]
    # Half have a randomised address, and half leave for an hour before they are recognised.
    staff = [build_walker(device, NINE, FIVE_PM, randomized=device % 2) for device in range(1, 13)]
    staff[:6] = [rows[abs(rows["time"] - NOON - 1_800) > 1_800] for rows in staff[:6]]
    categories = dict.fromkeys(range(1, 13), Category.STAFF) if is_enrolled else {}

    deltas = aggregate_in_steps(visitors + staff, categories=categories)

    expected = aggregate_in_steps(visitors)
    visitor_h, _ = estimate_hours(expected)
    assert estimate_hours(deltas) == pytest.approx((visitor_h + 12 * 8 - 6, visitor_h), rel=0.005)
    assert sum_deltas(deltas).filter(place="site")["visits"].sum() == 100
    for name in "dwell", "flows":
        assert_frame_equal(sum_deltas(deltas, name), sum_deltas(expected, name))


def assert_nobody_was_present(deltas):
    sums = sum_deltas(deltas)
    for name in "scans", "steady_s", "staff_s", "peak_s", "visits", "passers":
        assert (sums[name] == 0).all(), name
    assert all(delta.dwell is None or delta.dwell.is_empty() for delta in deltas if delta)


def test_enrolled_assets_are_never_people_at_any_time():
    assets = [build_walker(device, NOON, NOON + HOUR_S) for device in range(1, 12)]
    assets += [build_bursts([NOON + 5], 12), build_bursts([NOON + 9], 13, -3, outside=True)]
    categories = dict.fromkeys(range(1, 14), Category.ASSET)

    deltas = aggregate_in_steps(assets, 300, categories)

    for delta in deltas:
        assert_nobody_was_present([delta])
        assert delta.heat is None
    fixture_s = sum_deltas(deltas).filter(place="site")["fixture_s"].sum()
    assert fixture_s == pytest.approx(11 * HOUR_S, rel=0.01)


def test_equipment_that_is_switched_on_each_morning_is_removed_from_the_whole_day():
    equipment = [
        build_stationary(10 * day + device, NINE + day * DAY_S, FIVE_PM + day * DAY_S)
        for day in (0, 1)
        for device in (1, 2, 3)
    ]

    deltas = aggregate_in_steps(equipment)

    assert_nobody_was_present(deltas)
    assert sum_deltas(deltas, "heat")["seconds"].abs().max() < 1e-6
    fixture_s = sum_deltas(deltas).filter(place="site")["fixture_s"].sum()
    assert fixture_s == pytest.approx(6 * 8 * HOUR_S, rel=0.01)


@pytest.mark.parametrize(
    ("hours", "randomized", "categories"),
    [(1, False, {}), (2.5, False, {}), (4, True, {}), (8, False, {1: Category.VISITOR})],
)
def test_a_visitor_who_sits_still_remains_a_person(hours, randomized, categories):
    visitor = build_stationary(1, NINE, NINE + hours * HOUR_S, randomized=randomized)

    deltas = aggregate_in_steps([visitor], categories=categories)

    assert estimate_hours(deltas) == pytest.approx((hours, hours), rel=0.02)
    assert sum_deltas(deltas).filter(place="site")["visits"].sum() == 1


def test_a_randomised_address_that_never_moves_is_a_fixture_also_after_the_key_change():
    end = KEY_CHANGE_TIME + DAY_S
    parts = [
        build_stationary(1, NOON, end, randomized=True),
        build_stationary(2, end, end + HOUR_S, randomized=True),
    ]

    person_h, _ = estimate_hours(aggregate_in_steps(parts))

    assert person_h * HOUR_S == pytest.approx(2 * 46)  # The first scan of each address remains.


def test_a_device_that_was_staff_is_a_visitor_on_the_next_day():
    parts = [build_walker(1, NINE, FIVE_PM), build_walker(1, NOON + DAY_S, NOON + DAY_S + HOUR_S)]

    deltas = aggregate_in_steps(parts)

    assert estimate_hours(deltas) == pytest.approx((9, 1), rel=0.01)
    assert sum_deltas(deltas).filter(place="site")["visits"].sum() == 1


def test_enrolling_a_device_corrects_its_current_attendance_under_a_changed_plan():
    first, last = generate_steps([build_walker(1, NINE, NOON)], [NOON - HOUR_S, np.inf])
    aggregator, site = create_aggregator(), SITE.model_copy(update={"zones": SITE.zones[::-1]})

    deltas = [aggregator.process_step(first)]
    deltas.append(restore_aggregator(aggregator, {1: Category.ASSET}, site).process_step(last))

    assert estimate_hours(deltas[:1]) == pytest.approx((2, 2), rel=0.01)
    assert_nobody_was_present(deltas)


@pytest.mark.parametrize(
    ("period_s", "signature", "jitter"),
    [(1, 7, 0), (1, 7, 0.1), (1, 0, 0.1), (0.5, 7, 0.1), (3, 7, 0.1), (10, 7, 0.05)],
)
def test_a_device_with_a_new_address_every_period_is_about_one_person(period_s, signature, jitter):
    deltas = aggregate_in_steps([build_rotator(HOUR_S, period_s, signature, jitter)], 300)

    person_h, _ = estimate_hours(deltas)
    assert person_h == pytest.approx(1, abs=0.3)
    assert sum_deltas(deltas)["scans"].min() >= 0


def test_a_rotator_is_corrected_within_half_a_minute_and_is_a_fixture_after_three_hours():
    first_delta = aggregate_in_steps([build_rotator(60, jitter=0)], 30)[0]
    assert estimate_hours([first_delta])[0] * HOUR_S < 3 * 30

    person_h, _ = estimate_hours(aggregate_in_steps([build_rotator(4 * HOUR_S)]))
    assert person_h / 4 < 0.3


def test_a_rotator_in_a_crowd_of_the_same_model_adds_about_one_person():
    crowd, _ = generate_phone_bursts(3, 100, HOUR_S)

    crowd_h, _ = estimate_hours(aggregate_in_steps([crowd]))
    total_h, _ = estimate_hours(aggregate_in_steps([crowd, build_rotator(HOUR_S)]))

    assert total_h - crowd_h == pytest.approx(1, abs=2)


@pytest.mark.parametrize("scans_per_s", [0.3, 1, 5])
def test_a_dense_crowd_at_one_position_is_not_a_rotator(scans_per_s):
    count = int(scans_per_s * HOUR_S)
    times = NOON + np.random.default_rng(8).uniform(0, HOUR_S, count)

    sums = sum_deltas(aggregate_in_steps([build_bursts(times, np.arange(count), randomized=True)]))

    assert sums.filter(place="site").select("scans", "steady_s").sum().row(0) == (count, 0)


def test_corrections_are_independent_of_restarts_and_step_size():
    parts = [
        build_walker(1, NINE, NOON),
        build_walker(1, NOON + HOUR_S, FIVE_PM),
        build_walker(2, NINE, NOON),
        build_stationary(3, NINE, FIVE_PM),
        build_rotator(900),
    ]

    deltas, expected = (
        aggregate_in_steps(parts, 611, restart=True),
        aggregate_in_steps(parts, DAY_S),
    )

    for name in "sums", "dwell", "flows", "heat":
        assert_frame_equal(sum_deltas(deltas, name), sum_deltas(expected, name), check_dtypes=False)


def test_an_erased_device_leaves_nothing_in_the_ledger():
    (step,) = generate_steps([build_walker(1, NINE, NOON)], [NOON + HOUR_S])
    aggregator = create_aggregator()
    aggregator.process_step(step)
    keys = "attendances", "attendance_visits", "ledger_sums", "ledger_heat", "totals"
    assert all(aggregator.create_checkpoint()[key].size for key in keys)

    aggregator.erase_devices(np.array([1]))

    assert not any(aggregator.create_checkpoint()[key].size for key in keys)
