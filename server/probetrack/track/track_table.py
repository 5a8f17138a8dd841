"""The table of live tracks: each address's slot, and the start and expiry of its visit."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.identifiers import VISIT_BITS
from probetrack.common.jit import lean_kernel, routine
from probetrack.common.records import (
    NO_METHOD,
    NO_VISIT,
    POSITION,
    Bools,
    BurstArray,
    Bursts,
    CheckpointArrays,
    Floats,
    Ints,
    MeasurementArray,
    PositionArray,
    from_stored_fields,
    to_stored_fields,
)
from probetrack.site.days import DaySchedule, get_key_day_bounds
from probetrack.site.tracking import Tracking
from probetrack.track.association.linker import (
    NO_INDEX,
    RING_CAPACITY,
    LinkCandidates,
    add_candidate,
    create_candidates,
    erase_candidate,
    find_predecessor_slot,
    restore_candidates,
    save_candidates,
)
from probetrack.track.association.parameters import LINKER
from probetrack.track.bursts import BURST_GAP_S, hash_device

# Most randomised addresses are never seen again, so one that has not outlasted a scan (an
# unconfirmed address) has a shorter timeout.
UNCONFIRMED_TIMEOUT_S = 120.0
# An unconfirmed track is also evicted once this many newer tracks have started.
MAX_UNCONFIRMED = 150_000
MAX_TRACKS = 300_000
# Indexes into `_Table.counters`.
_FREE_SLOTS, _STARTED_TRACKS = range(2)

TRACK = np.dtype(
    [
        ("device", "<i8"),  # its latest address
        ("address_start", "<f8"),  # the time of that address's first reading
        ("day_end", "<f8"),
        ("serial", "<i8"),  # tracks are numbered in order of creation
        ("candidate_serial", "<i8"),  # of its latest link candidate
        ("next_slot", "<i4"),  # the next slot with the same hash of `device`
        ("confirmed", "?"),  # the address has outlasted a scan
        ("started", "?"),  # the tracker has processed one of its bursts
    ],
    align=True,
)
type TrackArray = NDArray[Any]
_STORED_FIELD_NAMES = {
    "address_start": "since",
    "serial": "number",
    "candidate_serial": "sighting",
    "next_slot": "next",
}


class _Table(NamedTuple):
    """The arrays that the kernels share. A slot is an index into `rows`."""

    rows: TrackArray
    # By slot, NaN for a free one. It is not a field of `rows`, because every step scans it.
    expiry_times: Floats
    bucket_heads: Ints  # the first slot of each hash chain
    slot_by_serial: Ints  # the slot of track n, at n % MAX_UNCONFIRMED
    free_slots: Ints  # a stack
    counters: Ints  # (2,) the numbers of free slots and of tracks ever started


class TrackTable:
    def __init__(self, tracking: Tracking, day_schedule: DaySchedule, sniffer_m: Floats) -> None:
        self._day_schedule, self._timeout_s = day_schedule, float(tracking.visit_timeout_s)
        window_s = min(self._timeout_s, UNCONFIRMED_TIMEOUT_S) if tracking.link_addresses else 0.0
        self._candidates = create_candidates(sniffer_m, window_s)
        self._cached_day_bounds = (np.inf, np.inf)
        self._last_visit = NO_VISIT
        self.latest_positions = np.zeros(0, POSITION)  # by slot
        self._table = _build_table(np.zeros(0, TRACK), np.zeros(0), 0, 0)

    @property
    def rows(self) -> TrackArray:
        return self._table.rows

    def get_used_slots(self) -> Ints:
        return np.flatnonzero(~np.isnan(self._table.expiry_times))

    def assign_slots(self, bursts: Bursts) -> tuple[Ints, Bools]:
        """Return each burst's slot, and whether the burst is the first of its track."""
        burst_count, day_bounds = len(bursts.rows), self._get_day_bounds(bursts.rows["time"])
        slots, is_new_track = np.empty(burst_count, np.int64), np.empty(burst_count, np.bool_)
        assigned_count = 0
        while True:
            table, candidates = self._table, self._candidates
            assigned_count = _assign_slots(
                table,
                candidates,
                *bursts,
                day_bounds,
                self._timeout_s,
                slots,
                is_new_track,
                assigned_count,
            )
            if assigned_count == burst_count:
                return slots, is_new_track
            spare_count = len(table.rows) // 2 + 64
            self._table = _build_table(
                table.rows, table.expiry_times, table.counters[_STARTED_TRACKS], spare_count
            )
            self.latest_positions = np.concatenate(
                [self.latest_positions, np.zeros(spare_count, POSITION)]
            )

    def assign_visits(self, bursts: BurstArray, slots: Ints, positions: PositionArray) -> None:
        """Set `visit` and `opens` of each position inside the site, starting visits as needed."""
        self._last_visit = _assign_visits(
            self.latest_positions, bursts, slots, positions, self._last_visit
        )

    def expire_tracks(self, watermark: float) -> PositionArray:
        """Free the tracks that expired by `watermark`, and return their visits' last positions.

        Above MAX_TRACKS, the tracks closest to expiry are freed too.
        """
        expiry_times = self._table.expiry_times
        is_expired = expiry_times <= watermark
        if (excess_count := len(expiry_times) - self._table.counters[_FREE_SLOTS] - MAX_TRACKS) > 0:
            is_expired[np.argpartition(expiry_times, excess_count)[:excess_count]] = True
        slots = np.flatnonzero(is_expired)
        if not len(slots):
            return self.latest_positions[:0]
        visits = self.latest_positions["visit"][slots]
        # NO_VISIT sorts first.
        passer_by_count = np.sum(visits == NO_VISIT)
        last_positions = self.latest_positions.take(slots[np.argsort(visits)][passer_by_count:])
        _release_slots(self._table, self._candidates, slots)
        self.latest_positions[slots] = np.zeros(1, POSITION)
        return last_positions

    def end_tracks(self, slots: Ints) -> None:
        """Make these tracks reject further bursts, and expire at the next step."""
        self._table.expiry_times[slots] = -np.inf
        for candidate_serial in self.rows["candidate_serial"][slots].tolist():
            erase_candidate(self._candidates, candidate_serial)

    def create_checkpoint(self, watermark: float) -> CheckpointArrays:
        used_slots = self.get_used_slots()
        return {
            **save_candidates(self._candidates, watermark),
            "tracks": to_stored_fields(self.rows.take(used_slots), _STORED_FIELD_NAMES),
            "expires": self._table.expiry_times[used_slots],
            "newest": self.latest_positions.take(used_slots),
            "started": np.array(self._table.counters[_STARTED_TRACKS]),
            "last_visit": np.array(self._last_visit),
        }

    def restore_checkpoint(self, checkpoint: CheckpointArrays, *, same_sniffers: bool) -> None:
        """Fill an empty table from `checkpoint`. Tracks get the first slots, in saved order."""
        rows = from_stored_fields(checkpoint["tracks"], _STORED_FIELD_NAMES)
        self._table = _build_table(rows, checkpoint["expires"], int(checkpoint["started"]), 0)
        self.latest_positions = checkpoint["newest"].copy()
        self._last_visit = int(checkpoint["last_visit"])
        if same_sniffers:
            restore_candidates(self._candidates, checkpoint, self.rows["candidate_serial"])
        else:
            self.rows["candidate_serial"] = NO_INDEX

    def _get_day_bounds(self, times: Floats) -> Floats:
        """Return the start and end of the key day that contains each time, (N, 2)."""
        day_bounds, is_unassigned = np.empty((len(times), 2)), np.ones(len(times), np.bool_)
        while True:
            day_start, day_end = self._cached_day_bounds
            is_in_day = (day_start <= times) & (times < day_end)
            day_bounds[is_in_day], is_unassigned[is_in_day] = self._cached_day_bounds, False
            if not is_unassigned.any():
                return day_bounds
            self._cached_day_bounds = get_key_day_bounds(
                float(times[is_unassigned.argmax()]), self._day_schedule
            )


def _build_table(
    rows: TrackArray, expiry_times: Floats, started_count: int, spare_count: int
) -> _Table:
    """Return a table with `rows` in its first slots, followed by `spare_count` free slots."""
    used_count, capacity = len(rows), len(rows) + spare_count
    table = _Table(
        np.concatenate([rows, np.zeros(spare_count, TRACK)]),
        np.concatenate([expiry_times, np.full(spare_count, np.nan)]),
        np.full(2 << capacity.bit_length(), NO_INDEX),
        np.zeros(MAX_UNCONFIRMED, np.int32),
        np.arange(capacity - 1, -1, -1),
        np.array([spare_count, started_count]),
    )
    recent_slots = np.flatnonzero(rows["serial"] >= started_count - MAX_UNCONFIRMED)
    table.slot_by_serial[rows["serial"][recent_slots] % MAX_UNCONFIRMED] = recent_slots
    _index_slots(table, used_count)
    return table


@lean_kernel
def _assign_slots(
    table: _Table,
    candidates: LinkCandidates,
    bursts: BurstArray,
    measurements: MeasurementArray,
    day_bounds: Floats,
    timeout_s: float,
    slots: Ints,
    is_new_track: Bools,
    start: int,
) -> int:
    """Assign slots to `bursts[start:]`, and return the index at which it stopped.

    It stops early if there is no free slot, because a lean kernel cannot allocate.
    """
    rows, expiry_times = table.rows, table.expiry_times
    for i in range(start, len(bursts)):
        if not table.counters[_FREE_SLOTS]:
            return i
        burst, day_start, day_end = bursts[i], day_bounds[i, 0], day_bounds[i, 1]
        slot = table.bucket_heads[hash_device(burst["device"], len(table.bucket_heads))]
        while slot != NO_INDEX and not (
            rows[slot]["device"] == burst["device"]
            and rows[slot]["day_end"] == day_end
            and burst["close"] <= expiry_times[slot]
        ):
            slot = rows[slot]["next_slot"]
        is_new_address = slot == NO_INDEX
        is_confirmed = (
            not is_new_address
            and burst["time"] - rows[slot]["address_start"] > LINKER.max_scan_duration_s
        )
        candidate_serial = NO_INDEX
        if burst["randomized"] and candidates.window_s:
            burst_measurements = measurements[burst["first"] : burst["first"] + burst["count"]]
            candidate_serial = add_candidate(
                candidates, burst, burst_measurements, is_new_address, is_confirmed
            )
            if is_new_address:
                slot = find_predecessor_slot(candidates, candidate_serial, burst, day_start)
        if slot == NO_INDEX:
            slot = _start_track(table, candidates)
        else:
            erase_candidate(candidates, rows[slot]["candidate_serial"])
            if is_new_address:
                _remove_from_hash_chain(table, slot)
        row = rows[slot]
        if is_new_address:
            row["device"] = burst["device"]
            row["address_start"] = burst["start"]
            row["day_end"] = day_end
            _insert_into_hash_chain(table, slot)
        if candidate_serial != NO_INDEX:
            candidates.rows[candidate_serial % RING_CAPACITY]["slot"] = slot
        slots[i], is_new_track[i] = slot, not row["started"]
        row["candidate_serial"] = candidate_serial
        row["confirmed"] = is_confirmed
        row["started"] = True
        track_timeout_s = timeout_s
        if burst["randomized"] and not is_confirmed:
            track_timeout_s = min(timeout_s, UNCONFIRMED_TIMEOUT_S)
        # The day's last burst closes up to BURST_GAP_S after the day ends.
        expiry_times[slot] = min(burst["close"] + track_timeout_s, day_end + BURST_GAP_S)
    return len(bursts)


@routine
def _start_track(table: _Table, candidates: LinkCandidates) -> int:
    """Return a free slot for a new track, and evict the track that is MAX_UNCONFIRMED older.

    A confirmed track is not evicted.
    """
    serial = table.counters[_STARTED_TRACKS]
    oldest_slot = table.slot_by_serial[serial % MAX_UNCONFIRMED]
    row = table.rows[oldest_slot]
    is_live = (
        row["serial"] + MAX_UNCONFIRMED == serial and table.expiry_times[oldest_slot] > -np.inf
    )
    if is_live and not row["confirmed"]:
        table.expiry_times[oldest_slot] = -np.inf
        erase_candidate(candidates, row["candidate_serial"])
    table.counters[_FREE_SLOTS] = table.counters[_FREE_SLOTS] - 1
    table.counters[_STARTED_TRACKS] = serial + 1
    slot: int = table.free_slots[table.counters[_FREE_SLOTS]]
    table.slot_by_serial[serial % MAX_UNCONFIRMED] = slot
    table.rows[slot]["serial"], table.rows[slot]["started"] = serial, False
    return slot


@lean_kernel
def _release_slots(table: _Table, candidates: LinkCandidates, slots: Ints) -> None:
    for slot in slots:
        _remove_from_hash_chain(table, slot)
        erase_candidate(candidates, table.rows[slot]["candidate_serial"])
        table.expiry_times[slot], table.free_slots[table.counters[_FREE_SLOTS]] = np.nan, slot
        table.counters[_FREE_SLOTS] += 1


@lean_kernel
def _index_slots(table: _Table, used_count: int) -> None:
    for slot in range(used_count):
        _insert_into_hash_chain(table, slot)


@routine
def _insert_into_hash_chain(table: _Table, slot: int) -> None:
    row = table.rows[slot]
    bucket = hash_device(row["device"], len(table.bucket_heads))
    row["next_slot"], table.bucket_heads[bucket] = table.bucket_heads[bucket], slot


@routine
def _remove_from_hash_chain(table: _Table, slot: int) -> None:
    rows = table.rows
    bucket = hash_device(rows[slot]["device"], len(table.bucket_heads))
    previous_slot = table.bucket_heads[bucket]
    if previous_slot == slot:
        table.bucket_heads[bucket] = rows[slot]["next_slot"]
        return
    while rows[previous_slot]["next_slot"] != slot:
        previous_slot = rows[previous_slot]["next_slot"]
    rows[previous_slot]["next_slot"] = rows[slot]["next_slot"]


@lean_kernel
def _assign_visits(
    latest_positions: PositionArray,
    bursts: BurstArray,
    slots: Ints,
    positions: PositionArray,
    last_visit: int,
) -> int:
    low_bits_mask = (1 << VISIT_BITS) - 1
    for i in range(len(positions)):
        position, slot = positions[i], slots[i]
        if position["method"] == NO_METHOD or position["outside"]:
            continue
        position["visit"] = latest_positions[slot]["visit"]
        position["opens"] = (
            position["visit"] == NO_VISIT or position["device"] != latest_positions[slot]["device"]
        )
        if position["visit"] == NO_VISIT:
            # The id depends only on the readings, so it is the same for a file, a live run and a
            # restart.
            millisecond = int(bursts[i]["close"] * 1000)
            is_same_millisecond = millisecond == last_visit >> VISIT_BITS
            low_bits = last_visit + 1 if is_same_millisecond else position["device"]
            last_visit = position["visit"] = (millisecond << VISIT_BITS) | (
                low_bits & low_bits_mask
            )
        latest_positions[slot] = position
    return last_visit
