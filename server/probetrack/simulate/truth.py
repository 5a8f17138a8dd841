"""A simulation's ground truth, together with its readings."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probetrack.common.records import BurstArray, Floats, Ints, PositionArray, ReadingArray
from probetrack.simulate.groups import is_group_end, is_group_start
from probetrack.simulate.mobility import OUTSIDE_NODE, WaypointArray, interpolate_waypoints
from probetrack.simulate.radios import PERSON, PROBE, PersonArray, ProbeArray
from probetrack.track.bursts import MAX_BURST_S, BurstAssembler

COUNT_INTERVAL_S = 10.0
HEAD_COUNT_WINDOW_S = 300.0

STAY = np.dtype(
    [("person", "<i8"), ("enter", "<f8"), ("leave", "<f8"), ("zone", "<i4")], align=True
)


type StayArray = NDArray[Any]


class Stretch(NamedTuple):
    """The readings and ground truth of one interval of simulated time."""

    start: float
    end: float  # no later stretch has a reading before this
    readings: ReadingArray  # sorted by time
    probes: ProbeArray  # sorted by time; only those that at least one sniffer received
    people: PersonArray  # arriving visitors and passers-by; at first also those already present
    stays: StayArray  # all zone stays of `people`, sorted by person and time
    count_times: Floats  # (T,), every COUNT_INTERVAL_S
    floor_counts: Ints  # (T, F): the visitors and staff inside, with a phone or not
    zone_counts: Ints  # (T, Z)
    staff_floor_counts: Ints  # (T, F): the staff among `floor_counts`
    staff_zone_counts: Ints  # (T, Z)

    def truth_of(self, rows: ReadingArray | BurstArray | PositionArray) -> ProbeArray:
        """Return the probe that caused each of `rows`, matched by `device` and `time`."""
        devices, device_indexes = np.unique(self.probes["device"], return_inverse=True)
        # Complex numbers sort by their real part, then by their imaginary part.
        keys = device_indexes + 1j * self.probes["time"]
        order = np.argsort(keys)
        query_keys = np.searchsorted(devices, rows["device"]) + 1j * (rows["time"] - 5e-7)
        matches = order.take(np.searchsorted(keys[order], query_keys), mode="clip")
        probes: ProbeArray = self.probes.take(matches)
        if len(unmatched := np.flatnonzero(probes["device"] != rows["device"])):
            raise LookupError(f"rows[{unmatched[0]}] matches no probe of this stretch")
        return probes


def concatenate_stretches(stretches: Iterable[Stretch]) -> Stretch:
    starts, ends, *columns = zip(*stretches, strict=True)
    return Stretch(starts[0], ends[-1], *map(np.concatenate, columns))


def attach_burst_truth(
    stretches: Iterable[Stretch], sniffer_count: int
) -> Iterator[tuple[Stretch, ProbeArray]]:
    """Yield each stretch with the last PROBE of every burst that closes in it, or at the end."""
    assembler, previous_probes = BurstAssembler(sniffer_count), np.zeros(0, PROBE)
    for stretch, next_stretch in pairwise(chain(stretches, [None])):
        assert stretch is not None
        bursts = assembler.assemble_bursts(
            stretch.readings, np.inf if next_stretch is None else stretch.end
        )
        probes = np.concatenate([previous_probes, stretch.probes])
        yield stretch, stretch._replace(probes=probes).truth_of(bursts.rows)
        previous_probes = probes[probes["time"] >= stretch.end - MAX_BURST_S]


class HeadCountAccumulator:
    """Accumulates the mean occupancy of each five-minute window, for head count files."""

    def __init__(self) -> None:
        self._parts: list[tuple[Floats, Ints, Ints]] = []

    def add_stretch(self, stretch: Stretch) -> None:
        self._parts.append((stretch.count_times, stretch.floor_counts, stretch.zone_counts))

    def compute_window_means(self) -> tuple[Floats, Floats, Floats]:
        """Return each whole window's start (W,), and its means by floor (W, F) and zone (W, Z)."""
        times, floors, zones = map(np.concatenate, zip(*self._parts, strict=True))
        samples_per_window = round(HEAD_COUNT_WINDOW_S / COUNT_INTERVAL_S)
        starts = np.flatnonzero(times % HEAD_COUNT_WINDOW_S == 0)
        starts = starts[starts + samples_per_window <= len(times)]
        windows = starts[:, np.newaxis] + np.arange(samples_per_window)
        return times[starts], floors[windows].mean(axis=1), zones[windows].mean(axis=1)


def extract_people(paths: WaypointArray) -> PersonArray:
    """Return one row for each person in `paths`, with `phones` = 0."""
    first, last = paths[is_group_start(paths["person"])], paths[is_group_end(paths["person"])]
    people = np.zeros(len(first), PERSON)
    people["person"], people["outside"] = first["person"], first["node"] == OUTSIDE_NODE
    people["arrive"], people["leave"] = first["time"], last["time"]
    return people


def extract_stays(paths: WaypointArray, zone_node_matrix: sparse.csr_array) -> StayArray:
    """Return the zone stays in `paths`. `zone_node_matrix` is (Z, graph nodes)."""
    paths = paths.compress(paths["node"] != OUTSIDE_NODE)
    person, times = paths["person"], paths["time"]
    # A zone boundary is crossed halfway between two waypoints.
    since = np.where(is_group_start(person), times, (times + np.roll(times, 1)) / 2)
    until = np.where(is_group_end(person), times, np.roll(since, -1))
    zone, waypoint_indexes = zone_node_matrix[:, paths["node"]].sorted_indices().nonzero()
    starts_stay = (
        is_group_start(zone)
        | is_group_start(person[waypoint_indexes])
        | (np.diff(waypoint_indexes, prepend=0) != 1)
    )
    stays = np.zeros(starts_stay.sum(), STAY)
    stays["person"], stays["zone"] = person[waypoint_indexes[starts_stay]], zone[starts_stay]
    stays["enter"] = since[waypoint_indexes[starts_stay]]
    stays["leave"] = until[waypoint_indexes[np.roll(starts_stay, -1)]]
    return stays.take(np.lexsort((stays["enter"], stays["person"])))


def count_people(
    paths: WaypointArray, times: Floats, floor_count: int, zone_node_matrix: sparse.csr_array
) -> tuple[Ints, Ints]:
    """Return the people on each floor (T, F) and in each zone (T, Z).

    Fixtures are excluded by their infinite `leave` time.
    """
    people = extract_people(paths)
    people = people.compress(~people["outside"] & np.isfinite(people["leave"]))
    time_column = times[:, np.newaxis]
    time_indexes, person_indexes = np.nonzero(
        (people["arrive"] <= time_column) & (time_column < people["leave"])
    )
    waypoints = interpolate_waypoints(paths, people["person"][person_indexes], times[time_indexes])
    by_floor = np.bincount(
        time_indexes * floor_count + waypoints["floor"], minlength=len(times) * floor_count
    )
    by_node = sparse.csr_array(
        (np.ones(len(time_indexes), int), (time_indexes, waypoints["node"])),
        shape=(len(times), zone_node_matrix.shape[1]),
    )
    return by_floor.reshape(-1, floor_count), (by_node @ zone_node_matrix.T).toarray()
