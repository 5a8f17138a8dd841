"""Routes between zones, on small plans."""

from itertools import pairwise

import pytest

from probetrack.analytics.zones.routes import ZoneRouter
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Floor, Site, Zone
from tests.support.zone_plans import build_rectangle


def build_router(walls=(), entrance=None, **bounds):
    floor = Floor(id="0", elevation_m=0, outline=[build_rectangle(0, 0, 30, 20)], walls=list(walls))
    zones = [
        Zone(id=name, floor="0", polygon=build_rectangle(*box), entrance=name == entrance)
        for name, box in bounds.items()
    ]
    return ZoneRouter(Site(name="Rooms", timezone="UTC", floors=[floor], zones=zones))


@pytest.mark.parametrize(
    "zones",
    [
        [None, "entrance", "great-hall", "upper-hall", "space"],
        ["space", "upper-hall", "great-hall", "entrance", None],
        ["cafe", "great-hall", "entrance"],
        ["great-hall", "shop"],
    ],
)
def test_a_route_uses_doors_stairs_and_the_entrance(zones):
    assert ZoneRouter(build_venue(200)).find_route(zones[0], zones[-1]) == list(pairwise(zones))


@pytest.mark.parametrize("gap_m", [0, 0.3])
def test_a_wall_separates_zones_and_a_gap_in_the_drawing_does_not(gap_m):
    rooms = {"a": (0, 0, 15 - gap_m, 10), "b": (15, 0, 30, 10), "hall": (0, 10 + gap_m, 30, 20)}
    assert build_router(**rooms).find_route("a", "b") == [("a", "b")]
    router = build_router([[(15, 0), (15, 10)]], **rooms)
    assert router.find_route("a", "b") == [("a", "hall"), ("hall", "b")]


def test_zones_that_share_a_corner_do_not_adjoin():
    router = build_router(
        a=(0, 0, 15, 10), b=(15, 0, 30, 10), c=(0, 10, 15, 20), d=(15, 10, 30, 20)
    )
    assert len(router.find_route("a", "d")) == 2


def test_an_area_in_no_zone_connects_the_zones_around_it():
    router = build_router(a=(0, 0, 10, 10), b=(10, 0, 20, 10), c=(20, 0, 30, 10))
    assert router.find_route("a", "c") == [("a", "c")]


def test_without_a_marked_entrance_any_zone_on_the_outline_is_one():
    rooms = {"a": (0, 0, 10, 20), "b": (10, 0, 20, 20), "c": (20, 0, 30, 20)}
    assert build_router(**rooms).find_route(None, "b") == [(None, "b")]
    assert build_router(entrance="a", **rooms).find_route("b", None) == [("b", "a"), ("a", None)]


def test_a_move_with_no_route_is_unchanged():
    router = build_router([[(15, 0), (15, 20)]], "a", a=(0, 0, 15, 20), b=(15, 0, 30, 20))
    for move in ("a", "b"), (None, "b"), ("deleted", "a"), ("deleted", None):
        assert router.find_route(*move) == [move]
