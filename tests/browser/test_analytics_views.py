"""The Analytics, History and Health views on a replayed recording, in real Chromium."""

import csv

import numpy as np
import pytest
from playwright.sync_api import expect

from probetrack.site.plan import Zone
from tests.support.browser import OVERLAY_LAYER, PHONE_OPTIONS
from tests.support.live_feed import send_device_bursts
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings

SITE_ID, DEVICE_COUNT = "markup", 30
# plotly also renders these tags as elements unless they are escaped.
MARKUP = "<a href=x><b>A</b></a><img src=x>"
SITE = ROOM.model_copy(
    update={
        "name": MARKUP,
        "zones": [
            Zone(
                id=zone_id,
                name=name,
                floor="0",
                polygon=[(x, 0), (x + 10, 0), (x + 10, 15), (x, 15)],
            )
            for zone_id, name, x in (("west", MARKUP, 0), ("east", "East", 10))
        ],
    }
)
BOUNDS_M = ROOM.bounds_m


@pytest.fixture(scope="module")
def replayed_site(server, browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "readings.csv"
    server.add_site(SITE_ID, SITE)
    readings = make_room_walks(3, device_count=DEVICE_COUNT, duration_s=420)
    server.run_command("replay", write_readings(path, readings), "--site", SITE_ID)
    yield
    server.api.delete(f"/sites/{SITE_ID}")


@pytest.fixture
def tab(server, replayed_site, open_tab):
    tab = open_tab(server)
    tab.sign_in(server.token, f"{SITE_ID}/health")
    return tab


def open_section(tab, name):
    """Open the Analytics section `name`, and return the rows of its CSV download."""
    page = tab.open_view(f"{SITE_ID}/analytics/{name}")
    expect(page.get_by_text("Times are in Europe/Paris")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def evaluate_chart(page, expression):
    """Evaluate the JavaScript `expression`, in which `data` is the plotly chart's traces."""
    page.locator(".chart .main-svg").first.wait_for()
    return page.locator(".chart").evaluate(f"({{data}}) => {expression}")


def get_column_values(rows, column):
    """Return the non-empty values of `column`, and assert that their sum is positive."""
    values = [float(row[column]) for row in rows if row[column]]
    assert sum(values) > 0
    return values


def test_each_analytics_chart_matches_its_csv_export(tab):
    page = tab.page
    rows = open_section(tab, "occupancy")
    assert evaluate_chart(page, "data[2].y.filter(y => y !== null)") == get_column_values(
        rows, "people"
    )
    assert max(evaluate_chart(page, "data[0].y.filter(y => y)")) == max(
        get_column_values(rows, "high")
    )
    # START_TIME_S is 22:13:20 UTC.
    assert "2023-11-14T23:15:00" in evaluate_chart(page, "data[2].x.filter((_, i) => data[2].y[i])")

    rows = open_section(tab, "visits")
    assert evaluate_chart(page, "data[0].y.filter(y => y !== null)") == get_column_values(
        rows, "visits"
    )

    rows = open_section(tab, "week")
    assert [evaluate_chart(page, "data[0].z[1][23]")] == get_column_values(rows, "people"), (
        "Tuesday at 23:00"
    )

    rows = open_section(tab, "dwell")
    assert sum(evaluate_chart(page, "data[0].y")) == DEVICE_COUNT == float(rows[0]["visits"])
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()

    rows = open_section(tab, "flows")
    assert sorted(evaluate_chart(page, "data[0].link.value")) == sorted(
        get_column_values(rows, "moves")
    )
    expect(page.locator(".node-label", has_text=MARKUP)).to_have_count(2)
    expect(page.locator(".chart a")).to_have_count(0)

    busiest_cell = max(open_section(tab, "heatmap"), key=lambda row: float(row["person_minutes"]))
    tab.wait_for_drawn_pixel(
        OVERLAY_LAYER, (float(busiest_cell["x"]), float(busiest_cell["y"])), BOUNDS_M
    )


def test_a_period_is_compared_with_the_previous_period(tab):
    open_section(tab, "occupancy")
    page = tab.page
    page.get_by_label("Period").select_option("custom")
    page.get_by_label("To", exact=True).fill("2023-11-14T23:25")
    page.get_by_label("From").fill("2023-11-14T23:20")

    page.wait_for_function("() => document.querySelector('.chart')?.data?.[2].x.length === 1")
    assert evaluate_chart(page, "data[1].x") == evaluate_chart(page, "data[2].x")
    assert evaluate_chart(page, "data[1].y[0]") > 0
    expect(page.locator(".tiles")).to_contain_text("before")


def test_a_viewers_average_includes_suppressed_intervals(server, site_id, open_tab, tmp_path):
    server.add_site(site_id, ROOM)
    hour_start = START_TIME_S // 3600 * 3600
    crowd_readings = make_room_walks(3, device_count=20, duration_s=300, start=hour_start)
    single_device_readings = make_room_walks(
        4, device_count=1, duration_s=840, start=hour_start + 302
    )
    path = write_readings(
        tmp_path / "readings.csv", np.concatenate([crowd_readings, single_device_readings])
    )
    server.run_command("replay", path, "--site", site_id)
    viewer_token = server.create_token("viewer", site_id)

    page = open_tab(server).sign_in(viewer_token, f"{site_id}/analytics/occupancy")

    assert evaluate_chart(page, "data[2].y.filter(y => y !== null)") == [20]
    # 20 people are present for 5 of the 19 minutes.
    average = float(page.locator(".tiles .figure").first.inner_text())
    assert average == pytest.approx(20 * 5 / 19, abs=0.2)
    expect(page.get_by_text("A gap is a time with under five people")).to_be_visible()


def test_history_shows_the_refined_track_at_the_sliders_time(server, tab):
    page = tab.open_view(f"{SITE_ID}/history")
    timestamp = START_TIME_S + 200
    track_path = f"/sites/{SITE_ID}/devices/phone1/track"
    [position] = server.list_items(track_path, refined=True, limit=1, **{"from": timestamp})

    page.get_by_label("Time", exact=True).fill(str(round(position["time"])))

    expect(page.locator(".legend")).to_have_text(f"{DEVICE_COUNT} devices")
    tab.wait_for_drawn_pixel(OVERLAY_LAYER, (position["x"], position["y"]), BOUNDS_M)
    assert any("refined=true" in url for url in tab.request_urls)
    tab.click_button("Play")
    page.wait_for_function(f"() => document.querySelector('[type=range]').value > {timestamp + 20}")


def test_markup_stays_text_and_every_view_fits_a_phone(server, replayed_site, site_id, open_tab):
    server.add_site(site_id, SITE)
    send_device_bursts(server, site_id, {MARKUP: (5, 5)})
    server.api.post("/tokens", json={"name": MARKUP, "role": "viewer", "site": site_id})
    tab = open_tab(server, **PHONE_OPTIONS, color_scheme="dark")
    page = tab.sign_in(server.token)

    for view_path, expected_text in {
        f"{site_id}/live": f"{MARKUP}Floor 0",
        f"{site_id}/setup": MARKUP,
        f"{site_id}/admin/tokens": MARKUP,
        f"{site_id}/admin/privacy": MARKUP,
        f"{site_id}/admin/integrations": "Webhooks",
        f"{site_id}/admin/site": "Tracking",
        f"{site_id}/health": "Likely fix",
        f"{SITE_ID}/history": "device",
        f"{SITE_ID}/analytics/dwell": "By zone",
    }.items():
        expect(tab.open_view(view_path).get_by_role("main")).to_contain_text(expected_text)
        assert page.locator("[src=x], [href=x]").count() == 0
        assert page.get_by_role("main").evaluate("main => main.scrollWidth") <= 390, view_path
    expect(page.get_by_label("Site", exact=True)).to_contain_text(MARKUP)


def test_health_reports_an_offline_sniffer_and_its_suggested_fix(server, site_id, open_tab):
    server.add_site(site_id, ROOM)
    tab = open_tab(server)
    page = tab.sign_in(server.token, f"{site_id}/health")
    expect(page.get_by_role("status")).to_have_text("No sniffer has reported yet")
    suggested_fix = server.list_items(f"/sites/{site_id}/sniffers")[0]["fix"]
    expect(page.get_by_role("row", name="s0")).to_contain_text(suggested_fix)

    send_device_bursts(server, site_id, {"cart": (5, 5)}, [*ROOM.sniffer_ids[:5], "s0"])

    expect(page.get_by_role("status")).to_have_text("Sniffer s5 is offline")
