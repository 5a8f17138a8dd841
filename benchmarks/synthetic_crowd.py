"""A synthetic crowd for load benchmarks. Each of twelve sniffers receives each burst once."""

import time

import numpy as np

from probetrack.common.records import ReadingArray, allocate_readings
from probetrack.site.plan import Floor, Site, Sniffer, Zone

WIDTH_M, DEPTH_M = 60, 40
SNIFFER_POSITIONS_M = np.array([(x, y) for x in (4, 21, 39, 56) for y in (4, 20, 36)], float)
SIGNATURE_COUNT = 60
ORBIT_RADIUS_M, SECONDS_PER_RADIAN = 4, 8
SNIFFER_HEIGHT_ABOVE_DEVICE_M = 1.3


def _make_rectangle(x0: float, y0: float, x1: float, y1: float) -> list[tuple[float, float]]:
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]


HALL = Site(
    name="Hall",
    timezone="UTC",
    floors=[Floor(id="0", elevation_m=0, outline=[_make_rectangle(0, 0, WIDTH_M, DEPTH_M)])],
    sniffers=[
        Sniffer(id=f"s{index}", floor="0", x=x, y=y)
        for index, (x, y) in enumerate(SNIFFER_POSITIONS_M)
    ],
    zones=[
        Zone(id=f"z{x}-{y}", floor="0", polygon=_make_rectangle(x, y, x + 15, y + 20))
        for x in range(0, WIDTH_M, 15)
        for y in range(0, DEPTH_M, 20)
    ],
)


def get_previous_noon() -> float:
    """Return noon UTC yesterday: a start time in the past, and far from a key rotation."""
    return time.time() // 86_400 * 86_400 - 12 * 3_600


class Crowd:
    """Devices that each move on a small circle and send one burst every `period_s`.

    RSSI follows the log-distance model, with -40 dBm at 1 m and a path-loss exponent of 2.5.
    With `new_addresses`, every burst has a new randomized address.
    """

    def __init__(
        self, device_count: int, period_s: float, *, new_addresses: bool, seed: int = 1
    ) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._period_s, self._new_addresses = period_s, new_addresses
        self._centres_m = rng.uniform((6, 6), (WIDTH_M - 6, DEPTH_M - 6), (device_count, 2))
        self._gains_db = rng.normal(0, 4, device_count)
        self._phases_rad = rng.uniform(0, 7, device_count)
        self._addresses = rng.integers(-(2**63), 2**63, device_count)
        self._signatures = rng.integers(1, SIGNATURE_COUNT + 1, device_count)

    def generate_readings(self, start: float, end: float) -> ReadingArray:
        """Return the readings of the bursts in [start, end), which the devices send round-robin."""
        rng, device_count = self._rng, len(self._addresses)
        bursts_per_s = device_count / self._period_s
        burst_numbers = np.arange(np.ceil(start * bursts_per_s), np.ceil(end * bursts_per_s))
        times = burst_numbers / bursts_per_s
        device_indexes = (burst_numbers % device_count).astype(np.int64)

        angles_rad = self._phases_rad[device_indexes] + times % 86_400 / SECONDS_PER_RADIAN
        directions = np.column_stack([np.cos(angles_rad), np.sin(angles_rad)])
        positions_m = self._centres_m[device_indexes] + ORBIT_RADIUS_M * directions
        offsets_m = positions_m[:, np.newaxis] - SNIFFER_POSITIONS_M  # (bursts, sniffers, 2)
        squared_ranges_m2 = (offsets_m**2).sum(axis=2) + SNIFFER_HEIGHT_ABOVE_DEVICE_M**2
        shape = squared_ranges_m2.shape
        noisy_gains_db = rng.normal(self._gains_db[device_indexes, np.newaxis], 4, shape)
        random_addresses = rng.integers(-(2**63), 2**63, len(times))
        addresses = random_addresses if self._new_addresses else self._addresses[device_indexes]

        readings = allocate_readings(squared_ranges_m2.size).reshape(shape)
        readings["rssi"] = (-40 - 12.5 * np.log10(squared_ranges_m2) + noisy_gains_db).round()
        readings["device"] = addresses[:, np.newaxis]
        readings["time"] = times[:, np.newaxis]
        readings["signature"] = self._signatures[device_indexes, np.newaxis]
        readings["sequence"] = rng.integers(0, 4096, len(times))[:, np.newaxis]
        readings["sniffer"] = np.arange(len(SNIFFER_POSITIONS_M))
        readings["frequency"] = 2412
        readings["randomized"] = self._new_addresses
        return readings.ravel()
