"""Real Chromium, for the dashboard's tests and benchmark."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

# Software rendering, and none of Chromium's background network requests.
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP_OPTIONS = {"viewport": {"width": 1280, "height": 800}}
PHONE_OPTIONS = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
# The total margin that the dashboard leaves when it fits the map to its element.
MAP_MARGIN_X_PX, MAP_MARGIN_Y_PX = 48, 116
# Indexes of the map's canvases. The overlay has the heat map, the coverage or the history.
OVERLAY_LAYER, MARKER_LAYER = 1, 2


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS)


class DashboardTab:
    """A page that records console errors, and blocks and records requests to other origins.

    The map methods take site coordinates in metres. Their `bounds_m` is the (x0, y0, x1, y1) that
    the map is currently fitted to.
    """

    def __init__(self, browser, server_url, **context_options):
        self.server_url, self.errors, self.request_urls = server_url, [], []
        context = browser.new_context(locale="en-GB", **(DESKTOP_OPTIONS | context_options))
        self.page = context.new_page()
        self.page.on("console", self._record_console_error)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("request", lambda request: self.request_urls.append(request.url))
        self.page.route(re.compile(f"^(?!{re.escape(server_url)}/)"), self._block_request)

    def _record_console_error(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def _block_request(self, route):
        self.errors.append(f"cross-origin request to {route.request.url}")
        route.abort()

    def sign_in(self, token, view_path=""):
        """Open the sign-in link, then `view_path`, which has the form SITE/VIEW/SECTION."""
        self.page.goto(f"{self.server_url}/#token={token}")
        self.page.locator("main > *").wait_for()
        return self.open_view(view_path) if view_path else self.page

    def open_view(self, view_path):
        self.page.evaluate(
            """(hash) => {
                document.querySelector("main").replaceChildren();
                history.pushState(null, "", hash);
                dispatchEvent(new Event("hashchange"));
            }""",
            f"#/{view_path}",
        )
        self.page.locator("main > *").wait_for()
        return self.page

    def clear_expected_errors(self, pattern):
        """Remove the errors that match `pattern`, and assert that there was at least one."""
        remaining_errors = [error for error in self.errors if not re.search(pattern, error)]
        assert remaining_errors != self.errors, f"no error matches {pattern!r}"
        self.errors[:] = remaining_errors

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def to_screen_px(self, bounds_m, point_m):
        element = self.page.locator(".surface").bounding_box()
        (x0, y0, x1, y1), (x_m, y_m) = bounds_m, point_m
        px_per_m = min(
            (element["width"] - MAP_MARGIN_X_PX) / (x1 - x0),
            (element["height"] - MAP_MARGIN_Y_PX) / (y1 - y0),
        )
        return (
            element["x"] + element["width"] / 2 + (x_m - (x0 + x1) / 2) * px_per_m,
            element["y"] + element["height"] / 2 - (y_m - (y0 + y1) / 2) * px_per_m,
        )

    def click_points(self, bounds_m, *points_m):
        for point_m in points_m:
            self.page.mouse.click(*self.to_screen_px(bounds_m, point_m))

    def drag_point(self, bounds_m, start_m, end_m):
        self.page.mouse.move(*self.to_screen_px(bounds_m, start_m))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen_px(bounds_m, end_m), steps=3)
        self.page.mouse.up()

    def wait_for_drawn_pixel(self, layer_index, point_m, bounds_m):
        """Wait until the pixel at `point_m` on the canvas `layer_index` has a non-zero alpha."""
        self.page.locator(".surface").wait_for()
        self.page.wait_for_function(
            """([layerIndex, x, y]) => {
                const canvas = document.querySelectorAll(".surface canvas")[layerIndex];
                const { left, top } = canvas.getBoundingClientRect();
                return canvas.getContext("2d").getImageData(x - left, y - top, 1, 1).data[3] > 0;
            }""",
            arg=[layer_index, *self.to_screen_px(bounds_m, point_m)],
            polling=100,
        )
