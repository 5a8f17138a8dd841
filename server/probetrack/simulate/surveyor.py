"""The path of a simulated surveyor."""

import numpy as np

from probetrack.simulate.mobility import WaypointArray, assign_times, plan_route
from probetrack.simulate.navigation import NavigationGraph

SPEED_M_S = 1.0


def plan_survey_path(graph: NavigationGraph, spacing_m: float, pause_s: float) -> WaypointArray:
    """Return waypoints from time 0 that cover each floor in serpentine rows, then exit."""
    cells, offsets_m = np.divmod(graph.points_m - graph.points_m.min(axis=0), spacing_m)
    by_centrality = np.argsort(np.linalg.norm(offsets_m - spacing_m / 2, axis=1))
    column, row = cells.T
    sort_keys = np.column_stack([graph.floor, row, np.where(row % 2, -column, column)])
    _, first_indexes = np.unique(sort_keys[by_centrality], axis=0, return_index=True)
    reference_nodes = by_centrality[first_indexes]
    stops = np.append(reference_nodes, graph.entrance)
    path, step_s, stop = plan_route(
        graph, np.zeros(len(stops), int), stops, np.full(len(stops), SPEED_M_S)
    )
    return assign_times(path, step_s, stop, np.full(len(stops), pause_s), np.zeros(1))
