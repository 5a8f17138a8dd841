"""A capture read from a pipe. Its frames arrive late, with another machine's timestamps."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from probetrack_sniffer.capture.capture_file import Frame
from probetrack_sniffer.capture.frame_source import MAX_FRAMES_PER_DRAIN, FrameSource
from probetrack_sniffer.errors import SnifferError

# By default, tcpdump delivers its buffered frames once a second.
INITIAL_DELAY_S, MAX_DELAY_S = 1.5, 30.0
_DELAY_MARGIN_S = 0.2
_WINDOW_S = 300
_WARM_UP_S = 30  # For this long, the reported delay is at least INITIAL_DELAY_S.
# The duration and frame count that `is_recording` examines.
_DETECTION_S, _DETECTION_FRAME_COUNT = 0.5, 2_000
_BACKWARD_STEP_THRESHOLD_S = 1.0

# Monotonic arrival time, and the frame.
ArrivedFrame = tuple[float, Frame]


@dataclass(slots=True)
class _Bucket:
    """Statistics of the frames that arrived within one second of `start_time`."""

    start_time: float
    min_offset_s: float = math.inf  # Of arrival time minus remote timestamp.
    max_delay_s: float = 0.0


class RemoteClock:
    """Converts remote timestamps to local monotonic time with a sliding-window minimum filter.

    offset = min(arrival time - remote timestamp) over the last _WINDOW_S, which assumes that the
    fastest frame had no delay. A backward step of the remote clock resets the window.
    """

    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque()
        self._previous_remote_time = -math.inf
        self._first_arrival_time = math.inf
        self.delay_s = INITIAL_DELAY_S

    def convert_timestamps(self, arrived_frames: list[ArrivedFrame]) -> list[Frame]:
        """Return the frames with local timestamps, and update `delay_s`."""
        buckets = self._buckets
        for arrival_time, (remote_time, _, _) in arrived_frames:
            if remote_time < self._previous_remote_time - _BACKWARD_STEP_THRESHOLD_S:
                buckets.clear()
            self._previous_remote_time = remote_time
            if not buckets or arrival_time >= buckets[-1].start_time + 1:
                buckets.append(_Bucket(arrival_time))
            buckets[-1].min_offset_s = min(buckets[-1].min_offset_s, arrival_time - remote_time)
        now, _ = arrived_frames[-1]
        while buckets[0].start_time < now - _WINDOW_S:
            buckets.popleft()
        offset_s = min(bucket.min_offset_s for bucket in buckets)

        frames = []
        for arrival_time, (remote_time, link_type, data) in arrived_frames:
            local_time = min(remote_time + offset_s, arrival_time)
            frames.append((local_time, link_type, data))
            buckets[-1].max_delay_s = max(buckets[-1].max_delay_s, arrival_time - local_time)

        self._first_arrival_time = min(self._first_arrival_time, now)
        min_delay_s = INITIAL_DELAY_S if now - self._first_arrival_time < _WARM_UP_S else 0
        observed_delay_s = max(bucket.max_delay_s for bucket in buckets)
        self.delay_s = min(max(observed_delay_s + _DELAY_MARGIN_S, min_delay_s), MAX_DELAY_S)
        return frames


class PipeInput(FrameSource):
    def __init__(self, frames: Iterator[Frame]) -> None:
        super().__init__()
        self._queue: queue.Queue[ArrivedFrame | SnifferError | None] = queue.Queue(
            _DETECTION_FRAME_COUNT
        )
        self._clock, self._reader_finished = RemoteClock(), threading.Event()
        self.delay_s, self.until = INITIAL_DELAY_S, self.until - INITIAL_DELAY_S
        threading.Thread(target=self._enqueue_frames, args=[frames], daemon=True).start()

    def _enqueue_frames(self, frames: Iterator[Frame]) -> None:
        try:
            for frame in frames:
                self._queue.put((time.monotonic(), frame))
            self._queue.put(None)
        except SnifferError as error:
            self._queue.put(error)
        self._reader_finished.set()

    def is_recording(self) -> bool:
        """Return whether the pipe carries a finished capture (`cat FILE |`), not a live one.

        A finished capture ends at once, or its timestamps advance much faster than real time.
        """
        if self._reader_finished.wait(_DETECTION_S):
            return True
        with self._queue.mutex:
            arrived_frames = [item for item in self._queue.queue if isinstance(item, tuple)]
        times = [remote_time for _, (remote_time, _, _) in arrived_frames]
        return len(times) == _DETECTION_FRAME_COUNT and times[-1] - times[0] > 10 * _DETECTION_S

    def read_original_frames(self) -> Iterator[Frame]:
        """Yield all frames with their original timestamps, until the pipe ends."""
        while item := self._queue.get():
            if isinstance(item, SnifferError):
                raise item
            _, frame = item
            yield frame

    def drain_frames(self) -> list[Frame]:
        now, arrived_frames = time.monotonic(), []
        for _ in range(min(self._queue.qsize(), MAX_FRAMES_PER_DRAIN)):
            if isinstance(item := self._queue.get(), SnifferError):
                raise item
            if item is None:
                self.has_ended = True
            else:
                arrived_frames.append(item)
        frames = self._clock.convert_timestamps(arrived_frames) if arrived_frames else []
        if frames:
            self.last_frame_time, self.delay_s = now, self._clock.delay_s
        self.until = now if self.has_ended else max(self.until, now - self.delay_s)
        self.warning = "frames arrive late; pass -U to tcpdump" if self.delay_s > 5 else None
        return frames
