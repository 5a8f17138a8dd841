"""Weighted k-nearest neighbours over survey fingerprints, by Euclidean distance in RSSI.

position = sum(point / distance) / sum(1 / distance), over the NEIGHBOUR_COUNT nearest
"""

import numpy as np

from probetrack.common.errors import InputError
from probetrack.common.records import METHODS, NO_METHOD, Bools, Bursts, Floats, PositionArray
from probetrack.locate.vectors import iter_rssi_matrices, write_weighted_mean
from probetrack.radio.fingerprints import extract_survey_fingerprints
from probetrack.radio.tracking_context import TrackingContext

NEIGHBOUR_COUNT = 5


class NearestLocator:
    def __init__(self, tracking_context: TrackingContext) -> None:
        survey = extract_survey_fingerprints(tracking_context.site, tracking_context.model)
        if not len(survey.dbm):
            raise InputError(
                "the method 'nearest' needs survey fingerprints; give a model that was"
                " calibrated with a survey"
            )
        self._points = np.column_stack([survey.x_m, survey.y_m, survey.floor]).astype(float)
        self._surveyed_mask = np.isfinite(survey.dbm).any(axis=0)
        # A missed detection is imputed as the survey's minimum RSSI, and levels are relative to
        # that.
        self._min_rssi_dbm = float(np.nanmin(survey.dbm))
        self._survey_levels_db = np.nan_to_num(survey.dbm.astype(float) - self._min_rssi_dbm)
        # Where most sniffers detect every scan, a missed detection is a lost frame and has little
        # weight.
        self._missed_detection_weight = float(np.isnan(survey.dbm[:, self._surveyed_mask]).mean())
        self._point_variance_m2 = tracking_context.radio.correlation_m**2 / 4

    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        for rows, rssi_dbm in iter_rssi_matrices(bursts, len(online_mask), len(self._points)):
            is_detected = np.isfinite(rssi_dbm) & self._surveyed_mask
            sniffer_weights = np.where(
                is_detected, 1.0, self._missed_detection_weight * online_mask
            )
            levels_db = np.nan_to_num(rssi_dbm - self._min_rssi_dbm) * is_detected
            squared_distances_db2 = (
                (levels_db**2).sum(axis=1, keepdims=True)
                - 2 * levels_db @ self._survey_levels_db.T
                + sniffer_weights @ self._survey_levels_db.T**2
            )
            write_weighted_mean(
                positions[rows],
                _compute_neighbour_weights(squared_distances_db2),
                self._points,
                self._point_variance_m2,
            )
            positions["method"][rows] = np.where(
                is_detected.any(axis=1), METHODS.index("nearest"), NO_METHOD
            )


def _compute_neighbour_weights(squared_distances_db2: Floats) -> Floats:
    """Return 1 / distance for each row's NEIGHBOUR_COUNT nearest points, and 0 for the rest."""
    # Rounding errors depend on the matrix size, and must not break ties.
    squared_distances_db2 = squared_distances_db2.round(4)
    kth_index = min(NEIGHBOUR_COUNT, squared_distances_db2.shape[1]) - 1
    limit_db2 = np.partition(squared_distances_db2, kth_index, axis=1)[:, kth_index, np.newaxis]
    weights: Floats = (squared_distances_db2 <= limit_db2) / np.sqrt(
        squared_distances_db2.clip(1e-4)
    )
    return weights
