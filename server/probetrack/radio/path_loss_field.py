"""Evaluate a model's path-loss laws at arbitrary points."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from probetrack.common.records import Floats
from probetrack.radio.building import Building, Points, count_outline_crossings
from probetrack.radio.fingerprints import spots_to_points
from probetrack.radio.matching import resolve_sniffer_models
from probetrack.radio.model import RadioModel, RegionalLaw, SnifferModel
from probetrack.radio.path_loss import compute_range_db
from probetrack.site.plan import Site


class Paths(NamedTuple):
    """From each sniffer to each point, all (S, N), and zero for a sniffer with no position."""

    dbm: Floats  # mean RSSI
    ranges_db: Floats  # 10 log10(3D distance in metres)
    floor_crossings: Floats


class PathLossField:
    """The log-distance, multi-wall path-loss model:

    dbm = power_dbm - exponent * 10 log10(distance) - losses of floors, walls and outlines crossed.
    A sniffer's regional laws are blended in with the weights of `compute_region_weights`.
    """

    def __init__(self, site: Site, model: RadioModel, building: Building) -> None:
        self.sniffers = resolve_sniffer_models(site, model)
        self._model, self._building = model, building
        self._floor_indexes = {name: index for index, name in enumerate(site.floor_ids)}
        self._regions = spots_to_points(site, model.regions)
        spots = [sniffer and (sniffer.stated or sniffer) for sniffer in self.sniffers]
        self._sniffer_parts = building.find_sniffer_parts(
            np.array([(spot.x, spot.y) if spot else (0.0, 0.0) for spot in spots]).reshape(-1, 2),
            np.array([bool(sniffer and sniffer.stated) for sniffer in self.sniffers], np.bool_),
        )

    def get_position_m(self, sniffer: SnifferModel) -> tuple[float, float, float]:
        elevation_m = self._building.elevation_m[self._floor_indexes[sniffer.floor]]
        return sniffer.x, sniffer.y, elevation_m + sniffer.height_m

    def compute_paths(self, points: Points) -> Paths:
        building, model = self._building, self._model
        paths = Paths(*np.zeros((3, len(self.sniffers), len(points.x_m)), np.float32))
        region_weights = compute_region_weights(points, self._regions, model.blend_m)
        point_parts = building.find_parts(points.x_m, points.y_m)
        for index, sniffer in enumerate(self.sniffers):
            if sniffer is None:
                continue
            x_m, y_m, z_m = self.get_position_m(sniffer)
            storey = building.storey[self._floor_indexes[sniffer.floor]]
            floor_crossings = np.abs(building.storey - storey)[points.floor]
            up_m = (building.device_z_m - z_m)[points.floor]
            dbm, paths.ranges_db[index] = _evaluate_law(sniffer, points, up_m, floor_crossings)
            blended_dbm = dbm.copy()
            for law in sniffer.regional:
                if (weight := region_weights[law.region]).any():
                    regional_dbm, _ = _evaluate_law(law, points, up_m, floor_crossings)
                    blended_dbm += weight * (regional_dbm - dbm)
            paths.floor_crossings[index] = floor_crossings
            paths.dbm[index] = (
                blended_dbm
                - model.wall_loss_db * building.count_wall_crossings(x_m, y_m, points)
                - model.outline_loss_db
                * count_outline_crossings(self._sniffer_parts[index], point_parts)
            )
        return paths


def compute_region_weights(points: Points, regions: Points, blend_m: float) -> Floats:
    """Return normalised Gaussian weights of width `blend_m`, (regions, points); 0 across floors.

    The blend is smooth because a tracker cannot cross a discontinuity in the map.
    """
    if not len(regions.x_m):
        return np.zeros((0, len(points.x_m)))
    same_floor = regions.floor[:, np.newaxis] == points.floor
    log_weights = -0.5 * cdist(regions.xy_m, points.xy_m, "sqeuclidean") / blend_m**2
    region_weights: Floats = softmax(np.where(same_floor, log_weights, -1e30), axis=0) * same_floor
    return region_weights


def _evaluate_law(
    law: SnifferModel | RegionalLaw, points: Points, up_m: Floats, floor_crossings: Floats
) -> tuple[Floats, Floats]:
    """Return the mean RSSI without wall or outline losses, and the range in dB, both (N,)."""
    ranges_db = compute_range_db(points.x_m - law.x, points.y_m - law.y, up_m)
    return law.power_dbm - law.exponent * ranges_db - law.floor_loss_db * floor_crossings, ranges_db
