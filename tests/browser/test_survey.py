"""A survey on a phone, in real Chromium."""

import threading
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.batch_feeder import BatchFeeder
from tests.support.browser import PHONE_OPTIONS
from tests.support.rooms import ROOM, compute_room_rssi_dbm, make_room_burst

PHONE_ADDRESS, PHONE_POSITION_M = "00:00:5e:00:53:01", (6, 5)
# Each sniffer's RSSI offset from the default model, which calibration must estimate.
OFFSETS_DB = np.array([-9, 6, 0, 8, -6, -3])


@pytest.fixture
def survey_phone(server, site_id):
    """A thread that sends a burst from the surveyor's phone every 0.4 s."""
    server.add_site(site_id, ROOM)
    feeder, stop_requested = BatchFeeder(server.backend, site_id, ROOM), threading.Event()
    device = feeder.compute_pseudonym(PHONE_ADDRESS)

    def send_bursts():
        while not stop_requested.wait(0.4):
            readings = make_room_burst(now := time.time(), device, *PHONE_POSITION_M)
            readings["rssi"] += OFFSETS_DB
            feeder.send_readings(readings, now)

    thread = threading.Thread(target=send_bursts)
    thread.start()
    yield
    stop_requested.set()
    thread.join()


def make_survey_upload():
    rng, lines = np.random.default_rng(1), ["time,sniffer,device,rssi,x,y,floor"]
    points_m = [(x, y) for x in range(2, 20, 4) for y in range(2, 15, 4)]
    for burst_index, (x, y) in enumerate(np.repeat(points_m, 5, axis=0)):
        timestamp = 1_700_000_000 + 2 * burst_index
        burst_rssi_dbm = rng.normal(compute_room_rssi_dbm(x, y) + OFFSETS_DB, 2)
        for sniffer_id, rssi_dbm in zip(ROOM.sniffer_ids, burst_rssi_dbm, strict=True):
            lines.append(f"{timestamp},{sniffer_id},tag,{rssi_dbm:.0f},{x},{y},0")
    return {"name": "survey.csv", "mimeType": "text/csv", "buffer": "\n".join(lines).encode()}


def test_survey_calibration_model_rollback_and_head_count_on_a_phone(
    server, site_id, survey_phone, open_tab
):
    tab, site_path = open_tab(server, **PHONE_OPTIONS), f"/sites/{site_id}"
    page = tab.sign_in(server.token, f"{site_id}/survey")
    tab.click_button("Pick the device that you carry")
    page.get_by_label("MAC address").fill(PHONE_ADDRESS)
    tab.click_button("Enrol")
    expect(page.get_by_role("heading", name="Heard by 6 sniffers")).to_be_visible()

    page.touchscreen.tap(*tab.to_screen_px(ROOM.bounds_m, PHONE_POSITION_M))
    page.get_by_label("Time at each point").select_option("5")
    tab.click_button("Record here")
    expect(page.get_by_role("heading", name="1 point recorded")).to_be_visible()
    [point] = server.list_items(f"{site_path}/survey")
    assert (point["x"], point["y"]) == pytest.approx(PHONE_POSITION_M, abs=0.2)

    page.get_by_role("link", name="Go on to calibrate").click()
    page.get_by_label("Survey file").set_input_files(make_survey_upload())
    expect(page.get_by_text("From 1 survey point and 1 file")).to_be_visible()
    tab.click_button("Calibrate now")
    expect(page.locator(".figure")).to_have_count(2)
    error_labels = page.locator(".figure").all_inner_texts()
    error_before_m, error_after_m = (float(label.split()[0]) for label in error_labels)
    assert error_after_m < error_before_m
    assert server.api.get(site_path).json()["model_version"] == 1

    tab.click_button("Use")
    expect(page.get_by_role("row", name="Usual values")).to_contain_text("In use")
    assert server.api.get(site_path).json()["model_version"] == 0

    page.get_by_role("link", name="Head counts").click()
    page.get_by_label("People").fill("2")  # Plausible, so no confirmation is requested.
    tab.click_button("Add count")
    expect(page.get_by_role("row", name="Whole site Counted 2 Estimated")).to_be_visible()
    assert [count["people"] for count in server.list_items(f"{site_path}/headcounts")] == [2]
