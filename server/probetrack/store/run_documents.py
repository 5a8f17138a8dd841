"""The JSON documents that a run stores. Every key and enum value is part of the stored format.

They are TypedDicts because the worker updates them for each stream entry and serialises them as
they are. Times are Unix seconds; an arrival is the time of an entry's id, by Redis's clock.
"""

from enum import StrEnum
from typing import Any, NotRequired, TypedDict

# The upper bounds of the buckets of `latency_counts`, which has one more for larger values.
LATENCY_BOUNDS_S = (0.3, 0.4, 0.5, 0.75, 1.0, 2.0, 5.0, 15.0, 60.0)

# An agent's report about itself. Any client can write one, so its keys and types are unchecked.
type AgentStatus = dict[str, Any]
# The id of the last processed entry, by stream key.
type StreamOffsets = dict[str, str]


class SnifferKind(StrEnum):
    PACKED = "packed"  # batches and heartbeats, each with a time that no later reading precedes
    PLAIN = "plain"  # single readings
    POSTED = "posted"  # another system's reports, which arrive within its declared delay or never
    ENDED = "ended"  # a capture file that has been sent completely


class SnifferState(TypedDict):
    """What the worker has recorded about one sniffer's stream."""

    kind: SnifferKind  # a plain str after loading, so compare it with ==
    boots: list[tuple[str, int]]  # (boot id, last batch sequence number), most recent last
    counts: dict[str, int]  # readings and batches, by outcome: "accepted", "late", ...
    last: dict[str, float]  # the latest arrival with each outcome
    arrival: float  # of the latest entry
    since: float  # the first arrival after the latest disconnection
    status: AgentStatus
    delay_s: float  # how long after its time a reading may arrive
    gap_s: NotRequired[float]  # between the last two arrivals
    until: NotRequired[float]  # it has sent all readings before this time
    last_current: NotRequired[float]  # the latest arrival with a lag of at most CURRENT_S
    last_lagging: NotRequired[float]  # the latest arrival with a greater lag
    has_clock_fault: NotRequired[bool]
    rssi_error_count: NotRequired[int]  # readings with no usable RSSI since the last accepted one
    is_silent: NotRequired[bool]  # it receives nothing while another sniffer is busy
    is_site_silent: NotRequired[bool]  # all sniffers stopped receiving abruptly
    clock_offset_s: NotRequired[float]  # subtracted from its times, if it has its own clock


class LiveSourceState(TypedDict):
    sniffers: dict[str, SnifferState]
    watermark: float


class ReplaySourceState(TypedDict):
    chunks: int  # how many have been processed, and so the index of the next
    watermark: float | None  # None after the last chunk
    skipped: dict[str, int]  # readings, by cause


type SourceState = LiveSourceState | ReplaySourceState


class RunStatus(TypedDict, total=False):
    """The `runs.status` column, which the API reads. It is empty before the first commit."""

    watermark: float | None  # None before the first step and after the last
    offsets: StreamOffsets
    positions: int
    passers_by: int
    latency_counts: list[int]
    latency_sum_s: float
    sniffers: dict[str, SnifferState]  # live run only
    chunks: int  # replay only
    skipped: dict[str, int]  # replay only
    purged: bool  # a replay with no chunks in Redis and no state about devices


class JournalStep(TypedDict):
    """The inputs of one step that depend on the wall clock, so that it can be repeated."""

    ends: StreamOffsets
    clock_offsets_s: NotRequired[dict[str, float]]  # new estimates, which apply after this step
    watermark: float
    down: list[str]  # the ids of offline sniffers
    max_arrival: NotRequired[float | None]  # see `limit_arrivals`; absent up to release 0.2.0
