"""Captures from a radio, keeps it in monitor mode on its channel, and recovers from failures."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from probetrack_sniffer.capture import adapters, interfaces
from probetrack_sniffer.capture.capture_file import Frame
from probetrack_sniffer.capture.capture_socket import CaptureSocket
from probetrack_sniffer.capture.channels import get_frequency_mhz
from probetrack_sniffer.capture.frame_source import FrameSource
from probetrack_sniffer.errors import SnifferError

# Hopping sniffers change channel together, at each multiple of this in server time.
DWELL_S = 0.5
# Access points send ten beacons a second, so this long without a frame indicates a hung adapter.
IDLE_TIMEOUT_S = 60.0
RETUNE_INTERVAL_S = 60.0
# A failed attempt can take the interface down and up again, so attempts are rate-limited.
RETRY_INTERVAL_S = 3.0

log = logging.getLogger(__name__)


class ChannelSchedule(NamedTuple):
    get_server_time: Callable[[], float]
    get_slot_channel: Callable[[int], int]  # Slots are DWELL_S long.


class Radio(FrameSource):
    """Configuration can take seconds, so a supervisor thread does it."""

    def __init__(
        self, name: str | None, schedule: ChannelSchedule, state_directory: Path, *, with_data: bool
    ) -> None:
        """With name=None it uses the adapter saved in `state_directory`, else a spare one."""
        super().__init__()
        self._requested_name, self._name = name, name or ""
        self._schedule, self._with_data = schedule, with_data
        self._socket: CaptureSocket | None = None
        self._state_directory = state_directory
        self._initial_state: interfaces.InterfaceState | None = None
        self._socket_lock = threading.Lock()
        self._closing = threading.Event()
        self._frame_count, self._open_time = 0, 0.0
        self._channel, self._tune_time = 0, -math.inf
        self.is_hopping = schedule.get_slot_channel(0) != schedule.get_slot_channel(1)
        try:
            self._open_interface()
        except BaseException as error:
            self._release_interface()
            is_retryable = isinstance(error, (SnifferError, OSError))
            if not is_retryable or isinstance(error, interfaces.UnusableInterfaceError):
                raise
            self._set_problem(str(error))
        self._thread = threading.Thread(target=self._supervise_interface, daemon=True)
        self._thread.start()

    def drain_frames(self) -> list[Frame]:
        with self._socket_lock:
            if self._socket is None:
                self.until = time.monotonic()
                return []
            frames, self.until = self._socket.drain_frames(), self._socket.until
        if frames:
            self.last_frame_time, _, _ = frames[-1]
        return frames

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _supervise_interface(self) -> None:
        try:
            while not self._closing.wait(DWELL_S - self._schedule.get_server_time() % DWELL_S):
                try:
                    self._check_interface()
                except (SnifferError, OSError) as error:
                    self._release_interface()
                    self._set_problem(str(error))
                    self._closing.wait(RETRY_INTERVAL_S)
        finally:
            # In this thread, because an interface index is valid only in its network namespace.
            self._release_interface()

    def _check_interface(self) -> None:
        if (capture_socket := self._socket) is None or capture_socket.has_failed:
            self._close_socket()
            self._open_interface()
            return
        self._update_channel()
        self.kernel_drops += capture_socket.read_drop_count()
        frame_count, now = interfaces.read_frame_count(self._name), time.monotonic()
        if frame_count > self._frame_count:
            self.last_frame_time = now
        self._frame_count = frame_count
        # Exponential backoff: each reset without a frame doubles the timeout, because the channel
        # may be idle.
        idle_before_reset_s = self._open_time - self.last_frame_time
        timeout_s = min(max(IDLE_TIMEOUT_S, idle_before_reset_s), 15 * IDLE_TIMEOUT_S)
        if now - max(self.last_frame_time, self._open_time) > timeout_s:
            log.warning("%s received no frame for %.0f s; resetting it", self._name, timeout_s)
            self._close_socket()
            interfaces.set_link_state(self._name, False)
            self._open_interface()

    def _open_interface(self) -> None:
        self._name = adapters.find_interface(self._requested_name, self._state_directory)
        interfaces.require_monitor_capable(self._name)
        state, initial_state = interfaces.read_state(self._name), self._initial_state
        if initial_state is None or initial_state.identity != state.identity:
            self._release_interface()
            self._initial_state = state
        capture_socket = CaptureSocket(self._name, interfaces.start_monitoring(self._name))
        capture_socket.attach_filter(self._with_data)
        self._frame_count = interfaces.read_frame_count(self._name)
        self._socket, self._open_time, self._tune_time = capture_socket, time.monotonic(), -math.inf
        self._set_problem(None)
        self._update_channel()
        log.info("listening on %s", self._name)
        if self._requested_name is None:
            try:
                adapters.save_default_adapter(self._name, self._state_directory)
            except OSError as error:
                log.warning("cannot save the adapter of %s: %s", self._name, error.strerror)

    def _update_channel(self) -> None:
        # The margin assigns a wait that ends slightly early to the new slot.
        slot = math.floor(self._schedule.get_server_time() / DWELL_S + 0.01)
        channel = self._schedule.get_slot_channel(slot)
        # Also retune periodically, because another program may have changed the channel.
        if channel != self._channel or time.monotonic() - self._tune_time > RETUNE_INTERVAL_S:
            self._channel, self._tune_time = channel, time.monotonic()
            try:
                interfaces.set_frequency(self._name, get_frequency_mhz(channel))
                self.warning = None
            except SnifferError as error:
                if not self.warning:
                    log.warning("cannot set %s to channel %d: %s", self._name, channel, error)
                self.warning = f"cannot set {self._name} to channel {channel}: {error}"

    def _release_interface(self) -> None:
        """Stop capturing, and restore the interface's mode and up/down state."""
        self._close_socket()
        state, self._initial_state = self._initial_state, None
        if state is not None:
            try:
                interfaces.restore_state(state)
            except (SnifferError, OSError) as error:
                log.warning("cannot restore the state of %s: %s", self._name, error)

    def _close_socket(self) -> None:
        with self._socket_lock:
            capture_socket, self._socket = self._socket, None
        if capture_socket is not None:
            capture_socket.close()
