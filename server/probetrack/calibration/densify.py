"""Extend a sparse survey with unlabelled segments, located by RSSI histogram correlation.

A segment is a short run of one device's readings, during which it is assumed to be stationary.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from probetrack.common.records import Floats, Ints, ReadingArray
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site

SEGMENT_GAP_S = 5.0
MAX_SEGMENT_S = 30.0
MIN_SEGMENT_SNIFFERS = 2
# Run time and model size grow with the segment count, so only those with most readings are used.
MAX_SEGMENTS = 500
BIN_WIDTH_DB = 2.0
# A sparse survey has few readings per histogram, so they are smoothed to make them overlap.
SMOOTHING_STD_DB = 4.0
MIN_CORRELATION = 0.25
NEIGHBOUR_COUNT = 4


def densify_survey(site: Site, survey: Survey, unlabelled: ReadingArray) -> Survey:
    """Return `survey`, followed by the `unlabelled` segments that correlate with one of its points.

    Weighted k-nearest neighbours: of the points around its best match, a segment is located at
    the mean of the NEIGHBOUR_COUNT with the highest Pearson's r, weighted by 1 / (1 - r)^2.
    """
    points, point_of_reading = np.unique(
        np.column_stack([survey.x_m, survey.y_m, survey.floor]), axis=0, return_inverse=True
    )
    points_xy_m, point_floors = points[:, :2], points[:, 2]
    sniffer_count = len(site.sniffers)
    readings, segment_of_reading = _split_into_segments(unlabelled, sniffer_count)
    if not len(readings) or not len(points):
        return survey
    survey_dbm = survey.readings["rssi"]
    range_dbm = survey_dbm.min() - SMOOTHING_STD_DB, survey_dbm.max() + SMOOTHING_STD_DB
    correlation = (  # (segments, points)
        _compute_histograms(readings, segment_of_reading, sniffer_count, range_dbm)
        @ _compute_histograms(survey.readings, point_of_reading, sniffer_count, range_dbm).T
    )
    best_match = correlation.argmax(axis=1)
    distance_m = cdist(points_xy_m[best_match], points_xy_m)
    distance_m[point_floors[best_match, np.newaxis] != point_floors] = np.inf
    # Only points near the best match are candidates: distant ones can correlate by coincidence.
    candidates = distance_m.argsort(axis=1, kind="stable")[:, : 2 * NEIGHBOUR_COUNT + 1]
    same_floor_correlation = np.where(np.isfinite(distance_m), correlation, -1)
    candidate_correlation = np.take_along_axis(same_floor_correlation, candidates, axis=1)
    weight = (1 - candidate_correlation).clip(1e-3) ** -2 * (candidate_correlation > -1)
    min_neighbour_weight = np.sort(weight, axis=1)[:, -NEIGHBOUR_COUNT:][:, :1]
    weight[weight < min_neighbour_weight] = 0
    weight = weight / weight.sum(axis=1, keepdims=True)
    segments_xy_m = np.einsum("sn,snk->sk", weight, points_xy_m[candidates])
    keep_mask = (correlation.max(axis=1) >= MIN_CORRELATION)[segment_of_reading]
    segments = segment_of_reading[keep_mask]
    x_m, y_m = segments_xy_m[segments].T
    floor = point_floors[best_match[segments]].astype(survey.floor.dtype)
    added = Survey(readings[keep_mask], x_m, y_m, floor)
    return Survey(*(np.concatenate(pair) for pair in zip(survey, added, strict=True)))


def _split_into_segments(readings: ReadingArray, sniffer_count: int) -> tuple[ReadingArray, Ints]:
    """Return the readings of the MAX_SEGMENTS largest segments, and each one's segment index."""
    readings = readings[np.lexsort((readings["time"], readings["device"]))]
    time, device = readings["time"], readings["device"]
    starts_run = np.ones(len(readings), np.bool_)
    starts_run[1:] = (device[1:] != device[:-1]) | (np.diff(time) > SEGMENT_GAP_S)
    run_start_time = time[starts_run][starts_run.cumsum() - 1]
    window = (time - run_start_time) // MAX_SEGMENT_S
    segment = (starts_run | (np.diff(window, prepend=0) != 0)).cumsum() - 1
    segment_sniffer_keys = np.unique(segment * sniffer_count + readings["sniffer"])
    sniffers_per_segment = np.bincount(segment_sniffer_keys // sniffer_count)
    sizes = np.bincount(segment) * (sniffers_per_segment >= MIN_SEGMENT_SNIFFERS)
    largest = np.argsort(-sizes, kind="stable")[:MAX_SEGMENTS]
    keep_mask = np.isin(segment, largest[sizes[largest] > 0])
    return readings[keep_mask], np.unique(segment[keep_mask], return_inverse=True)[1]


def _compute_histograms(
    readings: ReadingArray, group: Ints, sniffer_count: int, range_dbm: tuple[float, float]
) -> Floats:
    """Return each group's concatenated RSSI histograms, (groups, sniffers * bins).

    Rows have zero mean and unit norm, so that their dot product is Pearson's r.
    """
    min_dbm, max_dbm = range_dbm
    bins = ((readings["rssi"].clip(min_dbm, max_dbm) - min_dbm) / BIN_WIDTH_DB).astype(int)
    bin_count = int((max_dbm - min_dbm) / BIN_WIDTH_DB) + 2
    counts = np.zeros((group.max() + 1, sniffer_count, bin_count), np.float32)
    np.add.at(counts, (group, readings["sniffer"], bins), 1)
    counts /= counts.sum(axis=2, keepdims=True).clip(1)
    smoothed = gaussian_filter1d(counts, SMOOTHING_STD_DB / BIN_WIDTH_DB, mode="constant")
    histograms = smoothed.reshape(len(counts), -1)
    histograms -= histograms.mean(axis=1, keepdims=True)
    normalised: Floats = histograms / np.linalg.norm(histograms, axis=1, keepdims=True)
    return normalised
