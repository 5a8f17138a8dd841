"""Compile the default tracker's kernels at start-up, so that the first burst is not delayed."""

import numpy as np

from probetrack.common.records import allocate_readings
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Floor, Site, Sniffer
from probetrack.track.pipeline import Pipeline


def compile_default_tracker() -> None:
    floor = Floor(id="0", elevation_m=0, outline=[[(0, 0), (5, 0), (5, 5), (0, 5)]])
    site = Site(name="room", timezone="UTC", floors=[floor], sniffers=[Sniffer(id="0", x=1, y=1)])
    readings = allocate_readings(1)
    readings["time"], readings["rssi"] = 1, -50
    Pipeline(build_tracking_context(site)).process_readings(readings, np.inf)
