import numpy as np
import pytest

from probetrack.common.identifiers import VISIT_BITS
from probetrack.common.records import allocate_readings
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.track.pipeline import Pipeline
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst, make_room_walks
from tests.support.tracking import (
    assert_same_rows,
    get_burst_counts,
    restart_pipeline,
    track_in_one_batch,
    track_in_random_batches,
    use_counting_tracker,
)

KEY_CHANGE = DEFAULT_START + 16 * 3600


@pytest.fixture(scope="module")
def venue():
    """Ten minutes of phones, tags and passers-by, centred on the key change at 04:00."""
    site = build_venue(20)
    scenario = Scenario(people=25, seed=3, start=KEY_CHANGE - 300, duration_s=600, tags=0.1)
    tracking_context, readings = (
        build_tracking_context(site),
        Simulation(site, scenario).run().readings,
    )
    positions, ended_visits = track_in_one_batch(tracking_context, readings)
    assert positions["opens"].sum() > len(ended_visits) + 100, (
        "the scenario must exercise address linking"
    )
    return tracking_context, readings, (positions, ended_visits)


@pytest.mark.parametrize("restart_probability", [0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_results_are_independent_of_batching_order_and_restarts(venue, seed, restart_probability):
    tracking_context, readings, (expected_positions, expected_ended) = venue

    positions, ended_visits = track_in_random_batches(
        tracking_context, readings, seed, restart_probability=restart_probability
    )

    assert_same_rows(positions, expected_positions)
    assert_same_rows(ended_visits, expected_ended)


def test_each_visit_ends_once_with_its_last_position(venue):
    _, _, (positions, ended_visits) = venue
    last_positions = {row["visit"]: row for row in positions if row["visit"]}

    assert_same_rows(
        ended_visits, np.array([last_positions[visit] for visit in sorted(last_positions)])
    )


def test_no_visit_crosses_the_key_change(venue):
    _, _, (positions, _) = venue
    inside = positions[positions["visit"] != 0]
    before, after = inside[inside["time"] < KEY_CHANGE], inside[inside["time"] >= KEY_CHANGE]

    assert set(before["device"]) & set(after["device"])
    assert not set(before["visit"]) & set(after["visit"])


def test_state_ring_eviction_is_independent_of_batching(venue, monkeypatch):
    tracking_context, readings, _ = venue
    monkeypatch.setattr("probetrack.track.state_store.RING_BYTES", 20 * 4_000)
    use_counting_tracker(monkeypatch)
    unbounded, _ = track_in_one_batch(tracking_context, readings)
    use_counting_tracker(monkeypatch, padding_bytes=3_992)

    bounded, _ = track_in_one_batch(tracking_context, readings)

    assert_same_rows(
        track_in_random_batches(tracking_context, readings, 0, restart_probability=0.3)[0], bounded
    )
    np.testing.assert_array_equal(bounded["visit"], unbounded["visit"])
    assert (get_burst_counts(bounded) < get_burst_counts(unbounded)).any()
    count_by_visit = {}
    for visit, count in zip(bounded["visit"], get_burst_counts(bounded), strict=True):
        assert count in (1, count_by_visit.get(visit, 0) + 1), (
            f"visit={visit} got another track's state"
        )
        count_by_visit[visit] = count


@pytest.mark.parametrize("seed", range(3))
def test_invalid_readings_affect_no_other_device(seed):
    tracking_context, valid, rng = (
        build_tracking_context(ROOM),
        make_room_walks(seed),
        np.random.default_rng(seed),
    )
    invalid = valid[rng.integers(len(valid), size=13 * 20)].reshape(13, 20)
    faults = [("rssi", v) for v in (-1, 0, 17, -128, np.nan, np.inf)]
    faults += [("time", v) for v in (-1, np.nan, np.inf, 1e18)]
    faults += [("sniffer", v) for v in (-1, 6, 32_767)]
    for rows, (name, value) in zip(invalid, faults, strict=True):
        rows[name] = value
    random_rssi_readings = valid[rng.integers(len(valid), size=100)]
    random_rssi_readings["device"], random_rssi_readings["rssi"] = 99, rng.uniform(-127, -1, 100)

    step = Pipeline(tracking_context).process_readings(
        np.concatenate([invalid.ravel(), valid, random_rssi_readings]), np.inf
    )

    assert (
        step.reading_statuses[: invalid.size].all()
        and not step.reading_statuses[invalid.size :].any()
    )
    actual, expected = (
        step.positions[step.positions["device"] != 99],
        track_in_one_batch(tracking_context, valid)[0],
    )
    # The low bits of a visit id depend on other visits that start in the same millisecond.
    actual["visit"] = actual["visit"] >> VISIT_BITS
    expected["visit"] = expected["visit"] >> VISIT_BITS
    assert_same_rows(actual, expected)


def test_visits_continue_after_a_change_of_method_and_sniffers():
    pipeline = Pipeline(build_tracking_context(ROOM))
    first = pipeline.process_readings(
        make_room_burst(START_TIME_S, 1, 5, 5), START_TIME_S + 1
    ).positions
    pipeline.process_readings(make_room_burst(START_TIME_S + 1, 1, 5, 5), START_TIME_S + 1.1)
    reordered_site = ROOM.model_copy(update={"sniffers": ROOM.sniffers[:0:-1]})

    pipeline = restart_pipeline(pipeline, build_tracking_context(reordered_site), "fingerprint")

    (second,) = pipeline.process_readings(allocate_readings(0), START_TIME_S + 2).positions
    assert second["visit"] == first["visit"][0]
    assert np.hypot(second["x"] - 5, second["y"] - 5) < 4
