"""Moves between adjoining zones, from the moves between consecutive detections."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from probetrack.analytics.zones.routes import Move, ZoneRouter
from probetrack.common.records import Floats, Ints


def route_moves(
    router: ZoneRouter, detected_moves: Mapping[Move, tuple[Ints, Floats]]
) -> dict[Move, Floats]:
    """Return the count of each move in each stored period, in one order of periods for all.

    `detected_moves` has the start times of each move's stored periods, and its counts in them.
    """
    period_starts = np.unique([time for times, _ in detected_moves.values() for time in times])
    routed_moves = defaultdict[Move, Floats](lambda: np.zeros(len(period_starts)))
    for detected_move, (times, counts) in detected_moves.items():
        period_indexes = np.searchsorted(period_starts, times)
        for move in router.find_route(*detected_move):
            routed_moves[move][period_indexes] += counts
    return routed_moves
