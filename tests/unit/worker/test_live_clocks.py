"""Clock alignment of a live site's plain clients and sources, over stream entries in memory."""

import json

import numpy as np
import pytest

from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.days import get_key_day_bounds
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite
from probetrack.stream.batches import pack_records
from probetrack.stream.entries import Entry
from probetrack.stream.keys import get_readings_key
from probetrack.stream.status import get_clock_offset_s
from probetrack.track.clocks.restarts import TIMER_PERIOD_S
from probetrack.worker.checkpoint import parse_checkpoint, serialize_checkpoint
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.processor import RunProcessor
from probetrack.worker.stage import RunContext
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, pack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer
from tests.support.clocks import make_traffic
from tests.support.rooms import ROOM, START_TIME_S

STEP_S, STEP_COUNT = 0.5, 120
READINGS = make_traffic(np.random.default_rng(1), sniffer_count=4, burst_count=120, duration_s=57)
BOOT_OFFSET_S = 100 - START_TIME_S


def get_pseudonyms(time):
    return Pseudonymizer(str(get_key_day_bounds(time, ROOM.day_schedule)).encode()[:32])


def create_processor():
    site = StoredSite(1, "room", ROOM, 1, 0, ROOM.sniffer_ids)
    context = RunContext(None, site, build_tracking_context(ROOM), LIVE, 1)
    return RunProcessor(context, LiveReadingSource(site, context.labels, get_pseudonyms))


def make_entries(step, kinds, skew_time):
    """Return the entries of one step. `skew_time(index, time)` is the clock of a sniffer."""
    now = START_TIME_S + step * STEP_S
    recent = READINGS[(READINGS["time"] >= now - STEP_S) & (READINGS["time"] < now)]
    entries = {}
    for index, kind in enumerate(kinds):
        readings = recent[recent["sniffer"] == index]
        arrivals_ms = np.ceil(readings["time"] * 1_000).astype(int).tolist()
        readings["time"] = [skew_time(index, time) for time in readings["time"]]
        addresses = [device.to_bytes(6) for device in readings["device"].tolist()]
        if kind == "plain":
            stream = [
                Entry(
                    f"{arrival_ms}-0",
                    {
                        b"time": b"%.3f" % time,
                        b"device": address.hex(":").encode(),
                        b"rssi": b"-60",
                    },
                )
                for arrival_ms, time, address in zip(
                    arrivals_ms, readings["time"], addresses, strict=True
                )
            ]
        else:
            readings["device"] = [get_pseudonyms(now).hash_address(each) for each in addresses]
            status = {"source": "cloud", "delay_s": 5} if kind == "posted" else {}
            batch = Batch(1, step, now - status.get("delay_s", 0), pack_records(readings), status)
            stream = [Entry(f"{round(now * 1_000)}-0", {BATCH_FIELD: pack_batch(batch)})]
        if stream:
            entries[get_readings_key("room", ROOM.sniffer_ids[index])] = stream
    return entries


def process_steps(processor, steps, kinds, skew_time):
    for step in steps:
        entries = make_entries(step, kinds, skew_time)
        processor.process_entries(entries, START_TIME_S + step * STEP_S, set())
    return processor.get_status()


def get_offsets_s(status):
    return [get_clock_offset_s(sniffer) for _, sniffer in sorted(status["sniffers"].items())]


def count_new_outcomes(before, after):
    """Return the increase in positions, and in accepted readings."""
    totals = [
        (
            status["positions"] + status["passers_by"],
            sum(sniffer["counts"].get("accepted", 0) for sniffer in status["sniffers"].values()),
        )
        for status in (before, after)
    ]
    return np.subtract(totals[1], totals[0]).tolist()


@pytest.mark.parametrize(
    ("kinds", "offsets_s"),
    [
        (["plain"] * 4, [0, 0.6, -0.7, 0]),
        (["plain"] * 4, [3_600, -3_600, 0, BOOT_OFFSET_S]),
        (["plain"] * 4, [BOOT_OFFSET_S + uptime_s for uptime_s in (0, 50, 700, 20)]),
        (["agent", "plain", "plain", "plain"], [0, -20, -20, -20]),
        (["agent", "agent", "posted", "posted"], [0, 0, 30, 30]),
    ],
)
def test_offsets_are_measured_and_bursts_are_no_longer_split(kinds, offsets_s):
    outcomes = []
    for skew_time in (lambda _, time: time), (lambda index, time: time + offsets_s[index]):
        processor = create_processor()
        before = process_steps(processor, range(1, 50), kinds, skew_time)
        after = process_steps(processor, range(50, STEP_COUNT + 20), kinds, skew_time)
        outcomes.append(count_new_outcomes(before, after))

    for kind, actual_s, expected_s in zip(kinds, get_offsets_s(after), offsets_s, strict=True):
        assert actual_s == (None if kind == "agent" else pytest.approx(expected_s, abs=0.03))
    assert outcomes[1] == pytest.approx(outcomes[0], abs=1)


def test_old_times_that_agree_are_not_moved():
    status = process_steps(create_processor(), range(1, 60), ["plain"] * 4, lambda _, t: t - 86_400)

    assert get_offsets_s(status) == [0] * 4
    assert status["watermark"] < START_TIME_S - 86_000


@pytest.mark.parametrize(
    ("skew_elapsed", "expected_offset_s", "max_loss"),
    [
        (lambda s: (TIMER_PERIOD_S - 35 + s) % TIMER_PERIOD_S, -35 - START_TIME_S, 0),
        (lambda s: s + (500 if s < 35 else START_TIME_S), 0, 0),
        (lambda s: s + (500 if s < 35 else -35), -35 - START_TIME_S, 45),
    ],
    ids=["wrap", "set", "reboot"],
)
def test_a_clock_that_steps_is_followed(skew_elapsed, expected_offset_s, max_loss):
    def skew_time(index, time):
        return time if index else skew_elapsed(time - START_TIME_S)

    processor, kinds = create_processor(), ["plain", "agent", "agent", "agent"]
    before = process_steps(processor, range(1, 60), kinds, skew_time)
    after = process_steps(processor, range(60, STEP_COUNT), kinds, skew_time)

    counts = [status["sniffers"]["s0"]["counts"] for status in (before, after)]
    skipped_counts = [sum(each.values()) - each["accepted"] for each in counts]
    assert skipped_counts[1] - skipped_counts[0] <= max_loss
    assert get_offsets_s(after)[0] == pytest.approx(expected_offset_s, abs=0.03)


@pytest.mark.parametrize("checkpoint_step", [0, 8, 30])
def test_the_journal_repeats_the_estimates_without_their_sample(checkpoint_step):
    def skew_time(index, time):
        return time + [0, 0, 0.6, -900][index] + (index == 2) * (time > START_TIME_S + 14)

    original, kinds = create_processor(), ["plain"] * 4
    process_steps(original, range(1, checkpoint_step + 1), kinds, skew_time)
    data = serialize_checkpoint(original.create_checkpoint())
    steps = []
    for step in range(checkpoint_step + 1, 70):
        original.journal_steps = []
        process_steps(original, [step], kinds, skew_time)
        steps += [(step, json.loads(json.dumps(each))) for each in original.journal_steps]

    recovered = create_processor()
    recovered.restore_checkpoint(parse_checkpoint(data))
    for step, journal_step in steps:
        recovered.repeat_step(journal_step, make_entries(step, kinds, skew_time))

    assert any("clock_offsets_s" in journal_step for _, journal_step in steps)
    expected, actual = (each.get_status() | {"latency_sum_s": 0} for each in (original, recovered))
    assert actual == expected
    assert recovered.get_open_visits(START_TIME_S).equals(original.get_open_visits(START_TIME_S))
