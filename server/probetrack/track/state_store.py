"""Storage for the tracker state of each track, with bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import lean_kernel
from probetrack.common.records import Bools, CheckpointArrays, Ints
from probetrack.track.tracker import TrackStateArray

# A larger state than this is stored in a ring buffer of RING_BYTES.
MAX_SLOT_STATE_BYTES = 2_048
RING_BYTES = 64 * 2**20
MIN_RING_CAPACITY = 16


class SlotStateStore:
    """One state for each slot of the track table."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.rows: TrackStateArray = np.zeros(0, dtype)

    def reserve_slots(self, slot_count: int) -> None:
        if len(self.rows) < slot_count:
            previous_rows = self.rows
            self.rows = np.zeros(slot_count, previous_rows.dtype)
            self.rows[: len(previous_rows)] = previous_rows

    def assign_rows(self, slots: Ints, is_new_track: Bools) -> tuple[Ints, Bools]:
        """Return each burst's index into `rows`, and whether the state there is stale."""
        return slots, is_new_track

    def checkpoint(self, used_slots: Ints) -> dict[str, NDArray[Any]]:
        return {"states": self.rows.take(used_slots)}

    def restore(self, arrays: CheckpointArrays) -> None:
        self.rows = arrays["states"].copy()


class RingStateStore:
    """A ring buffer of states. A track whose state was overwritten restarts in the next row.

    Allocations are numbered in sequence, and allocation n uses row n % capacity.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        capacity = max(RING_BYTES // dtype.itemsize, MIN_RING_CAPACITY)
        self.rows: TrackStateArray = np.zeros(capacity, dtype)
        self._allocations = np.zeros(0, np.int64)  # the allocation number of each slot
        # Numbering starts above the capacity, so that the initial 0 counts as overwritten.
        self._next_allocation = capacity + 1

    def reserve_slots(self, slot_count: int) -> None:
        if len(self._allocations) < slot_count:
            self._allocations = np.pad(self._allocations, (0, slot_count - len(self._allocations)))

    def assign_rows(self, slots: Ints, is_new_track: Bools) -> tuple[Ints, Bools]:
        """Return each burst's index into `rows`, and whether the state there is stale."""
        indexes, is_stale = slots.copy(), is_new_track.copy()
        self._next_allocation = _allocate_ring_rows(
            self._allocations, self._next_allocation, len(self.rows), indexes, is_stale
        )
        return indexes, is_stale

    def checkpoint(self, used_slots: Ints) -> dict[str, NDArray[Any]]:
        allocations = self._allocations[used_slots]
        return {
            "states": self.rows.take(self._get_valid_indexes(allocations)),
            "turns": allocations,
            "next_turn": np.array(self._next_allocation),
        }

    def restore(self, arrays: CheckpointArrays) -> None:
        self._allocations = arrays["turns"].copy()
        self._next_allocation = int(arrays["next_turn"])
        self.rows[self._get_valid_indexes(self._allocations)] = arrays["states"]

    def _get_valid_indexes(self, allocations: Ints) -> Ints:
        """Return the row indexes of the `allocations` that have not been overwritten."""
        capacity = len(self.rows)
        return allocations[allocations + capacity >= self._next_allocation] % capacity


def create_state_store(dtype: np.dtype[Any]) -> SlotStateStore | RingStateStore:
    if dtype.itemsize <= MAX_SLOT_STATE_BYTES:
        return SlotStateStore(dtype)
    return RingStateStore(dtype)


@lean_kernel
def _allocate_ring_rows(
    allocations: Ints, next_allocation: int, capacity: int, indexes: Ints, is_stale: Bools
) -> int:
    """Replace each slot in `indexes` by its row index, and return the next allocation number."""
    for i in range(len(indexes)):
        slot = indexes[i]
        if is_stale[i] or allocations[slot] + capacity < next_allocation:
            allocations[slot], is_stale[i] = next_allocation, True
            next_allocation += 1
        indexes[i] = allocations[slot] % capacity
    return next_allocation
