"""Simulate a crowd in a site, from arrivals to readings, one stretch of time per iteration."""

import math
from collections.abc import Iterator

import numpy as np

from probetrack.common.records import READING, Floats
from probetrack.radio.survey import Survey
from probetrack.simulate.mobility import (
    OUTSIDE_NODE,
    WAYPOINT,
    MobilityModel,
    WaypointArray,
    interpolate_waypoints,
)
from probetrack.simulate.navigation import NavigationGraph, build_floor_outline
from probetrack.simulate.non_visitors import NonVisitorSimulator, create_non_visitor_radios
from probetrack.simulate.propagation import PropagationSimulator
from probetrack.simulate.radios import (
    PROBE,
    RADIO,
    PersonArray,
    ProbeArray,
    RadioArray,
    RadioKind,
    create_phones,
    create_radios,
    generate_beacon_probes,
    generate_phone_probes,
)
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.surveyor import plan_survey_path
from probetrack.simulate.truth import (
    COUNT_INTERVAL_S,
    Stretch,
    concatenate_stretches,
    count_people,
    extract_people,
    extract_stays,
)
from probetrack.site.plan import Site

LOG_DWELL_STD = 0.6
MAX_DWELL_MEDIANS = 6.0
FIXTURE_INTERVALS_S = (15.0, 90.0)
SURVEY_INTERVAL_S = 1.0
# The default spacing of survey points, which is increased to keep their number within the limit.
SURVEY_SPACING_M, MAX_SURVEY_POINTS = 4.0, 500
# A stretch holds about this many pairs of a probe and a sniffer, which bounds its memory.
_STRETCH_PAIRS = 2_000_000
_PROBES_PER_PERSON_S = 0.15
_DEPARTURE_MARGIN_S = 300.0


class Simulation:
    """Deterministic: the same site and scenario always give the same rows."""

    def __init__(self, site: Site, scenario: Scenario) -> None:
        self.site, self.scenario = site, scenario
        seed = scenario.seed if scenario.building_seed is None else scenario.building_seed
        rng = np.random.default_rng([seed, 0])
        self.propagation, self.graph = PropagationSimulator(site, rng), NavigationGraph(site, rng)
        self.mobility = MobilityModel(site, self.graph, rng)
        fixture_count = (
            2 + int(scenario.people / 25) if scenario.fixtures is None else scenario.fixtures
        )
        self._fixture_paths = self.mobility.generate_fixture_paths(fixture_count, 0.0, rng)
        self._fixtures = create_radios(extract_people(self._fixture_paths), RadioKind.FIXTURE, rng)
        self._fixtures["radio"] = np.arange(fixture_count)
        self._fixtures["interval_s"] = rng.uniform(*FIXTURE_INTERVALS_S, fixture_count)
        # To enrol the staff phones or assets, use these rows' `address` and `kind`.
        self.non_visitor_radios = create_non_visitor_radios(scenario)

    def run(self) -> Stretch:
        """Return the whole simulation at once."""
        return concatenate_stretches(self.stretches())

    def stretches(
        self, scenario: Scenario | None = None, duration_s: float | None = None
    ) -> Iterator[Stretch]:
        """Yield consecutive stretches of `duration_s`, optionally of another `scenario`."""
        scenario = scenario or self.scenario
        rng = np.random.default_rng([scenario.seed, 1])
        population = _Population(self._fixture_paths, self._fixtures)
        non_visitors = NonVisitorSimulator(self.mobility, scenario, self.site.timezone)
        start, final_time = scenario.start, scenario.start + scenario.duration_s
        arrivals_start = start - MAX_DWELL_MEDIANS * scenario.median_dwell_s
        while start < final_time:
            end = min(start + (duration_s or self.compute_stretch_duration_s(scenario)), final_time)
            paths = self._generate_paths(scenario, arrivals_start, end, rng)
            paths, people = population.add_people(paths, start, scenario, rng)
            probes = population.emit_probes(start, end, rng)
            readings, probe_indexes = self.propagation.simulate_readings(probes, rng)
            ticks = np.arange(
                *(math.ceil(timestamp / COUNT_INTERVAL_S) for timestamp in (start, end))
            )
            times, zone_node_matrix = ticks * COUNT_INTERVAL_S, self.mobility.zone_node_matrix
            floor_counts, zone_counts = count_people(
                population.paths, times, len(self.site.floors), zone_node_matrix
            )
            stretch = Stretch(
                start,
                end,
                readings,
                probes.compress(np.bincount(probe_indexes, minlength=len(probes))),
                people,
                extract_stays(paths, zone_node_matrix),
                times,
                floor_counts,
                zone_counts,
                np.zeros_like(floor_counts),
                np.zeros_like(zone_counts),
            )
            has_non_visitors = scenario.non_visitor_count > 0
            yield self._add_non_visitors(stretch, non_visitors) if has_non_visitors else stretch
            population.remove_departed(end)
            arrivals_start = start = end

    def _add_non_visitors(self, stretch: Stretch, non_visitors: NonVisitorSimulator) -> Stretch:
        readings, probes, start = [stretch.readings], [stretch.probes], stretch.start
        staff_floor_counts, staff_zone_counts = (
            stretch.staff_floor_counts,
            stretch.staff_zone_counts,
        )
        while start < stretch.end:
            day = non_visitors.get_day(start)
            day_probes = non_visitors.emit_probes(day, start, min(day.end, stretch.end))
            _set_probe_positions(day_probes, day.paths)
            day_readings, indexes = self.propagation.simulate_readings(day_probes, non_visitors.rng)
            readings.append(day_readings)
            probes.append(day_probes[np.unique(indexes)])
            floor_counts, zone_counts = count_people(
                day.staff_paths,
                stretch.count_times,
                len(self.site.floors),
                self.mobility.zone_node_matrix,
            )
            staff_floor_counts += floor_counts
            staff_zone_counts += zone_counts
            start = day.end
        all_readings = np.concatenate(readings, dtype=READING)
        all_probes = np.concatenate(probes, dtype=PROBE)
        return stretch._replace(
            readings=all_readings[np.argsort(all_readings["time"], kind="stable")],
            probes=all_probes[np.argsort(all_probes["time"], kind="stable")],
            floor_counts=stretch.floor_counts + staff_floor_counts,
            zone_counts=stretch.zone_counts + staff_zone_counts,
        )

    def simulate_survey(
        self, spacing_m: float | None = None, pause_s: float = 10.0, walked: bool = True
    ) -> Survey:
        """Return the readings of a phone with zero gain at reference points `spacing_m` apart.

        It pauses for `pause_s` at each. Probes sent between points are included only if `walked`.
        """
        rng = np.random.default_rng([self.scenario.seed, 2])
        area_m2 = sum(build_floor_outline(floor).area for floor in self.site.floors)
        spacing_m = spacing_m or max(SURVEY_SPACING_M, math.sqrt(area_m2 / MAX_SURVEY_POINTS))
        path = plan_survey_path(self.graph, spacing_m, pause_s)
        path["time"] += self.scenario.start - path["time"][-1] - 86_400
        phone = create_radios(extract_people(path), RadioKind.TAG, rng)
        phone["gain_db"], phone["interval_s"] = 0, SURVEY_INTERVAL_S
        probes = generate_beacon_probes(phone, path["time"][0], path["time"][-1], rng)
        waypoints = _set_probe_positions(probes, path)
        reference_points_m = self.graph.points_m[waypoints["node"]]
        east_m = waypoints["x"] - reference_points_m[:, 0]
        north_m = waypoints["y"] - reference_points_m[:, 1]
        is_stationary = np.hypot(east_m, north_m) < 1e-6
        # The surveyor rotates at each point, so that body loss affects all sniffers equally.
        probes["facing"][is_stationary] = rng.uniform(-np.pi, np.pi, is_stationary.sum())
        is_included = is_stationary | walked
        readings, probe_indexes = self.propagation.simulate_readings(probes[is_included], rng)
        waypoints = waypoints[is_included][probe_indexes]
        return Survey(
            readings, waypoints["x"].round(2), waypoints["y"].round(2), waypoints["floor"]
        )

    def compute_stretch_duration_s(self, scenario: Scenario) -> float:
        probes_per_person_s = _PROBES_PER_PERSON_S + scenario.tags / scenario.tag_interval_s
        pairs_per_s = (scenario.people + 1) * probes_per_person_s * len(self.site.sniffers)
        return 10.0 * min(max(round(_STRETCH_PAIRS / pairs_per_s / 10), 1), 360)

    def _generate_paths(
        self, scenario: Scenario, start: float, end: float, rng: np.random.Generator
    ) -> WaypointArray:
        """Return the paths of arrivals in [start, end): a Poisson process, sampled by thinning."""
        rate = scenario.people / (scenario.median_dwell_s * math.exp(LOG_DWELL_STD**2 / 2))

        def sample_arrivals(peak_rate: float) -> Floats:
            times = np.sort(rng.uniform(start, end, rng.poisson(peak_rate * (end - start))))
            relative_rates = [
                scenario.get_relative_arrival_rate(time, self.site.timezone)
                for time in times.tolist()
            ]
            return times[rng.random(len(times)) < relative_rates]

        visitor_arrivals = sample_arrivals(rate)
        passer_by_arrivals = sample_arrivals(rate * scenario.passers_by)
        dwell_factors = rng.lognormal(0, LOG_DWELL_STD, len(visitor_arrivals)).clip(
            max=MAX_DWELL_MEDIANS
        )
        dwell_s = scenario.median_dwell_s * dwell_factors
        # People who left well before the simulation starts need no path.
        recent = visitor_arrivals + dwell_s > scenario.start - _DEPARTURE_MARGIN_S
        visitor_arrivals, dwell_s = visitor_arrivals[recent], dwell_s[recent]
        passer_by_arrivals = passer_by_arrivals[
            passer_by_arrivals > scenario.start - _DEPARTURE_MARGIN_S
        ]
        paths = [np.zeros(0, WAYPOINT)]
        if len(visitor_arrivals):
            paths.append(
                self.mobility.generate_visitor_paths(
                    visitor_arrivals, dwell_s, scenario.mean_stop_s, rng
                )
            )
        if len(passer_by_arrivals):
            paths.append(self.mobility.generate_passer_by_paths(passer_by_arrivals, rng))
            paths[-1]["person"] += len(visitor_arrivals)
        return np.concatenate(paths, dtype=WAYPOINT)


class _Population:
    """The paths, beacons and unsent probes of the people who have not left."""

    def __init__(self, fixture_paths: WaypointArray, fixtures: RadioArray) -> None:
        self.paths, self._beacons, self._unsent = fixture_paths, fixtures, np.zeros(0, PROBE)
        self._next_person_id = self._next_radio_id = len(fixtures)

    def add_people(
        self, paths: WaypointArray, start: float, scenario: Scenario, rng: np.random.Generator
    ) -> tuple[WaypointArray, PersonArray]:
        """Assign ids and radios to those who remain at `start`; return paths and people."""
        paths["person"] += self._next_person_id
        self._next_person_id = paths["person"].max(initial=self._next_person_id - 1) + 1
        paths = _filter_remaining_paths(paths, start)
        people = extract_people(paths)
        phones = create_phones(people if scenario.phones else people[:0], rng)
        people["phones"] = np.bincount(
            np.searchsorted(people["person"], phones["person"]), minlength=len(people)
        )
        tagged = ~people["outside"] & (rng.random(len(people)) < scenario.tags)
        tags = create_radios(people[tagged], RadioKind.TAG, rng)
        tags["interval_s"] = scenario.tag_interval_s
        for radios in (phones, tags):
            radios["radio"] = self._next_radio_id + np.arange(len(radios))
            self._next_radio_id += len(radios)
        probes = generate_phone_probes(phones, rng)
        self._unsent = np.concatenate([self._unsent, probes.compress(probes["time"] >= start)])
        self._beacons = np.concatenate([self._beacons, tags], dtype=RADIO)
        self.paths = np.concatenate([self.paths, paths])
        return paths, people

    def emit_probes(self, start: float, end: float, rng: np.random.Generator) -> ProbeArray:
        probes = np.concatenate(
            [self._unsent, generate_beacon_probes(self._beacons, start, end, rng)]
        )
        due = probes["time"] < end
        probes, self._unsent = probes.compress(due), probes.compress(~due)
        probes = probes.take(np.argsort(probes["time"], kind="stable"))
        _set_probe_positions(probes, self.paths)
        return probes

    def remove_departed(self, timestamp: float) -> None:
        self.paths = _filter_remaining_paths(self.paths, timestamp)
        self._beacons = self._beacons.compress(self._beacons["leave"] >= timestamp)


def _filter_remaining_paths(paths: WaypointArray, timestamp: float) -> WaypointArray:
    people = extract_people(paths)
    return paths.compress(np.isin(paths["person"], people["person"][people["leave"] >= timestamp]))


def _set_probe_positions(probes: ProbeArray, paths: WaypointArray) -> WaypointArray:
    """Add the owner's position to each probe's offset, and return the owners' waypoints."""
    waypoints = interpolate_waypoints(paths, probes["person"], probes["time"])
    probes["x"] += waypoints["x"]
    probes["y"] += waypoints["y"]
    probes["floor"], probes["facing"] = waypoints["floor"], waypoints["facing"]
    probes["outside"] = waypoints["node"] == OUTSIDE_NODE
    return waypoints
