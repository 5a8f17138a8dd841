import numpy as np
import pytest

from probetrack.calibration.densify import densify_survey
from tests.support.positioning import make_room_survey
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst

CORNERS = [(4, 4), (16, 4), (4, 11), (16, 11)]
SPARSE_SURVEY = make_room_survey(CORNERS, noise_db=0)


def make_segment(offset_s, x, y, device=7):
    return np.concatenate(
        [make_room_burst(START_TIME_S + offset_s + second, device, x, y) for second in range(10)]
    )


def compute_added_points(unlabelled):
    dense = densify_survey(ROOM, SPARSE_SURVEY, unlabelled)
    for before, after in zip(SPARSE_SURVEY, dense, strict=True):
        np.testing.assert_array_equal(before, after[: len(before)])
    return np.unique(np.column_stack([dense.x_m, dense.y_m])[len(SPARSE_SURVEY.x_m) :], axis=0)


def test_segment_at_a_survey_point_is_located_there():
    assert compute_added_points(make_segment(0, 16, 4)) == pytest.approx(
        np.array([[16, 4]]), abs=0.05
    )


def test_equidistant_segment_is_located_at_the_centroid():
    assert compute_added_points(make_segment(0, 10, 7.5)) == pytest.approx(
        np.array([[10, 7.5]]), abs=0.05
    )


def test_time_gap_or_new_device_starts_a_new_segment():
    unlabelled = np.concatenate(
        [make_segment(0, 4, 4), make_segment(20, 16, 11), make_segment(20, 4, 11, device=8)]
    )

    points_m = sorted(compute_added_points(unlabelled).round().tolist())

    assert points_m == [[4, 4], [4, 11], [16, 11]]


def test_uncorrelated_readings_are_dropped():
    weak_readings = make_segment(0, 4, 4)
    weak_readings["rssi"] = -99

    assert (
        len(compute_added_points(weak_readings))
        == len(compute_added_points(weak_readings[:0]))
        == 0
    )
