"""The conversion of local and remote timestamps to server time."""

import pytest

from probetrack_sniffer.capture.pipe import RemoteClock
from probetrack_sniffer.protocol.batch import RECORD, Batch
from probetrack_sniffer.protocol.keys import DayKey
from probetrack_sniffer.transport import clock as clock_module
from probetrack_sniffer.transport.clock import ServerClock


class FakeSystemClock:
    """Replaces the `time` module and the system boot id in the clock module."""

    def __init__(self, monkeypatch, wall_error_s):
        self.uptime_s, self.wall_error_s, self.drift, self.boot_id = (
            50.0,
            wall_error_s,
            0.0,
            "first",
        )
        monkeypatch.setattr(clock_module, "time", self)
        monkeypatch.setattr(clock_module, "_read_system_boot_id", lambda: self.boot_id)

    def get_true_time(self):
        return 1_000_000 + self.uptime_s

    def monotonic(self):
        return self.uptime_s * (1 + self.drift)

    def time(self):
        return self.get_true_time() + self.wall_error_s

    def capture_batch(self, clock, key_interval=(0, 9e9)):
        timestamp = clock.get_time()
        record = RECORD.pack(timestamp, 1, 0, -50, 0, 0, False)
        return clock.annotate_batch(
            Batch(1, 1, timestamp, record, {}), clock.offset, DayKey(*key_interval, b"")
        )


def get_timestamps(corrected_batch):
    return [timestamp for timestamp, *_ in RECORD.iter_unpack(corrected_batch.records)]


def test_readings_from_before_the_first_synchronization_are_corrected(tmp_path, monkeypatch):
    system = FakeSystemClock(monkeypatch, -3_600)
    clock, true_time = ServerClock(tmp_path / "clock"), system.get_true_time()
    early_batch, wrong_day_batch = (
        system.capture_batch(clock),
        system.capture_batch(clock, key_interval=(0, true_time - 1)),
    )
    system.uptime_s, system.wall_error_s = 500, 77_777

    clock = ServerClock(tmp_path / "clock")  # The agent has restarted, but not the machine.
    clock.synchronize(system.get_true_time)

    assert get_timestamps(clock.correct_batch(early_batch)) == [true_time]
    assert get_timestamps(clock.correct_batch(wrong_day_batch)) == []


def test_drift_during_a_long_outage_is_corrected(tmp_path, monkeypatch):
    system = FakeSystemClock(monkeypatch, 0)
    system.drift, clock, spooled = 100e-6, ServerClock(tmp_path / "clock"), {}
    clock.synchronize(system.get_true_time)
    for _ in range(10):
        system.uptime_s += 8_640
        spooled[system.get_true_time()] = system.capture_batch(clock)

    for true_time, batch in spooled.items():
        system.uptime_s += 10
        clock.synchronize(system.get_true_time)
        assert get_timestamps(clock.correct_batch(batch)) == [pytest.approx(true_time, abs=0.002)]


def test_after_a_reboot_only_readings_with_a_known_time_are_sent(tmp_path, monkeypatch):
    system = FakeSystemClock(monkeypatch, 3_600)
    clock = ServerClock(tmp_path / "clock")
    unsynchronized_batch = system.capture_batch(clock)
    clock.synchronize(system.get_true_time)
    synchronized_batch = system.capture_batch(clock)
    system.boot_id = "second"

    clock = ServerClock(tmp_path / "clock")

    assert not clock.offset.is_measured
    assert get_timestamps(clock.correct_batch(unsynchronized_batch)) == []
    assert get_timestamps(clock.correct_batch(synchronized_batch)) == [system.get_true_time()]


@pytest.mark.parametrize("jump_s", [0, 3_600, -3_600])
def test_buffered_pipe_frames_are_converted_to_local_time(jump_s):
    clock = RemoteClock()
    for end in range(4, 100, 4):
        error_s = -1e6 + (jump_s if end > 50 else 0)
        true_times = [end - 3, end - 1.5, end]
        frames = clock.convert_timestamps(
            [(end + 0.002, (timestamp + error_s, 127, b"")) for timestamp in true_times]
        )
        assert [timestamp for timestamp, _, _ in frames] == pytest.approx(true_times, abs=0.005)
        assert 3 < clock.delay_s < 3.5
