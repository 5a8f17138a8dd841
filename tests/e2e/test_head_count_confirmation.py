"""A head count that is far from the estimate needs confirmation."""

import pytest

from probetrack.application.head_counts import refit_occupancy_models
from probetrack.store.head_counts import people_models
from probetrack.store.rollups import rollups
from probetrack.store.sites import load_site
from tests.support.head_counts import WINDOW_START, replay_stationary_devices
from tests.support.rooms import ROOM


@pytest.fixture(scope="module")
def crowd_site_id(server, tmp_path_factory):
    server.add_site("head-count-crowd", ROOM)
    replay_stationary_devices(server, "head-count-crowd", tmp_path_factory.mktemp("crowd"), 40)
    yield "head-count-crowd"
    server.api.delete("/sites/head-count-crowd")


@pytest.fixture
def path(server, crowd_site_id):
    yield (path := f"/sites/{crowd_site_id}/headcounts")
    for item in server.list_items(path):
        server.api.delete(f"{path}/{item['id']}").raise_for_status()


def get_current_people(server, site_id):
    return server.api.get(f"/sites/{site_id}/analytics/now").json()["items"][0]["people"]


def test_a_first_count_of_400_for_40_is_rejected_until_confirmed(server, crowd_site_id, path):
    head_count = {"people": 400, "time": WINDOW_START}
    rejected = server.api.post(path, json=head_count)
    assert rejected.status_code == 409
    assert rejected.json()["detail"] == (
        "a count of 400 people is far from the estimate of 40 for that time; nothing was stored."
        " Correct it, or repeat the request with ?confirm=true"
    )
    assert server.list_items(path) == []
    assert get_current_people(server, crowd_site_id) == pytest.approx(40, rel=0.1)

    assert server.api.post(path, json=head_count, params={"confirm": True}).status_code == 201
    assert get_current_people(server, crowd_site_id) == pytest.approx(400, rel=0.1)
    assert server.api.post(path, json={"people": 380, "time": WINDOW_START + 300}).is_success


def test_a_rejected_upload_names_the_line_and_replaces_nothing(server, path):
    server.api.post(path, json={"people": 41, "time": WINDOW_START}).raise_for_status()
    csv_text = f"time,people\n{WINDOW_START},39\n\n{WINDOW_START + 300},400\n{WINDOW_START + 600},4"
    rejected = server.api.post(f"{path}/upload", content=csv_text)
    assert rejected.status_code == 409
    assert rejected.json()["detail"].startswith("the file, line 4: a count of 400 people")
    assert "the first of 2 such lines" in rejected.json()["detail"]
    assert [item["people"] for item in server.list_items(path)] == [41]
    confirmed = server.api.post(f"{path}/upload", content=csv_text, params={"confirm": True})
    assert confirmed.json() == {"added": 3}


def test_an_implausible_count_before_its_readings_is_not_fitted(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    path = f"/sites/{site_id}/headcounts"
    assert server.api.post(path, json={"people": 400, "time": WINDOW_START}).status_code == 201
    replay_stationary_devices(server, site_id, tmp_path, 40)
    with server.backend.database.begin() as connection:
        refit_occupancy_models(connection, load_site(connection, site_id))
    assert get_current_people(server, site_id) == pytest.approx(40, rel=0.1)

    for offset_s in 300, 600:
        server.api.post(f"{path}/upload", content=f"time,people\n{WINDOW_START + offset_s},40")
        assert get_current_people(server, site_id) == pytest.approx(40, rel=0.1)
    assert server.api.get(path).json()["basis"]["head_counts"] == 3


def test_an_earlier_fit_is_kept_until_its_input_changes(server, crowd_site_id, path):
    server.api.post(path, json={"people": 40, "time": WINDOW_START}).raise_for_status()
    with server.backend.database.connect() as connection:  # Rolled back on exit.
        site = load_site(connection, crowd_site_id)
        update = people_models.update().filter_by(site=site.key)
        connection.execute(update.values(weights=[1.0, 2.0, 3.0], input_digest=None))

        def refit_weights():
            refit_occupancy_models(connection, site)
            return connection.execute(people_models.select().filter_by(site=site.key)).one().weights

        assert refit_weights() == refit_weights() == [1, 2, 3]
        update = rollups.update().filter_by(site=site.key)
        connection.execute(update.values(steady_s=rollups.c.steady_s * 2))
        assert refit_weights()[1] < 1
