"""A zone that becomes private loses its earlier positions."""

import pytest

from probetrack.store.zone_erasures import find_newly_private_zones
from tests.support.privacy import make_plan
from tests.support.rooms import ROOM


@pytest.mark.parametrize(
    ("old_plan", "expected"),
    [
        (ROOM, ["clinic"]),
        (make_plan(private=False), ["clinic"]),
        (make_plan(7.9), ["clinic"]),
        (make_plan(), []),
        (make_plan(9), []),
        (make_plan(zone_id="renamed"), []),
    ],
)
def test_only_newly_private_area_causes_an_erasure(old_plan, expected):
    assert find_newly_private_zones(old_plan, make_plan()) == expected
