"""Enrolment with categories, and its effect on the live count and capacity events."""

import time

from tests.support.batch_feeder import BatchFeeder
from tests.support.live_site import EAST, PLAN, LiveSite
from tests.support.privacy import ADDRESS
from tests.support.servers import wait_until

ADDRESSES = [f"00:00:5e:00:53:{index:02x}" for index in range(16, 29)]


def write_enrolments(path):
    rows = (f"{address},Trolley {index}" for index, address in enumerate(ADDRESSES))
    path.write_text("\n".join(["address,name", *rows]))
    return path


def test_13_enrolled_assets_are_no_people_until_they_become_staff(server, site_id, tmp_path):
    server.add_site(site_id, PLAN)
    path = write_enrolments(tmp_path / "assets.csv")
    server.run_command("enrol", "--file", path, "--site", site_id)
    site, feeder = LiveSite(server, site_id, lag_s=280), BatchFeeder(server.backend, site_id, PLAN)
    positions_m = {feeder.compute_pseudonym(address): EAST for address in ADDRESSES}

    def get_live_count():
        return site.list_items("analytics/now")[0]

    site.simulate_until(lambda: len(site.list_items("devices")) == 13, positions_m)
    site.simulate_bursts(60, positions_m)
    site.simulate_until(lambda: (get_live_count()["fixtures"] or 0) > 10, positions_m)
    time.sleep(2.5)  # Capacities are checked every 2 s.
    assert get_live_count()["people"] == 0
    assert "over-capacity east" not in site.list_event_descriptions()

    response = server.api.post(
        f"{site.path}/enrolled/upload",
        params={"category": "staff"},
        content=path.read_bytes(),
        headers={"Content-Type": "text/csv"},
    )
    assert response.json() == {"enrolled": 13}
    site.simulate_until(lambda: get_live_count()["people"] > 3, positions_m)
    wait_until(lambda: "over-capacity east" in site.list_event_descriptions())


def test_a_file_is_enrolled_whole_or_not_at_all(server, site_id, tmp_path):
    server.add_site(site_id, PLAN)
    url = f"/sites/{site_id}/enrolled"
    server.run_command("enrol", ADDRESS, "Trolley 12", "--category", "staff", "--site", site_id)
    exclusion = {"address": ADDRESSES[0], "excluded": True}
    assert server.api.post(url, json=exclusion | {"category": "staff"}).status_code == 422
    server.api.post(url, json=exclusion).raise_for_status()

    content = write_enrolments(tmp_path / "assets.csv").read_bytes()
    response = server.api.post(
        f"{url}/upload", content=content, headers={"Content-Type": "text/csv"}
    )

    assert response.status_code == 409
    assert "'Trolley 12'" in response.json()["detail"]
    assert [(item["name"], item["category"]) for item in server.list_items(url)] == [
        ("Trolley 12", "staff"),
        (None, None),
    ]
