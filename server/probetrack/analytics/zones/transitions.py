"""Detect when enrolled devices enter and leave the site and its zones.

State is keyed by device and not by visit, so a visit that ends at the daily key change causes no
exit.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.analytics.zones.membership import CrossingArray, ZoneMembershipTracker
from probetrack.analytics.zones.probabilities import get_zone_map
from probetrack.common.records import NO_VISIT, CheckpointArrays, Ints, PositionArray
from probetrack.site.plan import Site

# An outage appears as a jump in the watermark, and is no evidence of a departure. One step
# therefore adds at most this fraction of the visit timeout to the uptime clock.
_MAX_STEP_FRACTION = 0.25
_DEVICE_STATE = np.dtype([("device", "<i8"), ("visit", "<i8"), ("time", "<f8"), ("expires", "<f8")])


class ZoneTransition(NamedTuple):
    time: float
    device: int
    visit: int
    zone: str | None  # None means the site
    entered: bool


class ZoneTransitionDetector:
    def __init__(self, site: Site, devices: Collection[int]) -> None:
        self._site, self._devices = site, np.array(sorted(devices), np.int64)
        self._zones = get_zone_map(site)
        self._membership = ZoneMembershipTracker(self._zones)
        # One row per device. `expires` is on the uptime clock, `_uptime_s`.
        self._states = np.zeros(len(devices), _DEVICE_STATE)
        self._states["device"] = self._devices
        self._watermark = self._uptime_s = 0.0

    def detect_transitions(
        self, positions: PositionArray, watermark: float, *, is_online: bool
    ) -> list[ZoneTransition]:
        """Process one step's `positions`, of any devices. At least one device must be enrolled."""
        timeout_s, states = self._site.tracking.visit_timeout_s, self._states
        if is_online:
            elapsed_s = max(watermark - self._watermark, 0)
            self._uptime_s += min(elapsed_s, _MAX_STEP_FRACTION * timeout_s)
        self._watermark = max(watermark, self._watermark)
        device_indexes = np.searchsorted(self._devices, positions["device"]) % len(self._devices)
        is_enrolled = (self._devices[device_indexes] == positions["device"]) & (
            positions["visit"] != NO_VISIT
        )
        transitions = (
            self._process_positions(positions.compress(is_enrolled)) if is_enrolled.any() else []
        )
        states["expires"][device_indexes[is_enrolled]] = self._uptime_s + timeout_s
        expired = np.flatnonzero(
            (states["visit"] != NO_VISIT) & (states["expires"] <= self._uptime_s)
        )
        if len(expired):
            transitions += self._convert_crossings(
                self._membership.end_visits(self._devices[expired])
            )
            transitions += [
                ZoneTransition(time, device, visit, None, False)
                for device, visit, time, _ in states[expired].tolist()
            ]
            self.erase_devices(self._devices[expired])
        return transitions

    def _process_positions(self, positions: PositionArray) -> list[ZoneTransition]:
        states, device_indexes = self._states, np.searchsorted(self._devices, positions["device"])
        unique_indexes, first_rows = np.unique(device_indexes, return_index=True)
        arrivals = positions.take(np.sort(first_rows[states["visit"][unique_indexes] == NO_VISIT]))
        transitions = [
            ZoneTransition(time, device, visit, None, True)
            for time, device, visit in arrivals[["time", "device", "visit"]].tolist()
        ]
        states["visit"][device_indexes] = positions["visit"]
        states["time"][device_indexes] = positions["time"]
        # Positions in a private zone keep the device on the site, and do not change its zones.
        positions = positions.compress(~self._zones.is_possibly_private(positions))
        positions["visit"] = positions["device"]
        return transitions + self._convert_crossings(self._membership.process_positions(positions))

    def _convert_crossings(self, crossings: CrossingArray) -> list[ZoneTransition]:
        visits = self._states["visit"][np.searchsorted(self._devices, crossings["visit"])].tolist()
        return [
            ZoneTransition(time, device, visit, self._zones.ids[zone], entered)
            for (time, _, device, zone, entered), visit in zip(
                crossings.tolist(), visits, strict=True
            )
            if not self._site.zones[zone].private
        ]

    def get_current_zones(self, devices: Collection[int]) -> dict[int, list[str] | None]:
        """Return the zone ids of each of `devices`, or None if it is not on the site."""
        requested, states = np.array(list(devices), np.int64), self._states
        is_present = states["visit"][np.searchsorted(self._devices, requested)] != NO_VISIT
        zones: dict[int, list[str]] = {device: [] for device in requested[is_present].tolist()}
        stays = self._membership.list_open_stays()
        for stay in self._convert_crossings(stays.compress(np.isin(stays["visit"], requested))):
            zones[stay.device].append(str(stay.zone))
        return {device: zones.get(device) for device in devices}

    def erase_devices(self, devices: Ints) -> None:
        """Reset the state of `devices` without reporting an exit."""
        self._membership.end_visits(devices)
        is_erased = np.isin(self._devices, devices)
        self._states["visit"][is_erased], self._states["time"][is_erased] = NO_VISIT, 0

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return self._membership.create_checkpoint() | {
            "seen": self._states.compress(self._states["visit"] != NO_VISIT),
            "clocks": np.array([self._watermark, self._uptime_s]),
        }

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        """Restore a checkpoint, and describe what is dropped: devices no longer enrolled."""
        self._watermark, self._uptime_s = saved["clocks"].tolist()
        is_enrolled = np.isin(saved["seen"]["device"], self._devices)
        rows = saved["seen"].compress(is_enrolled)
        self._states[np.searchsorted(self._devices, rows["device"])] = rows
        self._membership.restore_checkpoint(saved)
        self.erase_devices(saved["seen"]["device"][~is_enrolled])
        if count := np.count_nonzero(~is_enrolled):
            return [f"the zones of {count} devices, because they are no longer enrolled"]
        return []
