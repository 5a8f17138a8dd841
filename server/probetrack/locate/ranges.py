"""Conversion of RSSI to ranges, shared by the range-based methods."""

import math
from typing import NamedTuple

import numpy as np

from probetrack.common.errors import InputError
from probetrack.common.jit import kernel
from probetrack.common.records import Floats, Ints, MeasurementArray
from probetrack.radio.path_loss import MIN_RANGE_M, compute_path_losses_db
from probetrack.radio.tracking_context import TrackingContext

# The standard deviation of a reading about the log-distance path loss model.
RANGE_NOISE_DB = 5.5
# The columns of a circle array (N, 4), all in metres. RADIUS_STD is the radius's standard
# deviation.
X, Y, RADIUS, RADIUS_STD = range(4)


class RangeModel(NamedTuple):
    """The radio map reduced to an invertible log-distance model.

    rssi_dbm = rssi_at_1m_dbm - db_per_log_m * ln(range_m)
    """

    sniffer_m: Floats  # (S, 3)
    sniffer_floor: Ints  # (S,)
    db_per_log_m: Floats  # (S,) the path loss per unit of ln(range_m)
    rssi_at_1m_dbm: Floats  # (F, S) including the mean attenuation by floors and walls
    device_z_m: Floats  # (F,)
    max_range_m: float


def require_placed_sniffers(tracking_context: TrackingContext, method: str, min_count: int) -> None:
    """Raise InputError if fewer than `min_count` sniffers have a known position."""
    placed_count = int(tracking_context.radio.usable.sum())
    if placed_count < min_count:
        raise InputError(
            f"the method {method!r} needs the positions of {min_count} or more sniffers, and has"
            f" {placed_count}; give x and y in the site, or a model calibrated with a survey"
        )


def fit_range_model(tracking_context: TrackingContext) -> RangeModel:
    """Fit each sniffer's RSSI at 1 m on each floor to the radio map, by weighted least squares."""
    cells, radio = tracking_context.cells, tracking_context.radio
    cells_m = np.column_stack([cells.x_m, cells.y_m, radio.device_z_m[cells.floor]])
    floor_count = len(tracking_context.site.floors)
    rssi_at_1m_dbm = np.zeros((floor_count, len(radio.usable)))
    for sniffer in np.flatnonzero(radio.usable):
        loss_db = compute_path_losses_db(cells_m, radio.sniffer_m[sniffer], radio.exponent[sniffer])
        # Short ranges dominate a fix, so cells are weighted by signal amplitude.
        weight = cells.prior * ~cells.outside * 10 ** (-loss_db / 20)
        weighted_sum = np.bincount(
            cells.floor, weight * (radio.cell_dbm[sniffer] + loss_db), floor_count
        )
        rssi_at_1m_dbm[:, sniffer] = weighted_sum / np.bincount(
            cells.floor, weight, floor_count
        ).clip(1e-300)
    min_x_m, min_y_m, max_x_m, max_y_m = tracking_context.site.bounds_m
    return RangeModel(
        radio.sniffer_m,
        cells.floor[radio.cell_dbm.argmax(axis=1)].astype(np.int64),
        10 * radio.exponent / math.log(10),
        rssi_at_1m_dbm,
        radio.device_z_m,
        math.hypot(max_x_m - min_x_m, max_y_m - min_y_m),
    )


@kernel
def compute_range_circles(
    range_model: RangeModel, measurements: MeasurementArray
) -> tuple[int, Floats]:
    """Return a floor, and a range circle on that floor for each measurement, (N, 4).

    The floor is the one whose sniffers have the largest sum of signal amplitudes.
    """
    floor_amplitudes, floor = np.zeros(len(range_model.device_z_m)), 0
    for measurement in measurements:
        sniffer_floor = range_model.sniffer_floor[measurement["sniffer"]]
        floor_amplitudes[sniffer_floor] += 10 ** (measurement["rssi"] / 20)
        if floor_amplitudes[sniffer_floor] > floor_amplitudes[floor]:
            floor = sniffer_floor
    circles = np.empty((len(measurements), 4))
    for i in range(len(measurements)):
        sniffer = measurements[i]["sniffer"]
        slope_db = range_model.db_per_log_m[sniffer]
        range_m = math.exp(
            (range_model.rssi_at_1m_dbm[floor, sniffer] - measurements[i]["rssi"]) / slope_db
        )
        height_m = range_model.sniffer_m[sniffer, 2] - range_model.device_z_m[floor]
        radius_m = math.sqrt(max(range_m**2 - height_m**2, MIN_RANGE_M**2))
        circles[i, X] = range_model.sniffer_m[sniffer, 0]
        circles[i, Y] = range_model.sniffer_m[sniffer, 1]
        circles[i, RADIUS] = min(radius_m, range_model.max_range_m)
        # Additive noise in dB makes the range error proportional to the range.
        circles[i, RADIUS_STD] = (
            math.hypot(circles[i, RADIUS], height_m) * RANGE_NOISE_DB / slope_db
        )
    return floor, circles


@kernel
def compute_fix_radius_m(circles: Floats, x_m: float, y_m: float) -> float:
    """Return the 90% error radius of a fix at (x_m, y_m), from the ranges' information.

    Each range's standard deviation is inflated by its absolute residual.
    """
    information = 0.0
    for i in range(len(circles)):
        residual_m = math.hypot(x_m - circles[i, X], y_m - circles[i, Y]) - circles[i, RADIUS]
        information += 1 / (circles[i, RADIUS_STD] + abs(residual_m)) ** 2
    # Each range constrains only one of the two axes.
    return math.sqrt(4 * math.log(10.0) / information)
