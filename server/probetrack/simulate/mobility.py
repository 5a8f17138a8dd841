"""Mobility model: the paths of visitors, passers-by and fixtures."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import sparse

from probetrack.common.records import Floats, Ints
from probetrack.simulate.groups import (
    compute_group_cumsum,
    expand_group_indexes,
    find_last_flagged,
    is_group_end,
    is_group_start,
)
from probetrack.simulate.navigation import NavigationGraph, build_floor_outline
from probetrack.site.plan import Site

SAME_HUB_PROBABILITY = 0.55  # that the next stop has the same hub as the last
LONG_STOP_PROBABILITY, LONG_STOP_FACTOR = 0.08, 10.0  # a long stop lasts this many times as long
OUTSIDE_NODE = -1

# A person moves in a straight line from one waypoint to the next.
WAYPOINT = np.dtype(
    [
        ("person", "<i8"),
        ("time", "<f8"),
        ("x", "<f8"),
        ("y", "<f8"),
        ("facing", "<f4"),  # radians
        ("node", "<i4"),  # in the navigation graph, or OUTSIDE_NODE
        ("floor", "<i2"),
    ],
    align=True,
)


type WaypointArray = NDArray[Any]


class MobilityModel:
    """Generates paths, sorted by person and time. Each call numbers its people from 0."""

    def __init__(self, site: Site, graph: NavigationGraph, rng: np.random.Generator) -> None:
        self._graph = graph
        inside = [
            (graph.floor == site.floor_ids.index(zone.floor))
            & shapely.contains_xy(shapely.Polygon(zone.polygon), *graph.points_m.T)
            for zone in site.zones
        ]
        self.zone_node_matrix = sparse.csr_array(
            np.reshape(inside, (-1, len(graph.floor))).astype(np.int8)
        )
        # A node's popularity is the product of log-normal factors for its zones and its hub.
        popularity = np.exp(np.asarray(self.zone_node_matrix.T @ rng.normal(0, 0.5, len(inside))))
        popularity *= rng.lognormal(0, 0.4, int(graph.hub.max()) + 1)[graph.hub]
        self._popularity = popularity / popularity.sum()
        self._nodes_by_hub = np.argsort(graph.hub, kind="stable")
        self._hub_sizes = np.bincount(graph.hub)
        self._entrance_floor = int(graph.floor[graph.entrance])
        self._building_hull = shapely.convex_hull(
            build_floor_outline(site.floors[self._entrance_floor])
        )

    def generate_visitor_paths(
        self, arrivals: Floats, dwell_s: Floats, mean_stop_s: float, rng: np.random.Generator
    ) -> WaypointArray:
        """Return paths that last `dwell_s`, or longer if the walking time alone exceeds it."""
        count, graph = len(arrivals), self._graph
        # The last stop is the exit.
        person = expand_group_indexes(2 + rng.poisson(dwell_s / mean_stop_s))
        changes_hub = is_group_start(person) | (rng.random(len(person)) > SAME_HUB_PROBABILITY)
        sampled_nodes = rng.choice(len(graph.hub), len(person), p=self._popularity)
        hub = graph.hub[sampled_nodes][find_last_flagged(changes_hub)]
        sorted_indexes = np.cumsum(self._hub_sizes)[hub] - 1 - rng.integers(self._hub_sizes[hub])
        stops = np.where(is_group_end(person), graph.entrance, self._nodes_by_hub[sorted_indexes])
        person_speed_m_s = rng.normal(1.1, 0.2, count).clip(0.5, 1.8)
        speed_m_s = person_speed_m_s[person] * np.where(changes_hub, 1, 0.6)
        paths, step_s, stop = plan_route(graph, person, stops, speed_m_s)
        pause_weights = rng.lognormal(0, 0.7, len(person)) * ~is_group_end(person)
        pause_weights *= np.where(
            rng.random(len(person)) < LONG_STOP_PROBABILITY, LONG_STOP_FACTOR, 1
        )
        total_pause_s = np.maximum(dwell_s - np.bincount(paths["person"], step_s, count), 10)
        pause_s = (
            pause_weights * (total_pause_s / np.bincount(person, pause_weights, count))[person]
        )
        return assign_times(paths, step_s, stop, pause_s, arrivals)

    def generate_passer_by_paths(self, arrivals: Floats, rng: np.random.Generator) -> WaypointArray:
        """Return paths along part of the building's outside, 2 to 10 m from it."""
        count, waypoint_count = len(arrivals), 24
        streets = shapely.get_exterior_ring(
            shapely.buffer(self._building_hull, [2.0, 4.0, 7.0, 10.0])
        )
        street = rng.choice(streets, count)
        person = expand_group_indexes(np.full(count, waypoint_count))
        length_m = shapely.length(street)
        walked_m = np.minimum(length_m * rng.uniform(0.15, 0.4, count), 120.0)
        progress = np.tile(np.linspace(0, 1, waypoint_count), count)
        direction = rng.choice([-1, 1], count)
        perimeter_fraction = (
            rng.random(count)[person] + progress * (direction * walked_m / length_m)[person]
        )
        points = shapely.line_interpolate_point(
            street[person], perimeter_fraction % 1, normalized=True
        )
        paths = _build_waypoints(person, shapely.get_coordinates(points))
        paths["node"], paths["floor"] = OUTSIDE_NODE, self._entrance_floor
        walk_s = walked_m / rng.normal(1.35, 0.2, count).clip(0.7, 2.0)
        paths["time"] = arrivals[person] + progress * walk_s[person]
        return paths

    def generate_fixture_paths(
        self, count: int, start: float, rng: np.random.Generator
    ) -> WaypointArray:
        """Return stationary paths that never end."""
        person = expand_group_indexes(np.full(count, 2))
        paths = build_node_waypoints(
            self._graph, person, rng.integers(len(self._graph.hub), size=count)[person]
        )
        paths["time"] = np.where(is_group_start(person), start, np.inf)
        return paths


def plan_route(
    graph: NavigationGraph, person: Ints, stops: Ints, speed_m_s: Floats
) -> tuple[WaypointArray, Floats, Ints]:
    """Return untimed waypoints from the entrance through each person's `stops`.

    Also return each waypoint's travel time in seconds, and the index of the stop that it leads to.
    """
    node, stop = graph.find_routes(
        np.where(is_group_start(person), graph.entrance, np.roll(stops, 1)), stops
    )
    step_s = (
        graph.compute_edge_lengths_m(np.roll(node, 1), node)
        / speed_m_s[stop]
        * ~is_group_start(stop)
    )
    return build_node_waypoints(graph, person[stop], node), step_s, stop


def assign_times(
    paths: WaypointArray, step_s: Floats, stop: Ints, pause_s: Floats, starts: Floats
) -> WaypointArray:
    """Set the times of the waypoints from `plan_route`, with `pause_s` at each stop."""
    resumes = is_group_start(stop) & ~is_group_start(paths["person"])
    elapsed_s = compute_group_cumsum(np.where(resumes, pause_s[stop - 1], step_s), paths["person"])
    paths["time"] = starts[paths["person"]] + elapsed_s
    return paths


def build_node_waypoints(graph: NavigationGraph, person: Ints, node: Ints) -> WaypointArray:
    paths = _build_waypoints(person, graph.points_m[node])
    paths["node"], paths["floor"] = node, graph.floor[node]
    return paths


def interpolate_waypoints(paths: WaypointArray, person: Ints, times: Floats) -> WaypointArray:
    """Interpolate each person's path linearly at `times`. Node and floor are the nearest
    waypoint's.
    """
    if not len(person):
        return np.zeros(0, WAYPOINT)
    path_people = np.ascontiguousarray(paths["person"])
    path_times = np.ascontiguousarray(paths["time"])
    low = np.searchsorted(path_people, person)
    high = np.searchsorted(path_people, person, "right") - 1
    # A vectorised binary search within each person's rows.
    while (high - low).max() > 1:
        middle = (low + high) // 2
        is_before = path_times[middle] <= times
        low = np.where(is_before, middle, low)
        high = np.where(is_before | (middle == low), high, middle)
    intervals_s = np.maximum(path_times[high] - path_times[low], 1e-6)
    fraction = ((times - path_times[low]) / intervals_s).clip(0, 1)
    waypoints = paths.take(np.where(fraction < 0.5, low, high))
    for axis in "xy":
        waypoints[axis] = paths[axis][low] * (1 - fraction) + paths[axis][high] * fraction
    waypoints["time"], waypoints["facing"] = times, paths["facing"][high]
    return waypoints


def _build_waypoints(person: Ints, points_m: Floats) -> WaypointArray:
    paths = np.zeros(len(person), WAYPOINT)
    paths["person"], paths["x"], paths["y"] = person, *points_m.T
    east_m, north_m = (points_m - np.roll(points_m, 1, axis=0)).T
    paths["facing"] = np.arctan2(north_m, east_m)[find_last_flagged((east_m != 0) | (north_m != 0))]
    return paths
