"""Outages make occupancy null or lower its coverage, and a quiet site is no outage."""

from collections import defaultdict

import numpy as np
import polars as pl
import pytest

from probetrack.analytics.aggregation.aggregator import RollupAggregator
from probetrack.analytics.metrics.area_metrics import compute_occupancy
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from probetrack.application.sniffer_health import SiteBaseline, diagnose_sniffer
from probetrack.calibration.fitting import fit_radio_model
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.site.plan import Floor, Sniffer
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite
from probetrack.stream.batches import pack_records
from probetrack.stream.entries import Entry
from probetrack.stream.keys import get_readings_key
from probetrack.track.pipeline import Pipeline
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.processor import RunProcessor
from probetrack.worker.stage import RunContext
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, pack_batch
from tests.support.outages import (
    aggregate_recording,
    compute_true_occupancy,
    remove_readings,
    sum_windows,
)
from tests.support.rooms import ROOM, make_room_burst
from tests.support.tracking import restart_pipeline
from tests.support.zone_plans import build_rectangle

START = 1_700_000_100.0  # of a five-minute window
CONTEXT = build_tracking_context(ROOM)
ALL_SNIFFERS = range(len(ROOM.sniffers))
STEP_S = 10


def generate_crowd(duration_s, people=100, start=START):
    """Return the readings of phones that scan every 40 s, each time with a new address."""
    rng = np.random.default_rng(1)
    times = np.sort(rng.uniform(start, start + duration_s, int(people / 1.15 * duration_s / 40)))
    readings = np.concatenate(
        [
            make_room_burst(time, rng.integers(2**60), *rng.uniform((2, 2), (18, 13)))
            for time in times
        ]
    )
    readings["randomized"] = True
    return readings


def generate_beacon(duration_s, interval_s, start=START):
    times = np.arange(start, start + duration_s, interval_s)
    return np.concatenate([make_room_burst(time, 7, 3, 3) for time in times])


def compute_site_occupancy(deltas, duration_s):
    sums = sum_windows(ROOM, deltas, START, START + duration_s)
    table = compute_occupancy(sums, SiteOccupancyModels({}, has_several_floors=False))
    return table.filter(pl.col("floor").is_null())


class LiveRoom:
    """A live run over entries in memory. Times are seconds from START."""

    def __init__(self, monkeypatch):
        site = StoredSite(1, "room", ROOM, 1, 0, ROOM.sniffer_ids)
        context = RunContext(None, site, CONTEXT, LIVE, 1)
        self.processor = RunProcessor(context, LiveReadingSource(site, context.labels, None))
        self.deltas, self.now = [], -STEP_S
        process_step = RollupAggregator.process_step

        def record_delta(aggregator, step):
            self.deltas.append(process_step(aggregator, step))

        monkeypatch.setattr(RollupAggregator, "process_step", record_delta)

    def send_until(self, end, readings, kind):
        while self.now < end:
            self.now += STEP_S
            until, entries = START + self.now, defaultdict(list)
            due = readings[(until - STEP_S <= readings["time"]) & (readings["time"] < until)]
            for index, name in enumerate(ROOM.sniffer_ids):
                own, key = due[due["sniffer"] == index], get_readings_key("room", name)
                if kind == "agent":
                    # A longer interval than a second would count as a disconnection.
                    for second in range(self.now - STEP_S + 1, self.now + 1):
                        records = pack_records(own[np.floor(own["time"] - START) == second - 1])
                        batch = pack_batch(Batch(1, second + STEP_S, START + second, records, {}))
                        entry_id = f"{(START + second) * 1_000:.0f}-0"
                        entries[key].append(Entry(entry_id, {BATCH_FIELD: batch}))
                    continue
                for reading in own:
                    values = {name: reading[name] for name in ("time", "rssi")}
                    values |= {"device": f"d{reading['device']}"}
                    values |= {"randomized": int(reading["randomized"])}
                    fields = {name.encode(): str(value).encode() for name, value in values.items()}
                    entries[key].append(Entry(f"{reading['time'] * 1_000 + 1:.0f}-0", fields))
            self.processor.process_entries(dict(entries), until, set())

    def get_down_sniffers(self):
        """Return the health state of each sniffer that is down, which the tracker must share."""
        state = self.processor.source.state
        sniffers, now = state["sniffers"], START + self.now
        baseline = SiteBaseline.from_states(ROOM, sniffers, now, state["watermark"])
        states = {
            name: diagnose_sniffer(sniffers.get(name), baseline, has_joined=False).state
            for name in ROOM.sniffer_ids
        }
        down_states = {name: state for name, state in states.items() if state != "healthy"}
        assert self.processor.journal_steps[-1]["down"] == list(down_states)
        return down_states


@pytest.fixture
def room(monkeypatch):
    return LiveRoom(monkeypatch)


def assert_second_window_is_null(occupancy):
    assert occupancy["people"].to_list() == [
        pytest.approx(100, rel=0.15),
        None,
        pytest.approx(100, rel=0.15),
    ]
    # A sniffer is online again from the step after its first usable reading.
    assert occupancy["coverage"].to_list() == pytest.approx([1, 0, 1 - STEP_S / 300], abs=0.005)


def test_occupancy_is_null_while_all_frames_have_no_rssi(room):
    readings = generate_crowd(920)
    readings["rssi"][(readings["time"] - START) // 300 == 1] = 0

    room.send_until(320, readings, "agent")
    assert room.get_down_sniffers() == dict.fromkeys(ROOM.sniffer_ids, "deaf")
    room.send_until(920, readings, "agent")

    assert room.get_down_sniffers() == {}
    assert_second_window_is_null(compute_site_occupancy(room.deltas, 900))


def test_occupancy_is_null_if_no_frame_ever_had_an_rssi(room):
    readings = generate_crowd(60, start=START + 30)
    readings["rssi"] = 0

    room.send_until(120, readings, "agent")

    assert compute_site_occupancy(room.deltas, 300).select("people", "coverage").row(0) == (None, 0)


def test_one_burst_with_no_rssi_is_no_fault(room):
    readings = generate_beacon(20, 10)
    readings["rssi"][readings["time"] > START] = 0

    room.send_until(40, readings, "agent")

    assert room.get_down_sniffers() == {}


def test_occupancy_is_null_while_plain_clients_are_disconnected(room):
    readings = remove_readings(generate_crowd(920), ALL_SNIFFERS, START + 300, START + 600)

    room.send_until(360, readings, "plain")
    assert room.get_down_sniffers() == dict.fromkeys(ROOM.sniffer_ids, "offline")
    room.send_until(920, readings, "plain")

    assert room.get_down_sniffers() == {}
    assert_second_window_is_null(compute_site_occupancy(room.deltas, 900))


@pytest.mark.parametrize(
    ("kind", "readings"),
    [
        pytest.param("agent", generate_crowd(290), id="agents after an evacuation"),
        pytest.param("plain", generate_beacon(290, 1), id="plain clients after a tag has left"),
    ],
)
def test_an_empty_site_has_zero_people_and_full_coverage(room, kind, readings):
    room.send_until(630, readings, kind)

    assert room.get_down_sniffers() == {}
    assert compute_site_occupancy(room.deltas, 600).select("people", "coverage").row(1) == (0, 1)


@pytest.mark.parametrize(
    ("kind", "end", "state"), [("plain", 620, "offline"), ("agent", 920, "deaf")]
)
def test_a_silent_live_sniffer_is_down_since_its_last_reading(room, kind, end, state):
    room.send_until(end, remove_readings(generate_crowd(end, 40), [1, 2], START + 300), kind)

    assert room.get_down_sniffers() == {"s1": state, "s2": state}
    coverage = compute_site_occupancy(room.deltas, 600)["coverage"]
    assert coverage.to_list() == pytest.approx([1, 4 / 6], abs=0.02)


@pytest.mark.parametrize(
    ("sniffers", "start_s", "end_s", "expected_coverage"),
    [
        ([0, 1, 2], 300, 600, [1, 0.5, 1, 1]),
        ([0, 1, 2], 150, np.inf, [0.75, 0.5, 0.5, 0.5]),
        ([4], 0, np.inf, [5 / 6] * 4),
        (ALL_SNIFFERS, 300, 450, [1, 0.5, 1, 1]),
    ],
)
def test_replay_coverage_excludes_silent_sniffers(sniffers, start_s, end_s, expected_coverage):
    readings = remove_readings(generate_crowd(1_200), sniffers, START + start_s, START + end_s)

    occupancy = compute_site_occupancy(aggregate_recording(CONTEXT, readings), 1_200)

    assert occupancy["coverage"].to_list() == pytest.approx(expected_coverage, abs=0.02)
    assert occupancy["people"].to_list() == pytest.approx([100] * 4, rel=0.2)


def test_a_replayed_night_has_full_coverage_although_one_sniffer_receives_everything():
    evening = [generate_crowd(600), generate_crowd(300, 20, START + 600)]
    evening += [generate_crowd(300, 3, START + 900)]
    printer = generate_beacon(7_300, 90)
    readings = np.concatenate([*evening, printer[printer["sniffer"] == 0]])

    occupancy = compute_site_occupancy(aggregate_recording(CONTEXT, readings), 7_200)

    assert occupancy["coverage"].min() > 0.99


def test_replayed_outages_do_not_depend_on_batches_or_restarts():
    readings = remove_readings(generate_crowd(1_200, 40), [0, 1, 2], START + 330, START + 700)
    readings = remove_readings(readings, ALL_SNIFFERS, START + 800, START + 950)
    pipeline, deltas, positions = Pipeline(CONTEXT), [], []
    aggregator = RollupAggregator(
        ROOM, CONTEXT.radio.usable, is_live=False, tracking_context=CONTEXT
    )
    for watermark in [*np.arange(START, START + 1_200, 23), np.inf]:
        is_due = (pipeline.watermark <= readings["time"]) & (readings["time"] < watermark)
        step = pipeline.process_readings(readings[is_due], watermark)
        deltas.append(aggregator.process_step(step))
        positions.append(step.positions)
        pipeline, saved = restart_pipeline(pipeline), aggregator.create_checkpoint()
        aggregator = RollupAggregator(
            ROOM, CONTEXT.radio.usable, is_live=False, tracking_context=CONTEXT
        )
        aggregator.restore_checkpoint(saved)

    expected = compute_site_occupancy(aggregate_recording(CONTEXT, readings), 1_200)
    assert compute_site_occupancy(deltas, 1_200).rows() == expected.rows()
    expected_positions = Pipeline(CONTEXT).process_readings(readings, np.inf).positions
    assert np.concatenate(positions).tolist() == expected_positions.tolist()


def test_the_tracker_ignores_the_missed_detections_of_a_silent_sniffer():
    readings = remove_readings(generate_crowd(600), [0, 3], START + 300)

    def track_last_bursts(online_mask):
        step = Pipeline(CONTEXT).process_readings(readings, np.inf, online_mask=online_mask)
        return step.positions[["x", "y"]][-100:].tolist()

    assert track_last_bursts(None) == track_last_bursts(np.array([0, 1, 1, 0, 1, 1], bool))
    assert track_last_bursts(None) != track_last_bursts(np.ones(6, bool))


def test_the_interval_holds_the_truth_when_an_area_is_out_of_range_of_the_remaining_sniffers():
    hall = ROOM.model_copy(
        update={
            "floors": [Floor(id="0", elevation_m=0, outline=[build_rectangle(0, 0, 300, 15)])],
            "sniffers": [Sniffer(id=f"s{i}", floor="0", x=25 + 50 * i, y=7) for i in ALL_SNIFFERS],
        }
    )
    scenario = Scenario(people=100, seed=3, start=START, duration_s=1_800, fixtures=0)
    simulation = Simulation(hall, scenario)
    survey = simulation.simulate_survey(8, pause_s=5, walked=False)
    context = build_tracking_context(hall, fit_radio_model(hall, survey, strategy="per-sniffer"))
    truth = simulation.run()
    readings = remove_readings(truth.readings, [1, 2, 3, 4, 5], START + 600)

    sums = sum_windows(hall, aggregate_recording(context, readings), START, truth.end)

    estimate = sums.estimate_occupancy(SiteOccupancyModels({}, has_several_floors=False))
    people, low, high = (values[0] for values in estimate)
    expected = compute_true_occupancy(truth)[0]
    assert (people[2:] < 0.6 * expected[2:]).all()
    assert ((low <= expected) & (expected <= high)).all()
