"""Sign-in, roles and the Admin view, in real Chromium."""

import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

from playwright.sync_api import expect

from tests.support.browser import OVERLAY_LAYER
from tests.support.live_feed import send_device_bursts
from tests.support.rooms import ROOM


def get_menu_links(page):
    return page.get_by_role("navigation").get_by_role("link")


def test_sign_in_persists_across_a_reload_until_sign_out(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    page = tab.page
    page.goto(f"{server.url}/#/{site_id}/health")
    page.get_by_label("Token").fill("wrong")
    assert tab.errors == []
    tab.click_button("Sign in")
    expect(page.get_by_role("alert")).to_have_text("The token is not valid")
    tab.clear_expected_errors("401")

    page.get_by_label("Token").fill(server.create_token("operator", site_id))
    page.keyboard.press("Enter")
    expect(get_menu_links(page)).to_have_text(["Live", "History", "Analytics", "Survey", "Health"])
    page.reload()
    expect(page.get_by_role("heading", name="Health")).to_be_visible()

    tab.click_button("Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.context.cookies() == []


def test_a_viewer_gets_the_heat_map_without_device_ids_until_the_token_is_revoked(
    server, site_id, open_tab
):
    server.add_site(site_id, ROOM)
    admin_tab, viewer_tab, received_frames = open_tab(server), open_tab(server), []
    admin_tab.sign_in(server.token, f"{site_id}/admin").get_by_label("Name").fill("Lobby screen")
    admin_tab.click_button("Create token")
    token = admin_tab.page.locator("dialog pre").first.inner_text()
    admin_tab.click_button("Done")

    viewer_tab.page.on(
        "websocket", lambda socket: socket.on("framereceived", received_frames.append)
    )
    page = viewer_tab.sign_in(token, f"{site_id}/setup")
    send_device_bursts(server, site_id, {f"visitor {index}": (10, 7) for index in range(6)})

    expect(get_menu_links(page)).to_have_text(["Live", "Analytics", "Health"])
    assert page.url.endswith("/live")
    viewer_tab.wait_for_drawn_pixel(OVERLAY_LAYER, (10, 7), ROOM.bounds_m)
    assert received_frames and not any("visitor" in frame for frame in received_frames)
    assert viewer_tab.errors == []

    admin_tab.click_button("Revoke Lobby screen")
    admin_tab.click_button("Revoke")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    viewer_tab.clear_expected_errors("401|WebSocket connection")


def test_the_health_view_renders_without_counts_for_a_viewer(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    send_device_bursts(server, site_id, {"cart": (5, 5)})
    tab = open_tab(server)

    page = tab.sign_in(server.create_token("viewer", site_id), f"{site_id}/health")

    expect(page.get_by_role("status")).to_have_text("6 sniffers healthy")
    cells = page.get_by_role("row", name="s0").get_by_role("cell")
    expect(cells).to_have_text(["s0", "Healthy", "", *["\N{EN DASH}"] * 5, ""])
    expect(page.get_by_role("main")).to_contain_text("require the operator role")
    assert tab.errors == []


def test_enrolment_is_audited_and_privacy_settings_take_effect(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    page = tab.sign_in(server.token, f"{site_id}/admin/devices")
    page.get_by_label("MAC address").fill("00-00-5E-00-53-01")
    page.get_by_label("Name").fill("Trolley")
    tab.click_button("Enrol")
    expect(page.get_by_role("row", name="Trolley")).to_contain_text("00:00:5e:00:53:01")

    tab.open_view(f"{site_id}/admin/audit")
    expect(page.get_by_role("row", name="enrol")).to_contain_text("Trolley")

    tab.open_view(f"{site_id}/admin/privacy")
    page.get_by_label("Who is responsible").fill("The library")
    page.get_by_label("Keep tracks").select_option("count-only")
    tab.click_button("Save")
    tab.click_button("Erase and save")
    expect(page.locator("pre")).to_contain_text("The library")
    expect(tab.open_view(f"{site_id}/live").get_by_text("This site only counts")).to_be_visible()


def test_a_webhook_and_a_source_show_their_secrets_once(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    page = tab.sign_in(server.token, f"{site_id}/admin/integrations")
    page.get_by_label("Name", exact=True).first.fill("Doorbell")
    page.get_by_label("URL").fill(f"{server.url}/no-such-hook")
    tab.click_button("Add destination")
    expect(page.get_by_role("dialog", name="Signing secret").locator("pre")).not_to_be_empty()
    tab.click_button("Done")
    tab.click_button("Test")
    expect(page.locator(".toast.bad")).to_be_visible()

    page.get_by_label("Name", exact=True).last.fill("scanners")
    tab.click_button("Add source")
    expect(page.get_by_role("dialog", name="Source scanners")).to_contain_text(server.url)
    tab.click_button("Done")
    expect(page.get_by_role("row", name="scanners")).to_contain_text("find3")


def test_a_page_on_another_port_cannot_use_the_cookie(server, site_id, open_tab, tmp_path):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    page = tab.sign_in(server.token)
    page.unroute_all()

    def create_empty_directory_handler(*arguments):
        return SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    with HTTPServer(("127.0.0.1", 0), create_empty_directory_handler) as other_server:
        threading.Thread(target=other_server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_server.server_port}/")
        site_url = f"{server.url}/api/v1/sites/{site_id}"
        with page.expect_response(f"{site_url}/sniffers/s0/join-token") as response_info:
            page.evaluate(
                "url => { fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}) }",
                f"{site_url}/sniffers/s0/join-token",
            )
        websocket_opened = page.evaluate(
            """url => new Promise((resolve) => Object.assign(new WebSocket(url), {
                onopen: () => resolve(true), onerror: () => resolve(false) }))""",
            f"{site_url.replace('http', 'ws')}/live",
        )
        status_code = response_info.value.status
        page.goto("about:blank")
        other_server.shutdown()

    assert (status_code, websocket_opened) == (403, False)
    tab.clear_expected_errors("403|404|ERR_BLOCKED_BY_ORB")
