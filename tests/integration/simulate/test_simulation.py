import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import shapely

from probetrack.common.errors import InputError
from probetrack.simulate.frames import generate_frames
from probetrack.simulate.navigation import build_floor_outline
from probetrack.simulate.radios import RadioKind
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.truth import concatenate_stretches
from probetrack.simulate.venue import build_empty_room, build_venue
from probetrack.site.plan import Sniffer
from probetrack_sniffer.capture.frames import parse_probe
from probetrack_sniffer.protocol.pseudonyms import is_randomized

SITE = build_venue(200)
SCENARIO = Scenario(people=200, seed=11, duration_s=600, tags=0.05)


@pytest.fixture(scope="module")
def simulation():
    return Simulation(SITE, SCENARIO)


@pytest.fixture(scope="module")
def run(simulation):
    return simulation.run()


def test_the_seed_determines_every_reading():
    scenario = Scenario(people=5, duration_s=300)

    first, repeated, other = (
        Simulation(build_empty_room(), replace(scenario, seed=seed)).run().readings.tolist()
        for seed in (1, 1, 2)
    )

    assert first == repeated != other


def test_stretches_are_contiguous_and_contain_only_their_own_readings(simulation):
    stretches = list(simulation.stretches(duration_s=70))

    assert [s.start for s in stretches[1:]] == [s.end for s in stretches[:-1]]
    assert stretches[-1].end == DEFAULT_START + 600
    for stretch in stretches:
        assert np.all(np.diff([stretch.start, *stretch.readings["time"], stretch.end]) >= 0)
    concatenated = concatenate_stretches(stretches)
    assert np.all(np.diff(concatenated.count_times) == 10)
    assert len(np.unique(concatenated.people["person"])) == len(concatenated.people)


@pytest.mark.parametrize("people", [20, 200])
def test_walkers_cross_no_wall_or_obstacle_and_change_floor_on_the_stairs(people):
    site, rng = build_venue(people), np.random.default_rng(5)
    mobility = Simulation(site, Scenario()).mobility

    paths = mobility.generate_visitor_paths(np.zeros(60), np.full(60, 900.0), 60, rng)

    points = np.column_stack([paths["x"], paths["y"]])
    steps = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1))
    same_person, changes_floor = np.diff(paths["person"]) == 0, np.diff(paths["floor"]) != 0
    for index, floor in enumerate(site.floors):
        level_steps = steps[same_person & ~changes_floor & (paths["floor"][1:] == index)]
        barriers = [*map(shapely.LineString, floor.walls), *map(shapely.Polygon, floor.obstacles)]
        assert (
            len(level_steps) > 1_000
            and not shapely.STRtree(barriers).query(level_steps, "intersects").size
        )
        assert shapely.covers(build_floor_outline(floor), level_steps).all()
    stairs = shapely.union_all([shapely.Polygon(flight.polygon) for flight in site.stairs])
    assert changes_floor.any() and shapely.covers(stairs, steps[same_person & changes_floor]).all()
    elapsed_s = np.diff(paths["time"])[same_person]
    assert np.all(shapely.length(steps[same_person]) <= 1.8 * elapsed_s + 1e-6)


def test_ground_truth_tables_are_consistent(run):
    times, visitors = run.count_times[:, np.newaxis], run.people[~run.people["outside"]]

    present = (visitors["arrive"] <= times) & (times < visitors["leave"])
    staying = (run.stays["enter"] <= times) & (times < run.stays["leave"])

    assert run.floor_counts.sum(axis=1).tolist() == present.sum(axis=1).tolist()
    in_zone = run.stays["zone"][:, np.newaxis] == np.arange(len(SITE.zones))
    np.testing.assert_array_equal(run.zone_counts, staying @ in_zone.astype(int))
    assert run.floor_counts.sum(axis=1).mean() == pytest.approx(200, rel=0.2)
    outline = build_floor_outline(SITE.floors[0]).buffer(0.5)
    inside = shapely.contains_xy(outline, run.probes["x"], run.probes["y"])
    assert run.probes["outside"].any() and np.mean(inside != run.probes["outside"]) > 0.999
    truth = run.truth_of(run.readings[::97])
    assert truth[["time", "device"]].tolist() == run.readings[::97][["time", "device"]].tolist()


def test_people_carry_the_stated_mix_of_radios(run):
    phones = run.probes[run.probes["kind"] <= RadioKind.STEADY]
    radios, first = np.unique(phones["radio"], return_index=True)
    steady = phones[phones["kind"] == RadioKind.STEADY]

    assert np.bincount(run.people["phones"]) / len(run.people) == pytest.approx(
        [0.15, 0.75, 0.1], abs=0.06
    )
    assert np.mean(phones["kind"][first] == RadioKind.STEADY) == pytest.approx(0.1, abs=0.05)
    assert len(np.unique(steady["device"])) == len(np.unique(steady["radio"]))
    assert len(np.unique(phones["device"])) > 8 * len(radios)
    assert np.unique(phones["signature"][first], return_counts=True)[1].max() > len(radios) / 8
    fixtures = run.probes[run.probes["kind"] == RadioKind.FIXTURE]
    assert len(np.unique(fixtures[["radio", "x", "y"]])) == 10


def test_the_rhythm_empties_the_venue_at_night():
    midnight = DEFAULT_START - 12 * 3600 - 2 * 3600  # in Paris
    scenario = Scenario(people=30, rhythm=True, start=midnight, duration_s=86_400, phones=False)

    run = Simulation(build_venue(20, "Europe/Paris"), scenario).run()

    by_hour = run.floor_counts.sum(axis=1).reshape(24, -1).mean(axis=1)
    assert not by_hour[:8].any() and by_hour[11:17].min() > 8


def test_memory_does_not_grow_with_the_length_of_a_simulation():
    simulation = Simulation(
        build_empty_room(), Scenario(people=30, duration_s=12 * 3600, tags=0.05)
    )
    tracemalloc.start()
    allocated_bytes = [
        tracemalloc.get_traced_memory()[0] for _ in simulation.stretches(duration_s=1_800)
    ]
    tracemalloc.stop()

    assert np.mean(allocated_bytes[-6:]) < 1.5 * np.mean(allocated_bytes[:6])


def test_parsed_frames_match_the_readings(run):
    readings, signatures = run.readings[::53], set()

    for row, (time, sniffer, frame) in zip(readings, generate_frames(readings), strict=True):
        probe = parse_probe(frame)
        assert (time, sniffer, int.from_bytes(probe.address), is_randomized(probe.address)) == row[
            ["time", "sniffer", "device", "randomized"]
        ].tolist()
        assert (probe.rssi, probe.frequency, probe.sequence) == row[
            ["rssi", "frequency", "sequence"]
        ].tolist()
        signatures.add((row["signature"], probe.fingerprint))

    numbers, traits = zip(*signatures, strict=True)
    assert len(set(numbers)) == len(set(traits)) == len(signatures) > 20


def test_walls_and_distance_weaken_the_signal():
    room = build_empty_room(40, 10)
    divided = room.floors[0].model_copy(update={"walls": [[(20, 0), (20, 9)]] * 3})
    far_dbm = []
    for site in (room, room.model_copy(update={"floors": [divided]})):
        survey = Simulation(site, Scenario()).simulate_survey(2.0, walked=False)
        is_selected = survey.readings["sniffer"] == site.sniffer_ids.index("s3")
        near, far = is_selected & (survey.x_m < 10), is_selected & (abs(survey.x_m - 24) < 3)
        far_dbm.append(survey.readings["rssi"][far].mean())
        assert survey.readings["rssi"][near].mean() > far_dbm[-1] + 8

    assert far_dbm[0] - far_dbm[1] > 4


def test_a_site_needs_a_positioned_sniffer_and_a_walkable_area():
    room = build_empty_room()
    full = room.floors[0].model_copy(update={"obstacles": room.floors[0].outline})

    with pytest.raises(InputError, match="no sniffer with a position"):
        Simulation(room.model_copy(update={"sniffers": [Sniffer(id="a")]}), Scenario())
    with pytest.raises(InputError, match="no room to walk"):
        Simulation(room.model_copy(update={"floors": [full]}), Scenario())
