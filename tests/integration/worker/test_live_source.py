"""The live reading source, its watermark and sniffer health, with simulated arrival times."""

import numpy as np
import pytest

from probetrack.store.sites import StoredSite
from probetrack.stream.status import CURRENT_S
from probetrack.worker.live_source import MAX_UNKNOWN_SNIFFERS
from probetrack.worker.watermark import MAX_RECONNECT_TIMEOUT_S, MAX_WAIT_S, RECONNECT_TIMEOUT_S
from tests.support.rooms import ROOM
from tests.support.simulated_site import SNIFFER_IDS, SimulatedSite

# For the clock fault tests: the time of the clock step, the end time and the step sizes.
STEP_AT_S, END_S = 8.0, 45.0
STEPS_S = [0.3, 1, 2.5, 4, 6, 30, 7_200, 1e8]


@pytest.fixture
def site():
    return SimulatedSite(StoredSite(1, "room", ROOM, 1, 0, ROOM.sniffer_ids))


@pytest.mark.parametrize("restart_at", [2.9, 3.2, 9])
def test_an_offline_sniffer_delays_the_watermark_only_briefly(site, restart_at):
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 3 if name == "s2" else 20)
    site.run_until(1)

    max_lag_s = site.run_until(restart_at)
    site.restart_source()

    assert max(max_lag_s, site.run_until(10)) < MAX_WAIT_S + 0.15
    assert site.run_until(19) < 0.25
    assert (site.offline_sniffers, set(site.status_counts)) == (["s2"], {"ACCEPTED"})
    assert [site.get_diagnosis(name).state for name in ("s1", "s2")] == ["healthy", "offline"]


@pytest.mark.parametrize("outage_s", [2, 60])
@pytest.mark.parametrize("worker", ["running", "stopped during outage", "stopped for longer"])
def test_a_site_wide_outage_replays_in_order(site, outage_s, worker):
    outage_end = 5 + outage_s
    for index, name in enumerate(SNIFFER_IDS):  # They reconnect over 7 s, and one has a slow link.
        site.simulate_agent(
            name, 0, outage_end + 40, (5, outage_end + 1.4 * index), speed=4 if index == 3 else 1e3
        )
    site.run_until(5)
    if worker != "running":
        site.now = outage_end + (1 if worker == "stopped during outage" else 30)
        site.restart_source()

    site.run_until(outage_end + 35, limit=20)

    assert set(site.status_counts) == {"ACCEPTED"}
    assert site.run_until(outage_end + 39) < 0.25


def test_no_spool_is_late_when_one_sniffer_reconnects_20_s_before_the_rest(site):
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 100, (5, 65 if name == "s0" else 85))

    site.run_until(90)

    assert site.run_until(99) < 0.25
    assert set(site.status_counts) == {"ACCEPTED"}


@pytest.mark.parametrize(
    ("outage_s", "timeout_s"), [(4, RECONNECT_TIMEOUT_S), (15, 30), (50, MAX_RECONNECT_TIMEOUT_S)]
)
def test_a_sniffer_that_does_not_reconnect_times_out(site, outage_s, timeout_s):
    deadline = 5 + outage_s + timeout_s
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 5 if name == "s0" else deadline + 10, (5, 5 + outage_s))

    site.run_until(deadline - 1)
    assert site.watermark < 5
    site.run_until(deadline + 1)

    assert site.run_until(deadline + 9) < 0.25
    assert set(site.status_counts) == {"ACCEPTED"}


def test_one_sniffers_outage_does_not_block_the_watermark(site):
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 40, (5, 25) if name == "s0" else (0, 0), speed=5)
    site.run_until(1)

    max_lag_s = site.run_until(26)
    assert site.get_diagnosis("s0").state == "lagging"

    assert max(max_lag_s, site.run_until(39)) < MAX_WAIT_S + 0.15
    assert 100 <= site.status_counts["LATE"] <= 130
    assert (site.offline_sniffers, site.get_diagnosis("s0")) == ([], ("healthy", None))


def test_a_one_hour_clock_offset_does_not_move_the_watermark(site):
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 30, clock_lag_s={"s0": 3_600, "s1": -3_600}.get(name, 0))

    site.run_until(RECONNECT_TIMEOUT_S + 12)

    assert site.run_until(29) < 0.25
    assert site.offline_sniffers == ["s0", "s1"]
    assert site.get_diagnosis("s0").state == "lagging"
    assert "future" in site.get_diagnosis("s1").fix


def test_the_watermark_lags_by_the_largest_declared_delay(site):
    for name in SNIFFER_IDS[1:]:
        site.simulate_agent(name, 0, 100)
    for arrival in (10, 25, 40):
        site.send_batch("s0", arrival, arrival - 20, [arrival - 19], source="slow", delay_s=20)
    site.run_until(31)
    assert site.status_counts["LATE"] == 2  # Sent before the delay was known; no rewind.

    site.run_until(60)

    assert site.now - site.watermark == pytest.approx(20, abs=0.1)
    assert (site.status_counts["LATE"], site.offline_sniffers) == (2, [])


def test_an_agent_that_declares_a_delay_is_waited_for(site):
    for name in SNIFFER_IDS[1:]:
        site.simulate_agent(name, 0, 20)
    site.simulate_agent("s0", 0, 20, clock_lag_s=3, delay_s=3)
    site.run_until(1)

    assert 3 < site.run_until(19) < 3.3
    assert (set(site.status_counts), site.offline_sniffers) == ({"ACCEPTED"}, [])


@pytest.mark.parametrize("age_s", [0, 86_400])
def test_sparse_plain_entries_are_all_accepted(site, age_s):
    rng = np.random.default_rng(3)
    for timestamp in np.cumsum(rng.choice([0.3, 1.1, 4.0], 30)):
        for name in rng.choice(SNIFFER_IDS, 3, replace=False):
            site.send_plain_entry(
                name, timestamp + rng.uniform(0.02, 0.25), timestamp + rng.uniform(0, 0.02) - age_s
            )

    site.run_until(timestamp + CURRENT_S + 0.5)

    assert site.status_counts == {"ACCEPTED": 90}
    assert site.watermark >= timestamp + 0.25 - age_s  # So that the last burst has closed.


def test_a_plain_client_that_sends_once_a_second_loses_nothing(site):
    for second in range(1, 20):
        for tenth in range(10):
            site.send_plain_entry("s0", second, second - 1 + tenth / 10)
            site.send_plain_entry("s1", second + tenth / 10 - 1, second + tenth / 10 - 1.01)
    site.run_until(2)
    site.status_counts.clear()

    assert site.run_until(25) < 1.6
    assert set(site.status_counts) == {"ACCEPTED"}


def test_the_watermark_reaches_the_end_of_every_recording(site):
    for index, name in enumerate(SNIFFER_IDS):
        site.send_batch(name, 0.5 * index, -900, [-1_000])
        site.send_batch(name, 0.5 * index + 1, -800 + index, [-850], ended=True)

    site.run_until(4)

    assert (site.status_counts, site.watermark) == ({"ACCEPTED": 12}, -795)


def test_unknown_sniffers_have_bounded_state_and_add_no_lag(site):
    site.simulate_agent("s0", 0, 10)
    for number in range(3 * MAX_UNKNOWN_SNIFFERS):
        site.send_plain_entry(f"unknown {number}", number / 100, -500, device=f"device {number}")
    site.source.discovered_sniffers = {
        f"unknown {number}" for number in range(3 * MAX_UNKNOWN_SNIFFERS)
    }
    site.run_until(1)

    assert site.run_until(9) < 0.25
    assert len(site.source.state["sniffers"]) == 1 + MAX_UNKNOWN_SNIFFERS
    assert len(site.source.list_stream_keys()) == len(SNIFFER_IDS) + MAX_UNKNOWN_SNIFFERS


@pytest.mark.parametrize(
    ("sent", "state", "fix"),
    [
        ({"problem": "there is no interface wlan1"}, "deaf", "There is no interface wlan1."),
        ({"silent_s": 61}, "deaf", "check the antenna"),
        ({"rssi": 0}, "deaf", "no signal in dBm"),
        ({"channel": 6}, "healthy", "channel 6 and the site on 1"),
        ({"frames": 100, "kernel_drops": 50}, "healthy", "drops frames"),
        ({"problem": 7, "channel": "x", "delay_s": 10**400, "silent_s": None}, "deaf", "7"),
    ],
)
def test_health_names_the_likely_fix(site, sent, state, fix):
    site.send_batch("s0", 1, 1, [0.9], **sent)
    site.run_until(2)

    assert site.get_diagnosis("s0").state == state
    assert fix in site.get_diagnosis("s0").fix
    assert "join line" in site.get_diagnosis("s1").fix


def test_a_sniffer_with_a_capture_fault_is_offline(site):
    for name in SNIFFER_IDS:
        site.simulate_agent(name, 0, 3, silent_s=99 if name == "s4" else 0)
    site.run_until(2)

    assert site.offline_sniffers == ["s4"]


def send_readings(site, name, kind, latency_s, get_error_s, interval_s=0.2):
    for sent in np.arange(0, END_S, interval_s) + SNIFFER_IDS.index(name) * 0.03:
        time = sent + get_error_s(sent)
        if kind == "plain":
            site.send_plain_entry(name, sent + latency_s, time)
        else:
            site.send_batch(name, sent + latency_s, time, [time])


def get_counts(site, name):
    return site.source.state["sniffers"][name]["counts"]


@pytest.mark.parametrize("seed", range(60))
def test_one_wrong_clock_delays_a_site_by_a_bounded_time(site, seed):
    rng = np.random.default_rng(seed)
    faulty_id, *other_ids = SNIFFER_IDS[: rng.integers(2, len(SNIFFER_IDS) + 1)]
    kinds = [["plain"], ["packed"], ["plain", "packed"]][seed % 3]
    latency_s = rng.choice([0.02, 0.3, 1.5])
    step_s = rng.choice(STEPS_S) * rng.choice([-1, 1])
    corrected_at_s = rng.choice([20, np.inf])
    drift = rng.choice([0, 0, -0.3])

    def get_error_s(time):
        is_wrong = STEP_AT_S <= time < corrected_at_s
        return step_s + drift * (time - STEP_AT_S) if is_wrong else 0

    faulty_kind = rng.choice(kinds)
    send_readings(site, faulty_id, faulty_kind, latency_s, get_error_s)
    for name in other_ids:
        kind = rng.choice(kinds)
        interval_s = rng.choice([0.2, 5]) if kind == "plain" else 0.2
        # A packed sniffer that is over MAX_WAIT_S behind the fastest is late by design.
        own_latency_s = latency_s if kind == "plain" else min(latency_s, 0.3)
        send_readings(site, name, kind, own_latency_s, lambda _: 0, interval_s)
    site.run_until(STEP_AT_S - 1)
    late_counts = [get_counts(site, name).get("late") for name in other_ids]

    max_lag_s = site.run_until(rng.uniform(STEP_AT_S, 20))
    site.restart_source()
    max_lag_s = max(max_lag_s, site.run_until(END_S - 1))

    assert max_lag_s < CURRENT_S + MAX_WAIT_S + 0.1
    assert [get_counts(site, name).get("late") for name in other_ids] == late_counts


@pytest.mark.parametrize("kind", ["plain", "packed"])
@pytest.mark.parametrize("step_s", [30, -30])
def test_one_wrong_clock_does_not_stop_a_site_whose_sniffers_all_lag(site, kind, step_s):
    send_readings(site, "s0", kind, 3, lambda time: step_s * (time >= STEP_AT_S))
    for name in SNIFFER_IDS[1:]:
        send_readings(site, name, kind, 3, lambda _: 0)
    site.run_until(STEP_AT_S)

    assert site.run_until(END_S) < 3 + MAX_WAIT_S + 0.4
    assert set(get_counts(site, "s1")) == {"accepted"}


def test_a_plain_client_with_an_initially_slow_clock_times_out(site):
    send_readings(site, "s0", "plain", 0.02, lambda _: -3_600)
    send_readings(site, "s1", "plain", 0.02, lambda _: 0)
    site.run_until(2 * RECONNECT_TIMEOUT_S + 2)

    assert site.run_until(END_S - 1) < 0.6


def test_spools_replay_in_order_at_a_site_that_also_has_a_plain_client(site):
    for timestamp in [*np.arange(0, 5, 0.5), *np.arange(30, END_S, 0.5)]:
        site.send_plain_entry("s0", timestamp + 0.02, timestamp)
    for index, name in enumerate(SNIFFER_IDS[1:]):
        site.simulate_agent(name, 0, END_S, (5, 31 + index), speed=20)

    site.run_until(END_S - 1)

    assert set(site.status_counts) == {"ACCEPTED"}
