"""The log-distance path-loss model, and its default parameters."""

import numpy as np

from probetrack.common.records import Floats

DEFAULT_POWER_DBM = -40.0
DEFAULT_EXPONENT = 2.5
DEFAULT_FLOOR_LOSS_DB = 8.0
DEFAULT_WALL_LOSS_DB = 4.0
DEFAULT_OUTLINE_LOSS_DB = 10.0
DEFAULT_SNIFFER_HEIGHT_M = 2.5
DEVICE_HEIGHT_M = 1.2
# The model diverges at zero range, and a device can stand at a sniffer.
MIN_RANGE_M = 0.5


def compute_range_db(east_m: Floats, north_m: Floats, up_m: Floats) -> Floats:
    """Return 10 log10(3D distance in metres): the path loss for an exponent of one."""
    loss_db: Floats = 5 * np.log10(np.maximum(east_m**2 + north_m**2 + up_m**2, MIN_RANGE_M**2))
    return loss_db


def compute_path_losses_db(points_m: Floats, sniffer_m: Floats, exponent: float) -> Floats:
    """Return the loss relative to 1 m. Shapes: points_m (N, 3) and sniffer_m (3,) give (N,)."""
    return exponent * compute_range_db(*(points_m - sniffer_m).T)
