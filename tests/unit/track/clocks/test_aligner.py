"""Seeded properties of clock alignment, on traffic whose true times are known."""

import numpy as np
import pytest

from probetrack.common.records import allocate_readings
from probetrack.track.clocks import aligner as aligner_module
from probetrack.track.clocks.aligner import ClockAligner
from probetrack.track.clocks.restarts import TIMER_PERIOD_S
from probetrack.track.clocks.sample import ReadingSample
from tests.support.clocks import make_traffic, skew_clocks
from tests.support.rooms import START_TIME_S

SNIFFER_IDS = [f"s{index}" for index in range(8)]
TOLERANCE_S = 0.025  # A sniffer that misses a burst's first frame starts it 0.02 s later.


def align_times(readings, chunk_count=3, is_chronological=True):
    aligner = ClockAligner(START_TIME_S + 1e6, is_chronological=is_chronological)
    chunks = np.array_split(readings.copy(), chunk_count)
    for chunk in chunks:
        aligner.add_readings(chunk)
    aligner.estimate_offsets()
    for chunk in chunks:
        aligner.correct_times(chunk)
    return np.concatenate(chunks)["time"], aligner.build_reports(SNIFFER_IDS)


def assert_times_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE_S)


@pytest.mark.parametrize("seed", range(18))
def test_random_offsets_and_drifts_are_recovered_on_the_reference_clock(seed):
    rng = np.random.default_rng(seed)
    readings = make_traffic(
        rng,
        duration_s=rng.choice([600, 7_200, 86_400]),
        device_count=[None, 4, 40][seed % 3],
        has_sequence=seed % 2,
    )
    offsets_s = rng.permutation([-2, -1, 0, 1, 2]) * rng.choice([0.5, 15, 3_600])
    drifts_ppm = rng.uniform(-50, 50, 5)

    times, reports = align_times(skew_clocks(readings, offsets_s, drifts_ppm))

    [reference] = {SNIFFER_IDS.index(report.reference) for report in reports.values()}
    expected = skew_clocks(readings, [offsets_s[reference]] * 5, drifts_ppm[reference])
    assert_times_close(times, expected["time"])


@pytest.mark.parametrize("seed", range(12))
def test_clocks_that_agree_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    readings = make_traffic(
        rng,
        burst_count=rng.choice([8, 60, 400]),
        device_count=[None, 1, 10][seed % 3],
        has_sequence=seed % 2,
    )
    readings = skew_clocks(readings, rng.uniform(-0.04, 0.04, 5))

    times, reports = align_times(readings)

    assert times.tobytes() == readings["time"].tobytes()
    assert not any(report.is_corrected for report in reports.values())


def test_a_periodic_device_that_passes_the_sniffers_in_turn_is_no_offset():
    readings = allocate_readings(40 * 2 * 6)
    device, sniffer, step = np.unravel_index(range(len(readings)), (40, 2, 6))
    readings["time"] = START_TIME_S + 97 * device + 10 * (step + 4 * sniffer)
    readings["device"], readings["sniffer"] = device, sniffer

    assert align_times(readings)[0].tolist() == readings["time"].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_sniffers_that_share_devices_but_no_transmission_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    readings = make_traffic(rng, device_count=5, has_sequence=False)
    readings["time"] = np.sort(START_TIME_S + rng.uniform(0, 7_200, len(readings)))

    assert align_times(readings)[0].tolist() == readings["time"].tolist()


@pytest.mark.parametrize(
    ("offsets_s", "expected_reference"),
    [
        ([5, 0, 6, 0, 7], "s1"),  # the majority, though the median is s0
        ([9, -3, 1, 4, -8], "s2"),  # the median
        ([50 - START_TIME_S] * 4 + [0], "s4"),  # a wall clock over clocks from boot
        ([1e9, 1e9, 1e9, 0, 1e9], "s3"),  # a possible clock over future ones
    ],
)
def test_the_reference_is_the_most_plausible_clock(offsets_s, expected_reference):
    readings = make_traffic(np.random.default_rng(1))

    times, reports = align_times(skew_clocks(readings, offsets_s))

    reference_offset_s = offsets_s[SNIFFER_IDS.index(expected_reference)]
    assert {report.reference for report in reports.values()} == {expected_reference}
    assert_times_close(times, readings["time"] + reference_offset_s)
    actual_offsets_s = [report.offset_s for report in reports.values()]
    assert_times_close(actual_offsets_s, np.subtract(offsets_s, reference_offset_s))


def test_sniffers_along_a_corridor_are_aligned_through_their_neighbours():
    readings = make_traffic(np.random.default_rng(2), sniffer_count=8, burst_count=800)
    readings = readings[np.isin(readings["sniffer"] - readings["device"] % 7, [0, 1])]

    times, _ = align_times(skew_clocks(readings, [0, 3, -7, 20, 1, 3_600, 2, 0]))

    assert_times_close(times, readings["time"])


@pytest.mark.parametrize("has_sequence", [False, True])
@pytest.mark.parametrize("sniffer", range(3))
def test_an_offset_that_differs_between_days_is_corrected_on_each(sniffer, has_sequence):
    rng = np.random.default_rng(sniffer)
    readings = make_traffic(rng, sniffer_count=3, has_sequence=has_sequence)
    days = readings["device"] % 4
    readings["time"] += 86_400 * days
    skewed = readings.copy()
    skewed["time"] += np.array([0, 0.6, 0, -0.7])[days] * (readings["sniffer"] == sniffer)

    assert_times_close(align_times(skewed)[0], readings["time"])


def test_times_in_whole_seconds_are_aligned_to_a_second():
    readings = make_traffic(np.random.default_rng(3), has_sequence=False)
    skewed = skew_clocks(readings, [0, 0, 0, 3_600.5, -40.4])
    skewed["time"] = skewed["time"].round()

    assert np.abs(align_times(skewed)[0] - readings["time"]).max() < 1.1


@pytest.mark.parametrize("device_count", [None, 3])
def test_a_small_sample_still_gives_offset_and_drift(monkeypatch, device_count):
    monkeypatch.setattr(aligner_module, "SAMPLE_CAPACITY", 2_000)
    rng = np.random.default_rng(4)
    readings = make_traffic(rng, burst_count=3_000, duration_s=20_000, device_count=device_count)

    times, reports = align_times(skew_clocks(readings, [0, 0, 0, 9, -2], [0, 0, 0, 40, -25]), 20)

    assert_times_close(times, readings["time"])
    assert reports["s3"].drift_ppm == pytest.approx(40, abs=1)


def test_the_sample_is_bounded_and_independent_of_chunking():
    readings = make_traffic(np.random.default_rng(5), burst_count=2_000)
    results = []
    for chunk_count in (1, 50):
        sample = ReadingSample(1_000)
        for chunk in np.array_split(readings, chunk_count):
            sample.add_readings(chunk, chunk["time"])
        results.append(sample.get_rows().tolist())

    assert results[0] == results[1]
    assert 400 < len(results[0]) <= 1_000


@pytest.mark.parametrize("is_chronological", [False, True])
@pytest.mark.parametrize("chunk_count", [1, 7, 300])
def test_a_wrapping_timer_is_unwrapped_exactly(chunk_count, is_chronological):
    readings = make_traffic(np.random.default_rng(6), sniffer_count=1, duration_s=15_000)
    expected_times = readings["time"] - START_TIME_S
    readings["time"] = expected_times % TIMER_PERIOD_S

    times, reports = align_times(readings, chunk_count, is_chronological)

    np.testing.assert_allclose(times, expected_times, rtol=0, atol=1e-6)
    assert (reports["s0"].wrap_count, reports["s0"].reboot_count) == (3, 0)


@pytest.mark.parametrize("boot_time", [0, START_TIME_S - 100])
def test_other_sniffers_measure_the_downtime_of_a_reboot(boot_time):
    readings = make_traffic(np.random.default_rng(7), sniffer_count=2)
    elapsed_s, is_first = readings["time"] - START_TIME_S, readings["sniffer"] == 0
    skewed = readings.copy()
    skewed["time"] -= is_first * np.where(elapsed_s < 900, boot_time, START_TIME_S + 1_000)
    is_recorded = ~is_first | (elapsed_s < 900) | (elapsed_s > 1_020)

    times, reports = align_times(skewed[is_recorded])

    assert_times_close(times, readings["time"][is_recorded])
    assert (reports["s0"].reboot_count, reports["s0"].reference) == (1, "s1")


@pytest.mark.parametrize("order", ["device", "shuffled"])
def test_an_unordered_table_of_relative_times_has_no_reboot(order):
    rng = np.random.default_rng(8)
    readings = make_traffic(rng, device_count=6)
    readings["time"] -= START_TIME_S
    keys = readings["device"] if order == "device" else rng.random(len(readings))
    readings = readings[np.argsort(keys, kind="stable")]

    assert align_times(readings, is_chronological=False)[0].tolist() == readings["time"].tolist()


def test_invalid_times_and_unknown_sniffers_are_ignored():
    readings = make_traffic(np.random.default_rng(9))
    skewed = skew_clocks(readings, [0, 0, 0, 2, 0])
    skewed["time"][10:15], skewed["sniffer"][15] = [np.nan, np.inf, -np.inf, -5, 1e300], -1

    assert_times_close(align_times(skewed)[0][16:], readings["time"][16:])
    assert align_times(allocate_readings(0))[1] == {}
