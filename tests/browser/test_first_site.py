"""From an empty server to live device markers, and through a restart, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKER_LAYER
from tests.support.live_feed import send_device_bursts
from tests.support.plan_images import encode_plan_image
from tests.support.rooms import SNIFFER_POSITIONS_M
from tests.support.servers import start_server

# The bounds of the plan image before and after its scale is set.
UNSCALED_BOUNDS_M, BOUNDS_M = (0, 0, 30, 22.5), (0, 0, 20, 15)


def draw_site(tab):
    page = tab.page
    expect(page.get_by_role("heading", name="Create your first site")).to_be_visible()
    page.get_by_label("Name").fill("Café Müller")
    tab.click_button("Create site")

    upload = {
        "name": "ground.pdf",
        "mimeType": "application/pdf",
        "buffer": encode_plan_image("PDF"),
    }
    page.get_by_label("Plan image").set_input_files(upload)
    expect(page.get_by_text("Tap two points whose distance you know")).to_be_visible()
    tab.click_points(UNSCALED_BOUNDS_M, (0, 10), (30, 10))
    page.get_by_label("Real distance").fill("20")
    tab.click_button("Set scale")

    tab.click_button("Sniffer")
    tab.click_points(BOUNDS_M, *SNIFFER_POSITIONS_M)
    tab.click_button("Wall")
    tab.click_points(BOUNDS_M, (17, 0.1), (17.1, 3))
    tab.click_button("Finish")
    tab.click_button("Zone")
    tab.click_points(BOUNDS_M, (0.1, 0.1), (10, 14.9))
    page.keyboard.press("Enter")
    page.get_by_label("Name", exact=True).fill("West room")
    tab.click_button("Save")
    expect(page.get_by_role("button", name="Saved")).to_be_visible()


def test_a_new_site_shows_live_devices_and_reconnects_after_a_server_restart(open_tab, tmp_path):
    def send_burst_and_wait_for_marker(server, device, position_m):
        send_device_bursts(
            server, "cafe-muller", {device: position_m}, [f"s{number}" for number in range(1, 7)]
        )
        expect(page.get_by_role("button", name=device)).to_be_visible()
        estimate = server.api.get(f"/sites/cafe-muller/devices/{device}").json()
        tab.wait_for_drawn_pixel(MARKER_LAYER, (estimate["x"], estimate["y"]), BOUNDS_M)
        return estimate["x"], estimate["y"]

    with start_server(tmp_path) as server:
        tab = open_tab(server)
        page = tab.sign_in(server.token)
        assert server.token not in page.url
        draw_site(tab)

        plan = server.api.get("/sites/cafe-muller").json()["plan"]
        [floor], [zone] = plan["floors"], plan["zones"]
        assert floor["plan_bounds"] == pytest.approx(BOUNDS_M, abs=0.1)
        assert floor["walls"] == [[[17, 0], [17, 3]]], "snapped to the outline, and vertical"
        assert (zone["id"], zone["polygon"][0]) == ("west-room", [0, 0])
        for sniffer, position_m in zip(plan["sniffers"], SNIFFER_POSITIONS_M, strict=True):
            assert (sniffer["x"], sniffer["y"]) == pytest.approx(position_m, abs=0.1)

        tab.click_button("s1 sniffer")
        tab.click_button("Get join line")
        expect(page.get_by_role("dialog")).to_contain_text("probetrack-sniffer join")
        tab.click_button("Done")

        page.get_by_role("link", name="Live").click()
        marker_position_m = send_burst_and_wait_for_marker(server, "trolley", (5, 10))
        tab.click_points(BOUNDS_M, marker_position_m)
        device_panel = page.get_by_label("Picked device")
        expect(device_panel).to_contain_text("fingerprint")
        expect(device_panel.get_by_text("dBm")).to_have_count(6)
        page.keyboard.press("Escape")
        page.evaluate("window.neverReloaded = true")
        assert tab.errors == []
        assert not any("plotly" in url for url in tab.request_urls)

    expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
    expect(page.get_by_text("Reconnecting")).to_be_visible()

    with start_server(tmp_path, port=int(server.url.rpartition(":")[2])) as server:
        send_burst_and_wait_for_marker(server, "cleaner", (15, 5))
        expect(page.get_by_text("Reconnecting")).to_be_hidden()
        expect(page.get_by_role("status")).not_to_contain_text("reached")
        assert page.evaluate("window.neverReloaded")
        page.goto("about:blank")
    tab.clear_expected_errors(
        "ERR_CONNECTION_|ERR_SOCKET_NOT_CONNECTED|ERR_EMPTY_RESPONSE|WebSocket connection"
    )
