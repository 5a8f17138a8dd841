"""Invariants of every positioning method."""

import numpy as np
import pytest

from probetrack.calibration.fitting import fit_radio_model
from probetrack.common.errors import InputError
from probetrack.common.records import METHODS, allocate_readings
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Sniffer
from probetrack.track.methods import LOCATORS, TRACKERS, make_tracker
from probetrack.track.pipeline import Pipeline
from tests.support.positioning import run_positioning_method
from tests.support.rooms import (
    ROOM,
    SNIFFER_POSITIONS_M,
    START_TIME_S,
    make_room_burst,
    make_room_walks,
)

NON_UKF_METHODS = [
    method for method in (*TRACKERS, *LOCATORS) if method not in ("ukf", "ukf-filterpy")
]
READINGS = make_room_walks(3, device_count=4, duration_s=25)


@pytest.fixture(params=[*TRACKERS, *LOCATORS])
def method(request):
    return request.param


def assert_same_positions(actual, expected):
    for column in ("time", "device", "floor", "method"):
        np.testing.assert_array_equal(actual[column], expected[column])
    for column in ("x", "y", "accuracy"):
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-3, rtol=0)


def test_registered_methods_match_the_position_method_names():
    assert {*TRACKERS, *LOCATORS} == set(METHODS) - {"none", "refined"}


def test_noisy_walk_is_tracked(surveyed, method):
    rng, path = np.random.default_rng(0), np.linspace((3, 3), (17, 11), 40)
    readings = np.concatenate(
        [make_room_burst(START_TIME_S + i, 1, *point_m) for i, point_m in enumerate(path)]
    )
    readings["rssi"] += rng.normal(0, 2, len(readings))

    rows = run_positioning_method(surveyed, method, readings)

    assert len(rows) == len(path)
    assert method in {METHODS[index] for index in rows["method"]}
    errors_m = np.hypot(rows["x"] - path[:, 0], rows["y"] - path[:, 1])
    assert errors_m.mean() < 2  # Always estimating the centre gives 4.2 m.
    assert (errors_m <= rows["accuracy"]).mean() >= 0.8


def test_low_gain_devices_are_not_classified_as_outside():
    venue, crowd_options = (
        build_venue(40),
        {"tags": 1, "phones": False, "fixtures": 0, "passers_by": 0},
    )
    simulation = Simulation(
        venue, Scenario(people=30, duration_s=60, mean_stop_s=30, **crowd_options)
    )
    tracking_context = build_tracking_context(
        venue, fit_radio_model(venue, simulation.simulate_survey(4), strategy="per-sniffer")
    )
    run = simulation.run()
    readings = run.readings.copy()
    readings["rssi"] -= run.truth_of(readings)["gain_db"] + 8
    readings = readings[readings["rssi"] > -89]

    def compute_outside_fraction(method):
        return run_positioning_method(tracking_context, method, readings)["outside"].mean()

    assert not run.probes["outside"].any()
    for method in ("ukf", "hmm", "particle"):
        assert compute_outside_fraction(method) < compute_outside_fraction("fingerprint") / 2, (
            method
        )


def test_positions_are_independent_of_batching_and_checkpoint_restore(surveyed, method):
    pipeline, parts = Pipeline(surveyed, method), []
    expected = run_positioning_method(surveyed, method, READINGS)
    split_indexes = np.sort(np.random.default_rng(1).choice(len(READINGS), 30, replace=False))
    watermarks = [*READINGS["time"][split_indexes], np.inf]
    for index, (part, watermark) in enumerate(
        zip(np.split(READINGS, split_indexes), watermarks, strict=True)
    ):
        parts.append(pipeline.process_readings(part, watermark).positions)
        if index == 15:
            saved, pipeline = pipeline.create_checkpoint(), Pipeline(surveyed, method)
            pipeline.restore_checkpoint(saved)

    assert_same_positions(np.concatenate(parts), expected)


def test_positions_are_independent_of_other_devices_and_slot_reuse(surveyed, method):
    pipeline = Pipeline(surveyed, method)
    pipeline.process_readings(
        make_room_walks(4, duration_s=5, start=START_TIME_S - 2_000), START_TIME_S - 1
    )

    all_positions = pipeline.process_readings(READINGS, np.inf).positions

    single_device_positions = run_positioning_method(
        surveyed, method, READINGS[READINGS["device"] == 3]
    )
    assert_same_positions(all_positions[all_positions["device"] == 3], single_device_positions)


def test_random_bursts_give_bounded_positions(surveyed, method):
    rng, readings = np.random.default_rng(2), allocate_readings(600)
    gaps_s = rng.choice([0, 0.3, 2, 50, 500], len(readings), p=[0.7, 0.1, 0.1, 0.05, 0.05])
    readings["time"], readings["device"] = START_TIME_S + gaps_s.cumsum(), 1
    readings["sniffer"] = rng.integers(0, len(SNIFFER_POSITIONS_M), len(readings))
    readings["rssi"] = rng.choice([-127, -90, -60, -30, -2], len(readings))

    rows = run_positioning_method(surveyed, method, readings)

    assert len(rows) > 5
    assert (np.abs(rows["x"] - 10) < 20).all()
    assert (np.abs(rows["y"] - 7.5) < 20).all()
    assert ((rows["accuracy"] > 0) & (rows["accuracy"] < 200)).all()
    assert len(run_positioning_method(surveyed, method, readings[:0])) == 0


@pytest.mark.parametrize("method", [method for method in NON_UKF_METHODS if method != "nearest"])
def test_checkpoint_restores_after_a_plan_edit(method):
    floor = ROOM.floors[0].model_copy(update={"outline": [[(0, 0), (20, 0), (20, 6), (0, 6)]]})
    before = Pipeline(build_tracking_context(ROOM), method)
    before.process_readings(make_room_burst(START_TIME_S, 1, 15, 13), START_TIME_S + 1)
    after = Pipeline(build_tracking_context(ROOM.model_copy(update={"floors": [floor]})), method)
    after.restore_checkpoint(before.create_checkpoint())

    later = np.concatenate(
        [make_room_burst(START_TIME_S + 2 + second, 1, 15, 4) for second in range(20)]
    )
    row = after.process_readings(later, np.inf).positions[-1]

    assert np.hypot(row["x"] - 15, row["y"] - 4) < 2.5


@pytest.mark.parametrize("method", sorted(set(NON_UKF_METHODS) - {"fingerprint", "ekf"}))
def test_missing_prerequisite_raises_input_error(method):
    unplaced = build_tracking_context(ROOM.model_copy(update={"sniffers": [Sniffer(id="s0")]}))
    expected_message = (
        "survey fingerprints" if method == "nearest" else "positions of . or more sniffers"
    )

    with pytest.raises(InputError, match=f"{method!r} needs .*{expected_message}"):
        make_tracker(method, unplaced)


@pytest.mark.parametrize("method", ["hmm", "particle"])
def test_state_size_is_bounded_with_many_new_addresses(surveyed, method):
    readings = np.tile(make_room_burst(START_TIME_S, 0, 5, 5)[:1], 4_000)
    readings["device"] = range(len(readings))
    pipeline = Pipeline(surveyed, method)

    assert len(pipeline.process_readings(readings, START_TIME_S + 1).positions) == len(readings)
    assert sum(part.nbytes for part in pipeline.create_checkpoint().values()) < 66 * 2**20
