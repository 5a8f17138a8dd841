import shutil

import pytest

from tests.support.evaluation import MARKUP, parse_score_table, write_evaluation_inputs
from tests.support.servers import WAIT_TIMEOUT_S, run_probetrack


def test_report_renders_offline_and_escapes_names(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    files = write_evaluation_inputs(tmp_path)
    report = tmp_path / "report.html"
    methods = "--method", "simplex", "--method", "circles"
    table = parse_score_table(run_probetrack("evaluate", *files, *methods, "--report", report))
    assert table["simplex"][0] == "0.00"

    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(), []
        for name in ("request", "dialog", "pageerror"):
            page.on(name, lambda event: events.append(getattr(event, "url", event)))
        page.set_default_timeout(1000 * WAIT_TIMEOUT_S)
        page.goto(report.as_uri())
        page.wait_for_selector(".heatmaplayer image")
        tracks, errors = page.locator(".js-plotly-plot").all()[1:]

        assert page.inner_text("h1") == f"Accuracy at {MARKUP}"
        assert page.locator("td").all_inner_texts()[1:9] == table["simplex"]
        assert page.locator("img, b, i").count() == 0
        assert tracks.locator(".updatemenu-header").text_content().startswith(MARKUP)
        first_y_m = tracks.evaluate("plot => plot.data[0].y[0]")
        for plot in (tracks, errors):
            plot.locator(".updatemenu-header").click()
            plot.locator(".updatemenu-dropdown-button").nth(1).click()
        assert {first_y_m, tracks.evaluate("plot => plot.data[0].y[0]")} == {5, 10}
        assert errors.evaluate("plot => Math.max(...plot.data[0].z.flat())") > 0.2
        assert [event for event in events if not str(event).startswith("data:")] == [
            report.as_uri()
        ]
