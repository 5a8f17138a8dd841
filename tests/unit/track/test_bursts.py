from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest

from probetrack.common.records import allocate_readings
from probetrack.track.bursts import BurstAssembler, assemble_all_bursts
from tests.support.tracking import split_randomly

SNIFFER_COUNT = 5


def generate_readings(seed, count=1_500):
    """Times are multiples of 1/16 s, so that many equal each other or a burst's close time."""
    rng = np.random.default_rng(seed)
    readings = allocate_readings(count)
    readings["time"] = 1_000 + rng.integers(0, 500, count) / 16
    readings["device"] = rng.choice([0, 1, -1, 2**40, 2**41, -(2**63), 2**63 - 1], count)
    readings["sniffer"] = rng.integers(0, SNIFFER_COUNT, count)
    readings["rssi"] = rng.integers(-85, -55, count)
    readings["sequence"] = rng.integers(0, 4096, count)
    readings["signature"] = rng.integers(0, 3, count)
    readings["frequency"] = rng.choice([0, 2412, 2437], count)
    readings["randomized"] = rng.random(count) < 0.2
    return readings


def compute_reference_bursts(readings):
    groups, latest_group = [], {}
    for reading in sorted(readings, key=lambda r: (r["time"], r["sequence"])):
        group, time = latest_group.get(reading["device"]), reading["time"]
        if group is None or time - group[-1]["time"] >= 0.25 or time - group[0]["time"] >= 1:
            groups.append(group := [])
            latest_group[reading["device"]] = group
        group.append(reading)
    return sorted(map(summarise_burst, groups))


def summarise_burst(group):
    first, last, by_sniffer = group[0], group[-1], defaultdict(list)
    for reading in group:
        by_sniffer[reading["sniffer"]].append(reading)
    measurements = []
    for sniffer, sniffer_readings in sorted(by_sniffer.items()):
        on_channel = [
            r
            for r in sniffer_readings
            if all(r["rssi"] + 20 >= other["rssi"] for other in sniffer_readings)
        ]
        mean_dbm = np.float32(fmean(r["rssi"] for r in on_channel))
        measurements.append(
            (mean_dbm, sniffer, len(on_channel), max(r["frequency"] for r in on_channel))
        )
    return (
        min(last["time"] + 0.25, first["time"] + 1),
        first["device"],
        first["time"],
        last["time"],
        first["sequence"],
        last["sequence"],
        max(r["signature"] for r in group),
        any(r["randomized"] for r in group),
        measurements,
    )


def to_tuples(bursts):
    field_names = "close device start time first_sequence last_sequence signature randomized"
    return [
        (
            *row[field_names.split()].tolist(),
            bursts.measurements[row["first"] :][: row["count"]].tolist(),
        )
        for row in bursts.rows
    ]


@pytest.mark.parametrize("seed", range(5))
def test_bursts_match_the_reference_for_any_batching(seed):
    readings, actual = generate_readings(seed), []
    assembler = BurstAssembler(SNIFFER_COUNT)
    expected = compute_reference_bursts(readings)

    for batch, watermark in split_randomly(readings, np.random.default_rng(seed), 200):
        actual += to_tuples(assembler.assemble_bursts(batch, watermark))
        assert len(actual) == sum(close <= watermark for close, *_ in expected)

    assert actual == expected == to_tuples(assemble_all_bursts(readings, SNIFFER_COUNT))
    assert len(assembler.get_pending_readings()) == 0


def test_off_channel_readings_are_excluded_from_the_mean():
    readings = allocate_readings(4)
    readings["time"], readings["rssi"] = [1.0, 1.02, 1.1, 1.12], [-28, -30, -68, -76]

    assert assemble_all_bursts(readings, 1).measurements["rssi"].tolist() == [-29]
