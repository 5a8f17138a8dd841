"""The roll-up aggregator, on synthetic crowds with known ground truth."""

import io

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from probetrack.analytics.aggregation.aggregator import RollupAggregator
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


def aggregate_bursts(*parts):
    return sum_deltas(
        [
            RollupAggregator(SITE, ALL_ONLINE, is_live=False).process_step(
                next(generate_steps(parts, [np.inf]))
            )
        ]
    )


def generate_walker_bursts():
    times = NOON + np.arange(0, 400, 9.0)
    x = np.where(times < NOON + 200, 10, 30)
    return [build_bursts(times + 13 * device, device, x) for device in range(1, 9)]


@pytest.mark.parametrize("count", [10, 1_000])
def test_scan_count_is_independent_of_address_rotation_and_crowd_density(count):
    bursts, scans = generate_phone_bursts(1, count, 200_000 // count)
    site = aggregate_bursts(bursts).filter(place="site").sum()
    assert site["scans"][0] == pytest.approx(scans, rel=0.05)
    assert site["addresses"][0] == 3 * scans


def test_steady_time_is_independent_of_burst_rate():
    frequent = build_bursts(NOON + np.arange(0, 900, 0.5), 1)
    infrequent = build_bursts(NOON + np.arange(0, 900, 60), 2, 30)
    by_area = aggregate_bursts(frequent, infrequent).group_by("place").agg(pl.sum("steady_s"))
    expected = {"site": 1_800, "floor:0": 1_800, "floor:1": 0, "zone:z0": 900, "zone:z20": 900}
    assert dict(by_area.rows()) == pytest.approx(expected, rel=0.03)


def test_a_stationary_device_stays_a_fixture_after_key_change_and_a_moving_one_is_steady():
    evening = KEY_CHANGE_TIME + np.arange(-4 * HOUR_S, 0, 60)
    morning = KEY_CHANGE_TIME + np.arange(5, HOUR_S, 60)
    patrol_x_m = 10 + 40 * (np.arange(len(evening)) // 20 % 2)
    deltas = RollupAggregator(SITE, ALL_ONLINE, is_live=False).process_step(
        next(
            generate_steps(
                [
                    build_bursts(evening, 1, 30),
                    build_bursts(morning, 2, 30),
                    build_bursts(evening, 3, patrol_x_m),
                    build_bursts(morning, 4, 50),
                ],
                [np.inf],
            )
        )
    )
    late = deltas.sums.filter(pl.col("time") >= KEY_CHANGE_TIME - HOUR_S / 2, place="site").sum()
    assert (late["fixture_s"][0], late["steady_s"][0]) == pytest.approx(
        (1.5 * HOUR_S,) * 2, rel=0.02
    )
    assert deltas.dwell.filter(place="site")["visits"].sum() == 2


def test_passers_by_are_counted_once_and_neighbours_are_excluded():
    site = aggregate_bursts(
        build_bursts(
            NOON + np.array([0, 0.2]), [1, 2], -3, outside=True, randomized=True, signature=7
        ),
        build_bursts(NOON + np.array([50, 60, 70]), 3, -3, outside=True),
        build_bursts(NOON + np.arange(0, HOUR_S, 30), 4, -3, outside=True),
    ).sum()
    assert site.select("scans", "steady_s", "addresses").row(0) == (0, 0, 0)
    # One side of the street is 68 m, or 50 s: a mean of 1.26 scans, and at least one for 72% of
    # phones.
    assert site["passers"][0] == pytest.approx(1.15 / 1.26 + 1.15 / 0.715, rel=0.01)


def generate_street_bursts(passer_by_count, neighbour_count=0, hours=6):
    """Return the bursts of visitors, passers-by and neighbours, with 40 phone models.

    Sixty visitors move every 4 minutes. A third of their scans at the south wall are located
    outside. A passer-by takes 50 s to walk along that wall.
    """
    rng, seconds, parts = np.random.default_rng(6), hours * HOUR_S, []

    def add_scans(start, length_s, x, y, speed_m_s=0.0, outside_fraction=1.0, signature=None):
        after_s = rng.uniform(0, length_s, rng.poisson(length_s / 40))
        outside = rng.random(len(after_s)) < outside_fraction
        x = x + speed_m_s * after_s + rng.normal(0, 1.5, len(after_s))
        fields = {
            "outside": outside,
            "randomized": True,
            "signature": signature or sample_signature(),
        }
        devices = rng.integers(2**60, size=len(x))
        parts.append(
            build_bursts(NOON + start + after_s, devices, x, np.where(outside, -2, y), **fields)
        )

    def sample_signature():
        return 1 + rng.zipf(1.3) % 40

    for arrival in rng.uniform(0, seconds, 60 * seconds // 1_440):
        signature = sample_signature()
        for stop, (x, y) in enumerate(rng.uniform(0, 60, (6, 2)) * [1, 0.5]):
            add_scans(arrival + 240 * stop, 240, x, y, 0, (y < 4) / 3, signature)
    for arrival in rng.uniform(0, seconds, passer_by_count):
        if rng.random() < 1 / 1.15:
            add_scans(arrival, 50, -4, -2, 1.35)
    for x in rng.uniform(0, 60, neighbour_count):
        add_scans(0, seconds, x, -2)
    return parts


@pytest.mark.parametrize(
    ("passer_by_count", "neighbour_count"), [(0, 0), (1_000, 0), (1_000, 4), (5_000, 0)]
)
def test_passer_by_count_excludes_visitors_at_the_wall_and_neighbours(
    passer_by_count, neighbour_count
):
    # About 1,400 of the visitors' scans and 2,200 of the neighbours' are located outside.
    sums = aggregate_bursts(*generate_street_bursts(passer_by_count, neighbour_count))
    assert sums["passers"].min() >= 0
    assert sums["passers"].sum() == pytest.approx(passer_by_count, rel=0.15, abs=150)


def test_a_checkpoint_without_passer_by_state_is_restored():
    first, last = generate_steps(generate_walker_bursts(), [NOON + 300, np.inf])
    aggregator = RollupAggregator(SITE, ALL_ONLINE, is_live=False)
    restored = RollupAggregator(SITE, ALL_ONLINE, is_live=False)
    aggregator.process_step(first)
    restored.restore_checkpoint(
        {k: v.copy() for k, v in aggregator.create_checkpoint().items() if "street" not in k}
    )
    assert_frame_equal(
        sum_deltas([restored.process_step(last)]), sum_deltas([aggregator.process_step(last)])
    )


def test_uptime_is_absent_in_an_outage_and_recorded_for_an_empty_site():
    def get_online_mask(watermark):
        return np.array([1, 0, 0, 0], np.bool_) if watermark > NOON + 900 else ALL_ONLINE

    aggregator = RollupAggregator(SITE, ALL_ONLINE, is_live=True)
    watermarks = [0, *(NOON + np.r_[0:301, 900:1_241])]
    sums = sum_deltas(
        map(
            aggregator.process_step,
            generate_steps([build_bursts([], 1)], watermarks, get_online_mask),
        )
    )
    sums = sums.filter(pl.col("time") < NOON + 1_200).with_columns(pl.col("time") - NOON)
    assert sums.select("time", "place", "listened_s", "covered_s").rows() == [
        (0, "floor:0", 300, 300),
        (0, "floor:1", 300, 300),
        (0, "site", 300, 300),
        (900, "floor:0", 300, 150),
        (900, "site", 300, 75),
    ]


def test_a_long_gap_between_readings_is_not_uptime():
    sums = aggregate_bursts(
        *(build_bursts(start + np.arange(0, 101, 10), 1) for start in (1e9, NOON))
    )
    assert sums.filter(place="site")["listened_s"].to_list() == [100, 100]


def round_trip_checkpoint(aggregator, site):
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **aggregator.create_checkpoint())
    restored = RollupAggregator(site, np.ones(len(site.sniffers), np.bool_), is_live=False)
    restored.restore_checkpoint(dict(np.load(io.BytesIO(file.getvalue()))))
    return restored


def test_sums_are_independent_of_restarts_and_step_size():
    crowd = [
        generate_phone_bursts(2, 30, 500)[0],
        *generate_walker_bursts(),
        build_bursts([NOON + 30], 99),
    ]
    crowd += [part[part["time"] < NOON + 500] for part in generate_street_bursts(400, hours=1)]
    single_step_deltas = [
        RollupAggregator(SITE, ALL_ONLINE, is_live=False).process_step(
            next(generate_steps(crowd, [np.inf]))
        )
    ]
    aggregator, deltas = RollupAggregator(SITE, ALL_ONLINE, is_live=False), []
    for index, step in enumerate(
        generate_steps(crowd, [*(NOON + np.arange(0, 1_200, 3.7)), np.inf])
    ):
        deltas.append(aggregator.process_step(step))
        if index % 7 == 0:
            aggregator = round_trip_checkpoint(aggregator, SITE)
    for name in "sums", "dwell", "flows", "heat":
        assert_frame_equal(sum_deltas(deltas, name), sum_deltas(single_step_deltas, name))
    assert sum_deltas(single_step_deltas, "flows")["moves"].sum() == 3 * 8
    # Every visit has ended, so no per-visit state remains.
    nonempty_keys = {k for k, v in aggregator.create_checkpoint().items() if v.size}
    nonempty_keys -= {"uptime_times", "uptime_online", "uptime_sniffers"}
    assert nonempty_keys == {"floors", "moments", "next_sweep", "street_tally", "zone_ids"}


def test_a_visit_continues_when_floors_and_zones_change():
    other = SITE.model_copy(update={"floors": SITE.floors[::-1], "zones": SITE.zones[1:]})
    aggregator = RollupAggregator(SITE, ALL_ONLINE, is_live=False)
    *before, last = generate_steps(generate_walker_bursts(), [NOON + 350, NOON + 352, np.inf])
    deltas = [aggregator.process_step(step) for step in before]
    last.positions["floor"] = 1
    deltas.append(round_trip_checkpoint(aggregator, other).process_step(last))
    visits = sum_deltas(deltas).group_by("place").agg(pl.sum("visits"), pl.sum("visit_s") / 8)
    assert {area_key: (n, round(s, -2)) for area_key, n, s in visits.rows() if n} == {
        "site": (8, 400),
        "floor:0": (8, 400),
        "zone:z20": (8, 200),
    }


def test_an_erased_device_is_absent_from_the_checkpoint():
    aggregator = RollupAggregator(SITE, ALL_ONLINE, is_live=False)
    for step in generate_steps(generate_walker_bursts(), [NOON + 300, NOON + 304]):
        aggregator.process_step(step)
    aggregator.erase_devices(np.arange(2, 9))
    saved = aggregator.create_checkpoint()
    assert set(saved["addresses"]["device"]) == set(saved["positions"]["device"]) | {1} == {1}
    for name in "totals", "crossings", "zone_visits":
        assert set(saved[name]["visit"]) == set(saved["addresses"]["visit"])
