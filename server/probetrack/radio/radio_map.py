"""A radio model evaluated over a site, in the form that kernels read."""

from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from probetrack.common.records import Bools, Floats
from probetrack.radio.building import Building, Points
from probetrack.radio.model import RadioModel
from probetrack.radio.signal_field import SignalField
from probetrack.site.cells import Cells
from probetrack.site.plan import Site

# With no calibration the site's overall level is unknown too, and acts as a gain.
DEVICE_GAIN_STD_DB, UNCALIBRATED_GAIN_STD_DB = 6.0, 12.0


class RadioMap(NamedTuple):
    """For S sniffers, F floors and C cells."""

    usable: Bools  # (S,) False for a sniffer whose position is unknown
    sniffer_m: Floats  # (S, 3)
    exponent: Floats  # (S,)
    device_z_m: Floats  # (F,)
    cell_dbm: Floats  # (S, C): the mean RSSI at each cell, given detection
    cell_std_db: Floats  # (S, C): the standard deviation of the map's own error
    cell_detection_probability: Floats  # (S, C): the probability of detecting a zero-gain device
    noise_db: float  # the standard deviation of one reading about a perfect map
    fading_db: float  # the part of `noise_db` that is constant while a device is stationary
    correlation_m: float  # the correlation length of the map's error
    gain_std_db: float  # the standard deviation of devices' gains about the map
    band_db: Floats  # (3,) for `normalize_band_rssi`


def build_radio_map(site: Site, model: RadioModel, cells: Cells) -> RadioMap:
    building = Building(site)
    # The thread count changes rounding, and a particle filter amplifies last-bit differences.
    with threadpool_limits(1, "blas"):
        field = SignalField(site, model, building)
        prediction = field.predict_signal(Points(cells.x_m, cells.y_m, cells.floor))
    sniffers = field.path_loss.sniffers
    laws = [sniffer or model.usual for sniffer in sniffers]
    exponent = np.array([law.exponent for law in laws], np.float64)
    positions_m = [field.path_loss.get_position_m(s) if s else (0.0, 0.0, 0.0) for s in sniffers]
    return RadioMap(
        usable=field.usable,
        sniffer_m=np.array(positions_m, np.float64).reshape(-1, 3),
        exponent=exponent,
        device_z_m=building.device_z_m,
        cell_dbm=prediction.dbm,
        cell_std_db=prediction.std_db,
        cell_detection_probability=prediction.detection_probability,
        noise_db=model.noise.reading_db,
        fading_db=model.noise.fading_db,
        correlation_m=model.noise.shadow_m,
        gain_std_db=DEVICE_GAIN_STD_DB if model.sniffers else UNCALIBRATED_GAIN_STD_DB,
        band_db=np.array(model.band_db),
    )
