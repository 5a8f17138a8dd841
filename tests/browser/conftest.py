import pytest
from playwright.sync_api import expect

from tests.support.browser import DashboardTab, find_chromium, launch_chromium

# Allows for the first compilation of the kernels on a loaded machine. Not a performance bound.
PAGE_TIMEOUT_MS = 60_000
expect.set_options(timeout=PAGE_TIMEOUT_MS)


# Module scope: Playwright's event loop must stop before other modules start their own.
@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        pytest.skip("needs chromium on PATH")
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_tab(browser):
    """A tab factory. The test fails if a tab has a console error or a cross-origin request.

    Request it after `site_id`, so that the tabs close before their site is deleted.
    """
    tabs = []

    def create_tab(server, **context_options):
        tab = DashboardTab(browser, server.url, **context_options)
        tab.page.set_default_timeout(PAGE_TIMEOUT_MS)
        tabs.append(tab)
        return tab

    yield create_tab
    for tab in tabs:
        tab.page.context.close()
    assert [error for tab in tabs for error in tab.errors] == []
