import numpy as np
import pytest

from probetrack.common.records import allocate_readings
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.days import get_key_day_bounds
from probetrack.track.pipeline import Pipeline
from probetrack.track.track_table import MAX_UNCONFIRMED
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst
from tests.support.tracking import (
    assert_same_rows,
    get_burst_counts,
    track_in_one_batch,
    track_in_random_batches,
    use_counting_tracker,
)

NO_READINGS = allocate_readings(0)


@pytest.fixture
def pipeline(monkeypatch) -> Pipeline:
    use_counting_tracker(monkeypatch)
    return Pipeline(build_tracking_context(ROOM))


def make_bursts(offsets_s, device=7, randomized=False):
    readings = np.concatenate(
        [make_room_burst(START_TIME_S + offset_s, device, 5, 5) for offset_s in offsets_s]
    )
    readings["randomized"] = randomized
    return readings


def make_address_flood(first_index, count, rate_per_s):
    """Return one reading from each of `count` addresses that never recur."""
    readings, indexes = allocate_readings(count), first_index + np.arange(count)
    readings["time"], readings["device"] = START_TIME_S + indexes / rate_per_s, 1_000 + indexes
    readings["rssi"], readings["sniffer"] = -40 - indexes * 7 % 50, indexes % 6
    readings["randomized"], readings["signature"] = True, 1
    return readings


@pytest.mark.parametrize(
    ("offsets_s", "randomized", "timeout_s"),
    [([0], False, 600), ([0], True, 120), ([0, 1], True, 120), ([0, 30], True, 600)],
)
def test_a_visit_ends_after_its_timeout(pipeline: Pipeline, offsets_s, randomized, timeout_s):
    expiry_time = START_TIME_S + offsets_s[-1] + 0.25 + timeout_s

    assert not len(
        pipeline.process_readings(
            make_bursts(offsets_s, 7, randomized), expiry_time - 0.01
        ).ended_visits
    )
    assert len(pipeline.get_open_visits()) == 1
    assert pipeline.process_readings(NO_READINGS, expiry_time).ended_visits["time"].tolist() == [
        START_TIME_S + offsets_s[-1]
    ]
    assert len(pipeline.get_open_visits()) == len(pipeline.get_known_devices()) == 0


def test_a_device_that_returns_after_the_timeout_starts_a_new_track(pipeline: Pipeline):
    positions = pipeline.process_readings(make_bursts([0, 500, 1_101]), np.inf).positions

    assert get_burst_counts(positions).tolist() == [1, 2, 1]
    assert positions["visit"][0] == positions["visit"][1] < positions["visit"][2]


# The last two are days on which daylight saving time starts and ends.
@pytest.mark.parametrize("timestamp", [START_TIME_S, 1_711_850_000.0, 1_729_990_000.0])
def test_visits_end_at_the_key_change(pipeline: Pipeline, timestamp):
    key_change_s = get_key_day_bounds(timestamp, ROOM.day_schedule)[1] - START_TIME_S

    step = pipeline.process_readings(
        make_bursts([key_change_s - 9, key_change_s - 0.2, key_change_s + 0.1]),
        START_TIME_S + key_change_s + 0.5,
    )

    assert get_burst_counts(step.positions).tolist() == [1, 2, 1]
    assert step.ended_visits["visit"].tolist() == [step.positions["visit"][0]]


def test_an_erased_device_is_absent_from_the_checkpoint(pipeline: Pipeline):
    erased, retained = make_bursts([0, 5], 0x1122334455667788, True), make_bursts([0, 5], 8)
    pipeline.process_readings(np.concatenate([erased, retained]), START_TIME_S + 5.1)

    pipeline.erase_devices(erased["device"][:1])
    step = pipeline.process_readings(NO_READINGS, START_TIME_S + 6)

    assert step.ended_visits["device"].tolist() == [0x1122334455667788]
    assert step.positions["device"].tolist() == [8]
    assert get_burst_counts(step.positions).tolist() == [2]
    checkpoint = pipeline.create_checkpoint()
    assert not any(
        erased["device"][0].tobytes() in array.tobytes() for array in checkpoint.values()
    )
    assert not checkpoint["patterns"].any()


@pytest.mark.parametrize(("rate_per_s", "batch_size"), [(40, 2_000), (25_000, 40_000)])
def test_memory_is_bounded_when_every_burst_has_a_new_address(
    pipeline: Pipeline, rate_per_s, batch_size
):
    sizes = []
    for first_index in range(0, 12 * batch_size, batch_size):
        pipeline.process_readings(
            make_address_flood(first_index, batch_size, rate_per_s),
            START_TIME_S + (first_index + batch_size) / rate_per_s,
        )
        checkpoint_bytes = sum(array.nbytes for array in pipeline.create_checkpoint().values())
        sizes.append((len(pipeline._tracks.rows), checkpoint_bytes))

    assert sizes[-1] == pytest.approx(sizes[5], rel=0.01)
    assert len(pipeline.get_open_visits()) <= min(121 * rate_per_s, MAX_UNCONFIRMED)


def test_a_flood_evicts_the_same_unconfirmed_tracks_for_any_batching(pipeline: Pipeline):
    confirmed, unconfirmed = make_bursts([-20, -10, 9], 7), make_bursts([-10, 9], 8)
    readings = np.concatenate(
        [confirmed, unconfirmed, make_address_flood(0, MAX_UNCONFIRMED + 5_000, 25_000)]
    )

    positions, ended_visits = track_in_one_batch(pipeline.tracking_context, readings)

    assert positions["device"][-2:].tolist() == [7, 8]
    assert get_burst_counts(positions)[-2:].tolist() == [3, 1]
    batched_positions, batched_ended = track_in_random_batches(
        pipeline.tracking_context, readings, 1, cut_count=10, restart_probability=0.3
    )
    assert_same_rows(batched_positions, positions)
    assert_same_rows(batched_ended, ended_visits)
