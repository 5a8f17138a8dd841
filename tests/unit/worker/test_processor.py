"""Stepping, checkpoints and journal recovery of a run, over stream entries in memory."""

import io
import json

import numpy as np
import pytest

from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Zone
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite
from probetrack.stream.batches import pack_records
from probetrack.stream.entries import Entry
from probetrack.stream.keys import get_readings_key
from probetrack.worker.checkpoint import (
    FORMAT_VERSION,
    CheckpointVersionError,
    parse_checkpoint,
    serialize_checkpoint,
)
from probetrack.worker.expiry import get_state_lifetime_s
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.processor import RunProcessor
from probetrack.worker.stage import RunContext
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, pack_batch
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks

READINGS = make_room_walks(5, device_count=3, duration_s=12)


def create_processor(plan=ROOM):
    site = StoredSite(1, "room", plan, 1, 0, plan.sniffer_ids)
    # With no backend and no hasher, any I/O by the processor fails the test.
    context = RunContext(None, site, build_tracking_context(plan), LIVE, 1)
    return RunProcessor(context, LiveReadingSource(site, context.labels, None))


def make_entries(second):
    """Return each sniffer's batch for the one-second interval that ends at `second`."""
    until = START_TIME_S + second
    readings = READINGS[(READINGS["time"] >= until - 1) & (READINGS["time"] < until)]
    entries = {}
    for index, sniffer_id in enumerate(ROOM.sniffer_ids):
        batch = Batch(1, second, until, pack_records(readings[readings["sniffer"] == index]), {})
        entry = Entry(f"{round(until * 1_000)}-0", {BATCH_FIELD: pack_batch(batch)})
        entries[get_readings_key("room", sniffer_id)] = [entry]
    return entries


def process_seconds(processor, seconds):
    for second in seconds:
        processor.process_entries(make_entries(second), START_TIME_S + second, set())
    return processor


def save_checkpoint(processor):
    return serialize_checkpoint(processor.create_checkpoint())


def restore_processor(data, plan=ROOM):
    processor = create_processor(plan)
    processor.restore_checkpoint(parse_checkpoint(data))
    return processor


def get_results(processor):
    status = processor.get_status()
    del status["latency_sum_s"]  # It depends on the wall clock.
    return status, processor.get_open_visits(START_TIME_S).sort("visit").rows()


def set_version(data, version):
    arrays = dict(np.load(io.BytesIO(data)))
    header = json.loads(arrays["header"].tobytes())
    assert header.pop("version") == FORMAT_VERSION
    header |= {} if version is None else {"version": version}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def test_a_step_advances_the_offsets_and_is_journalled():
    processor = process_seconds(create_processor(), range(1, 7))

    expected_offsets = {key: entry.id for key, [entry] in make_entries(6).items()}
    assert processor.get_read_offsets() == expected_offsets
    assert len(processor.journal_steps) == 6
    assert processor.journal_steps[-1] == {
        "ends": expected_offsets,
        "max_arrival": None,
        "watermark": START_TIME_S + 6,
        "down": [],
    }
    assert processor.reading_count == np.count_nonzero(READINGS["time"] < START_TIME_S + 6)
    assert len(processor.get_open_visits(START_TIME_S + 6)) == 3
    assert processor.outbox.writes
    assert not processor.requires_checkpoint


def test_no_step_is_taken_without_input():
    processor = create_processor()
    process_seconds(processor, [1])

    processor.process_entries({}, START_TIME_S + 1, set())

    assert len(processor.journal_steps) == 1


@pytest.mark.parametrize("checkpoint_second", [0, 3, 6])
def test_checkpoint_and_journal_recover_the_uninterrupted_state(checkpoint_second, caplog):
    original = process_seconds(create_processor(), range(1, checkpoint_second + 1))
    data, original.journal_steps = save_checkpoint(original), []
    journalled_seconds = range(checkpoint_second + 1, 7)
    steps = json.loads(json.dumps(process_seconds(original, journalled_seconds).journal_steps))

    recovered = restore_processor(data)
    for second, step in zip(journalled_seconds, steps, strict=True):
        recovered.repeat_step(step, make_entries(second))

    assert (recovered.outbox.writes, recovered.journal_steps) == ([], [])
    assert get_results(recovered) == get_results(original)
    for processor in original, recovered:
        process_seconds(processor, range(7, 13))
    assert get_results(recovered) == get_results(original)
    assert caplog.messages == []


def test_a_checkpoint_without_a_version_is_version_1():
    original = process_seconds(create_processor(), range(1, 7))

    recovered = restore_processor(set_version(save_checkpoint(original), None))

    assert get_results(recovered) == get_results(original)


def test_a_newer_checkpoint_is_rejected():
    data = set_version(save_checkpoint(create_processor()), FORMAT_VERSION + 1)

    with pytest.raises(CheckpointVersionError, match=f"format version {FORMAT_VERSION + 1},"):
        parse_checkpoint(data)


@pytest.mark.parametrize("component_key", ["removed_stage", "totals", "positions"])
def test_an_unknown_checkpoint_key_is_logged(component_key, caplog):
    checkpoint = create_processor().create_checkpoint()
    arrays = checkpoint.components.get(component_key, {})
    checkpoint.components[component_key] = {**arrays, "extra": np.zeros(1)}

    restore_processor(serialize_checkpoint(checkpoint))

    [message] = caplog.messages
    assert f"site room, run live: discarded the {component_key} arrays ['extra']" in message


def test_state_that_a_plan_change_discards_is_logged(caplog):
    zone = Zone(id="shop", floor="0", polygon=[(0, 0), (9, 0), (9, 9)])
    original = create_processor(ROOM.model_copy(update={"zones": [zone]}))
    data = save_checkpoint(process_seconds(original, range(1, 7)))

    recovered = restore_processor(data, ROOM.model_copy(update={"sniffers": ROOM.sniffers[:-1]}))

    assert "the filter states of 3 tracks, because the sniffers" in caplog.text
    assert "the open stays in zones ['shop'], because they were removed" in caplog.text
    assert len(recovered.get_open_visits(START_TIME_S + 6)) == 3


def test_idle_state_expires_and_is_logged(caplog):
    processor = process_seconds(create_processor(), range(1, 7))

    processor.process_entries({}, START_TIME_S + 7 + get_state_lifetime_s(ROOM), set())

    assert processor.requires_checkpoint
    assert len(processor.pipeline.get_known_devices()) == 0
    assert processor.pipeline.watermark == START_TIME_S + 6
    assert "discarded all device state, because the watermark did not advance" in caplog.text


def test_a_clock_step_back_resets_the_watermark_and_is_logged(caplog):
    processor = process_seconds(create_processor(), range(1, 7))

    processor.rewind_if_ahead(START_TIME_S - 94)

    assert processor.requires_checkpoint
    assert processor.get_status()["watermark"] is None
    assert "because the clock is 100 s behind the watermark" in caplog.text


def test_a_site_that_has_had_no_input_discards_nothing(caplog):
    processor = create_processor()

    for second in range(3):
        processor.process_entries({}, START_TIME_S + second, set())

    assert not processor.requires_checkpoint
    assert caplog.text == ""
