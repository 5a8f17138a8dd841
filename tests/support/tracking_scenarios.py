"""Small sites and noisy readings for them, independent of the product's radio model."""

import dataclasses

import numpy as np

from probetrack.common.records import allocate_readings
from probetrack.site.plan import Floor, Sniffer, Stairs
from probetrack.track.pipeline import Pipeline
from tests.support.rooms import ROOM, SNIFFER_POSITIONS_M, START_TIME_S, compute_room_rssi_dbm

STAIRS_POSITION_M = 17.0, 7.5
TWO_FLOOR_SITE = ROOM.model_copy(
    update={
        "floors": [*ROOM.floors, Floor(id="1", elevation_m=4, outline=ROOM.floors[0].outline)],
        "sniffers": [
            *ROOM.sniffers,
            *(
                Sniffer(id=f"u{i}", floor="1", x=x, y=y)
                for i, (x, y) in enumerate(SNIFFER_POSITIONS_M)
            ),
        ],
        "stairs": [Stairs(floors=["0", "1"], polygon=[(16, 6), (18, 6), (18, 9), (16, 9)])],
    }
)


def compute_two_floor_rssi_dbm(x_m, y_m, floor):
    """Return the RSSI (12,) in TWO_FLOOR_SITE: log-distance path loss, and 8 dB through a floor."""
    vertical_m = np.repeat([1.3, 5.3], 6) - 4 * floor
    horizontal_m = np.tile(np.hypot(*(np.array(SNIFFER_POSITIONS_M) - [x_m, y_m]).T), 2)
    is_other_floor = np.repeat([0, 1], 6) != floor
    return -40 - 25 * np.log10(np.hypot(horizontal_m, vertical_m)) - 8 * is_other_floor


def generate_noisy_readings(mean_rssi_dbm, times_s, seed=0, noise_db=3.0, devices=1):
    """Return readings for `mean_rssi_dbm` (bursts, sniffers), where NaN is a missed detection."""
    rssi_dbm = np.random.default_rng(seed).normal(mean_rssi_dbm, noise_db)
    burst_indexes, sniffer_indexes = np.nonzero(~np.isnan(rssi_dbm))
    readings = allocate_readings(len(burst_indexes))
    readings["time"] = START_TIME_S + np.asarray(times_s)[burst_indexes]
    readings["device"] = np.broadcast_to(devices, len(rssi_dbm))[burst_indexes]
    readings["sniffer"] = sniffer_indexes
    readings["rssi"] = rssi_dbm[burst_indexes, sniffer_indexes].round()
    return readings


def compute_path_rssi_dbm(path_m):
    """Return the mean RSSI (points, sniffers) in the one-floor room for `path_m` (points, 2)."""
    return np.array([compute_room_rssi_dbm(x, y) for x, y in path_m])


def compute_elliptical_path_m(times_s):
    angles_rad = np.asarray(times_s) / 8
    return np.column_stack([10 + 6 * np.cos(angles_rad), 7.5 + 4 * np.sin(angles_rad)])


def run_tracker(context, readings, method=None, **options):
    return Pipeline(context, method).process_readings(readings, np.inf, **options)


def compute_position_errors_m(positions, true_path_m):
    return np.hypot(*(np.column_stack([positions["x"], positions["y"]]) - true_path_m).T)


def set_surveyed_uncertainty(context):
    """Return `context` with the same radio map, and the small variances of a good survey."""
    radio = context.radio._replace(
        cell_std_db=np.full_like(context.radio.cell_std_db, 1.5),
        noise_db=4.0,
        gain_std_db=6.0,
    )
    return dataclasses.replace(context, radio=radio)
