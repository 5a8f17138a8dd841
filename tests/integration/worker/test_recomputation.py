"""A period's figures are a function of its readings, however and how often those arrive."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import sqlalchemy as sa

from probetrack.analytics.periods import DAY_S, HOUR_S, WINDOW_S
from probetrack.application.enrolment import enrol_address
from probetrack.application.history import delete_time_range
from probetrack.application.replays import delete_replay
from probetrack.common.errors import ConflictError, InputError
from probetrack.common.identifiers import encode_device_name
from probetrack.site.plan import Zone
from probetrack.site.privacy import Privacy
from probetrack.site.tracking import Tracking
from probetrack.store.enrolled import Enrolment, start_erasure
from probetrack.store.erasure import delete_expired_rows
from probetrack.store.reading_blocks import load_blocks
from probetrack.store.rollups import totals
from probetrack.worker.jobs.zone_erasure import erase_private_positions
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.history import ADMIN, FIGURE_TABLES, HistorySite, assert_same_figures
from tests.support.privacy import ADDRESS
from tests.support.rooms import ROOM, make_room_burst
from tests.support.zone_plans import build_rectangle

# 04:00 on 15 November 2023 in the room's time zone. The readings cross the day's last full hour.
DAY_END = 1_700_017_200
START, END = DAY_END - HOUR_S - 300, DAY_END - HOUR_S + 300
WEST = Zone(id="west", floor="0", polygon=build_rectangle(0, 0, 10, 15))
EAST = Zone(id="east", floor="0", polygon=build_rectangle(10, 0, 20, 15))
PLAN = ROOM.model_copy(update={"zones": [WEST, EAST], "tracking": Tracking(visit_timeout_s=60)})
NO_ARCHIVE_PLANS = {
    "count-only": PLAN.model_copy(update={"privacy": Privacy(profile="count-only")}),
    "private zone": PLAN.model_copy(
        update={"zones": [WEST.model_copy(update={"private": True}), EAST]}
    ),
}


def make_readings(seed=0):
    """Return the readings of six walking devices and of 60 random addresses, in [START, END]."""
    rng = np.random.default_rng(seed)
    bursts = [make_room_burst(time_s, 7, 5, 5) for time_s in (START, END)]
    for device in range(1, 7):
        first = rng.uniform(START, START + 350)
        for time_s in np.arange(first, first + rng.uniform(100, 240), 4):
            angle = device + time_s / 40
            bursts.append(make_room_burst(time_s, device, 10 + 7 * np.cos(angle), 7))
    for device in range(100, 160):
        bursts.append(make_room_burst(rng.uniform(START, END), device, *rng.uniform(2, 13, 2)))
    readings = np.concatenate(bursts)
    readings["time"], readings["randomized"] = readings["time"].round(3), readings["device"] >= 100
    readings["rssi"] = (readings["rssi"] + rng.normal(0, 3, len(readings))).round()
    return readings[np.argsort(readings["time"], kind="stable")]


def shift_readings(readings, offset_s):
    shifted = readings.copy()
    shifted["time"] += offset_s
    return shifted


READINGS = make_readings()


@pytest.fixture(scope="module")
def make_site(backend):
    with ThreadPoolExecutor(1) as commit_executor:
        yield lambda plan=PLAN: HistorySite(backend, commit_executor, plan)


@pytest.fixture(scope="module")
def expected(make_site):
    """The figures of one replay of READINGS, which involves no recomputation."""
    site = make_site()
    site.replay(READINGS)
    assert site.load_table("recomputations").is_empty()
    figures = site.load_figures()
    assert not any(table.is_empty() for table in figures.values())
    return figures


def pass_day_end(site):
    """Continue the live input after an outage that lasts beyond the day, and drop what it adds."""
    site.send_live(READINGS[:0], DAY_END + HOUR_S, DAY_END + HOUR_S + 10)
    site.run_recomputations()
    delete_time_range(site.backend, site.site, ADMIN, DAY_END, DAY_END + DAY_S)


def test_an_overlapping_replay_is_never_added_twice(make_site, expected):
    site = make_site()
    site.replay(READINGS)

    site.replay(READINGS[:-1])

    assert_same_figures(site.load_figures(), expected)
    site.run_recomputations()
    assert_same_figures(site.load_figures(), expected)


def test_a_replay_after_adding_a_sniffer_adds_only_its_readings(make_site, expected):
    site = make_site(PLAN.model_copy(update={"sniffers": PLAN.sniffers[1:]}))
    site.feeder.site = PLAN
    site.replay(READINGS[:-1])
    site.save_plan(PLAN)

    site.replay(READINGS)
    site.run_recomputations()

    assert_same_figures(site.load_figures(), expected)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_overlap_and_repetition_settles_to_the_same_figures(make_site, expected, seed):
    rng, site = np.random.default_rng(seed), make_site()
    times = READINGS["time"]
    # Each reading is delivered by its route, and may be repeated by the others.
    blocks = np.searchsorted(np.sort(rng.uniform(START, END, 4)), times)
    routes = rng.integers(0 if seed % 3 else 2, 4, (5, len(PLAN.sniffers)))
    routes = routes[blocks, READINGS["sniffer"]]

    def select_readings(route):
        first, last = np.sort(rng.uniform(START, END, 2))
        return READINGS[(routes == route) | ((first < times) & (times < last))]

    def send_live():
        on_time, late = select_readings(0), select_readings(1)
        site.send_live(np.concatenate([on_time, on_time[::7]]), START, END)
        site.feeder.send_readings(np.concatenate([late, READINGS[times == END]]), END)
        site.step_worker()

    actions = [lambda: site.replay(select_readings(2)), lambda: site.replay(select_readings(3))]
    actions += [send_live] if seed % 3 else [lambda: site.replay(select_readings(3))]
    for index in rng.permutation(len(actions)):
        actions[index]()
        for interruption in site.run_recomputations, site.restart_worker:
            if rng.random() < 0.5:
                interruption()
    if seed % 3:
        pass_day_end(site)
    site.run_recomputations()

    assert_same_figures(site.load_figures(), expected)
    assert site.load_table("recomputations").is_empty()


def test_a_replay_under_other_pseudonyms_is_matched_with_the_live_readings(make_site, expected):
    site, rehashed = make_site(), READINGS[READINGS["time"] > START + 100]
    shared_devices = rehashed["device"][rehashed["time"] < END - 101]
    rehashed["device"][np.isin(rehashed["device"], shared_devices)] ^= 0x5555_5555_5555
    site.send_live(READINGS[READINGS["time"] < END - 100], START, END - 100)

    site.replay(rehashed)
    pass_day_end(site)

    assert_same_figures(site.load_figures(), expected)


def test_a_late_spool_is_folded_in_while_the_day_is_live(make_site):
    site, reference = make_site(), make_site()
    is_spooled = (READINGS["sniffer"] > 0) & (READINGS["time"] < START + 250)
    reference.send_live(READINGS, START, END + 400)
    site.send_live(READINGS[~is_spooled], START, END + 350)
    site.send_live(READINGS[is_spooled], END + 400, END + 400)

    site.run_recomputations()

    for name in "rollups", "positions":
        assert_same_figures(site.load_figures(), {name: reference.load_figures()[name]})
    assert site.load_table("late_readings").is_empty()
    assert site.load_table("recomputations")["min_watermark"].item() > DAY_END


def test_readings_from_a_slow_clock_are_not_folded_in(make_site):
    site = make_site()
    site.send_live(READINGS[:0], START - 100, START - 100)
    key = format_stream_key(site.id, PLAN.sniffer_ids[0])
    for until in range(START, START + 28, 4):
        readings = make_room_burst(until - 1, 1, 5, 5)
        slow_batches = site.feeder.pack_batches(shift_readings(readings, -HOUR_S), until - HOUR_S)
        site.feeder.append_batches(
            site.feeder.pack_batches(readings, until) | {key: slow_batches[key]}
        )
        site.step_worker()
    site.worker.save_checkpoints()

    assert len(site.load_table("late_readings")) >= 3
    assert site.load_table("input_windows")["time"].min() >= START - WINDOW_S


def test_a_live_run_that_resumes_after_a_recomputation_counts_nothing_twice(make_site, expected):
    site, is_first_half = make_site(), READINGS["time"] < START + 300
    site.send_live(READINGS[is_first_half], START, START + 300)
    site.worker.save_checkpoints()
    stall = totals.update().filter_by(site=site.site.key)
    site.execute(stall.values(live_updated=sa.func.now() - timedelta(hours=1)))
    site.reprocess()

    site.send_live(READINGS[~is_first_half], START + 300, END)
    site.feeder.send_readings(READINGS[READINGS["time"] == END], END)
    site.step_worker()
    pass_day_end(site)

    assert_same_figures(site.load_figures(), expected)


def test_reprocessing_applies_the_current_plan_and_extends_no_retention(make_site, expected):
    site = make_site(PLAN.model_copy(update={"sniffers": PLAN.sniffers[::-1], "zones": []}))
    site.feeder.site = PLAN
    site.replay(READINGS)
    stored = site.load_table("positions", "stored")["stored"].max()
    site.save_plan(PLAN)

    assert site.reprocess() == (1, 0, None)

    assert_same_figures(site.load_figures(), expected)
    assert site.load_table("positions", "stored")["stored"].max() <= stored


def test_reprocessing_applies_the_current_categories(make_site):
    site, readings = make_site(), READINGS[READINGS["device"] == 1]
    readings["device"] = encode_device_name("cart 7")
    site.replay(readings)
    assert site.load_table("rollups")["visits"].sum() > 0
    enrolment = Enrolment(bytes.fromhex(ADDRESS.replace(":", "")), "cart 7", "asset")
    with site.backend.database.begin() as connection:
        enrol_address(connection, site.site, enrolment, time.time())

    site.reprocess()

    assert site.load_table("rollups", "visits", "steady_s").sum().row(0) == (0, 0)


def test_reprocessing_a_range_leaves_the_other_hours(make_site):
    site, hour = make_site(PLAN.model_copy(update={"zones": []})), DAY_END - HOUR_S
    site.replay(READINGS)
    site.save_plan(PLAN)

    site.reprocess(hour + 10, hour + 20)

    windows = site.load_table("rollups").filter(
        pl.col("place").str.contains("west"), period=WINDOW_S
    )
    assert windows["time"].min() == hour


def test_deleting_a_replay_restores_the_figures_without_it(make_site, expected):
    site, other_readings = make_site(), make_readings(seed=1)
    other_readings["device"] += 1_000
    wrong_id = site.replay(np.concatenate([other_readings, shift_readings(READINGS, DAY_S)]))
    right_id = site.replay(READINGS)
    site.run_recomputations()

    delete_replay(site.backend, site.site, ADMIN, wrong_id)
    site.run_recomputations()

    assert_same_figures(site.load_figures(), expected)
    delete_replay(site.backend, site.site, ADMIN, right_id)
    for name in (*FIGURE_TABLES, "positions", "reading_blocks", "input_windows", "replays"):
        assert site.load_table(name).is_empty(), name
    assert site.load_table("totals", "positions", "replayed_until").row(0) == (0, None)


def test_deleting_a_time_range_allows_its_replay_again(make_site, expected):
    site, hour = make_site(), DAY_END - HOUR_S
    site.replay(READINGS)
    with pytest.raises(InputError, match="whole hours"):
        delete_time_range(site.backend, site.site, ADMIN, hour + 60, DAY_END)

    delete_time_range(site.backend, site.site, ADMIN, hour, DAY_END)

    sums = site.load_table("rollups").group_by("period").agg(pl.sum("steady_s"))
    first_window = expected["rollups"].filter(period=WINDOW_S, time=START)
    assert sums["steady_s"].to_list() == pytest.approx([first_window["steady_s"].sum()] * 4)
    assert site.load_table("positions")["time"].max() < hour
    site.replay(READINGS)
    site.run_recomputations()
    assert_same_figures(site.load_figures(), expected)


@pytest.mark.parametrize("cause", [*NO_ARCHIVE_PLANS, "expired", "made private"])
def test_figures_stay_and_an_overlap_is_refused_where_readings_are_gone(make_site, cause):
    site = make_site(NO_ARCHIVE_PLANS.get(cause, PLAN))
    replay_id = site.replay(READINGS)
    if cause == "expired":
        with site.backend.database.begin() as connection:
            privacy = Privacy(profile="short")
            delete_expired_rows(connection, site.site.key, privacy, time.time() + DAY_S)
    elif cause == "made private":
        site.save_plan(NO_ARCHIVE_PLANS["private zone"])
        erase_private_positions(site.backend, site.site)
        site.save_plan(PLAN)
    figures = site.load_figures()
    assert site.load_table("reading_blocks").is_empty()

    assert site.reprocess()[:2] == (0, 1)
    with pytest.raises(ConflictError, match="cannot be recomputed"):
        site.replay(READINGS[:-1])

    assert_same_figures(site.load_figures(), figures)
    later_id = site.replay(shift_readings(READINGS, END - START))
    with pytest.raises(ConflictError, match="shares the hour"):
        delete_replay(site.backend, site.site, ADMIN, later_id)
    delete_time_range(site.backend, site.site, ADMIN, DAY_END - HOUR_S, DAY_END)
    delete_replay(site.backend, site.site, ADMIN, replay_id)
    assert site.load_table("rollups").is_empty()


def test_an_erased_device_is_removed_from_the_archive(make_site):
    site, cart, readings = make_site(), encode_device_name("cart 7"), READINGS.copy()
    address = bytes.fromhex(ADDRESS.replace(":", ""))
    readings["device"][readings["device"] == 1] = cart
    readings["device"][readings["device"] == 2] = pseudonym = site.feeder.compute_pseudonym(ADDRESS)
    site.replay(readings, {cart: "cart 7"})

    with site.backend.database.begin() as connection:
        start_erasure(connection, site.site.key, [cart])
        enrol_address(connection, site.site, Enrolment(address, None), time.time())
    site.restart_worker()
    assert site.reprocess().queued_days == 1

    remaining_devices = set(readings["device"].tolist()) - {cart, pseudonym}
    with site.backend.database.connect() as connection:
        windows = range(START, END + 1, WINDOW_S)
        blocks = [block for w in windows for block in load_blocks(connection, site.site, w)]
    assert {device for b in blocks for device in b.readings["device"].tolist()} == remaining_devices
    assert not any(block.labels for block in blocks)
    assert set(site.load_table("positions")["device"]) == remaining_devices
