"""The dashboard's load time and frame rate, with up to 10,000 live devices."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from probetrack.common.records import METHODS, POSITION
from probetrack.common.tabular import build_position_table
from probetrack.simulate.venue import build_venue
from probetrack.stream.feed import FeedMessage, publish_message
from tests.support.browser import DESKTOP_OPTIONS, launch_chromium
from tests.support.servers import start_server

UPDATES_PER_S, POSITIONS_PER_S = 20, 4_000
PAGE_LOAD_COUNT, MEASUREMENT_MS = 5, 5_000
SITE = build_venue(2_000)

# Records the first paint of the plan (canvas 0) and of the device markers (canvas 2), and the time
# of each frame that draws the markers.
TIMING_SCRIPT = """
window.timings = { frames: [] };
const prototype = CanvasRenderingContext2D.prototype;
const getLayerIndex = (canvas) => [...(canvas.parentNode?.children ?? [])].indexOf(canvas);
const { reset } = prototype;
prototype.reset = function () {
  reset.call(this);
  const layer = getLayerIndex(this.canvas);
  if (layer === 0) setTimeout(() => (timings.map ??= performance.now()));
  if (layer !== 2) return;
  timings.frames.push(performance.now());
  if (!document.querySelector(".list button")) return;
  setTimeout(() => (timings.markers ??= performance.now()));
};
"""


def publish_positions(server, site_id, device_count, stop_requested):
    rng, positions = np.random.default_rng(1), np.zeros(device_count, POSITION)
    x0, y0, x1, y1 = SITE.bounds_m
    positions["device"] = positions["visit"] = np.arange(1, device_count + 1)
    positions["x"], positions["y"] = (
        rng.uniform(x0, x1, device_count),
        rng.uniform(y0, y1, device_count),
    )
    positions["time"], positions["accuracy"] = time.time() - rng.uniform(0, 60, device_count), 3
    positions["method"] = METHODS.index("ukf")
    moved_indexes = np.arange(device_count)
    while not stop_requested.wait(1 / UPDATES_PER_S):
        table = build_position_table(positions[moved_indexes], SITE.floor_ids, {})
        publish_message(server.backend.redis, site_id, 1, FeedMessage(False, table, []))
        moved_indexes = rng.choice(
            device_count, min(POSITIONS_PER_S, device_count) // UPDATES_PER_S, replace=False
        )
        positions["time"][moved_indexes] = time.time()
        for axis in "xy":
            positions[axis][moved_indexes] += rng.normal(0, 0.7, len(moved_indexes))


def load_dashboard(browser, server, site_id):
    page = browser.new_context(**DESKTOP_OPTIONS).new_page()
    page.add_init_script(f"localStorage.site = '{site_id}';{TIMING_SCRIPT}")
    page.goto(f"{server.url}/#token={server.token}", wait_until="commit")
    page.wait_for_function("() => window.timings?.markers", polling=200)
    return page


def measure_frame_rate(page):
    """Return a table cell with the mean frame rate and the 99th percentile frame interval."""
    page.evaluate("timings.frames = []")
    page.wait_for_timeout(MEASUREMENT_MS)
    frame_intervals_ms = np.diff(page.evaluate("timings.frames"))
    return (
        f"{1000 / frame_intervals_ms.mean():.0f} ({np.percentile(frame_intervals_ms, 99):.0f} ms)"
    )


def measure_dashboard(browser, server, device_count):
    site_id, stop_requested = f"crowd-{device_count}", threading.Event()
    load_times_ms = []
    server.add_site(site_id, SITE)
    publisher = threading.Thread(
        target=publish_positions, args=(server, site_id, device_count, stop_requested)
    )
    publisher.start()
    try:
        for _ in range(PAGE_LOAD_COUNT):
            page = load_dashboard(browser, server, site_id)
            load_times_ms.append(page.evaluate("[timings.map, timings.markers]"))
            page.context.close()
        page = load_dashboard(browser, server, site_id)
        frame_rates = [measure_frame_rate(page)]
        page.get_by_role("button", name="Heat").click()
        frame_rates.append(measure_frame_rate(page))
        page.context.close()
    finally:
        stop_requested.set()
        publisher.join()
    map_ms, markers_ms = np.median(load_times_ms, axis=0)
    return f"{device_count:,}", f"{map_ms:.0f} ms", f"{markers_ms:.0f} ms", *frame_rates


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(Path(directory), with_worker=False) as server,
        launch_chromium() as browser,
    ):
        table_rows = [
            measure_dashboard(browser, server, device_count) for device_count in (500, 10_000)
        ]
    report.publish_section(
        "dashboard",
        "Dashboard",
        "Headless Chromium without a GPU at 1280 x 800, on the machine that runs the server."
        " Synthetic devices, all on the displayed floor, are published to the live feed at up to"
        f" {POSITIONS_PER_S:,} positions per second. Load times are measured from opening the"
        f" sign-in link with an empty cache (median of {PAGE_LOAD_COUNT}). The frame rate counts"
        " frames that draw the device markers; the 99th percentile of the frame interval is in"
        " brackets.",
        report.format_table(
            ["Devices", "Time to map", "Time to markers", "Frames per second", "With heat map"],
            table_rows,
        ),
    )


if __name__ == "__main__":
    main()
