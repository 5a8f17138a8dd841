"""Simulated staff, assets, daily equipment and address rotators.

They have their own random streams, so a seed gives the same visitors with and without them.
"""

from datetime import date, datetime, time
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from probetrack.simulate.groups import is_group_start
from probetrack.simulate.mobility import WAYPOINT, MobilityModel, WaypointArray
from probetrack.simulate.radios import (
    PERSON,
    PROBE,
    ProbeArray,
    RadioArray,
    RadioKind,
    create_radios,
    generate_addresses,
    generate_beacon_probes,
    generate_phone_probes,
)
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.truth import extract_people

STAFF_MEAN_STOP_S, ASSET_MEAN_STOP_S = 600.0, 3_600.0
BEACON_INTERVALS_S = (15.0, 90.0)
# Equipment is switched on up to this long before the shift, and off up to this long after it.
EQUIPMENT_MARGIN_S = 1_800.0
# Above every `person` and `radio` id of the visitors.
_FIRST_ID = 2**40


class NonVisitorDay(NamedTuple):
    """One local calendar day."""

    end: float
    paths: WaypointArray  # of all kinds
    staff_paths: WaypointArray
    staff_probes: ProbeArray
    beacons: RadioArray


def create_non_visitor_radios(scenario: Scenario) -> RadioArray:
    """Return the radios, sorted by `kind`. Each has its own `person` id."""
    rng = np.random.default_rng([scenario.seed, 3])
    counts = {
        RadioKind.STAFF: scenario.staff,
        RadioKind.ASSET: scenario.assets,
        RadioKind.EQUIPMENT: scenario.equipment,
        RadioKind.ROTATOR: scenario.rotators,
    }
    kinds = np.repeat(list(counts), list(counts.values()))
    radios = create_radios(np.zeros(len(kinds), PERSON), RadioKind.STAFF, rng)
    radios["kind"] = kinds
    radios["person"] = radios["radio"] = _FIRST_ID + np.arange(len(kinds))
    # A staff phone has joined the network, so it keeps its address. Half are locally administered.
    is_local = (kinds == RadioKind.STAFF) & (rng.random(len(kinds)) < 0.5)
    radios["address"] = generate_addresses(is_local, rng)
    radios["interval_s"] = rng.uniform(*BEACON_INTERVALS_S, len(kinds))
    radios["interval_s"][kinds == RadioKind.ROTATOR] = scenario.rotator_interval_s
    return radios


class NonVisitorSimulator:
    def __init__(self, mobility: MobilityModel, scenario: Scenario, timezone: str) -> None:
        self._mobility, self._scenario, self._timezone = mobility, scenario, ZoneInfo(timezone)
        self._radios = create_non_visitor_radios(scenario)
        self.rng = np.random.default_rng([scenario.seed, 4])
        self._day: NonVisitorDay | None = None

    def get_day(self, timestamp: float) -> NonVisitorDay:
        """Return the day that contains `timestamp`, which must not decrease between calls."""
        if self._day is None or timestamp >= self._day.end:
            self._day = self._generate_day(datetime.fromtimestamp(timestamp, self._timezone).date())
        return self._day

    def emit_probes(self, day: NonVisitorDay, start: float, end: float) -> ProbeArray:
        """Return the probes of `day` in [start, end), unsorted and with no positions."""
        times = day.staff_probes["time"]
        staff_probes = day.staff_probes.compress((start <= times) & (times < end))
        beacon_probes = generate_beacon_probes(day.beacons, start, end, self.rng)
        # Jitter may move a probe past `end`, where it would break the order of the stretches.
        beacon_probes["time"] = beacon_probes["time"].clip(start, round(end - 1e-6, 6))
        is_rotator = beacon_probes["kind"] == RadioKind.ROTATOR
        beacon_probes["device"][is_rotator] = generate_addresses(is_rotator[is_rotator], self.rng)
        beacon_probes["sequence"][is_rotator] = self.rng.integers(4096, size=is_rotator.sum())
        beacon_probes["randomized"] |= is_rotator
        return np.concatenate([staff_probes, beacon_probes], dtype=PROBE)

    def _generate_day(self, local_date: date) -> NonVisitorDay:
        scenario, radios = self._scenario, self._radios.copy()
        rng = np.random.default_rng([scenario.seed, 5, local_date.toordinal()])
        start, end = (
            datetime.combine(day, time(), self._timezone).timestamp()
            for day in (local_date, date.fromordinal(local_date.toordinal() + 1))
        )
        shift_start, shift_end = (start + 3_600 * hour for hour in scenario.shift_hours)
        staff_paths = self._generate_moving_paths(
            scenario.staff, shift_start, shift_end, STAFF_MEAN_STOP_S, rng
        )
        asset_paths = self._generate_moving_paths(
            scenario.assets, start, end, ASSET_MEAN_STOP_S, rng
        )
        # The same seed every day, so that stationary devices keep their positions.
        stationary_paths = self._mobility.generate_fixture_paths(
            scenario.equipment + scenario.rotators, start, np.random.default_rng([scenario.seed, 6])
        )
        is_first = is_group_start(stationary_paths["person"])
        margins_s = rng.uniform(0, EQUIPMENT_MARGIN_S, len(is_first))
        stationary_paths["time"] = np.where(
            stationary_paths["person"] < scenario.equipment,
            np.where(is_first, shift_start - margins_s, shift_end + margins_s),
            np.where(is_first, start, end),
        )
        staff_paths["person"] += _FIRST_ID
        asset_paths["person"] += _FIRST_ID + scenario.staff
        stationary_paths["person"] += _FIRST_ID + scenario.staff + scenario.assets
        paths = np.concatenate([staff_paths, asset_paths, stationary_paths], dtype=WAYPOINT)
        owners = extract_people(paths)
        radios["arrive"], radios["leave"] = owners["arrive"], owners["leave"]
        staff_probes = generate_phone_probes(radios[: scenario.staff], rng)
        return NonVisitorDay(end, paths, staff_paths, staff_probes, radios[scenario.staff :])

    def _generate_moving_paths(
        self, count: int, start: float, end: float, mean_stop_s: float, rng: np.random.Generator
    ) -> WaypointArray:
        if not count:
            return np.zeros(0, WAYPOINT)
        return self._mobility.generate_visitor_paths(
            np.full(count, start), np.full(count, end - start), mean_stop_s, rng
        )
