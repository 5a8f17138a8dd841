"""Align the clocks of a live site's plain clients and posting sources with the other sniffers.

Agents time their readings by the server's clock, so together they are one clock, and the
reference. Without them the reference is the clock nearest to the server's.

The offsets are part of the sniffers' state, but the sample is only in memory. So an estimate
cannot be repeated after a crash, and the caller must journal the result of `estimate_offsets`.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import Floats, ReadingArray, allocate_readings
from probetrack.store.run_documents import SnifferKind, SnifferState
from probetrack.stream.batches import MAX_AHEAD_S
from probetrack.stream.status import CURRENT_S, has_own_clock
from probetrack.track.clocks.estimation import estimate_clocks
from probetrack.track.clocks.matching import compute_offsets_s
from probetrack.track.clocks.restarts import MAX_BOOT_TIME, TIMER_PERIOD_S
from probetrack.track.clocks.sample import ReadingSample, SampleArray
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer, parse_address

SAMPLE_CAPACITY = 20_000
SAMPLE_WINDOW_S = 600.0
MIN_ESTIMATE_INTERVAL_S = 5.0
# An estimate's cost is proportional to the number of clocks.
_ESTIMATE_INTERVAL_PER_CLOCK_S = 0.5
# A clock is compared with the server's over its rows that arrived this long before its newest.
_LEAD_WINDOW_S = 30.0
# The bonus of an uncorrected clock as a reference, so that two similar clocks do not alternate.
_REFERENCE_HYSTERESIS_S = 1.0

type _Sniffers = Mapping[str, SnifferState]


class LiveClockAligner:
    """`get_pseudonyms` returns the address hasher for a time."""

    def __init__(
        self, sniffer_ids: Sequence[str], get_pseudonyms: Callable[[float], Pseudonymizer]
    ) -> None:
        self._sniffer_ids, self._get_pseudonyms = sniffer_ids, get_pseudonyms
        self._server_index = len(sniffer_ids)  # the `sniffer` of the agents' rows in the sample
        self._estimated_at = -math.inf
        self.clear_sample()

    def clear_sample(self) -> None:
        self._sample = ReadingSample(SAMPLE_CAPACITY)
        # (time, arrival, device, sequence, sniffer index) of this step's plain entries.
        self._plain_rows: list[tuple[float, float, int, int, int]] = []

    def correct_plain_time(
        self, sniffer: SnifferState, sniffer_index: int, time: float, name: str, sequence: int
    ) -> float:
        """Sample the sniffer's newest entry, which is plain, and return its corrected time."""
        arrival = sniffer["arrival"]
        # By the key of its arrival: a wrong time may be in another key day than its neighbours'.
        address = parse_address(name)
        device = (
            self._get_pseudonyms(arrival).hash_address(address)
            if address
            else encode_device_name(name)
        )
        self._plain_rows.append((time, arrival, device, sequence, sniffer_index))
        offset_s = sniffer.get("clock_offset_s", 0.0)
        if abs(offset_s) > MAX_AHEAD_S and abs(time - arrival) <= CURRENT_S:  # Its clock was set.
            offset_s = sniffer["clock_offset_s"] = 0.0
        elif time < TIMER_PERIOD_S and abs(time + TIMER_PERIOD_S - offset_s - arrival) <= CURRENT_S:
            offset_s = sniffer["clock_offset_s"] = offset_s - TIMER_PERIOD_S
        return time - offset_s

    def correct_batches(
        self, sniffers: _Sniffers, readings: ReadingArray, arrivals: Floats
    ) -> None:
        """Sample one step's readings, and correct in place those that sources posted."""
        if self._plain_rows:
            plain = allocate_readings(len(self._plain_rows))
            plain["time"], plain_arrivals, plain["device"], plain["sequence"], plain["sniffer"] = (
                zip(*self._plain_rows, strict=True)
            )
            self._sample.add_readings(plain, np.array(plain_arrivals))
            self._plain_rows = []
        if not (own_clocks := self._select_own_clocks(sniffers)):
            return
        # By sniffer index. The sample omits index -1, which is for the plain entries it has.
        clock_indexes = np.full(self._server_index, self._server_index)
        offsets_s = np.zeros(self._server_index)
        for index, sniffer in own_clocks.items():
            if sniffer["kind"] == SnifferKind.PLAIN:
                clock_indexes[index] = -1
            else:
                clock_indexes[index], offsets_s[index] = index, sniffer.get("clock_offset_s", 0.0)
        by_clock = readings.copy()
        by_clock["sniffer"] = clock_indexes[readings["sniffer"]]
        self._sample.add_readings(by_clock, arrivals)
        readings["time"] -= offsets_s[readings["sniffer"]]

    def estimate_offsets(self, sniffers: _Sniffers, now: float) -> dict[str, float]:
        """Return the offsets that have changed, by sniffer id, if an estimate is due."""
        own_clocks = self._select_own_clocks(sniffers)
        interval_s = max(MIN_ESTIMATE_INTERVAL_S, _ESTIMATE_INTERVAL_PER_CLOCK_S * len(own_clocks))
        if abs(now - self._estimated_at) < interval_s:
            return {}
        self._estimated_at = now
        self._sample.discard_rows(now - SAMPLE_WINDOW_S)
        rows = self._sample.get_rows()
        rows = rows.compress(np.isin(rows["sniffer"], [*own_clocks, self._server_index]))
        recent_rows = {
            index: _select_recent_rows(rows.compress(rows["sniffer"] == index))
            for index in np.unique(rows["sniffer"]).tolist()
            if index != self._server_index
        }
        old_offsets_s = {index: own_clocks[index].get("clock_offset_s") for index in recent_rows}
        priorities = {self._server_index: math.inf} | {
            index: _REFERENCE_HYSTERESIS_S * (not old_offsets_s[index])
            - abs(_compute_lead_s(recent))
            for index, recent in recent_rows.items()
        }
        changes = {}
        for index, (reference, segments) in estimate_clocks(rows, priorities).items():
            if index == self._server_index:
                continue
            last_arrival = recent_rows[index]["arrival"].max(keepdims=True)
            offset_s = float(compute_offsets_s(segments, last_arrival)[0])
            if reference != self._server_index:
                offset_s += _get_reference_offset_s(
                    recent_rows[reference], old_offsets_s[reference] or 0.0
                )
            if (offset_s := round(offset_s, 3) + 0.0) != old_offsets_s[index]:
                changes[self._sniffer_ids[index]] = offset_s
        return changes

    def _select_own_clocks(self, sniffers: _Sniffers) -> dict[int, SnifferState]:
        return {
            index: sniffers[sniffer_id]
            for index, sniffer_id in enumerate(self._sniffer_ids)
            if sniffer_id in sniffers and has_own_clock(sniffers[sniffer_id])
        }


def apply_offsets(sniffers: _Sniffers, offsets_s: Mapping[str, float]) -> None:
    for sniffer_id in offsets_s.keys() & sniffers.keys():
        sniffers[sniffer_id]["clock_offset_s"] = offsets_s[sniffer_id]


def _select_recent_rows(rows: SampleArray) -> SampleArray:
    return rows.compress(rows["arrival"] >= rows["arrival"].max() - _LEAD_WINDOW_S)


def _compute_lead_s(rows: SampleArray) -> float:
    """Return how far the clock is ahead of the server's, less the delay of its faster entries."""
    return float(np.quantile(rows["time"] - rows["arrival"], 0.9, method="higher"))


def _get_reference_offset_s(rows: SampleArray, old_offset_s: float) -> float:
    """Return the offset of a reference that is not the server's clock.

    Old times may be a recording, and stay. Times from boot or in the future are moved to their
    arrival, provided that they advance at the rate of the server's clock.
    """
    lead_s = _compute_lead_s(rows)
    offset_s = min(0.0, old_offset_s, key=lambda offset_s: abs(lead_s - offset_s))
    is_impossible = lead_s - offset_s > CURRENT_S or rows["time"].max() - offset_s < MAX_BOOT_TIME
    is_real_time = np.ptp(rows["time"] - rows["arrival"]) <= CURRENT_S < np.ptp(rows["arrival"]) / 2
    return lead_s if is_impossible and is_real_time else offset_s
