import dataclasses

import numpy as np
import pytest

from probetrack.common.records import METHODS, NO_VISIT
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Floor, Site, Sniffer
from probetrack.track.imm_ukf.imm import IMM_STATE
from probetrack.track.pipeline import Pipeline
from probetrack.track.smoothing.forward_backward import refine_visits
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks
from tests.support.tracking_scenarios import (
    STAIRS_POSITION_M,
    TWO_FLOOR_SITE,
    compute_elliptical_path_m,
    compute_path_rssi_dbm,
    compute_position_errors_m,
    compute_two_floor_rssi_dbm,
    generate_noisy_readings,
    run_tracker,
    set_surveyed_uncertainty,
)

CONTEXT, TWO_FLOOR_CONTEXT = build_tracking_context(ROOM), build_tracking_context(TWO_FLOOR_SITE)
UKF_METHOD_INDEX = METHODS.index("ukf")
TIMES_S = np.arange(0, 100, 0.5)


def test_track_state_is_at_most_600_bytes():
    assert IMM_STATE.itemsize <= 600


@pytest.mark.parametrize("gain_db", [-10, 0, 10])
def test_ukf_tracks_a_walk_at_any_device_gain(gain_db):
    positions = run_tracker(
        CONTEXT,
        generate_noisy_readings(
            compute_path_rssi_dbm(compute_elliptical_path_m(TIMES_S)) + gain_db, TIMES_S
        ),
    ).positions
    assert compute_position_errors_m(positions, compute_elliptical_path_m(TIMES_S)).mean() < 1.6
    assert (positions["method"] == UKF_METHOD_INDEX).mean() > 0.9


def test_ukf_update_is_not_used_after_a_gap_or_with_two_sniffers():
    rssi_dbm = compute_path_rssi_dbm(compute_elliptical_path_m(TIMES_S))
    positions = run_tracker(
        CONTEXT, generate_noisy_readings(rssi_dbm[::20], TIMES_S[::20])
    ).positions
    assert (positions["method"] != UKF_METHOD_INDEX).all()
    rssi_dbm[:, 2:] = np.nan
    positions = run_tracker(CONTEXT, generate_noisy_readings(rssi_dbm, TIMES_S)).positions
    assert (positions["method"] != UKF_METHOD_INDEX).all()


@pytest.mark.parametrize("seed", range(3))
def test_positions_are_causal_and_independent_of_batching(seed):
    readings, rng = make_room_walks(seed), np.random.default_rng(seed)
    expected, pipeline = run_tracker(CONTEXT, readings).positions, Pipeline(CONTEXT)
    split_indexes = np.sort(rng.choice(np.arange(1, len(readings)), 40, replace=False))
    batches = zip(
        np.split(readings, split_indexes), [*readings["time"][split_indexes], np.inf], strict=True
    )
    batched = np.concatenate([pipeline.process_readings(*batch).positions for batch in batches])
    assert (batched == expected).all()

    truncated = run_tracker(CONTEXT, readings[readings["time"] < START_TIME_S + 30]).positions
    assert (
        truncated[truncated["time"] < START_TIME_S + 28]
        == expected[expected["time"] < START_TIME_S + 28]
    ).all()


@pytest.mark.parametrize("period_s", [0.5, 10])
def test_stationary_device_near_stairs_keeps_its_position_and_floor(period_s):
    rssi_dbm = np.tile(compute_two_floor_rssi_dbm(15, 7, 1), (300, 1))
    positions = run_tracker(
        TWO_FLOOR_CONTEXT, generate_noisy_readings(rssi_dbm, np.arange(300) * period_s, noise_db=4)
    ).positions
    assert (positions["floor"] == 1).all()
    assert np.hypot(positions["x"][50:].std(), positions["y"][50:].std()) < 0.8


@pytest.mark.parametrize("period_s", [0.5, 2, 20])
@pytest.mark.parametrize("start_floor", [0, 1])
def test_floor_change_is_detected_within_two_bursts(period_s, start_floor):
    burst_offsets = np.arange(-30, 30)
    floors = np.where(burst_offsets < 0, start_floor, 1 - start_floor)
    x_m = np.maximum(STAIRS_POSITION_M[0] - np.abs(burst_offsets) * period_s * 0.8, 5)
    rssi_dbm = [
        compute_two_floor_rssi_dbm(x, STAIRS_POSITION_M[1], f)
        for x, f in zip(x_m, floors, strict=True)
    ]
    positions = run_tracker(
        TWO_FLOOR_CONTEXT, generate_noisy_readings(rssi_dbm, burst_offsets * period_s)
    ).positions
    assert (positions["floor"] == floors)[burst_offsets != 0].all()


def test_track_recovers_after_a_position_jump():
    path_m = np.where(TIMES_S[:, np.newaxis] < 50, [3.0, 3.0], [17.0, 12.0])
    positions = run_tracker(
        CONTEXT, generate_noisy_readings(compute_path_rssi_dbm(path_m), TIMES_S)
    ).positions
    assert compute_position_errors_m(positions, path_m)[TIMES_S > 53].max() < 3


def test_track_is_robust_to_a_weak_burst_and_an_rssi_outlier():
    rssi_dbm = compute_path_rssi_dbm([(6, 5)] * len(TIMES_S))
    baseline = run_tracker(CONTEXT, generate_noisy_readings(rssi_dbm, TIMES_S)).positions
    rssi_dbm[100] -= 35
    rssi_dbm[150, 5] += 30
    disturbed = run_tracker(CONTEXT, generate_noisy_readings(rssi_dbm, TIMES_S)).positions
    assert (
        compute_position_errors_m(disturbed, np.column_stack([baseline["x"], baseline["y"]])).max()
        < 0.7
    )


@pytest.mark.parametrize("method", ["ukf", "fingerprint"])
def test_missed_detection_is_evidence_only_from_an_online_sniffer(method):
    radio = CONTEXT.radio
    detection_probability = np.where(radio.cell_dbm > -62, 0.9, 0.02).astype(np.float32)
    context = dataclasses.replace(
        CONTEXT, radio=radio._replace(cell_detection_probability=detection_probability)
    )
    # Only the sniffer in the middle of the south wall detects the burst.
    readings = generate_noisy_readings(
        [[np.nan, -60, np.nan, np.nan, np.nan, np.nan]], [0], noise_db=0
    )
    all_online = run_tracker(context, readings, method).positions
    west_offline = run_tracker(
        context, readings, method, online_mask=np.array([0, 1, 1, 0, 1, 1], bool)
    )
    assert all_online["x"][0] == pytest.approx(10, abs=0.3)
    assert west_offline.positions["x"][0] < 9.3


@pytest.mark.parametrize("sniffer_count", [1, 2])
def test_accuracy_radius_is_calibrated_with_one_or_two_sniffers(sniffer_count):
    rng = np.random.default_rng(0)
    true_positions_m = rng.uniform((1, 1), (19, 14), (400, 2))
    rssi_dbm = compute_path_rssi_dbm(true_positions_m)[:, :sniffer_count] + rng.normal(
        0, 5, (400, 1)
    )
    context = build_tracking_context(
        ROOM.model_copy(update={"sniffers": ROOM.sniffers[:sniffer_count]})
    )
    readings = generate_noisy_readings(
        rssi_dbm, np.arange(400), noise_db=5, devices=np.arange(1, 401)
    )
    positions = run_tracker(context, readings).positions
    position_errors_m = compute_position_errors_m(positions, true_positions_m)
    assert (position_errors_m <= positions["accuracy"]).mean() > 0.82
    assert np.median(positions["accuracy"]) < 1.5 * np.percentile(position_errors_m, 90)


@pytest.mark.parametrize("gain_db", [-8, 0, 8])
def test_device_near_the_outline_is_classified_inside_without_a_survey(gain_db):
    path_m = np.column_stack([np.linspace(1, 19, len(TIMES_S)), np.full(len(TIMES_S), 0.4)])
    for devices in (1, np.arange(1, len(TIMES_S) + 1)):
        readings = generate_noisy_readings(
            compute_path_rssi_dbm(path_m) + gain_db, TIMES_S, noise_db=4, devices=devices
        )
        assert run_tracker(CONTEXT, readings).positions["outside"].mean() < 0.02


def test_passer_by_is_classified_outside_and_has_no_visit():
    sniffer_positions_m = [(5, 5), (15, 5), (10, 10), (5, 12), (15, 12), (10, 1), (2, 1), (18, 1)]
    sniffers = [Sniffer(id=f"s{i}", x=x, y=y) for i, (x, y) in enumerate(sniffer_positions_m)]
    context = set_surveyed_uncertainty(
        build_tracking_context(ROOM.model_copy(update={"sniffers": sniffers}))
    )
    is_street_cell = context.cells.outside & (context.cells.y_m < -2.5)
    rssi_dbm = np.repeat(context.radio.cell_dbm[:, is_street_cell].T, 5, axis=0)
    burst_indexes = np.arange(len(rssi_dbm))
    positions = run_tracker(
        context, generate_noisy_readings(rssi_dbm, burst_indexes, devices=burst_indexes // 5 + 1)
    ).positions
    assert positions["outside"].mean() > 0.85
    assert (positions["visit"][positions["outside"]] == NO_VISIT).all()


def test_wall_penalty_at_least_halves_wall_crossings():
    floor = ROOM.floors[0].model_copy(update={"walls": [[(10.2, 0), (10.2, 15)]]})
    cells = build_tracking_context(ROOM.model_copy(update={"floors": [floor]})).cells
    # Both contexts use the radio map without the wall, so only the motion model differs.
    contexts = (
        set_surveyed_uncertainty(dataclasses.replace(CONTEXT, cells=cells)),
        set_surveyed_uncertainty(CONTEXT),
    )
    times_s = np.arange(0, 200, 0.5)
    path_m = np.column_stack([np.minimum(4 + times_s / 2, 9.7), 7.5 + 4 * np.sin(times_s / 8)])
    readings_by_device = [
        generate_noisy_readings(
            compute_path_rssi_dbm(path_m), times_s, seed, noise_db=4, devices=seed + 1
        )
        for seed in range(8)
    ]
    readings = np.concatenate(readings_by_device)
    crossed_with_wall, crossed_without_wall = (
        (run_tracker(context, readings).positions["x"] > 10.2).mean() for context in contexts
    )
    assert crossed_with_wall < crossed_without_wall / 2


def build_rectangle(width_m, depth_m, x=0.0, y=0.0):
    return [(x, y), (x + width_m, y), (x + width_m, y + depth_m), (x, y + depth_m)]


DEGENERATE_FLOORS = {
    "tiny": [{"outline": [build_rectangle(0.05, 0.05)]}],
    "thin": [{"outline": [[(0, 0), (0.3, 0), (900.3, 700), (900, 700)]]}],
    "huge": [{"outline": [build_rectangle(5_000, 5_000)]}],
    "far from the origin": [{"outline": [build_rectangle(30, 20, 6e5, 5.4e6)]}],
    "all obstacle": [
        {"outline": [build_rectangle(9, 9)], "obstacles": [build_rectangle(11, 11, -1, -1)]}
    ],
    "islands": [{"outline": [build_rectangle(4, 4), build_rectangle(0.2, 0.2, 300, 300)]}],
    "tower": [{"outline": [build_rectangle(6, 6)]}] * 64,
}


@pytest.mark.parametrize("name", DEGENERATE_FLOORS)
def test_degenerate_site_and_random_readings_give_bounded_positions(name):
    floors = [
        Floor(id=str(i), elevation_m=3 * i, **f) for i, f in enumerate(DEGENERATE_FLOORS[name])
    ]
    corners = floors[0].outline[0]
    sniffers = [Sniffer(id=f"s{i}", x=x, y=y) for i, (x, y) in enumerate(corners)]
    site = Site(name=name, timezone="UTC", floors=floors, sniffers=sniffers)
    context, rng = build_tracking_context(site), np.random.default_rng(0)
    rssi_dbm = np.where(rng.random((60, 4)) < 0.8, rng.uniform(-127, -1, (60, 4)), np.nan)
    times_s = np.cumsum(rng.choice([0.26, 0.6, 2, 30, 400], 60, p=[0.3, 0.3, 0.3, 0.05, 0.05]))
    result = run_tracker(context, generate_noisy_readings(rssi_dbm, times_s, noise_db=0))
    x0, y0, x1, y1 = site.bounds_m
    margin_m = 15 + 4 * context.cells.grid.step_m
    assert len(result.positions) > 50
    for positions in (result.positions, refine_visits(context, result.positions, result.bursts)):
        assert ((positions["x"] > x0 - margin_m) & (positions["x"] < x1 + margin_m)).all()
        assert ((positions["y"] > y0 - margin_m) & (positions["y"] < y1 + margin_m)).all()
        assert ((positions["accuracy"] > 0) & np.isfinite(positions["accuracy"])).all()


def test_site_without_sniffers_gives_no_positions():
    context = build_tracking_context(ROOM.model_copy(update={"sniffers": []}))
    result = run_tracker(context, make_room_walks(0))
    assert len(result.positions) == 0
    assert len(refine_visits(context, result.positions, result.bursts)) == 0
