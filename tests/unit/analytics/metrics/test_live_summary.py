"""The live totals that viewers receive."""

import polars as pl

from probetrack.analytics.areas import Area
from probetrack.analytics.metrics.live_summary import build_live_summary
from probetrack.site.plan import Zone
from tests.support.live_feed import make_live_positions
from tests.support.rooms import ROOM


def test_counts_are_rounded_and_small_counts_are_suppressed():
    halves = [
        Zone(id=name, floor="0", polygon=[(x, 0), (x + 10, 0), (x + 10, 15), (x, 15)])
        for name, x in (("west", 0), ("east", 10))
    ]
    current = make_live_positions([(2.5, 2.5)] * 13 + [(18, 12)] * 4, timestamp=1_000)
    stale = make_live_positions([(18, 12)] * 9, timestamp=500)

    site = ROOM.model_copy(update={"zones": halves})
    assert build_live_summary(site, pl.concat([current, stale]), 1_010) == {
        "devices": 15,
        "floors": {"0": 15},
        "zones": {"west": 10, "east": None},
        "heat": [{"floor": "0", "x": 3, "y": 3, "devices": 10, "size_m": 2}],
    }


def test_a_suppressed_zone_has_no_count_and_no_heat_cells():
    west = Zone(id="west", floor="0", polygon=[(0, 0), (10, 0), (10, 15), (0, 15)])
    site, current = ROOM.model_copy(update={"zones": [west]}), [(2.5, 2.5)] * 6 + [(16.5, 2.5)] * 5

    totals = build_live_summary(
        site, make_live_positions(current, timestamp=0), 0, {Area("0", "west")}
    )

    assert totals["zones"] == {"west": None}
    assert [cell["x"] for cell in totals["heat"]] == [17]


def test_sparse_positions_use_larger_heat_cells():
    sparse = make_live_positions(
        [(0.5, 0.5), (4.5, 0.5), (0.5, 4.5), (4.5, 4.5), (2.2, 2.2)], timestamp=0
    )

    [cell] = build_live_summary(ROOM, sparse, 0)["heat"]

    assert cell == {"floor": "0", "x": 2.5, "y": 2.5, "devices": 5, "size_m": 5}
