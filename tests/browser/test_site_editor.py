"""The Set up and Coverage views, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from probetrack.files.site_file import format_site_toml, read_site
from probetrack.site.plan import Site, Zone
from tests.support.browser import OVERLAY_LAYER
from tests.support.plan_images import encode_plan_image
from tests.support.rooms import ROOM

BOUNDS_M = ROOM.bounds_m


@pytest.fixture
def tab(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    tab.sign_in(server.token, f"{site_id}/setup")
    return tab


@pytest.fixture
def save_plan(server, site_id, tab):
    """A function that clicks the button `label`, waits for the save and returns the stored site."""

    def save_and_fetch_site(label="Save"):
        tab.click_button(label)
        expect(tab.page.get_by_role("button", name="Saved")).to_be_visible()
        return Site(**server.api.get(f"/sites/{site_id}").json()["plan"])

    return save_and_fetch_site


def make_upload(name, data):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": data}


def test_floor_stairs_and_outline_edits_are_saved_after_undo_and_redo(tab, save_plan):
    tab.drag_point(BOUNDS_M, (1, 1), (4, 5))
    tab.drag_point(BOUNDS_M, (10, 1), (12, 3))
    tab.page.keyboard.press("Control+z")
    tab.click_button("Add a floor")
    tab.click_button("Stairs")
    tab.click_points(BOUNDS_M, (2, 8), (5, 8), (5, 11), (2, 8))
    tab.drag_point(BOUNDS_M, (5, 11), (6, 12))
    tab.click_button("Outline")
    tab.click_points(BOUNDS_M, (0, 0), (8, 0), (8, 15), (0, 15), (0, 0))
    tab.click_button("Undo")
    tab.click_button("Redo")

    site = save_plan()

    assert (site.sniffers[0].x, site.sniffers[0].y) == pytest.approx((4, 5), abs=0.05)
    assert site.sniffers[1:] == ROOM.sniffers[1:]
    [stairs] = site.stairs
    assert (stairs.floors, stairs.polygon) == (["0", "1"], [(2, 8), (5, 8), (6, 12)])
    assert site.floors[0] == ROOM.floors[0]
    assert site.floors[1].outline == [[(0, 0), (8, 0), (8, 15), (0, 15)]]


def test_a_sniffer_can_be_placed_and_moved_with_the_keyboard_alone(tab, save_plan):
    keyboard = tab.page.keyboard
    tab.page.get_by_role("button", name="Sniffer", exact=True).press("Enter")
    for key in ("Space", "Escape", "Space", "Shift+ArrowRight", "ArrowUp"):
        keyboard.press(key)

    new_sniffer = save_plan().sniffers[-1]
    assert (new_sniffer.x, new_sniffer.y) == (11, 7.6)


def test_a_rejected_save_keeps_the_draft_across_a_reload(tab, save_plan):
    page = tab.page
    tab.click_button("Zone")
    tab.click_points(BOUNDS_M, (3, 3), (8, 8), (8, 3), (3, 8), (3, 3))
    page.keyboard.press("Escape")
    tab.click_button("Save")
    expect(page.get_by_role("alert")).to_contain_text("crosses itself")
    expect(page.get_by_label("Name", exact=True)).to_have_value("Zone 1")
    tab.clear_expected_errors("422")

    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    tab.click_button("Zone 1 zone")
    tab.drag_point(BOUNDS_M, (8, 8), (5, 2))

    assert save_plan().zones[0].polygon == [(3, 3), (5, 2), (8, 3), (3, 8)]


def test_a_concurrent_edit_is_reported_and_not_overwritten(server, site_id, tab, save_plan):
    tab.drag_point(BOUNDS_M, (1, 1), (4, 5))
    concurrent_zones = [Zone(id="desk", floor="0", polygon=[(1, 1), (3, 1), (3, 3)])]
    server.add_site(site_id, ROOM.model_copy(update={"zones": concurrent_zones}))

    tab.click_button("Save")
    expect(tab.page.get_by_role("dialog")).to_contain_text("They changed: zones")
    site = save_plan("Save mine")
    assert (site.zones, round(site.sniffers[0].x)) == (concurrent_zones, 4)

    tab.drag_point(BOUNDS_M, (10, 1), (10, 5))
    server.add_site(site_id, ROOM)
    tab.click_button("Save")
    expect(tab.page.get_by_role("dialog")).to_contain_text("replaces their sniffers")
    assert save_plan("Load theirs") == ROOM
    tab.clear_expected_errors("409")


def test_invalid_uploads_are_rejected_with_the_reason(tab):
    for label, upload, expected_message in [
        (
            "Plan image",
            make_upload("plan.png", b"<svg onload='alert(1)'/>"),
            "not a PNG, JPEG or PDF",
        ),
        ("Plan image", make_upload("plan.png", encode_plan_image("PNG")[:200]), "damaged"),
        ("Plan image", make_upload("plan.png", b""), "is empty"),
        ("Plan image", make_upload("plan.png", bytes(21 * 2**20)), "limit of 20 MiB"),
        ("Site file", make_upload("site.toml", b"name = 'A'"), "timezone"),
    ]:
        tab.page.get_by_label(label).set_input_files(upload)
        expect(tab.page.locator(".toast")).to_contain_text(expected_message)
    expect(tab.page.get_by_role("button", name="Saved")).to_be_visible()
    tab.clear_expected_errors("422")


def test_a_site_file_with_an_image_round_trips_through_import_and_export(
    server, site_id, tab, save_plan
):
    floor = ROOM.floors[0].model_copy(update={"plan_image": "a.png", "plan_bounds": BOUNDS_M})
    imported_site = ROOM.model_copy(update={"name": "Other", "floors": [floor]})
    uploads = [
        make_upload("a.png", encode_plan_image("PNG")),
        make_upload("other.toml", format_site_toml(imported_site).encode()),
    ]

    tab.page.get_by_label("Site file").set_input_files(uploads)
    assert save_plan() == imported_site
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name="Export").click()

    assert read_site(download.value.path()) == imported_site
    assert server.list_items(f"/sites/{site_id}/plan-images") == ["a.png"]


def test_coverage_follows_an_unsaved_drag_and_suggests_a_sniffer(server, site_id, tab):
    page = tab.open_view(f"{site_id}/coverage")
    error_label = page.locator(".figure")

    def read_error_after(action):
        previous_text = error_label.inner_text()
        action()
        expect(error_label).not_to_have_text(previous_text)
        return float(re.match(r"[\d.]+", error_label.inner_text())[0])

    initial_error_m = float(error_label.inner_text().split()[0])
    tab.wait_for_drawn_pixel(OVERLAY_LAYER, (5, 5), BOUNDS_M)
    improved_error_m = read_error_after(lambda: tab.click_button("Add a sniffer there"))
    expect(page.get_by_text("7 sniffers")).to_be_visible()
    assert improved_error_m < initial_error_m
    assert read_error_after(lambda: tab.drag_point(BOUNDS_M, (19, 14), (19, -1))) > improved_error_m
    assert server.api.get(f"/sites/{site_id}").json()["revision"] == 1


def test_making_a_zone_private_needs_a_confirmation(server, site_id, open_tab):
    zone = Zone(id="clinic", name="Clinic", floor="0", polygon=[(3, 3), (8, 3), (8, 9), (3, 9)])
    server.add_site(site_id, ROOM.model_copy(update={"zones": [zone]}))
    tab, erasures_path = open_tab(server), f"/sites/{site_id}/zone-erasures"
    page = tab.sign_in(server.token, f"{site_id}/setup")
    tab.click_points(BOUNDS_M, (5, 5))
    page.get_by_label("Private: no device").check()

    tab.click_button("Save")
    expect(page.get_by_role("dialog")).to_contain_text("in or near: Clinic.")
    tab.click_button("Cancel")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.api.get(f"/sites/{site_id}").json()["revision"] == 1
    assert server.list_items(erasures_path) == []

    tab.click_button("Save")
    tab.click_button("Erase and save")
    expect(page.get_by_role("button", name="Saved")).to_be_visible()
    assert [erasure["zones"] for erasure in server.list_items(erasures_path)] == [["clinic"]]

    tab.drag_point(
        BOUNDS_M, (19, 14), (17, 12)
    )  # A later change that erases nothing saves directly.
    tab.click_button("Save")
    expect(page.get_by_role("button", name="Saved")).to_be_visible()
    assert len(server.list_items(erasures_path)) == 1


def test_a_renamed_floor_keeps_its_id(tab, save_plan):
    name_field = tab.page.get_by_label("Floor name")
    name_field.fill("Ground")
    name_field.blur()

    site = save_plan()

    assert site.floors == [ROOM.floors[0].model_copy(update={"name": "Ground"})]
    assert site.sniffers == ROOM.sniffers
    expect(tab.page.get_by_role("heading", name="Ground")).to_be_visible()
