"""The tracking pipeline from readings to positions, driven by the readings' own times.

Files and the server run the same steps: validate the readings, assemble bursts, assign bursts to
tracks, update the tracker, and assign and expire visits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.identifiers import VISIT_BITS, map_id_indexes
from probetrack.common.records import (
    NO_METHOD,
    NO_VISIT,
    POSITION,
    Bools,
    Bursts,
    CheckpointArrays,
    Ints,
    PositionArray,
    ReadingArray,
)
from probetrack.radio.bands import normalize_band_rssi
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.bursts import BurstAssembler
from probetrack.track.methods import make_tracker
from probetrack.track.silence import Outage, Silence, SilenceDetector
from probetrack.track.state_store import create_state_store
from probetrack.track.track_table import TrackTable
from probetrack.track.tracker import AssignedBursts
from probetrack.track.validation import ReadingStatus, validate_readings

READINGS_PER_CHUNK = 100_000
# A visit id cannot encode a later time than this, which is in the year 2109.
MAX_TIMESTAMP = 2 ** (63 - VISIT_BITS) / 1000 - 10


class Step(NamedTuple):
    """The output of one advance of the watermark."""

    positions: PositionArray  # including passers-by
    bursts: Bursts  # one row for each position
    ended_visits: PositionArray  # the last position of each visit that ended
    reading_statuses: Ints  # the ReadingStatus of each input reading
    watermark: float
    online_mask: Bools  # (S,) False for a sniffer that is offline or has no position
    outages: Sequence[Outage] = ()  # inferred from the readings; they may begin in earlier steps


class Pipeline:
    """The tracking state of one site. Results do not depend on how readings are batched."""

    def __init__(self, tracking_context: TrackingContext, method: str | None = None) -> None:
        self.tracking_context = tracking_context
        self.method = method or tracking_context.site.tracking.method
        self.watermark = -np.inf
        self._tracker = make_tracker(self.method, tracking_context)
        self._tracks = _create_track_table(tracking_context)
        self._states = create_state_store(self._tracker.state_dtype)
        self._assembler = BurstAssembler(len(tracking_context.site.sniffers))
        self._silence = SilenceDetector(tracking_context.site.sniffer_ids)

    def process_readings(
        self,
        readings: ReadingArray,
        watermark: float,
        *,
        max_time: float = np.inf,
        online_mask: Bools | None = None,
    ) -> Step:
        """Process `readings`, given that all readings before `watermark` have now arrived.

        An infinite watermark closes every burst and visit. Readings after `max_time` are rejected.
        `online_mask` (S,) is False for an offline sniffer. If it is None, as for a recording, a
        sniffer is offline while it is silent.
        """
        usable_mask = self.tracking_context.radio.usable
        active_mask = usable_mask if online_mask is None else usable_mask & online_mask
        statuses = validate_readings(
            readings, usable_mask, self.watermark, min(max_time, MAX_TIMESTAMP)
        )
        accepted_readings = readings.compress(statuses == ReadingStatus.ACCEPTED)
        self.watermark = max(self.watermark, watermark)
        bursts = self._assembler.assemble_bursts(accepted_readings, self.watermark)
        positions = np.zeros(len(bursts.rows), POSITION)
        for rows, is_silent in self._silence.split_bursts(bursts):
            tracking_mask = active_mask & ~is_silent if online_mask is None else active_mask
            self._track_bursts(_slice_bursts(bursts, rows), tracking_mask, positions[rows])
        has_position = positions["method"] != NO_METHOD
        if not has_position.all():
            positions = positions.compress(has_position)
            bursts = Bursts(bursts.rows.compress(has_position), bursts.measurements)
        ended_visits = self._tracks.expire_tracks(self.watermark)
        is_rejected = np.zeros_like(active_mask)
        is_rejected[readings["sniffer"][statuses == ReadingStatus.IMPOSSIBLE_RSSI]] = True
        outages = self._silence.collect_outages(self.watermark, is_rejected & ~active_mask)
        return Step(positions, bursts, ended_visits, statuses, self.watermark, active_mask, outages)

    def get_silence(self) -> Silence:
        sniffer_mask, is_site_wide = self._silence.get_silence(self.watermark)
        return Silence(sniffer_mask & self.tracking_context.radio.usable, is_site_wide)

    def _track_bursts(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        positions["time"], positions["device"] = bursts.rows["time"], bursts.rows["device"]
        if self.tracking_context.radio.band_db.any():
            bursts = Bursts(
                bursts.rows,
                normalize_band_rssi(bursts.measurements, self.tracking_context.radio.band_db),
            )
        slots, is_new_track = self._tracks.assign_slots(bursts)
        self._states.reserve_slots(len(self._tracks.rows))
        state_indexes, is_stale = self._states.assign_rows(slots, is_new_track)
        assignment = AssignedBursts(bursts, state_indexes, is_stale, online_mask)
        self._tracker.update(self._states.rows, assignment, positions)
        self._tracks.assign_visits(bursts.rows, slots, positions)

    def process_recording(self, readings: ReadingArray) -> Iterator[Step]:
        """Track a complete recording, in chunks of READINGS_PER_CHUNK."""
        for chunk, watermark in _iter_chunks(readings):
            yield self.process_readings(chunk, watermark)

    def get_open_visits(self) -> PositionArray:
        """Return the latest position of each visit that has not ended."""
        latest_positions = self._tracks.latest_positions
        return latest_positions.compress(latest_positions["visit"] != NO_VISIT)

    def get_known_devices(self) -> Ints:
        """Return every device that a later step could output without a new reading from it."""
        tracked_devices = self._tracks.rows["device"][self._tracks.get_used_slots()]
        pending_devices = self._assembler.get_pending_readings()["device"]
        return np.concatenate([tracked_devices, self.get_open_visits()["device"], pending_devices])

    def erase_devices(self, devices: Ints) -> None:
        """Drop the pending readings of `devices`, and end their tracks at the next step."""
        pending = self._assembler.get_pending_readings()
        self._assembler.set_pending_readings(pending.compress(~np.isin(pending["device"], devices)))
        slots, positions = self._tracks.get_used_slots(), self._tracks.latest_positions
        # After a link, a track's address can differ from that of its latest position.
        matches_track = np.isin(self._tracks.rows["device"][slots], devices)
        matches_position = np.isin(positions["device"][slots], devices)
        has_visit = positions["visit"][slots] != NO_VISIT
        self._tracks.end_tracks(slots[matches_track | (matches_position & has_visit)])

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        """Return the live state. It has no address, position or RSSI of an ended track."""
        site = self.tracking_context.site
        return {
            "watermark": np.array(self.watermark),
            "method": np.array(self.method),
            "sniffers": np.array(site.sniffer_ids, np.str_),
            "floors": np.array(site.floor_keys),
            "pending": self._assembler.get_pending_readings(),
            **self._silence.create_checkpoint(),
            **self._tracks.create_checkpoint(self.watermark),
            **self._states.checkpoint(self._tracks.get_used_slots()),
        }

    def restore_checkpoint(self, checkpoint: CheckpointArrays) -> list[str]:
        """Resume from `checkpoint`, which may be of another site plan, model or method.

        Visits continue unless their floor was removed. Tracker states are kept only if the
        sniffers, floors and method are unchanged. Return a description of each discarded part.
        """
        site, state_dtype = self.tracking_context.site, self._tracker.state_dtype
        old_sniffer_ids = checkpoint["sniffers"].tolist()
        old_floor_keys = checkpoint["floors"].tolist()
        self.watermark = float(checkpoint["watermark"])
        self._silence.restore_checkpoint(checkpoint, old_sniffer_ids)

        pending = checkpoint["pending"].copy()
        pending["sniffer"] = map_id_indexes(old_sniffer_ids, site.sniffer_ids)[pending["sniffer"]]
        statuses = validate_readings(pending, self.tracking_context.radio.usable, -np.inf, np.inf)
        self._assembler.set_pending_readings(pending.compress(statuses == ReadingStatus.ACCEPTED))

        same_sniffers = old_sniffer_ids == site.sniffer_ids
        tracks = self._tracks = _create_track_table(self.tracking_context)
        tracks.restore_checkpoint(checkpoint, same_sniffers=same_sniffers)
        floors = map_id_indexes(old_floor_keys, site.floor_keys)[tracks.latest_positions["floor"]]
        tracks.end_tracks(np.flatnonzero(floors < 0))
        tracks.latest_positions["floor"] = np.maximum(floors, 0)

        self._states = create_state_store(state_dtype)
        is_unchanged = {
            "sniffers": same_sniffers,
            "floors": old_floor_keys == site.floor_keys,
            "method": checkpoint["method"] == self.method,
            "state dtype": checkpoint["states"].dtype == state_dtype,
        }
        changes = [name for name, is_same in is_unchanged.items() if not is_same]
        discarded = []
        if changes:
            tracks.rows["started"] = False
            self._states.reserve_slots(len(tracks.rows))
            if len(floors):
                cause = f"the {' and '.join(changes)} changed"
                discarded.append(f"the filter states of {len(floors)} tracks, because {cause}")
        else:
            self._states.restore(checkpoint)
        if count := np.count_nonzero(floors < 0):
            discarded.append(f"{count} tracks, because their floor was removed")
        if count := np.count_nonzero(statuses != ReadingStatus.ACCEPTED):
            discarded.append(f"{count} pending readings, because their sniffer is not usable")
        if not same_sniffers and len(checkpoint.get("sightings", ())):
            discarded.append("the link candidates, because the sniffers changed")
        return discarded


def _iter_chunks(readings: ReadingArray) -> Iterator[tuple[ReadingArray, float]]:
    """Yield time-ordered chunks, each with the watermark after it. The last one is infinite."""
    order = np.argsort(readings["time"], kind="stable")
    for start in range(0, max(len(order), 1), READINGS_PER_CHUNK):
        end = start + READINGS_PER_CHUNK
        watermark = float(readings["time"][order[end]]) if end < len(order) else np.inf
        yield readings.take(order[start:end]), watermark


def _slice_bursts(bursts: Bursts, rows: slice) -> Bursts:
    selected = bursts.rows[rows].copy()
    start, end = selected["first"][0], selected["first"][-1] + selected["count"][-1]
    selected["first"] -= start
    return Bursts(selected, bursts.measurements[start:end])


def _create_track_table(tracking_context: TrackingContext) -> TrackTable:
    return TrackTable(
        tracking_context.site.tracking,
        tracking_context.site.day_schedule,
        tracking_context.radio.sniffer_m,
    )
