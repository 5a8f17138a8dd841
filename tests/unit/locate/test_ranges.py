"""The range-based methods, against shapely, scipy and scalar reference filters."""

import math

import numpy as np
import pytest
import shapely
from scipy.optimize import least_squares

from probetrack.locate.ranges import RANGE_NOISE_DB
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.track.baselines import range_kalman
from tests.support.positioning import run_positioning_method
from tests.support.rooms import (
    ROOM,
    SNIFFER_POSITIONS_M,
    START_TIME_S,
    compute_room_rssi_dbm,
    make_room_burst,
)

TRACKING_CONTEXT = build_tracking_context(ROOM)
FLOOR = shapely.box(0, 0, 20, 15)
SLOPE_DB = 25 / math.log(10)


def make_burst_from_ranges(ranges_m):
    """Return one burst whose RSSI values correspond to `ranges_m`, horizontal ranges by sniffer."""
    readings = make_room_burst(START_TIME_S, 1, 0, 0)[list(ranges_m)]
    readings["rssi"] = [-40 - 25 * math.log10(math.hypot(r, 1.3)) for r in ranges_m.values()]
    return readings


def compute_range_std_m(range_m):
    return math.hypot(range_m, 1.3) * RANGE_NOISE_DB / SLOPE_DB


def compute_intersection_centroid(ranges_m):
    discs = [
        shapely.Point(SNIFFER_POSITIONS_M[s]).buffer(r + compute_range_std_m(r), 64)
        for s, r in ranges_m.items()
    ]
    return shapely.intersection_all([FLOOR, *discs]).centroid.coords[0]


def estimate_position_m(method, readings):
    row = run_positioning_method(TRACKING_CONTEXT, method, readings)[-1]
    return row["x"], row["y"]


@pytest.mark.parametrize("method", ["circles", "circles-pairs", "circles-centres"])
@pytest.mark.parametrize("ranges_m", [{0: 7, 1: 6, 3: 9}, {1: 8, 2: 9, 4: 6, 5: 6}])
def test_circles_give_the_centroid_of_the_intersection(method, ranges_m):
    assert estimate_position_m(method, make_burst_from_ranges(ranges_m)) == pytest.approx(
        compute_intersection_centroid(ranges_m), abs=0.2
    )


def test_each_variant_has_its_own_fallback_when_only_two_circles_overlap():
    readings = make_burst_from_ranges({0: 4, 1: 5, 5: 2})
    centres = np.average(
        [SNIFFER_POSITIONS_M[0], SNIFFER_POSITIONS_M[1], SNIFFER_POSITIONS_M[5]],
        axis=0,
        weights=[1 / 4, 1 / 5, 1 / 2],
    )

    assert len(run_positioning_method(TRACKING_CONTEXT, "circles", readings)) == 0
    assert estimate_position_m("circles-pairs", readings) == pytest.approx(
        compute_intersection_centroid({0: 4, 1: 5}), abs=0.2
    )
    assert estimate_position_m("circles-centres", readings) == pytest.approx(centres, abs=0.01)


def test_disjoint_circles_give_no_position():
    assert (
        len(
            run_positioning_method(
                TRACKING_CONTEXT, "circles-pairs", make_burst_from_ranges({0: 1, 2: 1, 4: 1})
            )
        )
        == 0
    )


@pytest.mark.parametrize("method", ["simplex", "range-kalman"])
def test_trilateration_needs_three_ranges_and_is_exact_without_noise(method):
    assert (
        len(run_positioning_method(TRACKING_CONTEXT, method, make_burst_from_ranges({0: 5, 1: 5})))
        == 0
    )
    assert estimate_position_m(
        method, make_room_burst(START_TIME_S, 1, 13.3, 4.1)
    ) == pytest.approx((13.3, 4.1), abs=0.01)


def solve_least_squares(rssi_dbm, initial_m):
    ranges_m = np.sqrt(10 ** ((-40 - rssi_dbm) / 12.5) - 1.3**2)
    stds_m = np.array([compute_range_std_m(r) for r in ranges_m])
    return least_squares(
        lambda p: (np.hypot(*(p - SNIFFER_POSITIONS_M).T) - ranges_m) / stds_m, initial_m
    ).x


@pytest.mark.parametrize("seed", range(8))
def test_simplex_matches_scipy_least_squares(seed):
    rng = np.random.default_rng(seed)
    true_position_m = rng.uniform((4, 4), (16, 11))
    readings = make_room_burst(START_TIME_S, 1, *true_position_m)
    readings["rssi"] += rng.normal(0, 2, len(readings))

    expected = solve_least_squares(readings["rssi"].astype(float), true_position_m)

    assert estimate_position_m("simplex", readings) == pytest.approx(expected, abs=0.01)


def test_range_kalman_matches_scalar_filters_and_retains_a_missed_sniffer():
    rng = np.random.default_rng(1)
    bursts = [make_room_burst(START_TIME_S + step / 2, 1, 8, 6) for step in range(12)]
    for readings in bursts:
        readings["rssi"] += rng.normal(0, 3, len(readings))
    bursts[-1] = bursts[-1][:2]
    displacement_variance_m2 = (
        range_kalman.DIFFUSION_M2_PER_S / 2 + (range_kalman.SPEED_M_S / 2) ** 2
    )
    filtered_dbm = []
    for sniffer in range(len(SNIFFER_POSITIONS_M)):
        first, *later = [float(b["rssi"][sniffer]) for b in bursts if sniffer < len(b)]
        mean, variance = first, RANGE_NOISE_DB**2
        for rssi_dbm in later:
            range_m = min(10 ** ((-40 - mean) / 25), range_kalman.MAX_PROCESS_NOISE_RANGE_M)
            variance += (SLOPE_DB / range_m) ** 2 * displacement_variance_m2
            gain = variance / (variance + RANGE_NOISE_DB**2)
            mean, variance = mean + gain * (rssi_dbm - mean), (1 - gain) * variance
        filtered_dbm.append(mean)

    actual = estimate_position_m("range-kalman", np.concatenate(bursts))

    assert actual == pytest.approx(solve_least_squares(np.array(filtered_dbm), (8, 6)), abs=0.01)
    assert np.abs(filtered_dbm - compute_room_rssi_dbm(8, 6)).max() < 4
