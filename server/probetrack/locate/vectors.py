"""Whole-array operations on bursts: their measurements, RSSI matrices and weighted means."""

import math
from collections.abc import Iterator

import numpy as np

from probetrack.common.records import (
    BurstArray,
    Bursts,
    Floats,
    Ints,
    MeasurementArray,
    PositionArray,
)

MAX_MATRIX_ENTRIES = 1_000_000


def select_measurements(bursts: BurstArray, measurements: MeasurementArray) -> MeasurementArray:
    """Return the measurements that `bursts` refer to, contiguous and in the order of `bursts`."""
    counts = bursts["count"]
    offsets = bursts["first"] - (counts.cumsum() - counts)
    indexes: Ints = np.repeat(offsets, counts) + np.arange(counts.sum())
    return measurements.take(indexes)


def iter_rssi_matrices(
    bursts: Bursts, sniffer_count: int, point_count: int
) -> Iterator[tuple[slice, Floats]]:
    """Yield slices of `bursts` with their RSSI (bursts, sniffers), NaN for a missed detection.

    Slices are short enough that a (bursts, point_count) matrix has at most MAX_MATRIX_ENTRIES.
    """
    slice_length = max(MAX_MATRIX_ENTRIES // max(sniffer_count, point_count), 1)
    for start in range(0, len(bursts.rows), slice_length):
        rows = bursts.rows[start : start + slice_length]
        burst_index = np.repeat(np.arange(len(rows)), rows["count"])
        measurements = select_measurements(rows, bursts.measurements)
        rssi_dbm = np.full((len(rows), sniffer_count), np.nan)
        rssi_dbm[burst_index, measurements["sniffer"]] = measurements["rssi"]
        yield slice(start, start + slice_length), rssi_dbm


def write_weighted_mean(
    positions: PositionArray, weights: Floats, points: Floats, point_variance_m2: float
) -> None:
    """Write the weighted mean and 90% radius of the `points` on the floor with the most weight.

    Shapes: weights (bursts, P); points (P, 3) holds x, y and floor. `point_variance_m2` is the
    variance, per axis, of a device's position about the point that represents it.
    """
    points_m, point_floors = points[:, :2], points[:, 2]
    # Coordinates may be in the millions, so subtract an origin before squaring them.
    origin_m = points_m[0]
    offsets_m = points_m - origin_m
    monomials = np.column_stack([np.ones(len(points)), offsets_m, (offsets_m**2).sum(axis=1)])
    floors = np.unique(point_floors)
    floor_masks = point_floors == floors[:, np.newaxis]
    moments = np.array([weights[:, mask] @ monomials[mask] for mask in floor_masks])
    floor_weights = moments[:, :, 0]  # (floors, bursts)
    best_floor = floor_weights.argmax(axis=0)
    total_weight, *weighted_sums = moments[best_floor, np.arange(len(best_floor))].T
    x_m, y_m, mean_square_m2 = weighted_sums / total_weight
    variance_m2 = mean_square_m2 - x_m**2 - y_m**2 + 2 * point_variance_m2
    positions["x"], positions["y"] = origin_m[0] + x_m, origin_m[1] + y_m
    positions["floor"] = floors[best_floor]
    positions["accuracy"] = np.sqrt(math.log(10) * variance_m2)
