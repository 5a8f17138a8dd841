"""The base class of live frame sources."""

import logging
import time

from probetrack_sniffer.capture.capture_file import Frame

# Bounds one iteration of the main loop, so that a flood of frames cannot delay batches.
MAX_FRAMES_PER_DRAIN = 2_000

log = logging.getLogger(__name__)


class FrameSource:
    """A live source of frames. All its timestamps are on the monotonic clock."""

    def __init__(self) -> None:
        self.until = time.monotonic()  # Watermark: no earlier frame will follow.
        self.last_frame_time = self.until  # Of any frame type.
        self.delay_s = 0.0  # The maximum delay from a frame's timestamp to its arrival.
        self.kernel_drops = 0
        self.problem: str | None = None  # Why capture has stopped, and the fix.
        self.warning: str | None = None  # A fault that does not stop capture.
        self.is_hopping = self.has_ended = False

    def drain_frames(self) -> list[Frame]:
        """Return the pending frames without blocking, and advance `until`."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
