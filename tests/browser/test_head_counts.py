"""The head count form, in real Chromium."""

from playwright.sync_api import expect

from tests.support.head_counts import WINDOW_START, replay_stationary_devices
from tests.support.rooms import ROOM


def test_the_form_asks_before_it_adds_an_implausible_count(server, site_id, open_tab, tmp_path):
    server.add_site(site_id, ROOM)
    replay_stationary_devices(server, site_id, tmp_path, 40)
    tab, path = open_tab(server), f"/sites/{site_id}/headcounts"
    page = tab.sign_in(server.token, f"{site_id}/survey")
    page.get_by_role("link", name="Head counts").click()
    dialog = page.get_by_role("dialog", name="Is this count correct?")

    # The form counts the last five minutes, so move its requests to the replayed time.
    page.route(
        lambda url: url.split("?")[0].endswith(path) and "limit" not in url,
        lambda route: route.continue_(
            post_data=route.request.post_data_json | {"time": WINDOW_START}
        ),
    )
    page.get_by_label("People").fill("400")
    tab.click_button("Add count")
    expect(dialog).to_contain_text("A count of 400 people is far from the estimate of 40")
    tab.click_button("Cancel")
    expect(page.get_by_label("People")).to_have_value("400")
    assert server.list_items(path) == []

    tab.click_button("Add count")
    tab.click_button("Add anyway")
    expect(page.get_by_role("row", name="Whole site")).to_contain_text("400")

    (upload_path := tmp_path / "counts.csv").write_text(f"time,people\n{WINDOW_START + 300},4\n")
    page.get_by_label("Head counts file").set_input_files(upload_path)
    expect(dialog).to_contain_text("The file, line 2: a count of 4 people")
    tab.click_button("Add anyway")
    expect(page.get_by_text("Added 1 head count.")).to_be_visible()
    assert [item["people"] for item in server.list_items(path)] == [4, 400]
    tab.clear_expected_errors("409")
