"""Site plans and positions for zone tests."""

import numpy as np

from probetrack.common.records import POSITION
from probetrack.site.plan import Floor, Site, Zone

RADIUS_90 = np.sqrt(-2 * np.log(0.1))


def build_rectangle(x0, y0, x1, y1):
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]


def build_hall(width, depth, private=(), **polygons):
    return Site(
        name="Hall",
        timezone="UTC",
        floors=[
            Floor(id=f, elevation_m=0, outline=[build_rectangle(0, 0, width, depth)]) for f in "01"
        ],
        zones=[
            Zone(id=name, floor="0", polygon=ring, private=name in private)
            for name, ring in polygons.items()
        ],
    )


def build_positions(x, y, sigma, *, interval_s=10.0, visit=1, floor=0):
    x, y, sigma, visit = np.broadcast_arrays(np.atleast_1d(x), y, sigma, visit)
    positions = np.zeros(len(x), POSITION)
    positions["time"] = 1_700_000_000 + (interval_s + 0.001) * np.arange(len(x))
    positions["x"], positions["y"], positions["accuracy"] = x, y, sigma * RADIUS_90
    positions["visit"], positions["floor"] = visit, floor
    return positions


def compute_expected_counts(zones, positions):
    """Return the expected number of `positions` in each zone, (Z,)."""
    memberships = zones.compute_probabilities(positions)
    return np.bincount(memberships.zone, memberships.probability, len(zones.ids)).astype(float)


TWO_ZONE_SITE = build_hall(
    100, 100, west=build_rectangle(0, 0, 50, 100), east=build_rectangle(50, 0, 100, 100)
)
