"""History follows a floor or zone through changes of the plan, on a real server."""

from datetime import UTC, datetime

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.analytics.area_keys import rename_floors
from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.files.site_file import write_site
from probetrack.radio.matching import resolve_sniffer_models
from probetrack.radio.model import RadioModel
from probetrack.site.plan import Site, Zone
from probetrack.store.sites import load_model, load_site
from tests.support.rooms import ROOM, make_room_burst, write_readings
from tests.support.servers import wait_until
from tests.support.zone_plans import build_rectangle

# Long before any test creates its site.
NOON = datetime(2026, 3, 3, 12, tzinfo=UTC).timestamp()
VISIT_COUNT = 40
LEFT = Zone(id="left", floor="0", polygon=build_rectangle(0, 0, 10, 15))
RIGHT = Zone(id="right", floor="0", polygon=build_rectangle(10, 0, 20, 15))
SHOP = ROOM.model_copy(update={"timezone": "UTC", "zones": [LEFT, RIGHT]})


class Shop:
    def __init__(self, server, site_id, directory):
        self.server, self.site_id, self.directory = server, site_id, directory
        self.path = f"/sites/{site_id}"

    def save_plan(self, plan=SHOP, model=None, **changes):
        document = plan.model_dump(mode="json") | changes
        self.server.add_site(self.site_id, Site.model_validate(document), model)

    def replay_visits(self, start=NOON):
        """Each of VISIT_COUNT devices spends 5 minutes on the left, then 5 on the right."""
        readings = np.concatenate(
            [
                make_room_burst(start + time, device, 3 if time < 300 else 17, 7)
                for device in range(VISIT_COUNT)
                for time in np.arange(device / 4, 600, 20)
            ]
        )
        recording = write_readings(self.directory / f"{start}.csv", readings)
        self.server.run_command("replay", recording, "--site", self.site_id)

    def query_items(self, route, start=NOON, length_s=HOUR_S, **parameters):
        parameters |= {"from": start, "to": start + length_s}
        return self.server.list_items(f"{self.path}/analytics/{route}", **parameters)

    def query_people(self, start=NOON, length_s=HOUR_S, interval="all", **parameters):
        (item,) = self.query_items("occupancy", start, length_s, interval=interval, **parameters)
        return item["people"], item["coverage"]

    def add_head_count(self, zone, people=80):
        body = {"time": NOON, "people": people, "zone": zone}
        return self.server.api.post(f"{self.path}/headcounts", json=body).raise_for_status().json()

    def select_from_view(self, view, columns):
        query = f"SELECT {columns} FROM analytics.{view} WHERE site = :id AND period_s = 3600"
        with self.server.backend.database.connect() as connection:
            return {tuple(row) for row in connection.execute(sa.text(query), {"id": self.site_id})}


@pytest.fixture
def shop(server, site_id, tmp_path):
    shop = Shop(server, site_id, tmp_path)
    shop.save_plan()
    shop.replay_visits()
    return shop


def rename_floor(plan, floor_id):
    document = plan.model_dump(mode="json")
    return Site.model_validate(rename_floors(document, {plan.floors[0].id: floor_id}))


def load_floor_history(shop, floor_id):
    """Return every stored result for the floor and its zones, with its id replaced by "0"."""
    history = {
        "occupancy": shop.query_items("occupancy", floor=floor_id),
        "zones": shop.query_items("occupancy", by="zone"),
        "dwell": shop.query_items("dwell", by="floor") + shop.query_items("dwell", by="zone"),
        "heat": shop.query_items("heatmap", floor=floor_id),
        "positions": shop.server.list_items(f"{shop.path}/positions", floor=floor_id),
        "head_counts": shop.server.list_items(f"{shop.path}/headcounts"),
        "view": [
            {"floor": floor, "zone": zone, "people": people}
            for floor, zone, people in sorted(
                shop.select_from_view("occupancy", "floor, zone, people"),
                key=lambda r: r[1] or r[0] or "",
            )
            if zone
        ],
    }
    assert all(history.values())
    return rename_floors(history, {floor_id: "0"})


def test_a_renamed_floor_keeps_its_history_and_its_zones(shop):
    model = RadioModel(sniffers=resolve_sniffer_models(SHOP, RadioModel()))
    shop.save_plan(model=model)
    shop.add_head_count("left")
    expected = load_floor_history(shop, "0")

    shop.save_plan(floors=[SHOP.floors[0].model_dump() | {"name": "Ground"}])  # as the dashboard
    assert load_floor_history(shop, "0") == expected

    shop.save_plan(rename_floor(SHOP, "ground"))
    assert load_floor_history(shop, "ground") == expected

    write_site(shop.directory / "site.toml", rename_floor(SHOP, "lobby"))
    shop.server.run_command("site", "import", shop.directory / "site.toml", "--id", shop.site_id)
    assert load_floor_history(shop, "lobby") == expected

    with shop.server.backend.database.connect() as connection:
        site = load_site(connection, shop.site_id)
        stored_model = load_model(connection, site.key, site.model_version)
    assert stored_model.sniffers == resolve_sniffer_models(site.plan, RadioModel())

    # A private zone on the renamed floor erases the positions that were stored under its old id.
    positions_path = f"{shop.path}/positions"
    stored_count = len(shop.server.list_items(positions_path, limit=2_000))
    private_zones = [LEFT.model_copy(update={"private": True}), RIGHT]
    shop.save_plan(rename_floor(SHOP.model_copy(update={"zones": private_zones}), "lobby"))
    wait_until(lambda: shop.server.list_items(f"{shop.path}/zone-erasures")[0]["finished"])
    (erasure,) = shop.server.list_items(f"{shop.path}/zone-erasures")
    remaining = shop.server.list_items(positions_path, limit=2_000)
    assert erasure["position_count"] == stored_count - len(remaining) >= stored_count / 2
    assert not [row for row in remaining if row["x"] < 10]


def test_a_zone_has_only_the_history_of_its_own_lifetime(shop):
    left_people = shop.query_people(zone="left")
    right_people = shop.query_people(zone="right")
    assert left_people[0] == pytest.approx(VISIT_COUNT / 2, rel=0.1)
    shop.add_head_count("left")

    shop.save_plan(zones=[RIGHT])
    corner = Zone(id="corner", floor="0", polygon=build_rectangle(0, 0, 2, 2))
    shop.save_plan(zones=[LEFT, RIGHT.model_copy(update={"id": "east"}), corner])

    assert shop.query_people(zone="corner") == (None, 0), "its time before it existed"
    assert shop.query_people(zone="left") == (None, 0), "it reuses a deleted zone's id"
    assert shop.query_people(zone="east") == right_people, "it was renamed"
    assert shop.query_items("dwell", zone="left")[0]["visits"] is None
    assert {row["to_zone"] for row in shop.query_items("flows")} == {"left (removed)", "east", None}
    assert shop.select_from_view("flows", "to_zone") == {("left (removed)",), ("east",), (None,)}
    assert shop.select_from_view("occupancy", "zone") == {("east",), (None,)}
    assert [row["zone"] for row in shop.server.list_items(f"{shop.path}/headcounts")] == [
        "left (removed)"
    ]
    assert shop.add_head_count("corner")["estimate"] is None

    shop.replay_visits(NOON + 2 * HOUR_S)

    # The deleted zone's head count does not scale the new zone.
    assert shop.query_people(NOON + 2 * HOUR_S, zone="left") == pytest.approx(left_people, rel=0.02)
    day_people, _ = shop.query_people(interval="1d", zone="left")
    assert day_people == pytest.approx(left_people[0], rel=0.02)


def test_daily_means_cover_open_time(shop):
    whole_day = shop.query_people(interval="1d", zone="left")
    first_window = shop.query_people(length_s=300, zone="left")
    hour = shop.query_people(interval="1h", zone="left")

    shop.save_plan(opening_hours={"tuesday": ["11:55-12:05"]})

    expected = pytest.approx((first_window[0], first_window[1] / 2), abs=0.01)
    assert first_window[0] > 1.5 * whole_day[0]
    assert shop.query_people(interval="1d", zone="left") == expected
    assert shop.query_people(interval="1w", zone="left") == expected
    assert shop.query_people(NOON - DAY_S, 2 * DAY_S, zone="left") == expected
    assert shop.query_people(interval="1h", zone="left") == hour
    viewer_response = shop.server.api.get(
        f"{shop.path}/analytics/occupancy",
        params={"from": NOON, "to": NOON + 1, "interval": "1d", "zone": "left"},
        headers={"Authorization": f"Bearer {shop.server.create_token('viewer')}"},
    )
    assert viewer_response.json()["items"][0]["people"] == pytest.approx(first_window[0], abs=2.5)

    shop.save_plan(opening_hours={"monday": ["09:00-17:00"]})

    assert shop.query_people(interval="1d") == (None, 0)


def test_a_corrected_time_zone_keeps_every_total(shop):
    def query_fortnight(route, **parameters):
        return shop.query_items(route, NOON - 7 * DAY_S, 14 * DAY_S, **parameters)

    def sum_field(items, name):
        return sum(item[name] or 0 for item in items)

    # In Kolkata and Kathmandu, midnight falls between these visits and the fixture's.
    evening = NOON + 6 * HOUR_S + 40 * 60
    shop.replay_visits(evening)
    expected_flows = query_fortnight("flows")
    expected_minutes = sum_field(query_fortnight("heatmap"), "person_minutes")

    for timezone in "America/New_York", "Asia/Kolkata", "Asia/Kathmandu", "Pacific/Auckland", "UTC":
        shop.save_plan(timezone=timezone)

        for interval in "1h", "1d", "1w":
            visits = query_fortnight("visits", interval=interval)
            assert sum_field(visits, "tracked_visits") == 2 * VISIT_COUNT, (timezone, interval)
        for start in NOON, evening:
            (hour,) = shop.query_items("visits", start, 1, interval="1h")
            (dwell,) = shop.query_items("dwell", start, 1)
            assert (hour["tracked_visits"], dwell["visits"]) == (VISIT_COUNT, VISIT_COUNT), timezone
        days = [day["tracked_visits"] for day in query_fortnight("visits", interval="1d")]
        expected_days = [VISIT_COUNT] * 2 if timezone.startswith("Asia") else [2 * VISIT_COUNT]
        assert list(filter(None, days)) == expected_days, timezone
        assert query_fortnight("dwell")[0]["visits"] == 2 * VISIT_COUNT
        assert query_fortnight("flows") == expected_flows
        minutes = sum_field(query_fortnight("heatmap"), "person_minutes")
        assert minutes == pytest.approx(expected_minutes, rel=0.01)
