"""Infer outages from the bursts alone, for recordings and for sniffers that send no heartbeats.

Silence is an outage only if it is improbable at the preceding rate. If a sniffer's last n events
of a Poisson process took T seconds, a gap of 3 T has a predictive probability of 4**-(n - 1),
which is 4e-6 for n = _EVENT_COUNT. T is the longer of two spans:

- that of the last n distinct sources, so that the departure of one frequent transmitter is no
  outage. A source is a fixed address, or one second's randomised addresses.
- that of the last n seconds with a burst, so that a scanner's reporting interval is no outage.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.identifiers import map_id_indexes
from probetrack.common.jit import kernel
from probetrack.common.records import (
    Bools,
    BurstArray,
    Bursts,
    CheckpointArrays,
    Floats,
    MeasurementArray,
)

# The maximum timeout. A sniffer that sends no heartbeats is offline after this long a silence.
IDLE_TIMEOUT_S = 600.0

_EVENT_COUNT, _TIMEOUT_SPANS = 10, 3.0
# A sniffer is busy while its last _EVENT_COUNT sources are within _BUSY_SPAN_S. It is evidence
# about other sniffers after _MIN_BUSY_S, which excludes one group that walks through the site.
_BUSY_SPAN_S, _MIN_BUSY_S = 60.0, 300.0
# An outage of one sniffer is assumed to end once no sniffer has _EVENT_COUNT sources in this time.
_QUIET_SPAN_S = 300.0
_EVALUATION_INTERVAL_S = 5.0
# Sources are compared by their remainder, so that the state identifies no device.
_SOURCE_KEY_COUNT = 251

# The columns of the state, which has a row for each sniffer and a last row for the whole site.
# The three lists have _EVENT_COUNT columns each, newest first, and start as -inf.
_SOURCE_KEYS, _SOURCE_TIMES, _SECOND_TIMES = 0, _EVENT_COUNT, 2 * _EVENT_COUNT
_LAST_BURST_TIME, _OLDEST_SOURCE_TIME = _SOURCE_TIMES, _SOURCE_TIMES + _EVENT_COUNT - 1
# These two are inf while the condition is false.
_BUSY_SINCE, _SILENT_SINCE = 3 * _EVENT_COUNT, 3 * _EVENT_COUNT + 1
_INITIAL_ROW = np.array([-np.inf] * _BUSY_SINCE + [np.inf, np.inf])


class Outage(NamedTuple):
    """An interval without usable readings. It is detected some time after `start`."""

    sniffer_mask: Bools  # (S,)
    start: float
    end: float  # infinite if it continues


class Silence(NamedTuple):
    sniffer_mask: Bools  # (S,) True for a sniffer that is silent while another one is busy
    is_site_wide: bool  # all sniffers stopped abruptly, at most IDLE_TIMEOUT_S ago


class SilenceDetector:
    """The results do not depend on how the bursts are batched."""

    def __init__(self, sniffer_ids: list[str]) -> None:
        self._sniffer_ids = sniffer_ids
        self._state = np.tile(_INITIAL_ROW, (len(sniffer_ids) + 1, 1))
        self._ended_outages: list[Outage] = []

    def split_bursts(self, bursts: Bursts) -> Iterator[tuple[slice, Bools]]:
        """Consume `bursts`, and yield each range of rows with its constant silent mask (S,)."""
        row_count = len(bursts.rows)
        if not row_count:
            return
        # Bursts close up to a second out of time order.
        times = np.append(self._state[-1, _LAST_BURST_TIME], bursts.rows["time"])
        times, follows_outage = np.maximum.accumulate(times), np.zeros(row_count, np.bool_)
        start, end = 0, -1
        while end < row_count:
            silent_since = self._state[:-1, _SILENT_SINCE].copy()
            end = _update_until_change(self._state, *bursts, times[1:], end + 1, follows_outage)
            if start < end:
                yield slice(start, end), silent_since < np.inf
            if end < row_count:
                has_ended = self._state[:-1, _SILENT_SINCE] != silent_since
                self._ended_outages += _list_outages(has_ended, silent_since, times[end + 1])
            start = end
        all_sniffers = np.ones(len(self._sniffer_ids), np.bool_)
        self._ended_outages += [
            Outage(all_sniffers, times[row], times[row + 1])
            for row in np.flatnonzero(follows_outage)
        ]

    def get_silence(self, watermark: float) -> Silence:
        sniffers, site = self._state[:-1], self._state[-1]
        newest_source_time = sniffers[:, _OLDEST_SOURCE_TIME].max(initial=-np.inf)
        is_busy = watermark <= newest_source_time + _QUIET_SPAN_S
        timeout_s, silence_s = _compute_timeout_s(site), watermark - float(site[_LAST_BURST_TIME])
        return Silence(
            (sniffers[:, _SILENT_SINCE] < np.inf) & is_busy, timeout_s < silence_s <= IDLE_TIMEOUT_S
        )

    def collect_outages(self, watermark: float, is_rejected: Bools) -> list[Outage]:
        """Return the outages that continue, and those that ended since the previous call.

        `is_rejected` (S,) is True for an offline sniffer whose readings are unusable. Its outage
        began after its last burst.
        """
        outages, self._ended_outages = self._ended_outages, []
        sniffers, all_sniffers = self._state[:-1], np.ones_like(is_rejected)
        outages += _list_outages(all_sniffers, sniffers[:, _SILENT_SINCE], math.inf)
        outages += _list_outages(is_rejected, sniffers[:, _LAST_BURST_TIME], math.inf)
        if self.get_silence(watermark).is_site_wide:
            outages.append(Outage(all_sniffers, self._state[-1, _LAST_BURST_TIME], math.inf))
        return outages

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {"silence": self._state.copy()}

    def restore_checkpoint(self, saved: CheckpointArrays, saved_sniffer_ids: list[str]) -> None:
        if "silence" in saved:  # Absent up to release 0.2.0.
            indexes = map_id_indexes(self._sniffer_ids, saved_sniffer_ids)
            self._state[:-1][indexes >= 0] = saved["silence"][indexes[indexes >= 0]]
            self._state[-1] = saved["silence"][-1]


def _list_outages(sniffer_mask: Bools, starts: Floats, end: float) -> list[Outage]:
    """Group the selected sniffers by their `starts` (S,), where inf means no outage."""
    return [
        Outage(sniffer_mask & (starts == start), start, end)
        for start in sorted(set(starts[sniffer_mask].tolist()) - {math.inf})
    ]


@kernel
def _update_until_change(
    state: Floats,
    bursts: BurstArray,
    measurements: MeasurementArray,
    times: Floats,
    start: int,
    follows_outage: Bools,
) -> int:
    """Process bursts from `start`, up to and including one that changes _SILENT_SINCE.

    Return that burst's index, or the number of bursts. Set `follows_outage` for each burst that
    ends a site-wide outage.
    """
    site = state[-1]
    for i in range(start, len(bursts)):
        burst, time, previous_time = bursts[i], times[i], site[_LAST_BURST_TIME]
        follows_outage[i] = _compute_timeout_s(site) < time - previous_time <= IDLE_TIMEOUT_S
        has_changed = False
        if time // _EVALUATION_INTERVAL_S * _EVALUATION_INTERVAL_S > previous_time:
            has_changed = _evaluate_sniffers(state[:-1], time)
        key = (int(time) if burst["randomized"] else burst["device"]) % _SOURCE_KEY_COUNT
        _add_event(site, key, time)
        for j in range(burst["first"], burst["first"] + burst["count"]):
            sniffer = state[measurements[j]["sniffer"]]
            _add_event(sniffer, key, time)
            has_changed |= sniffer[_SILENT_SINCE] < np.inf
            sniffer[_SILENT_SINCE] = np.inf
        if has_changed:
            return i
    return len(bursts)


@kernel
def _add_event(row: Floats, key: int, time: float) -> None:
    """Move the source `key` to the front of its list, and record the second of `time`."""
    index = 0
    while index < _EVENT_COUNT - 1 and row[_SOURCE_KEYS + index] != key:
        index += 1
    for i in range(index, 0, -1):
        row[_SOURCE_KEYS + i] = row[_SOURCE_KEYS + i - 1]
        row[_SOURCE_TIMES + i] = row[_SOURCE_TIMES + i - 1]
    row[_SOURCE_KEYS], row[_SOURCE_TIMES] = key, time
    if time >= row[_SECOND_TIMES] + 1:
        for i in range(_EVENT_COUNT - 1, 0, -1):
            row[_SECOND_TIMES + i] = row[_SECOND_TIMES + i - 1]
        row[_SECOND_TIMES] = time


@kernel
def _compute_timeout_s(row: Floats) -> float:
    span_start = min(row[_OLDEST_SOURCE_TIME], row[_SECOND_TIMES + _EVENT_COUNT - 1])
    if span_start == -np.inf:
        return IDLE_TIMEOUT_S
    return float(min(_TIMEOUT_SPANS * (row[_LAST_BURST_TIME] - span_start), IDLE_TIMEOUT_S))


@kernel
def _evaluate_sniffers(sniffers: Floats, time: float) -> bool:
    """Update _BUSY_SINCE and _SILENT_SINCE, and return whether the latter changed."""
    busy_since, newest_source_time = np.inf, -np.inf
    for row in sniffers:
        is_busy = time - row[_OLDEST_SOURCE_TIME] <= _BUSY_SPAN_S
        row[_BUSY_SINCE] = min(row[_BUSY_SINCE], time) if is_busy else np.inf
        busy_since = min(busy_since, row[_BUSY_SINCE])
        newest_source_time = max(newest_source_time, row[_OLDEST_SOURCE_TIME])
    has_changed = False
    for row in sniffers:
        last_time, silent_since = row[_LAST_BURST_TIME], row[_SILENT_SINCE]
        if time - newest_source_time > _QUIET_SPAN_S:
            row[_SILENT_SINCE] = np.inf
        elif silent_since == np.inf and time - busy_since >= _MIN_BUSY_S:
            # Silence from before the busy period is no evidence.
            start = max(last_time, busy_since)
            timeout_s = _compute_timeout_s(row) if last_time >= busy_since else IDLE_TIMEOUT_S
            if time - start > timeout_s and newest_source_time > last_time:
                row[_SILENT_SINCE] = start
        has_changed |= row[_SILENT_SINCE] != silent_since
    return has_changed
