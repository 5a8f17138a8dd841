import pytest

from probetrack.analytics.area_matching import match_floors, match_zones
from probetrack.site.plan import Floor, Site, Sniffer, Zone
from tests.support.zone_plans import build_rectangle


def build_plan(*floors, zones=()):
    """Each of `floors` is (id, elevation_m, sniffer id or None); each zone (id, floor, x)."""
    outline = [build_rectangle(0, 0, 20, 10)]
    return Site(
        name="Site",
        timezone="UTC",
        floors=[Floor(id=name, elevation_m=level, outline=outline) for name, level, _ in floors],
        sniffers=[Sniffer(id=sniffer, floor=name) for name, _, sniffer in floors if sniffer],
        zones=[Zone(id=i, floor=f, polygon=build_rectangle(x, 0, x + 1, 1)) for i, f, x in zones],
    )


FLOORS = ("1", 0, "a"), ("2", 4, "b")


@pytest.mark.parametrize(
    ("floors", "expected"),
    [
        ([("ground", 0, "a"), ("2", 4, "b")], {"ground": "1", "2": "2"}),
        ([("0", 0, "a"), ("1", 4, "b")], {"0": "1", "1": "2"}),
        ([("2", 0, "a"), ("1", 4, "b")], {"2": "1", "1": "2"}),
        ([("0", 0, "c"), ("1", 4, "a"), ("2", 8, "b")], {"1": "1", "2": "2"}),
        ([("1", 0, "b"), ("2", 4, "a")], {"1": "1", "2": "2"}),
        ([("1", 0, "a"), ("upper", 5, "b")], {"1": "1", "upper": "2"}),
        ([("1", 0, "a"), ("upper", 4, None)], {"1": "1", "upper": "2"}),
        ([("1", 0, "a"), ("roof", 8, "c")], {"1": "1"}),
    ],
    ids=[
        "renamed",
        "renumbered",
        "ids swapped",
        "basement inserted",
        "sniffers swapped",
        "renamed and raised",
        "renamed without sniffers",
        "replaced",
    ],
)
def test_a_floor_is_matched_by_its_id_sniffers_and_geometry(floors, expected):
    assert match_floors(build_plan(*FLOORS), build_plan(*floors)) == expected


@pytest.mark.parametrize(
    ("zone", "expected"),
    [
        (("cafe", "1", 5), {"cafe": "cafe"}),
        (("bar", "1", 0), {"bar": "cafe"}),
        (("bar", "1", 5), {}),
        (("cafe", "2", 0), {}),
    ],
)
def test_a_zone_is_matched_by_its_id_or_polygon_on_the_same_floor(zone, expected):
    old_plan, new_plan = (build_plan(*FLOORS, zones=[z]) for z in (("cafe", "1", 0), zone))

    assert match_zones(old_plan, new_plan, match_floors(old_plan, new_plan)) == expected
