"""Predict the single-burst position error of a sniffer layout, and the best position to add one.

The Bhattacharyya-type overlap of the RSSI distributions at a true point t and a point c, with the
device gain marginalised, measures how easily the two are confused. With d the difference of
expected RSSI, sums over sniffers weighted by the detection probability at t, and n their total
weight:

    shrinkage = gain_variance / (noise_variance + n * gain_variance)
    overlap(t, c) = exp(-(sum(d^2) - shrinkage * sum(d)^2) / (4 * noise_variance))

Under Gaussian noise the overlap has twice the covariance of the fix, so the mean error at t is the
mean of |t - c|, weighted by overlap and prior, divided by sqrt(2).
"""

import math
from typing import NamedTuple

import numpy as np
import shapely
from pydantic import BaseModel, Field

from probetrack.common.errors import InputError
from probetrack.common.records import Floats, Ints
from probetrack.radio.building import Building, Points
from probetrack.radio.model import RadioModel
from probetrack.radio.radio_map import DEVICE_GAIN_STD_DB
from probetrack.radio.signal_field import SignalField
from probetrack.site.cells import build_cells
from probetrack.site.plan import Floor, Site, Sniffer

_DEFAULT_MODEL = RadioModel()
# The noise of a reading about the radio map, combined with the map's own error.
RSSI_STD_DB = math.hypot(_DEFAULT_MODEL.noise.reading_db, _DEFAULT_MODEL.noise.shadow_db)
TARGET_CANDIDATE_COUNT = 80
# The cost is quadratic in the number of points.
TARGET_POINT_COUNT = 1_500
# Candidates are compared on a sample of points, so that the estimate keeps up with a dragged
# sniffer.
SAMPLED_POINT_COUNT = 100
MAX_SNIFFERS_TIMES_CORNERS = 1_000_000
_POINTS_PER_CHUNK = 256


class Suggestion(BaseModel):
    x: float
    y: float
    mean_error_m: float = Field(description="Over the floor, with a sniffer added here")


class Coverage(BaseModel):
    step_m: float = Field(description="The side of each square")
    x: list[float]
    y: list[float]
    error_m: list[float]
    mean_error_m: float
    suggestion: Suggestion


class _EvaluationPoints(NamedTuple):
    """The points at which the error is evaluated. Arrays are (C,)."""

    x_m: Floats
    y_m: Floats
    prior: Floats
    step_m: float


class _RssiContrast(NamedTuple):
    """Sums over sniffers of the RSSI differences between T true points and all C points."""

    sum_of_squares: Floats  # (T, C)
    sum_of_differences: Floats  # (T, C)
    detection_count: Floats  # (T, 1) the expected number of detections

    def add_contrast(self, other: _RssiContrast) -> _RssiContrast:
        return _RssiContrast(
            *(term + other_term for term, other_term in zip(self, other, strict=True))
        )


def estimate_coverage(site: Site, floor_id: str) -> Coverage:
    """Estimate coverage with the default path loss parameters and only this floor's sniffers."""
    if floor_id not in site.floor_ids:
        raise InputError(f"floor: there is no floor {floor_id!r}")
    floor = site.floors[site.floor_ids.index(floor_id)]
    placed_sniffers = [
        sniffer
        for sniffer in site.sniffers
        if sniffer.x is not None and (sniffer.floor or site.floors[0].id) == floor_id
    ]
    candidates_m = _generate_candidates_m(floor)
    sniffers = [*placed_sniffers, *(Sniffer(id="candidate", x=x, y=y) for x, y in candidates_m)]
    points, predictions = _predict_signals(site, floor, sniffers)
    installed, candidates = np.split(predictions, [len(placed_sniffers)])
    errors_m = _compute_all_errors_m(points, installed)
    best_index = _find_best_candidate(points, installed, candidates)
    improved_errors_m = _compute_all_errors_m(
        points, np.vstack([installed, candidates[[best_index]]])
    )
    return Coverage(
        step_m=points.step_m,
        x=_round_to_centimetres(points.x_m),
        y=_round_to_centimetres(points.y_m),
        error_m=_round_to_centimetres(errors_m),
        mean_error_m=round(float(np.average(errors_m, weights=points.prior)), 2),
        suggestion=Suggestion(
            x=round(candidates_m[best_index, 0], 2),
            y=round(candidates_m[best_index, 1], 2),
            mean_error_m=round(float(np.average(improved_errors_m, weights=points.prior)), 2),
        ),
    )


def _generate_candidates_m(floor: Floor) -> Floats:
    """Return (K, 2) candidate sniffer positions on a regular lattice inside the floor."""
    outline = shapely.union_all([shapely.Polygon(ring) for ring in floor.outline])
    min_x_m, min_y_m, max_x_m, max_y_m = outline.bounds
    step_m = max(
        np.sqrt(outline.area / TARGET_CANDIDATE_COUNT),
        max(max_x_m - min_x_m, max_y_m - min_y_m) / 300,
    )
    x_m, y_m = np.meshgrid(
        np.arange(min_x_m + step_m / 2, max_x_m, step_m),
        np.arange(min_y_m + step_m / 2, max_y_m, step_m),
    )
    inside = shapely.contains_xy(outline, x_m, y_m)
    # A very narrow floor may contain no lattice point.
    return np.vstack(
        [np.column_stack([x_m[inside], y_m[inside]]), outline.point_on_surface().coords]
    )


def _predict_signals(
    site: Site, floor: Floor, sniffers: list[Sniffer]
) -> tuple[_EvaluationPoints, Floats]:
    """Return the evaluation points, and (S, 2, C): expected RSSI and detection probability."""
    corner_count = sum(map(len, [*floor.walls, *floor.outline]))
    if len(sniffers) * corner_count > MAX_SNIFFERS_TIMES_CORNERS:
        raise InputError(
            f"floor: walls with {corner_count:,} corners are too many for a coverage estimate (the"
            f" limit is {MAX_SNIFFERS_TIMES_CORNERS // len(sniffers):,}); draw only the main walls"
        )
    renamed_sniffers = [
        sniffer.model_copy(update={"id": str(i), "floor": floor.id})
        for i, sniffer in enumerate(sniffers)
    ]
    single_floor_site = site.model_copy(
        update={"floors": [floor], "sniffers": renamed_sniffers, "zones": [], "stairs": []}
    )
    cells = build_cells(single_floor_site)
    stride = max(round(np.sqrt(np.count_nonzero(~cells.outside) / TARGET_POINT_COUNT)), 1)
    row, column = np.divmod(cells.node, cells.grid.columns)
    point_mask = ~cells.outside & (row % stride == 0) & (column % stride == 0)
    if not point_mask.any():
        raise InputError(f"floor: the outline of {floor.id!r} is too thin to hold a device")
    x_m = cells.x_m[point_mask]
    y_m = cells.y_m[point_mask]
    prior = cells.prior[point_mask].astype(np.float32)
    field = SignalField(single_floor_site, _DEFAULT_MODEL, Building(single_floor_site))
    rssi_dbm, _, detection_probability = field.predict_signal(
        Points(x_m, y_m, cells.floor[point_mask])
    )
    points = _EvaluationPoints(x_m, y_m, prior, cells.grid.step_m * stride)
    return points, np.stack([rssi_dbm, detection_probability], 1)


def _find_best_candidate(points: _EvaluationPoints, installed: Floats, candidates: Floats) -> int:
    prior = points.prior.astype(np.float64)
    sample = np.random.default_rng(0).choice(len(prior), SAMPLED_POINT_COUNT, p=prior / prior.sum())
    installed_contrast = _compute_contrast(installed, sample)
    distances_m = _compute_distances_m(points, sample)
    mean_errors_m = [
        _compute_errors_m(
            points,
            installed_contrast.add_contrast(_compute_contrast(prediction[np.newaxis], sample)),
            distances_m,
        ).mean()
        for prediction in candidates
    ]
    return int(np.argmin(mean_errors_m))


def _compute_all_errors_m(points: _EvaluationPoints, predictions: Floats) -> Floats:
    indexes = np.arange(len(points.prior))
    chunks = np.split(indexes, indexes[_POINTS_PER_CHUNK::_POINTS_PER_CHUNK])
    return np.concatenate(
        [
            _compute_errors_m(
                points, _compute_contrast(predictions, chunk), _compute_distances_m(points, chunk)
            )
            for chunk in chunks
        ]
    )


def _compute_contrast(predictions: Floats, true_indexes: Ints) -> _RssiContrast:
    rssi_dbm, detection_probability = predictions.swapaxes(0, 1)  # (S, C)
    true_rssi_dbm = rssi_dbm[:, true_indexes].T  # (T, S)
    weights = detection_probability[:, true_indexes].T  # (T, S)
    cross_terms = np.hstack([weights, -2 * weights * true_rssi_dbm]) @ np.vstack(
        [rssi_dbm**2, rssi_dbm]
    )
    sum_of_squares = (weights * true_rssi_dbm**2).sum(axis=1, keepdims=True) + cross_terms
    sum_of_differences = (weights * true_rssi_dbm).sum(axis=1, keepdims=True) - np.dot(
        weights, rssi_dbm
    )
    return _RssiContrast(sum_of_squares, sum_of_differences, weights.sum(axis=1, keepdims=True))


def _compute_distances_m(points: _EvaluationPoints, true_indexes: Ints) -> Floats:
    x_m, y_m = ((axis - axis[0]).astype(np.float32) for axis in (points.x_m, points.y_m))
    dx_m, dy_m = x_m - x_m[true_indexes, np.newaxis], y_m - y_m[true_indexes, np.newaxis]
    # The last term is the mean squared distance between two uniform points in one square.
    distances_m: Floats = np.sqrt(dx_m**2 + dy_m**2 + np.float32(points.step_m**2 / 3))
    return distances_m


def _compute_errors_m(
    points: _EvaluationPoints, contrast: _RssiContrast, distances_m: Floats
) -> Floats:
    """Return the expected error at each of the T true points, by the module's formula."""
    shrinkage = DEVICE_GAIN_STD_DB**2 / (
        RSSI_STD_DB**2 + contrast.detection_count * DEVICE_GAIN_STD_DB**2
    )
    squared_distance_db2 = contrast.sum_of_squares - shrinkage * contrast.sum_of_differences**2
    cost = squared_distance_db2 / (4 * RSSI_STD_DB**2)
    # The cap avoids subnormal weights, which are slow.
    overlap = np.exp(-np.minimum(cost, 40))
    errors_m: Floats = (overlap * distances_m) @ points.prior / (overlap @ points.prior) / 2**0.5
    return errors_m


def _round_to_centimetres(values: Floats) -> list[float]:
    return list(values.astype(np.float64).round(2).tolist())
