"""How far a live site's watermark may advance, given how far each sniffer has reported.

The policy uses the times at which entries reached Redis, not those at which they were read. So a
worker with a backlog waits for the same sniffers as one without.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from probetrack.store.run_documents import SnifferKind
from probetrack.stream.status import CURRENT_S
from probetrack.track.bursts import BURST_GAP_S
from probetrack.track.silence import IDLE_TIMEOUT_S

# How long a site whose other sniffers are current waits for one that is not.
MAX_WAIT_S = 0.5
# After an outage sniffers reconnect one by one, and the site waits this long for the last.
RECONNECT_TIMEOUT_S = 10.0
# The longer the outage, the more readings a spool holds and the less the delay adds. So the timeout
# is this multiple of the outage, from RECONNECT_TIMEOUT_S up to the maximum.
OUTAGE_TIMEOUT_FACTOR, MAX_RECONNECT_TIMEOUT_S = 2.0, 60.0
# A site whose first readings are old waits this long for its other sniffers to start.
STARTUP_TIMEOUT_S = 5.0
# A lagging sniffer that sends nothing for this long has reached the end of a recording.
END_OF_RECORDING_TIMEOUT_S = 60.0
# Plain entries are not ordered, so their newest time is reduced by this margin.
_PLAIN_REORDER_MARGIN_S = 0.1
_REAL_TIME_KINDS = (SnifferKind.PACKED, SnifferKind.PLAIN)


class Frontier(NamedTuple):
    """One sniffer's progress."""

    kind: SnifferKind
    until: float  # it has sent all readings before this time
    arrival: float  # of its newest entry
    connected_since: float  # the first arrival after its latest disconnection
    delay_s: float = 0.0  # how long after its time a reading may arrive
    has_backlog: bool = False  # its stream has unread entries
    last_current: float = 0.0  # the arrival of its newest entry with lag_s <= CURRENT_S
    last_lagging: float = 0.0  # the arrival of its newest entry with lag_s > CURRENT_S
    has_clock_fault: bool = False  # its newest time is in the future, or far before `until`

    @property
    def lag_s(self) -> float:
        declared_delay_s = 0.0 if self.kind == SnifferKind.PLAIN else self.delay_s
        return self.arrival - self.until - declared_delay_s


class _WaitTimer(NamedTuple):
    updated_at: float
    until: float  # the sniffer's `until` at that time
    elapsed_s: float
    timeout_s: float = RECONNECT_TIMEOUT_S

    @property
    def is_running(self) -> bool:
        return self.elapsed_s < self.timeout_s


class WatermarkPolicy:
    def __init__(self) -> None:
        self._timers: dict[str, _WaitTimer] = {}

    def advance_watermark(
        self, watermark: float, frontiers: Mapping[str, Frontier], now: float, *, all_reported: bool
    ) -> float:
        """Return the next watermark: the minimum of the limits that the sniffers set.

        `frontiers` has the sniffers that have ever sent, and `all_reported` says whether that is
        all of the site's. The result is in [watermark, max(watermark, now)].
        """
        if not frontiers:
            return watermark
        all_frontiers = frontiers.values()
        backlogged = [f for f in all_frontiers if f.has_backlog and not _is_behind(f, watermark)]
        # Every relevant entry that arrived before this time has been read.
        horizon = min([now, *(f.arrival for f in backlogged)])
        sending = [f for f in all_frontiers if _is_sending(f, horizon)]
        current = [f for f in sending if f.kind in _REAL_TIME_KINDS and f.lag_s <= CURRENT_S]
        if not (watermark or all_reported):
            first_arrival = min(f.connected_since for f in all_frontiers)
            if now - first_arrival < (MAX_WAIT_S if current else STARTUP_TIMEOUT_S):
                return watermark
        leading_time = max((f.arrival - f.lag_s for f in current), default=None)
        resumed_at = min((f.connected_since for f in current or sending), default=horizon)

        on_time = [f for f in all_frontiers if _is_on_time(f, watermark, horizon)]
        # If an on-time sniffer has not lagged since another was last current, the fault is local.
        on_time_since = min((_get_on_time_since(f) for f in on_time), default=math.inf)
        lagging_plain_ids = {
            sniffer_id
            for sniffer_id, f in frontiers.items()
            if f.kind == SnifferKind.PLAIN
            and f.lag_s > CURRENT_S
            and _is_awaited(f, watermark, horizon)
        }

        limits, timers = [f.until for f in backlogged], {}
        for sniffer_id, frontier in frontiers.items():
            is_lagging, is_sending = frontier.lag_s > CURRENT_S, _is_sending(frontier, horizon)
            if frontier.has_clock_fault and is_lagging:
                continue
            has_local_lag = is_lagging and on_time_since < frontier.last_current
            if sniffer_id in lagging_plain_ids and len(lagging_plain_ids) <= len(on_time):
                complete_time = _get_complete_time(frontier, horizon)
                if has_local_lag:
                    limits.append(max(complete_time, horizon - frontier.delay_s - MAX_WAIT_S))
                    continue
                timers[sniffer_id] = self._advance_timer(sniffer_id, frontier, horizon, resumed_at)
                if timers[sniffer_id].is_running:
                    limits.append(complete_time)
            elif frontier.kind != SnifferKind.PACKED:
                if _is_awaited(frontier, watermark, horizon):
                    limits.append(_get_complete_time(frontier, horizon))
            elif _is_behind(frontier, watermark) and (is_lagging or not is_sending):
                continue
            elif has_local_lag and is_sending and frontier.connected_since <= frontier.last_current:
                # It was not disconnected, so it has no spool to send.
                limits.append(max(frontier.until, horizon - frontier.delay_s - CURRENT_S))
            elif leading_time is None and is_sending:  # All sniffers lag: follow the slowest.
                limits.append(frontier.until)
            elif (
                leading_time is None
                or frontier.arrival < resumed_at
                or self._is_catching_up(sniffer_id, frontier)
            ):
                # It was disconnected with the others, and has yet to send its spool.
                timers[sniffer_id] = self._advance_timer(sniffer_id, frontier, horizon, resumed_at)
                has_ended = is_lagging and horizon - frontier.arrival > END_OF_RECORDING_TIMEOUT_S
                if timers[sniffer_id].is_running and not has_ended:
                    limits.append(frontier.until)
            else:
                limits.append(max(frontier.until, leading_time - frontier.delay_s - MAX_WAIT_S))
        self._timers = timers
        limit = min(limits or [max(_get_complete_time(f, horizon) for f in all_frontiers)])
        return max(watermark, min(limit, now))

    def _is_catching_up(self, sniffer_id: str, frontier: Frontier) -> bool:
        return frontier.lag_s > (MAX_WAIT_S if sniffer_id in self._timers else CURRENT_S)

    def _advance_timer(
        self, sniffer_id: str, frontier: Frontier, horizon: float, resumed_at: float
    ) -> _WaitTimer:
        """Add the time for which others have been sending, less half of the sniffer's progress.

        So a sniffer that catches up at twice real time or faster never times out.
        """
        timer = self._timers.get(sniffer_id) or _WaitTimer(horizon, frontier.until, 0.0)
        interval_s = max(horizon - max(timer.updated_at, resumed_at), 0)
        elapsed_s = max(timer.elapsed_s + interval_s - (frontier.until - timer.until) / 2, 0)
        outage_timeout_s = OUTAGE_TIMEOUT_FACTOR * (resumed_at - frontier.arrival)
        timeout_s = max(timer.timeout_s, min(outage_timeout_s, MAX_RECONNECT_TIMEOUT_S))
        return _WaitTimer(horizon, frontier.until, elapsed_s, timeout_s)


def _is_behind(frontier: Frontier, watermark: float) -> bool:
    return frontier.until < watermark - MAX_WAIT_S


def _is_sending(frontier: Frontier, horizon: float) -> bool:
    max_gap_s = frontier.delay_s if frontier.kind == SnifferKind.POSTED else CURRENT_S
    return horizon - frontier.arrival <= max_gap_s


def _is_on_time(frontier: Frontier, watermark: float, horizon: float) -> bool:
    """Return whether the sniffer alone would keep the watermark moving with the clock."""
    if frontier.kind == SnifferKind.POSTED:
        return _is_awaited(frontier, watermark, horizon)
    return frontier.lag_s <= CURRENT_S and (
        _is_sending(frontier, horizon)
        if frontier.kind == SnifferKind.PACKED
        else _is_awaited(frontier, watermark, horizon)
    )


def _get_on_time_since(frontier: Frontier) -> float:
    return 0.0 if frontier.kind == SnifferKind.POSTED else frontier.last_lagging


def _is_awaited(frontier: Frontier, watermark: float, horizon: float) -> bool:
    """Return whether a sniffer that sends no heartbeats still limits the watermark."""
    idle_s = horizon - frontier.arrival
    if frontier.kind == SnifferKind.POSTED:
        return idle_s < 3 * frontier.delay_s
    if frontier.kind == SnifferKind.ENDED:
        return False
    if frontier.lag_s <= CURRENT_S:
        return idle_s < IDLE_TIMEOUT_S
    return idle_s <= CURRENT_S and not _is_behind(frontier, watermark)


def _get_complete_time(frontier: Frontier, horizon: float) -> float:
    """Return the time before which the sniffer is assumed to have no further reading."""
    if frontier.kind == SnifferKind.POSTED:
        return horizon - frontier.delay_s
    if frontier.kind != SnifferKind.PLAIN:
        return frontier.until
    if frontier.lag_s <= CURRENT_S:  # Its clock agrees with the server's.
        reported_time = frontier.until - _PLAIN_REORDER_MARGIN_S
        return max(reported_time, horizon - frontier.delay_s - MAX_WAIT_S)
    is_idle = horizon - frontier.arrival > CURRENT_S
    return frontier.until + (BURST_GAP_S if is_idle else -MAX_WAIT_S)
