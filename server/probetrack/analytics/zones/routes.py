"""Routes between zones, from a plan's walls, obstacles, stairs and entrances.

A phone crosses rooms between two scans, so consecutive detections are often in zones that do not
adjoin. Such a move is assigned to the route that crosses the fewest zones.
"""

from collections.abc import Iterator
from itertools import pairwise
from threading import Lock
from typing import NamedTuple

import numpy as np
import shapely
from cachetools import LRUCache, cached
from scipy import sparse
from scipy.sparse import csgraph
from shapely.geometry.base import BaseGeometry

from probetrack.common.records import Ints
from probetrack.site.plan import Site

_WALL_HALF_WIDTH_M = 0.15
# A narrower strip between hand-drawn zones is a drawing error, and not a corridor.
_MAX_GAP_M = 0.5
# Regions do not adjoin through a narrower opening, such as a shared corner.
_MIN_OPENING_M = 0.2
# A route costs 1 for each zone that it enters. Its length only breaks ties.
_COST_PER_M = 1e-4
_OUTSIDE_NODE = 0

type Move = tuple[str | None, str | None]  # two zone ids; None is outside


class _Region(NamedTuple):
    """The walkable part of a zone, or a connected walkable area that is in no zone."""

    floor: str
    zone: str | None
    shape: BaseGeometry
    unzoned: BaseGeometry  # all of the floor's walkable area that is in no zone


class ZoneRouter:
    """A graph whose node 0 is the outside, and whose other nodes are regions."""

    def __init__(self, site: Site) -> None:
        regions = list(_generate_regions(site))
        self._zones = [None, *(region.zone for region in regions)]
        self._nodes = {zone: node for node, zone in enumerate(self._zones) if zone is not None}
        shapes = np.array([region.shape for region in regions], object)
        floors = np.array([region.floor for region in regions], np.str_)
        is_adjacent = np.zeros((len(regions),) * 2, np.bool_)
        for first, second in shapely.STRtree(shapes).query(shapes, "dwithin", _MAX_GAP_M).T:
            if first < second and floors[first] == floors[second]:
                is_adjacent[first, second] = _has_opening(regions[first], regions[second])
        elevations_m = {floor.id: floor.elevation_m for floor in site.floors}
        for stairs in site.stairs:
            on_stairs = shapely.intersects(shapes, shapely.Polygon(stairs.polygon).buffer(-1e-3))
            for lower, upper in pairwise(sorted(stairs.floors, key=elevations_m.__getitem__)):
                is_adjacent |= np.outer(
                    on_stairs & (floors == lower), on_stairs & (floors == upper)
                )

        centres = shapely.centroid(shapes)
        zone_costs = np.array([region.zone is not None for region in regions]) + _COST_PER_M
        origins, targets = np.nonzero(is_adjacent | is_adjacent.T)
        lengths_m = shapely.distance(centres[origins], centres[targets])
        self._graph = sparse.csr_array(
            (zone_costs[targets] + _COST_PER_M * lengths_m, (origins + 1, targets + 1)),
            shape=(len(self._zones),) * 2,
        )
        self._entrances = 1 + np.flatnonzero(_find_entrances(site, regions))
        self._predecessors: dict[int, Ints] = {}

    def find_route(self, origin: str | None, target: str | None) -> list[Move]:
        """Return the moves between adjoining zones that lead from `origin` to `target`.

        If the plan has no such route, or lacks one of the zones, return the move itself.
        """
        if target is None:
            return [(second, first) for first, second in self.find_route(None, origin)[::-1]]
        if target not in self._nodes or (origin is not None and origin not in self._nodes):
            return [(origin, target)]
        source = _OUTSIDE_NODE if origin is None else self._nodes[origin]
        predecessors, nodes = self._find_predecessors(source), [self._nodes[target]]
        while predecessors[nodes[-1]] >= 0:
            nodes.append(int(predecessors[nodes[-1]]))
        zones = [self._zones[node] for node in nodes[:0:-1] if node != source]
        return list(pairwise([origin, *filter(None, zones), target]))

    def _find_predecessors(self, source: int) -> Ints:
        if source not in self._predecessors:
            sources = self._entrances if source == _OUTSIDE_NODE else [source]
            _, self._predecessors[source], _ = csgraph.dijkstra(
                self._graph, indices=sources, return_predecessors=True, min_only=True
            )
        return self._predecessors[source]


def _build_cache_key(site: Site) -> str:
    return site.model_dump_json(include={"floors", "zones", "stairs"})


@cached(LRUCache[str, ZoneRouter](16), key=_build_cache_key, lock=Lock())
def get_zone_router(site: Site) -> ZoneRouter:
    return ZoneRouter(site)


def _generate_regions(site: Site) -> Iterator[_Region]:
    for floor in site.floors:
        barriers: list[shapely.Geometry] = [shapely.Polygon(ring) for ring in floor.obstacles]
        barriers += [
            shapely.LineString(wall).buffer(_WALL_HALF_WIDTH_M, cap_style="square", quad_segs=1)
            for wall in floor.walls
        ]
        outline = shapely.union_all([shapely.Polygon(ring) for ring in floor.outline])
        walkable = outline.difference(shapely.union_all(barriers))
        polygons = {z.id: shapely.Polygon(z.polygon) for z in site.zones if z.floor == floor.id}
        unzoned = walkable.difference(shapely.union_all(list(polygons.values())))
        # Erosion and dilation remove the strips that are narrower than _MAX_GAP_M.
        eroded = unzoned.buffer(-_MAX_GAP_M / 2, join_style="mitre")
        corridors = eroded.buffer(_MAX_GAP_M / 2, join_style="mitre") & unzoned
        shapes = [(zone, walkable & polygon) for zone, polygon in polygons.items()]
        for zone, shape in [*shapes, *((None, part) for part in shapely.get_parts(corridors))]:
            if shape.area > 0:
                yield _Region(floor.id, zone, shape, unzoned)


def _has_opening(first: _Region, second: _Region) -> bool:
    """Return whether one can walk from `first` to `second` without entering another zone."""
    border = first.shape.buffer(_MAX_GAP_M) & second.shape.buffer(_MAX_GAP_M)
    parts = shapely.intersection([first.shape, second.shape, first.unzoned], border)
    # The dilation closes the cracks that floating-point error leaves between the parts.
    walkable = shapely.union_all(shapely.buffer(parts, 1e-3))
    openings = shapely.get_parts(walkable.buffer(-_MIN_OPENING_M / 2))
    touches_first = shapely.intersects(openings, first.shape)
    return bool((touches_first & shapely.intersects(openings, second.shape)).any())


def _find_entrances(site: Site, regions: list[_Region]) -> list[bool]:
    """If no zone is marked, each region on the outline of a floor nearest 0 m is an entrance."""
    if marked_zones := {zone.id for zone in site.zones if zone.entrance}:
        return [region.zone in marked_zones for region in regions]
    min_height_m = min(abs(floor.elevation_m) for floor in site.floors)
    boundaries = {
        floor.id: shapely.union_all([shapely.Polygon(ring) for ring in floor.outline]).boundary
        for floor in site.floors
        if abs(floor.elevation_m) == min_height_m
    }
    # The distance allows for walls that are drawn along the outline, with no gap for the door.
    return [
        bool(shapely.dwithin(region.shape, boundaries.get(region.floor), 3 * _WALL_HALF_WIDTH_M))
        for region in regions
    ]
