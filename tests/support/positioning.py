"""Helpers for tests of positioning methods."""

import numpy as np

from probetrack.radio.survey import Survey
from probetrack.track.pipeline import Pipeline
from tests.support.rooms import START_TIME_S, make_room_burst


def run_positioning_method(tracking_context, method, readings):
    return Pipeline(tracking_context, method).process_readings(readings, np.inf).positions


def make_room_survey(points_m=None, repeat_count=5, noise_db=3.0):
    """Return a stationary survey of ROOM at `points_m`, by default on a 2 m grid."""
    points_m = points_m or [(x, y) for x in range(1, 20, 2) for y in range(1, 15, 2)]
    scans = [
        (point_index, repeat, point_m)
        for point_index, point_m in enumerate(points_m)
        for repeat in range(repeat_count)
    ]
    bursts = [
        make_room_burst(START_TIME_S + 60 * point_index + repeat, 1, *point_m)
        for point_index, repeat, point_m in scans
    ]
    readings = np.concatenate(bursts)
    readings["rssi"] += np.random.default_rng(0).normal(0, noise_db, len(readings))
    x_m, y_m = np.repeat([point_m for *_, point_m in scans], len(bursts[0]), axis=0).T.astype(float)
    return Survey(readings, x_m, y_m, np.zeros(len(readings), np.int16))
