"""A site's navigation graph, whose edges cross no wall or obstacle, and routes on it."""

from itertools import pairwise

import numpy as np
import shapely
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from shapely.geometry.base import BaseGeometry

from probetrack.common.errors import InputError
from probetrack.common.records import Floats, Ints
from probetrack.site.plan import Floor, Site

NODES_PER_FLOOR = 6_000
MIN_STEP_M = 0.7
# A flight of stairs takes as long as this much level walking.
STAIRS_LENGTH_M = 12.0
HUB_COUNT = 64


class NavigationGraph:
    """Nodes as arrays of length N, and a shortest-path tree (Dijkstra) to each hub node."""

    def __init__(self, site: Site, rng: np.random.Generator) -> None:
        areas_m2 = [build_floor_outline(floor).area for floor in site.floors]
        step_m = max(MIN_STEP_M, (max(areas_m2) / NODES_PER_FLOOR) ** 0.5)
        floor_graphs = [_build_floor_graph(floor, step_m, rng) for floor in site.floors]
        sizes = [len(points_m) for points_m, _ in floor_graphs]
        node_offsets = np.cumsum([0, *sizes])
        points_m = np.concatenate([points_m for points_m, _ in floor_graphs])
        floor = np.repeat(np.arange(len(floor_graphs)), sizes)
        edges = [pairs + node_offsets[index] for index, (_, pairs) in enumerate(floor_graphs)]
        sources, targets = np.concatenate(edges + _build_stair_edges(site, points_m, floor)).T
        if not len(sources):
            raise InputError("the site has no room to walk in")
        self.points_m, self.floor = points_m, floor
        graph = sparse.csr_array(
            (self.compute_edge_lengths_m(sources, targets), (sources, targets)),
            shape=(len(floor),) * 2,
        )
        graph = graph.maximum(graph.T)
        # Keep only the largest connected component, so that sealed rooms get no visitors.
        components = csgraph.connected_components(graph, directed=False)[1]
        reachable_nodes = np.flatnonzero(components == np.bincount(components).argmax())
        self.points_m, self.floor = points_m[reachable_nodes], floor[reachable_nodes]
        hubs = rng.choice(len(reachable_nodes), min(HUB_COUNT, len(reachable_nodes)), replace=False)
        self._hub_distances_m, self._predecessors = csgraph.dijkstra(
            graph[reachable_nodes][:, reachable_nodes], indices=hubs, return_predecessors=True
        )
        self.hub: Ints = self._hub_distances_m.argmin(axis=0)
        self.entrance = self._find_entrance(site)

    def compute_edge_lengths_m(self, start: Ints, end: Ints) -> Floats:
        """Return the length of each edge from `start` to `end`."""
        level_m = np.linalg.norm(self.points_m[start] - self.points_m[end], axis=1)
        return np.where(self.floor[start] == self.floor[end], level_m, STAIRS_LENGTH_M)

    def find_routes(self, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Return the concatenated nodes of all routes, ends included, and each node's route index.

        Both ends move toward the hub nearest to `end` until they meet.
        """
        route, hub, ends = np.arange(len(start)), self.hub[end], np.stack([start, end])
        nodes, routes, ranks = [], [], []
        for step in range(2 * len(self.floor)):
            hub_distances_m = self._hub_distances_m[hub, ends]
            side = (hub_distances_m[1] > hub_distances_m[0]).astype(int)
            route_indexes = np.arange(len(route))
            nodes.append(ends[side, route_indexes])
            routes.append(route)
            ranks.append(np.where(side, 4 * len(self.floor) - step, step))
            is_unfinished = ends[0] != ends[1]
            ends[side, route_indexes] = self._predecessors[hub, nodes[-1]]
            route, hub, ends = route[is_unfinished], hub[is_unfinished], ends[:, is_unfinished]
            if not len(route):
                break
        route = np.concatenate(routes)
        order = np.lexsort((np.concatenate(ranks), route))
        return np.concatenate(nodes)[order], route[order]

    def _find_entrance(self, site: Site) -> int:
        """Return the node nearest the middle of the south side, on the floor nearest the ground."""
        x0, y0, x1, _ = site.bounds_m
        heights_m = np.abs([floor.elevation_m for floor in site.floors])[self.floor]
        distances_m = np.linalg.norm(self.points_m - ((x0 + x1) / 2, y0), axis=1)
        return int(np.lexsort((distances_m, heights_m))[0])


def build_floor_outline(floor: Floor) -> BaseGeometry:
    return shapely.union_all([shapely.Polygon(ring) for ring in floor.outline])


def _build_floor_graph(
    floor: Floor, step_m: float, rng: np.random.Generator
) -> tuple[Floats, Ints]:
    """Return a floor's nodes (N, 2), and the unobstructed edges (E, 2) between them."""
    barriers: list[BaseGeometry] = [shapely.Polygon(ring) for ring in floor.obstacles]
    barriers += [shapely.LineString(wall).buffer(0.15, quad_segs=1) for wall in floor.walls]
    free_space = build_floor_outline(floor).buffer(-0.15).difference(shapely.union_all(barriers))
    if free_space.is_empty:
        return np.zeros((0, 2)), np.zeros((0, 2), int)
    shapely.prepare(free_space)
    x0, y0, x1, y1 = free_space.bounds
    points_m = np.mgrid[x0 + step_m / 2 : x1 : step_m, y0 + step_m / 2 : y1 : step_m]
    points_m = points_m.reshape(2, -1).T
    points_m += rng.uniform(-0.25, 0.25, points_m.shape) * step_m
    points_m = points_m[shapely.contains_xy(free_space, *points_m.T)]
    pairs = KDTree(points_m).query_pairs(1.9 * step_m, output_type="ndarray")
    return points_m, pairs[shapely.contains(free_space, shapely.linestrings(points_m[pairs]))]


def _build_stair_edges(site: Site, points_m: Floats, floor: Ints) -> list[Ints]:
    """Join each storey to the next at the stairs, or in the middle where the site marks none."""
    flights = [(s.floors, shapely.Polygon(s.polygon)) for s in site.stairs]
    edges = []
    for floor_ids, shape in flights or [(site.floor_ids, shapely.box(*site.bounds_m))]:
        indexes = [site.floor_ids.index(name) for name in floor_ids]
        distances_m = np.linalg.norm(points_m - shapely.get_coordinates(shape.centroid), axis=1)
        landings = [
            np.where(floor == index, distances_m, np.inf).argmin()
            for index in sorted(indexes, key=lambda index: site.floors[index].elevation_m)
            if index in floor
        ]
        edges += [np.array([pair]) for pair in pairwise(landings)]
    return edges
