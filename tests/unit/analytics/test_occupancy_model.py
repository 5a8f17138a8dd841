"""The occupancy model's fit and its 90% interval."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probetrack.analytics.occupancy_model import PRIOR_OCCUPANCY_MODEL, SiteOccupancyModels


def generate_head_counts(seed, count, phones_per_person):
    rng = np.random.default_rng(seed)
    people = rng.integers(20, 200, count).astype(float)
    phones = rng.poisson(people * phones_per_person)
    steady = rng.binomial(phones, 0.1)
    return (
        7_200.0 * np.arange(count),
        np.column_stack([phones - steady, steady, phones**0.5]),
        people,
    )


@pytest.mark.parametrize("phones_per_person", [0.4, 1.0, 3.0])
def test_head_counts_calibrate_the_scale_and_the_interval(phones_per_person):
    model = PRIOR_OCCUPANCY_MODEL.fit_head_counts(*generate_head_counts(1, 40, phones_per_person))
    _, rates, truth = generate_head_counts(2, 2_000, phones_per_person)
    people, low, high = model.estimate_occupancy(rates, np.full(len(truth), 300.0))
    assert people.sum() == pytest.approx(truth.sum(), rel=0.05)
    assert 0.8 <= ((low <= truth) & (truth <= high)).mean() <= 0.97


def generate_small_venue(rng, scale, windows):
    """Return windows of about 20 people, whose scan rate is correlated over 30 minutes."""
    people = rng.poisson(20, windows).astype(float)
    rate_noise = np.convolve(rng.normal(size=windows + 5), np.full(6, 6**-0.5), "valid")
    phones = np.maximum(people + rate_noise * np.sqrt(0.65 * people), 1) / scale / 1.135
    return 300.0 * np.arange(windows), np.outer(phones, [0.9, 0.1, 0.55]), people


@pytest.mark.parametrize(
    ("scale", "count", "max_excess_error"),
    [(1, 1, 0.01), (1, 6, 0.01), (0.5, 6, 0.04), (2, 6, 0.04)],
)
def test_a_few_head_counts_correct_a_small_venue_without_overfitting(
    scale, count, max_excess_error
):
    rng, excess_errors, coverages = np.random.default_rng(5), [], []
    for _ in range(100):
        times, rates, truth = generate_small_venue(rng, scale, 144)
        counted_indexes, uptime_s = rng.permutation(72)[:count], np.full(72, 300.0)
        model = PRIOR_OCCUPANCY_MODEL.fit_head_counts(
            times[counted_indexes], rates[counted_indexes], truth[counted_indexes]
        )
        people, low, high = model.estimate_occupancy(rates[72:], uptime_s)
        ideal, truth = (
            scale * PRIOR_OCCUPANCY_MODEL.estimate_occupancy(rates[72:], uptime_s).people,
            truth[72:],
        )
        excess_errors.append(
            (np.abs(people - truth).sum() - np.abs(ideal - truth).sum()) / truth.sum()
        )
        coverages.append(((low <= truth) & (truth <= high)).mean())
    assert np.mean(excess_errors) < max_excess_error
    assert 0.87 <= np.mean(coverages) <= 0.98
    assert np.quantile(coverages, 0.1) >= 0.75


@pytest.mark.parametrize("has_several_floors", [False, True])
def test_floor_intervals_are_wider_only_with_several_floors(has_several_floors):
    rates = np.tile([900.0, 100, 100], (6, 1))
    model = PRIOR_OCCUPANCY_MODEL.fit_head_counts(
        7_200.0 * np.arange(6), rates, np.full(6, 1_100.0)
    )
    models = SiteOccupancyModels({"site": model}, has_several_floors)
    site, floor = models.estimate_occupancy(["site", "floor:0"], rates[:2], np.full(2, 300.0)).low
    assert site > 0.92 * 1_100
    assert floor < 0.9 * 1_100 if has_several_floors else floor == site


@pytest.mark.parametrize("error_factor", [0, 10, 1_000])
def test_the_fit_is_robust_to_one_outlier(error_factor):
    times, rates, people = generate_head_counts(3, 12, 1.0)
    corrupted = people * np.where(np.arange(12) == 4, error_factor, 1)
    estimate = PRIOR_OCCUPANCY_MODEL.fit_head_counts(times, rates, corrupted).estimate_occupancy(
        rates, np.full(12, 300.0)
    )
    assert estimate.people.sum() == pytest.approx(people.sum(), rel=0.1)


def test_a_zero_head_count_does_not_rescale_busy_periods():
    model = PRIOR_OCCUPANCY_MODEL.fit_head_counts(np.zeros(1), np.array([[0.0, 2, 1]]), np.zeros(1))
    estimate = model.estimate_occupancy(np.array([[90.0, 10, 20]]), np.array([300.0]))
    assert estimate.people[0] == pytest.approx(100, rel=0.25)


@pytest.mark.parametrize("interval_s", [300, 1_800, 86_400])
@pytest.mark.parametrize("phone_rates", [[0, 5, 0], [5, 0, 3], [3, 2, 4]])
@pytest.mark.parametrize("rate_std", [0, 0.1])
def test_repeated_counts_of_two_people_with_five_phones_converge_to_two(
    phone_rates, interval_s, rate_std
):
    rates = np.outer(np.random.default_rng(1).normal(1, rate_std, 12), phone_rates)
    models = (
        PRIOR_OCCUPANCY_MODEL.fit_head_counts(
            interval_s * np.arange(count), rates[:count], np.full(count, 2.0)
        )
        for count in (0, 1, 2, 3, 4, 6, 12)
    )
    errors = np.array([abs(model.weights @ phone_rates - 2) for model in models])
    # Within 0.2 people of the truth, the noise in the rates determines the order.
    assert ((np.diff(errors) < 0) | (errors[1:] < 0.2)).all()
    assert errors[-1] < 0.25


@pytest.mark.parametrize(
    ("devices", "people", "is_expected"),
    [
        *((40, people, True) for people in (400, 4, 0)),
        *((40, people, False) for people in (20, 40, 100)),
        (100, 400, True),
        (4, 40, True),
        (5, 2, False),
        (5, 0, False),
        (0, 5, False),
        (np.nan, 400, False),
    ],
)
def test_only_a_count_far_from_the_interval_is_contradicted(devices, people, is_expected):
    estimate = PRIOR_OCCUPANCY_MODEL.estimate_occupancy(np.array([0, devices, 0]), np.array(300))
    assert estimate.contradicts(np.array(people)) == is_expected


magnitudes = st.sampled_from([0, 0.01, 1, 30, 1e4, 1e7])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(magnitudes, magnitudes, magnitudes, magnitudes), min_size=1, max_size=5))
def test_any_head_counts_give_an_ordered_finite_interval(rows):
    rows = np.array(rows, float)
    counts = np.arange(len(rows)) * 300.0, rows[:, :3], rows[:, 3]
    model = (
        PRIOR_OCCUPANCY_MODEL.fit_head_counts(*counts).inflate_covariance().fit_head_counts(*counts)
    )
    people, low, high = model.estimate_occupancy(rows[:, :3], np.full(len(rows), 300.0))
    assert ((low >= 0) & (low <= people) & (people <= high) & np.isfinite(high)).all()
