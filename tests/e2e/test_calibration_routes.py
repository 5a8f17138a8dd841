"""Surveys, calibration and self-calibration on a running server."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from probetrack.application.calibration import run_self_calibration
from probetrack.application.surveys import load_survey
from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import allocate_readings
from probetrack.radio.model import RadioModel
from probetrack.site.tracking import Tracking
from probetrack.store.calibration import calibration_checks
from probetrack.store.sites import load_site, lock_site, save_site
from tests.support.batch_feeder import BatchFeeder
from tests.support.calibration_scenarios import (
    compute_true_dbm,
    format_survey_csv,
    make_grid_survey,
    make_noisy_readings,
    make_unlabelled_traffic,
    update_site_sniffer,
)
from tests.support.rooms import ROOM
from tests.support.servers import wait_until

ADDRESS = "00:11:22:33:44:55"


def load_stored_survey(server, site_id):
    with server.backend.database.connect() as connection:
        return load_survey(connection, load_site(connection, site_id))


def upload_survey(server, site_id, text):
    headers = {"Content-Type": "text/csv"}
    return server.api.post(f"/sites/{site_id}/survey/upload", content=text, headers=headers)


def test_a_survey_point_stores_each_sniffers_rssi_and_no_device_identifier(server, site_id):
    server.add_site(site_id, ROOM)
    path, feeder = f"/sites/{site_id}/survey", BatchFeeder(server.backend, site_id, ROOM)
    server.api.post(f"/sites/{site_id}/enrolled", json={"address": ADDRESS, "name": "Phone"})
    point = {"device": "Phone", "floor": "0", "x": 2, "y": 2, "seconds": 120}
    assert "no sniffer heard 'Phone'" in server.api.post(path, json=point).json()["detail"]

    def has_all_signals():
        now = time.time()
        feeder.send_readings(
            make_noisy_readings(
                compute_true_dbm(2, 2), now, feeder.compute_pseudonym(ADDRESS), noise_db=0
            ),
            now,
        )
        return len(server.list_items(f"{path}/signal", device="Phone")) == 6

    wait_until(has_all_signals)
    entry = server.api.post(path, json=point).raise_for_status().json()

    assert entry["heard"][0]["sniffer"] == "s0"
    assert entry["heard"][0]["rssi"] == pytest.approx(compute_true_dbm(2, 2)[0, 0], abs=1)
    assert server.list_items(path) == [entry]
    (device,) = set(load_stored_survey(server, site_id).readings["device"])
    assert device not in (encode_device_name("Phone"), feeder.compute_pseudonym(ADDRESS))
    assert server.api.delete(f"{path}/{entry['id']}").status_code == 204
    assert server.list_items(path) == []
    for change, status in (({"device": "Other"}, 404), ({"floor": "9"}, 422), ({"x": 900}, 422)):
        assert server.api.post(path, json=point | change).status_code == status


def test_upload_calibrate_download_and_revert(server, site_id):
    incorrect_plan = update_site_sniffer(ROOM, 0, x=15.0, y=9.0)
    server.add_site(site_id, incorrect_plan)
    site_path = f"/sites/{site_id}"
    assert "no survey" in server.api.post(f"{site_path}/calibrate").json()["detail"]
    assert upload_survey(server, site_id, "a,b\n1,2\n").json()["detail"].startswith("the file")
    assert (
        upload_survey(server, site_id, format_survey_csv(make_grid_survey())).json()["readings"]
        == 48 * 4 * 6
    )

    result = server.api.post(f"{site_path}/calibrate", json={}).raise_for_status().json()

    assert result["after_db"] < 1.2 < 8 < result["before_db"]
    assert result["after_m"] < 0.7 * result["before_m"]
    assert len(RadioModel(**server.api.get(f"{site_path}/models/1").json()).sniffers) == 6
    warnings = server.api.get(f"{site_path}/calibration").json()["warnings"]
    assert [warning["sniffer"] for warning in warnings] == ["s0"]
    server.add_site(site_id, ROOM)
    assert server.api.get(f"{site_path}/calibration").json()["warnings"] == []
    assert server.api.post(f"{site_path}/models/0/use").json()["origin"] == "usual"
    versions = [
        (v["version"], v["origin"], v["in_use"]) for v in server.list_items(f"{site_path}/models")
    ]
    assert versions == [(1, "survey", False), (0, "usual", True)]
    assert server.api.post(f"{site_path}/models/7/use").status_code == 404
    operator = {"Authorization": f"Bearer {server.create_token('operator')}"}
    assert server.api.post(f"{site_path}/calibrate", headers=operator).status_code == 403


def is_api_waiting_for_lock(server):
    query = sa.text(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE application_name = 'probetrack api' AND wait_event_type = 'Lock'"
    )
    with server.backend.database.connect() as connection:
        return connection.scalar(query) > 0


def test_a_plan_edit_during_the_fit_gives_409_and_stores_nothing(server, site_id):
    plan = ROOM.model_copy(update={"tracking": Tracking(self_calibrate=False)})
    site_path = f"/sites/{site_id}"
    server.add_site(site_id, plan)
    upload_survey(server, site_id, format_survey_csv(make_grid_survey())).raise_for_status()

    with ThreadPoolExecutor() as executor, server.backend.database.begin() as connection:
        # The lock blocks the request after its fit, so the edit commits before it can store.
        lock_site(connection, load_site(connection, site_id).key)
        request = executor.submit(server.api.post, f"{site_path}/calibrate")
        wait_until(lambda: is_api_waiting_for_lock(server))
        save_site(connection, site_id, update_site_sniffer(plan, 0, x=15.0, y=9.0))

    assert request.result().status_code == 409
    assert "revision 2, not 1" in request.result().json()["detail"]
    assert [model["version"] for model in server.list_items(f"{site_path}/models")] == [0]
    state = server.api.get(f"{site_path}/calibration").json()
    assert (state["model_version"], state["checked"]) == (0, None)
    assert server.api.post(f"{site_path}/calibrate").json()["model"]["version"] == 1


@pytest.mark.parametrize("corrected", [True, False])
def test_survey_readings_are_kept_after_a_correction_but_not_a_move(server, site_id, corrected):
    displaced_plan = update_site_sniffer(ROOM, 0, x=15.0, y=9.0)
    server.add_site(site_id, displaced_plan if corrected else ROOM)
    upload_survey(server, site_id, format_survey_csv(make_grid_survey()))

    server.add_site(site_id, ROOM if corrected else displaced_plan)

    sniffers = set(load_stored_survey(server, site_id).readings["sniffer"])
    assert sniffers == set(range(0 if corrected else 1, 6))


def test_self_calibration_fits_live_traffic_unless_disabled(server, site_id):
    site_path, feeder = f"/sites/{site_id}", BatchFeeder(server.backend, site_id, ROOM)
    server.add_site(site_id, ROOM.model_copy(update={"tracking": Tracking(self_calibrate=False)}))
    now = time.time()
    feeder.send_readings(make_unlabelled_traffic(1, start=now - 0.2, duration_s=0.2)[0], now)

    def are_all_bursts_stored():
        feeder.send_readings(allocate_readings(0), time.time())
        status = server.api.get(f"{site_path}/status").json()
        return status["positions"] + status["passers_by"] == 1_200

    def run_check_and_get_version():
        with server.backend.database.begin() as connection:
            current = load_site(connection, site_id)
            connection.execute(
                sa.update(calibration_checks).filter_by(site=current.key).values(due=0)
            )
        run_self_calibration(server.backend, current)
        return server.api.get(f"{site_path}/calibration").json()["model_version"]

    wait_until(are_all_bursts_stored)
    assert run_check_and_get_version() == 0
    server.add_site(site_id, ROOM)
    assert wait_until(run_check_and_get_version) == 1
    assert server.list_items(f"{site_path}/models")[0]["origin"] == "traffic"
    server.api.post(f"{site_path}/models/0/use")
    assert run_check_and_get_version() == 0
    assert "chosen by hand" in server.api.get(f"{site_path}/calibration").json()["outcome"]
