"""A small site and readings for it, generated independently of the product's radio code."""

import csv

import numpy as np

from probetrack.common.records import allocate_readings
from probetrack.site.plan import Floor, Site, Sniffer

START_TIME_S = 1_700_000_000.0
SNIFFER_POSITIONS_M = [(1, 1), (10, 1), (19, 1), (1, 14), (10, 14), (19, 14)]
ROOM = Site(
    name="Room",
    timezone="Europe/Paris",
    floors=[Floor(id="0", elevation_m=0, outline=[[(0, 0), (20, 0), (20, 15), (0, 15)]])],
    sniffers=[
        Sniffer(id=f"s{i}", floor="0", x=x, y=y, height_m=2.5)
        for i, (x, y) in enumerate(SNIFFER_POSITIONS_M)
    ],
)


def compute_room_rssi_dbm(x, y):
    """Return the RSSI at each of ROOM's sniffers from (x, y), under the default path-loss law."""
    distances_m = [
        np.hypot(np.hypot(x - sniffer_x, y - sniffer_y), 1.3)
        for sniffer_x, sniffer_y in SNIFFER_POSITIONS_M
    ]
    return np.array([-40 - 25 * np.log10(distance_m) for distance_m in distances_m])


def make_room_burst(time, device, x, y):
    """Return one noise-free reading for each sniffer."""
    readings = allocate_readings(len(SNIFFER_POSITIONS_M))
    readings["time"], readings["device"] = time, device
    readings["sniffer"], readings["rssi"] = (
        range(len(SNIFFER_POSITIONS_M)),
        compute_room_rssi_dbm(x, y),
    )
    return readings


def make_room_walks(seed, device_count=5, duration_s=60, start=START_TIME_S):
    """Return noisy readings of elliptical walks in time order, with uneven gaps and 20% loss."""
    rng = np.random.default_rng(seed)
    bursts = []
    for device in range(1, device_count + 1):
        phase, elapsed_s = rng.uniform(0, 6), rng.uniform(0, 2)
        while elapsed_s < duration_s:
            angle = phase + elapsed_s / 15
            bursts.append(
                make_room_burst(
                    start + elapsed_s, device, 10 + 6 * np.cos(angle), 7 + 4 * np.sin(angle)
                )
            )
            elapsed_s += rng.choice([0.1, 0.4, 0.7, 1.3, 12.0], p=[0.1, 0.4, 0.3, 0.17, 0.03])
    readings = np.concatenate(bursts)
    readings["time"] = (readings["time"] + rng.uniform(0, 0.02, len(readings))).round(3)
    readings["rssi"] = (readings["rssi"] + rng.normal(0, 3, len(readings))).round()
    readings = readings[rng.random(len(readings)) > 0.2]
    return readings[np.argsort(readings["time"], kind="stable")]


def write_readings(path, readings, name="phone{}".format):
    with path.open("w", newline="") as file:
        rows = [
            (
                f"{reading['time']:.3f}",
                f"s{reading['sniffer']}",
                name(reading["device"]),
                reading["rssi"],
            )
            for reading in readings
        ]
        csv.writer(file).writerows([("time", "sniffer", "device", "rssi"), *rows])
    return path
