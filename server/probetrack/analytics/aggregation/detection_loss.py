"""The fraction of each area's scans that only the offline sniffers would have detected."""

from functools import cached_property

import numpy as np
import shapely
from cachetools import LRUCache

from probetrack.common.records import Bools, Floats
from probetrack.locate.likelihood_grid import (
    MAX_DETECTION_PROBABILITY,
    compute_missed_detection_table,
)
from probetrack.radio.tracking_context import TrackingContext

_MAX_CACHED_MASKS = 64


class DetectionLossModel:
    """Uses the tracker's detection probabilities, and assumes that people are spread evenly."""

    def __init__(self, context: TrackingContext) -> None:
        self._context = context
        self._cache: LRUCache[bytes, Floats] = LRUCache(_MAX_CACHED_MASKS)

    def estimate_loss(self, online_mask: Bools) -> Floats:
        """Return the missed fraction of scans for the site, each floor and each zone."""
        site, usable = self._context.site, self._context.radio.usable
        if online_mask[usable].all() or not online_mask.any():
            return np.zeros(1 + len(site.floors) + len(site.zones))
        if (key := online_mask.tobytes()) not in self._cache:
            expected = self._compute_detection_rates(usable)
            missed = expected - self._compute_detection_rates(usable & online_mask)
            self._cache[key] = missed / np.maximum(expected, 1e-12)
        return self._cache[key]

    def _compute_detection_rates(self, sniffer_mask: Bools) -> Floats:
        probability = self._context.radio.cell_detection_probability[sniffer_mask]
        probability = np.minimum(probability, MAX_DETECTION_PROBABILITY)
        log_undetected = compute_missed_detection_table(np.log(probability / (1 - probability)))[0]
        weights = -np.expm1(log_undetected) * self._context.cells.prior
        return np.array([weights[cell_mask].sum() for cell_mask in self._area_cell_masks])

    @cached_property
    def _area_cell_masks(self) -> list[Bools]:
        site, cells = self._context.site, self._context.cells
        floor_masks = {
            floor_id: ~cells.outside & (cells.floor == index)
            for index, floor_id in enumerate(site.floor_ids)
        }
        # The buffer gives a zone that is smaller than a cell its adjacent cells.
        shapes = (shapely.Polygon(zone.polygon).buffer(cells.grid.step_m) for zone in site.zones)
        zone_masks = (
            floor_masks[zone.floor] & shapely.contains_xy(shape, cells.x_m, cells.y_m)
            for zone, shape in zip(site.zones, shapes, strict=True)
        )
        return [~cells.outside, *floor_masks.values(), *zone_masks]
