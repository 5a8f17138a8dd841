"""Pipeline steps built from synthetic bursts, as input to the roll-up aggregator."""

import numpy as np
import polars as pl

from probetrack.common.records import BURST, MEASUREMENT, POSITION, Bursts
from probetrack.site.days import DaySchedule, get_key_day_bounds
from probetrack.site.plan import Floor, Site, Sniffer, Zone
from probetrack.track.pipeline import Step

HOUR_S = 3_600
KEY_CHANGE_TIME = get_key_day_bounds(1_780_000_000, DaySchedule("Europe/Paris"))[1]
NOON = KEY_CHANGE_TIME + 8 * HOUR_S


def build_square(x, size):
    return [(x, 0), (x + size, 0), (x + size, size), (x, size)]


SITE = Site(
    name="Two floors",
    timezone="Europe/Paris",
    floors=[Floor(id=f, elevation_m=4 * int(f), outline=[build_square(0, 60)]) for f in "01"],
    sniffers=[Sniffer(id=f"s{i}", floor=f, x=i, y=1) for i, f in enumerate("0011")],
    zones=[Zone(id=f"z{x}", floor="0", polygon=build_square(x, 20)) for x in (0, 20)],
)
ALL_ONLINE = np.ones(4, np.bool_)


def build_bursts(times, device, x=10.0, y=10.0, **overrides):
    columns = {"time": np.asarray(times, float), "device": device, "x": x, "y": y, "accuracy": 4}
    columns |= {"floor": 0, "outside": False, "randomized": False, "signature": 0} | overrides
    rows = np.zeros(len(times), [(name, float if name != "device" else int) for name in columns])
    for name, values in columns.items():
        rows[name] = values
    return rows


def generate_steps(parts, watermarks, get_online_mask=lambda _: ALL_ONLINE):
    rows, start_index = np.sort(np.concatenate(parts), order="time"), 0
    for watermark in watermarks:
        step_rows = rows[start_index : (end := np.searchsorted(rows["time"], watermark))]
        start_index = end
        positions, bursts = np.zeros(len(step_rows), POSITION), np.zeros(len(step_rows), BURST)
        for name in rows.dtype.names:
            (positions if name in POSITION.names else bursts)[name] = step_rows[name]
        burst_batch = Bursts(bursts, np.zeros(0, MEASUREMENT))
        yield Step(
            positions,
            burst_batch,
            positions[:0],
            np.zeros(0, int),
            watermark,
            get_online_mask(watermark),
        )


def sum_deltas(deltas, name="sums"):
    tables = [getattr(delta, name) for delta in deltas if delta is not None]
    table = pl.concat(table for table in tables if table is not None)
    keys = [
        c for c in table.columns if c in ("time", "bin", "x", "y") or table[c].dtype == pl.String
    ]
    return table.group_by(keys).sum().sort(keys)


def generate_phone_bursts(seed, count, seconds, addresses_per_scan=3):
    """Return the bursts of phones of one model, and their total number of scans."""
    rng = np.random.default_rng(seed)
    scans = count * seconds // 42
    times = rng.uniform(0, seconds, (scans, 1)) + 0.15 * np.arange(addresses_per_scan)
    x, y = rng.uniform(0, 60, (2, scans, 1)) + rng.normal(0, 0.5, (2, *times.shape))
    devices = 1_000 + np.arange(times.size)
    return build_bursts(
        NOON + times.ravel(), devices, x.ravel(), y.ravel(), randomized=True, signature=7
    ), scans
