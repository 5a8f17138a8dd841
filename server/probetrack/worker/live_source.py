"""A live site's input: one stream for each sniffer, of packed batches or plain entries."""

import math
from collections.abc import Callable

import numpy as np

from probetrack.common.identifiers import Labels, encode_device_name
from probetrack.common.records import NO_SIGNATURE, UNKNOWN_SNIFFER, Ints, ReadingArray
from probetrack.store.run_documents import LiveSourceState, SnifferKind, SnifferState
from probetrack.store.sites import StoredSite
from probetrack.stream.batches import MAX_AHEAD_S, parse_plain_entry, unpack_records
from probetrack.stream.entries import Entries, Entry
from probetrack.stream.keys import get_readings_key
from probetrack.stream.status import CURRENT_S, MAX_DELAY_S, find_down_causes, get_status_number
from probetrack.track.silence import Silence
from probetrack.track.validation import ReadingStatus
from probetrack.worker.live_clocks import LiveClockAligner
from probetrack.worker.reading_source import WatermarkUpdate
from probetrack.worker.watermark import Frontier, WatermarkPolicy
from probetrack_sniffer.protocol.batch import BATCH_FIELD, RECORD, DamagedBatchError, unpack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer, is_randomized, parse_address

MAX_UNKNOWN_SNIFFERS = 100
READINGS_PER_STEP = 150_000
# An agent sends at least five times a second, so a longer gap means that it was disconnected.
DISCONNECTION_GAP_S = 1.5
_MAX_BOOT_IDS = 8
# The time constant with which the estimate of a plain client's delay decays.
_DELAY_DECAY_S = 60.0


class LiveReadingSource:
    """`get_pseudonyms` returns the address hasher for a reading's time."""

    def __init__(
        self, site: StoredSite, labels: Labels, get_pseudonyms: Callable[[float], Pseudonymizer]
    ) -> None:
        self._labels, self._get_pseudonyms = labels, get_pseudonyms
        self._index_by_id = {name: index for index, name in enumerate(site.plan.sniffer_ids)}
        self._key_prefix = get_readings_key(site.id, "")
        self._watermark_policy = WatermarkPolicy()
        self._readings_per_entry = 1_000.0
        self.clocks = LiveClockAligner(site.plan.sniffer_ids, get_pseudonyms)
        self.state = LiveSourceState(sniffers={}, watermark=0.0)
        # The sniffers that have a stream. Those that the plan does not list are read too, so that
        # the API reports them and their streams are trimmed.
        self.discovered_sniffers: set[str] = set()

    def list_stream_keys(self) -> list[str]:
        unknown_ids = sorted(self.discovered_sniffers - self._index_by_id.keys())
        sniffer_ids = [*self._index_by_id, *unknown_ids[:MAX_UNKNOWN_SNIFFERS]]
        return [self._key_prefix + sniffer_id for sniffer_id in sniffer_ids]

    def get_read_count(self) -> int:
        readings_per_stream = READINGS_PER_STEP / max(len(self._index_by_id), 1)
        return int(np.clip(readings_per_stream / max(self._readings_per_entry, 5), 2, 2_000))

    def decode_entries(self, entries: Entries) -> ReadingArray:
        payloads, sniffer_indexes, arrivals = [], [], []
        for key, stream in entries.items():
            sniffer_id = key.removeprefix(self._key_prefix)
            sniffer = self._get_or_create_sniffer(sniffer_id)
            sniffer_index = self._index_by_id.get(sniffer_id, UNKNOWN_SNIFFER)
            for entry in stream:
                arrival = entry.arrival
                gap_s = arrival - sniffer["arrival"]
                if gap_s > DISCONNECTION_GAP_S:
                    sniffer["since"] = arrival
                sniffer["gap_s"], sniffer["arrival"] = gap_s, arrival
                try:
                    if BATCH_FIELD in entry.fields:
                        records = self._decode_batch(entry, sniffer)
                    else:
                        records = self._decode_plain(entry, sniffer, sniffer_index)
                except DamagedBatchError:
                    _count_outcome(sniffer, "damaged_batch", 1)
                    continue
                if sniffer_index != UNKNOWN_SNIFFER:
                    payloads.append(records)
                    sniffer_indexes.append(sniffer_index)
                    arrivals.append(arrival)
                elif records:
                    _count_outcome(sniffer, "unknown_sniffer", len(records) // RECORD.size)
        readings = unpack_records(b"".join(payloads))
        record_counts = np.array([len(payload) // RECORD.size for payload in payloads], np.int64)
        readings["sniffer"] = np.repeat(sniffer_indexes, record_counts)
        reading_arrivals = np.repeat(arrivals, record_counts)
        self.clocks.correct_batches(self.state["sniffers"], readings, reading_arrivals)
        is_in_future = readings["time"] > reading_arrivals + MAX_AHEAD_S
        readings["time"][is_in_future] = np.nan
        if payloads:
            self._readings_per_entry = len(readings) / len(payloads)
        return readings

    def _get_or_create_sniffer(self, sniffer_id: str) -> SnifferState:
        """At MAX_UNKNOWN_SNIFFERS, a new unknown sniffer evicts the least recently seen one."""
        sniffers = self.state["sniffers"]
        if sniffer_id not in sniffers:
            unknown_ids = [other for other in sniffers if other not in self._index_by_id]
            if sniffer_id not in self._index_by_id and len(unknown_ids) >= MAX_UNKNOWN_SNIFFERS:
                del sniffers[min(unknown_ids, key=lambda name: (sniffers[name]["arrival"], name))]
            sniffers[sniffer_id] = SnifferState(
                boots=[],
                counts={},
                last={},
                arrival=0.0,
                since=0.0,
                status={},
                kind=SnifferKind.PACKED,
                delay_s=0.0,
            )
        return sniffers[sniffer_id]

    def _decode_batch(self, entry: Entry, sniffer: SnifferState) -> bytes:
        """Return the batch's packed records, or none if it is a duplicate."""
        batch = unpack_batch(entry.fields[BATCH_FIELD])
        sequence_by_boot, boot_id = dict(sniffer["boots"]), str(batch.boot_id)
        is_new_boot = boot_id not in sequence_by_boot
        if batch.sequence <= sequence_by_boot.pop(boot_id, -1):
            _count_outcome(sniffer, "resent_batch", 1)
            return b""
        sniffer["boots"] = [*sequence_by_boot.items(), (boot_id, batch.sequence)][-_MAX_BOOT_IDS:]
        if batch.status or is_new_boot:
            status = {key: value for key, value in batch.status.items() if _is_storable(key, value)}
            sniffer["status"] = status
            sniffer["delay_s"] = min(get_status_number(status, "delay_s"), MAX_DELAY_S)
        status = sniffer["status"]
        kind = SnifferKind.POSTED if "source" in status else SnifferKind.PACKED
        _advance_frontier(sniffer, batch.until, SnifferKind.ENDED if status.get("ended") else kind)
        return batch.records

    def _decode_plain(self, entry: Entry, sniffer: SnifferState, sniffer_index: int) -> bytes:
        """Return the entry as one packed record."""
        time, name, rssi, frequency, sequence, randomized = parse_plain_entry(entry.fields)
        time = self.clocks.correct_plain_time(sniffer, sniffer_index, time, name, sequence)
        if address := parse_address(name):
            device, randomized = (
                self._get_pseudonyms(time).hash_address(address),
                is_randomized(address),
            )
        else:
            device = encode_device_name(name, self._labels)
        # A plain client declares no delay, so estimate it as an exponentially decaying maximum.
        if 0 <= (delay_s := sniffer["arrival"] - time) <= CURRENT_S:
            decayed_s = sniffer["delay_s"] * math.exp(-max(sniffer["gap_s"], 0) / _DELAY_DECAY_S)
            sniffer["delay_s"] = max(delay_s, min(decayed_s, CURRENT_S))
        sniffer["status"].clear()  # It is from an agent that this client has replaced.
        _advance_frontier(sniffer, time, SnifferKind.PLAIN)
        return RECORD.pack(time, device, NO_SIGNATURE, rssi, frequency, sequence, randomized)

    def compute_watermark(self, now: float, backlogged_keys: set[str]) -> WatermarkUpdate:
        sniffers = self.state["sniffers"]
        frontiers = {
            sniffer_id: Frontier(
                kind=sniffer["kind"],
                until=sniffer["until"],
                arrival=sniffer["arrival"],
                connected_since=sniffer["since"],
                delay_s=sniffer["delay_s"],
                has_backlog=self._key_prefix + sniffer_id in backlogged_keys,
                last_current=sniffer.get("last_current", 0.0),
                last_lagging=sniffer.get("last_lagging", 0.0),
                has_clock_fault=sniffer.get("has_clock_fault", False),
            )
            for sniffer_id, sniffer in sniffers.items()
            if sniffer_id in self._index_by_id and "until" in sniffer
        }
        all_reported = len(frontiers) == len(self._index_by_id)
        self.state["watermark"] = watermark = self._watermark_policy.advance_watermark(
            self.state["watermark"], frontiers, now, all_reported=all_reported
        )
        down_causes = find_down_causes(self._index_by_id, sniffers, watermark)
        return WatermarkUpdate(watermark, list(down_causes))

    def record_silence(self, silence: Silence) -> None:
        for sniffer_id, is_silent in zip(self._index_by_id, silence.sniffer_mask, strict=True):
            if sniffer := self.state["sniffers"].get(sniffer_id):
                sniffer["is_silent"] = bool(is_silent)
                sniffer["is_site_silent"] = silence.is_site_wide

    def is_ahead_of(self, max_time: float) -> bool:
        """Return whether the watermark or any sniffer's last arrival is after `max_time`."""
        arrivals = [sniffer["arrival"] for sniffer in self.state["sniffers"].values()]
        return max([self.state["watermark"], *arrivals]) > max_time

    def rewind_state(self, now: float, watermark: float) -> None:
        """Continue from `watermark` after a clock step back, with no time later than `now`."""
        self.state["watermark"], self._watermark_policy = watermark, WatermarkPolicy()
        self.clocks.clear_sample()
        for sniffer in self.state["sniffers"].values():
            sniffer.pop("until", None)
            sniffer.pop("last_current", None)
            sniffer.pop("last_lagging", None)
            sniffer["arrival"] = min(sniffer["arrival"], now)
            sniffer["since"] = min(sniffer["since"], now)
            sniffer["last"] = {name: time for name, time in sniffer["last"].items() if time <= now}

    def count_readings(self, readings: ReadingArray, reading_statuses: Ints) -> None:
        sniffer_ids, status_count = list(self._index_by_id), len(ReadingStatus)
        # One bin for each (sniffer, status) pair, in row-major order.
        counts = np.bincount(readings["sniffer"].astype(np.int64) * status_count + reading_statuses)
        for bin_index in np.flatnonzero(counts).tolist():
            sniffer_index, status = divmod(bin_index, status_count)
            sniffer = self.state["sniffers"][sniffer_ids[sniffer_index]]
            _count_outcome(sniffer, ReadingStatus(status).key, int(counts[bin_index]))


def _count_outcome(sniffer: SnifferState, outcome: str, count: int) -> None:
    sniffer["counts"][outcome] = sniffer["counts"].get(outcome, 0) + count
    sniffer["last"][outcome] = sniffer["arrival"]
    if outcome == "accepted":
        sniffer["rssi_error_count"] = 0
    elif outcome == "impossible_rssi":
        sniffer["rssi_error_count"] = sniffer.get("rssi_error_count", 0) + count


def _advance_frontier(sniffer: SnifferState, until: float, kind: SnifferKind) -> None:
    """Record `until`, capped so that a wrong clock cannot move the watermark into the future."""
    sniffer["kind"] = kind
    arrival, previous_until = sniffer["arrival"], sniffer.get("until", 0)
    is_plausible = 0 <= until <= arrival + MAX_AHEAD_S
    # An agent sends until=0 for a spooled batch that it cannot time, which is no clock fault.
    sniffer["has_clock_fault"] = not is_plausible or 0 < until < previous_until - CURRENT_S
    if is_plausible:
        # A capture file ends after its last reading, so that its last bursts close.
        max_until = arrival + (MAX_AHEAD_S if kind == SnifferKind.ENDED else 0)
        sniffer["until"] = max(min(until, max_until), previous_until)
    frontier = Frontier(kind, sniffer.get("until", 0), arrival, 0, sniffer["delay_s"])
    if frontier.lag_s <= CURRENT_S:
        sniffer["last_current"] = arrival
    else:
        sniffer["last_lagging"] = arrival


def _is_storable(key: str, value: object) -> bool:
    """Postgres rejects NaN and NUL in JSON, and one sniffer's status must not stop a site."""
    if isinstance(value, str):
        return key.isprintable() and value.isprintable()
    return key.isprintable() and isinstance(value, int | float) and abs(value) < 1e18
