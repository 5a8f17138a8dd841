"""Simulated radio propagation, which deliberately differs from the tracker's model.

RSSI is the sum of dual-slope log-distance path loss, wall, floor and body losses, correlated
log-normal shadowing, Rician fading, device and sniffer gains, and Gaussian noise.
"""

import numpy as np
import shapely
from scipy.ndimage import gaussian_filter

from probetrack.common.errors import InputError
from probetrack.common.records import Floats, Ints, ReadingArray, allocate_readings
from probetrack.simulate.navigation import build_floor_outline
from probetrack.simulate.radios import ProbeArray
from probetrack.site.plan import Floor, Site

RSSI_AT_1M_DBM, SNIFFER_GAIN_STD_DB = -39.0, 3.0
# Free-space path loss up to the breakpoint, and a higher exponent beyond it.
NEAR_EXPONENT, FAR_EXPONENT, BREAKPOINT_M = 2.0, 3.0, 7.0
WALL_LOSS_DB, OUTER_WALL_LOSS_DB, FLOOR_LOSS_DB = (2.0, 6.0), 10.0, 14.0
SHADOWING_STD_DB, SHADOWING_LENGTH_M = 3.0, 4.0
BODY_LOSS_DB = 5.0  # for a sniffer directly behind the person
RICIAN_K, FADE_LENGTH_M = 4.0, 0.1
NOISE_STD_DB = 1.5
SENSITIVITY_DBM, FRAME_LOSS_PROBABILITY = -89.0, 0.1
PHONE_HEIGHT_M, SNIFFER_HEIGHT_M = 1.0, 2.5

_MARGIN_M, _NODES_PER_FLOOR, _FADING_SAMPLE_COUNT = 12.0, 12_000, 4_093
_CHUNK_PAIRS = 200_000


class PropagationSimulator:
    def __init__(self, site: Site, rng: np.random.Generator) -> None:
        positioned_sniffers = [s for s in site.sniffers if s.x is not None]
        if not positioned_sniffers:
            raise InputError("the site has no sniffer with a position (x and y) to simulate")
        self._sniffer_indexes = np.flatnonzero([s.x is not None for s in site.sniffers])
        self._frequency_mhz = _get_channel_frequency_mhz(site.channel)
        x0, y0, x1, y1 = np.add(site.bounds_m, np.array([-1, -1, 1, 1]) * _MARGIN_M)
        self._origin_m = np.array([x0, y0])
        self._step_m = max(0.5, ((x1 - x0) * (y1 - y0) / _NODES_PER_FLOOR) ** 0.5)
        grid_m = np.mgrid[0 : x1 - x0 : self._step_m, 0 : y1 - y0 : self._step_m]
        self._sniffers_m = (
            np.array([(s.x, s.y) for s in positioned_sniffers]) - self._origin_m
        ).astype("f4")
        sniffer_floors = np.array(
            [site.floor_ids.index(s.floor or site.floors[0].id) for s in positioned_sniffers]
        )
        elevations_m = np.array([f.elevation_m for f in site.floors])
        heights_m = [
            SNIFFER_HEIGHT_M if s.height_m is None else s.height_m for s in positioned_sniffers
        ]
        height_differences_m = (
            elevations_m[sniffer_floors] + heights_m - PHONE_HEIGHT_M - elevations_m[:, np.newaxis]
        )
        self._height_differences_m = height_differences_m.astype("f4")

        # (F, X, Y, S): all position-dependent terms except the distance loss.
        static_rssi_dbm = rng.standard_normal(
            (len(site.floors), *grid_m.shape[1:], len(positioned_sniffers)), "f4"
        )
        static_rssi_dbm = gaussian_filter(
            static_rssi_dbm, SHADOWING_LENGTH_M / 2 / self._step_m, mode="wrap", axes=(1, 2)
        )
        static_rssi_dbm *= SHADOWING_STD_DB / static_rssi_dbm.std()
        static_rssi_dbm += rng.normal(RSSI_AT_1M_DBM, SNIFFER_GAIN_STD_DB, len(positioned_sniffers))
        storeys = np.unique(elevations_m, return_inverse=True)[1]
        for index, floor in enumerate(site.floors):
            inside = shapely.contains_xy(build_floor_outline(floor), grid_m[0] + x0, grid_m[1] + y0)
            static_rssi_dbm[index] -= OUTER_WALL_LOSS_DB * ~inside[..., np.newaxis]
            static_rssi_dbm[index] -= (
                FLOOR_LOSS_DB * np.abs(storeys[sniffer_floors] - storeys[index]) ** 0.8
            )
            is_on_floor = sniffer_floors == index
            static_rssi_dbm[index][..., is_on_floor] -= self._compute_wall_loss_db(
                floor, grid_m, self._sniffers_m[is_on_floor], rng
            )
        self._static_rssi_dbm = static_rssi_dbm
        scatter = rng.normal(0, 0.5**0.5, (2, _FADING_SAMPLE_COUNT, len(positioned_sniffers)))
        power = ((RICIAN_K**0.5 + scatter[0]) ** 2 + scatter[1] ** 2) / (RICIAN_K + 1)
        self._fades_db = (10 * np.log10(power)).astype("f4")

    def simulate_readings(
        self, probes: ProbeArray, rng: np.random.Generator
    ) -> tuple[ReadingArray, Ints]:
        """Return the readings of `probes`, in probe order, and each reading's probe index."""
        chunk_size = max(1, _CHUNK_PAIRS // len(self._sniffer_indexes))
        parts = []
        for first in range(0, max(len(probes), 1), chunk_size):
            rssi = self._compute_rssi_dbm(probes[first : first + chunk_size])
            rssi += NOISE_STD_DB * rng.standard_normal(rssi.shape, "f4")
            margin_db = rssi - SENSITIVITY_DBM
            detection_probability = (margin_db / 8 + 0.5).clip(0, 1 - FRAME_LOSS_PROBABILITY)
            is_detected = rng.random(rssi.shape, "f4") < detection_probability
            probe_indexes, sniffer_indexes = np.nonzero(is_detected)
            parts.append((first + probe_indexes, sniffer_indexes, rssi[is_detected]))
        probe_indexes, sniffer_indexes, rssi = (
            np.concatenate(column) for column in zip(*parts, strict=True)
        )
        templates = allocate_readings(len(probes))
        for name in ("time", "device", "signature", "sequence", "randomized"):
            templates[name] = probes[name]
        templates["frequency"] = self._frequency_mhz
        readings = templates.take(probe_indexes)
        readings["sniffer"] = self._sniffer_indexes[sniffer_indexes]
        readings["rssi"] = rssi.round().clip(max=-10)
        return readings, probe_indexes

    def _compute_rssi_dbm(self, probes: ProbeArray) -> Floats:
        """Return the RSSI before receiver noise, (probes, S)."""
        positions_m = (np.stack([probes["x"], probes["y"]]).T - self._origin_m).astype("f4")
        max_node = np.array(self._static_rssi_dbm.shape[1:3]) - 1
        node = (positions_m / self._step_m).round().astype(int).clip(0, max_node)
        rssi: Floats = self._static_rssi_dbm[probes["floor"], node[:, 0], node[:, 1]]
        east_m, north_m = (self._sniffers_m[:, axis] - positions_m[:, [axis]] for axis in range(2))
        range_m = np.sqrt(
            east_m**2 + north_m**2 + self._height_differences_m[probes["floor"]] ** 2 + 0.25
        )
        range_db = 10 * np.log10(range_m)
        beyond_db = np.maximum(range_db - np.float32(10 * np.log10(BREAKPOINT_M)), 0)
        rssi -= NEAR_EXPONENT * range_db + (FAR_EXPONENT - NEAR_EXPONENT) * beyond_db
        facing = probes["facing"][:, np.newaxis]
        bearing_cosine = (east_m * np.cos(facing) + north_m * np.sin(facing)) / range_m
        rssi += BODY_LOSS_DB / 2 * (bearing_cosine - 1) + probes["gain_db"][:, np.newaxis]
        # Fading is a function of position, so it is constant for a stationary device.
        cell_hashes = (positions_m / FADE_LENGTH_M).astype(int) @ (1_009, 67)
        rssi += self._fades_db[cell_hashes % _FADING_SAMPLE_COUNT]
        return rssi

    def _compute_wall_loss_db(
        self, floor: Floor, grid_m: Floats, sniffers_m: Floats, rng: np.random.Generator
    ) -> Floats:
        """Return the loss in walls from each node (2, X, Y) to each sniffer (S, 2): (X, Y, S)."""
        x_m, y_m = (grid_m[axis, ..., np.newaxis].astype("f4") for axis in range(2))
        sniffer_x, sniffer_y = sniffers_m.T
        east_m, north_m = x_m - sniffer_x, y_m - sniffer_y
        loss_db = np.zeros(east_m.shape, "f4")
        for wall in floor.walls:
            wall_db = np.float32(rng.uniform(*WALL_LOSS_DB))
            corners_m = (np.array(wall) - self._origin_m).astype("f4")
            is_left_of_ray = [
                east_m * (y - sniffer_y) > north_m * (x - sniffer_x) for x, y in corners_m
            ]
            for i in range(len(wall) - 1):
                (x, y), (along_x, along_y) = corners_m[i], corners_m[i + 1] - corners_m[i]
                node_side = along_x * (y_m - y) > along_y * (x_m - x)
                sniffer_side = along_x * (sniffer_y - y) > along_y * (sniffer_x - x)
                loss_db += wall_db * (
                    (node_side != sniffer_side) & (is_left_of_ray[i] != is_left_of_ray[i + 1])
                )
        return loss_db


def _get_channel_frequency_mhz(channel: int) -> int:
    return 2_484 if channel == 14 else (2_407 if channel < 14 else 5_000) + 5 * channel
