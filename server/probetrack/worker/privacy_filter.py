"""Select the positions that may be stored or published: those of visits, outside private zones."""

import numpy as np

from probetrack.analytics.zones.probabilities import get_zone_map
from probetrack.common.records import NO_VISIT, Bools, PositionArray
from probetrack.site.plan import Site


class PositionPrivacyFilter:
    def __init__(self, site: Site) -> None:
        self._keeps_tracks = site.privacy.keeps_tracks
        self._zone_map = get_zone_map(site) if any(zone.private for zone in site.zones) else None

    @property
    def allows_every_position(self) -> bool:
        return self._keeps_tracks and self._zone_map is None

    def get_allowed_mask(self, positions: PositionArray) -> Bools:
        if not self._keeps_tracks:
            return np.zeros(len(positions), np.bool_)
        has_visit: Bools = positions["visit"] != NO_VISIT
        if self._zone_map is None:
            return has_visit
        return has_visit & ~self._zone_map.is_possibly_private(positions)
