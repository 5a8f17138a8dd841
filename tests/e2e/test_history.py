"""The `reprocess`, `replays` and `history` commands against a real server."""

import pytest

from probetrack.site.plan import Zone
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings
from tests.support.zone_plans import build_rectangle

HOUR_START = int(START_TIME_S // 3_600 * 3_600)


def test_history_is_replaced_reprocessed_and_deleted(server, site_id, tmp_path):
    def replay(name, readings):
        # Each replay hashes these addresses with a key of its own.
        path = write_readings(tmp_path / name, readings, "00:00:5e:00:53:{:02x}".format)
        server.run_command("replay", path, "--site", site_id)

    def get_people(**area):
        query = {"from": HOUR_START, "to": HOUR_START + 3_600, "interval": "1h", **area}
        return server.list_items(f"/sites/{site_id}/analytics/occupancy", **query)[0]["people"]

    def count_positions():
        return len(server.list_items(f"/sites/{site_id}/positions", limit=10_000))

    readings = make_room_walks(1)
    server.add_site(site_id, ROOM)
    replay("whole.csv", readings)
    people, position_count = get_people(), count_positions()

    replay("shorter.csv", readings[:-1])
    assert people > 3
    assert (get_people(), count_positions()) == (people, position_count)

    zone = Zone(id="all", floor="0", polygon=build_rectangle(0, 0, 20, 15))
    server.add_site(site_id, ROOM.model_copy(update={"zones": [zone]}))
    assert "Reprocessed 1 day" in server.run_command("reprocess", "--site", site_id).stderr
    assert get_people(zone="all") == pytest.approx(people, rel=0.1)

    listing = server.run_command("replays", "list", "--site", site_id).stdout
    whole, shorter = (line.split("\t") for line in listing.splitlines())
    assert whole[1:] == ["2023-11-14T22:13:20+00:00", whole[2], "finished", "whole.csv"]
    server.run_command("replays", "delete", whole[0], "--site", site_id)
    assert [row["id"] for row in server.list_items(f"/sites/{site_id}/replays")] == [shorter[0]]
    assert get_people() == pytest.approx(people, rel=0.02)

    assert server.api.delete(f"/sites/{site_id}/history").status_code == 422
    time_range = "--from", HOUR_START, "--to", HOUR_START + 3_600
    server.run_command("history", "delete", "--site", site_id, *time_range)
    assert (get_people(), count_positions()) == (None, 0)
    assert server.list_items(f"/sites/{site_id}/replays") == []
