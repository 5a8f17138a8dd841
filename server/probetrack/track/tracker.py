"""The interface of the positioning methods that keep a state for each track."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from probetrack.common.records import Bools, Bursts, Ints, PositionArray, to_stored_fields

type TrackStateArray = NDArray[Any]  # a tracker's `state_dtype`


class AssignedBursts(NamedTuple):
    """Bursts, each assigned to a track."""

    bursts: Bursts
    state_indexes: Ints  # (bursts,) the index of the track's state
    is_new_track: Bools  # (bursts,) the burst starts a track, so the state at that index is stale
    online_mask: Bools  # (sniffers,) False if offline: its missed detections are then not evidence


class Tracker(Protocol):
    """A filter whose track states belong to the caller, which expires and checkpoints them."""

    @property
    def state_dtype(self) -> np.dtype[Any]:
        """The dtype of one track's state. It is part of the checkpoint format."""

    def update(
        self, states: TrackStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        """Process the bursts in order, and fill in one row of `positions` each, as a locator does.

        The result must not depend on how the bursts are split between calls, or on the values of
        the state indexes.
        """


def to_stored_dtype(dtype: np.dtype[Any], stored_names: Mapping[str, str]) -> np.dtype[Any]:
    """Return `dtype` with the field names of the checkpoint format, for use as a `state_dtype`.

    The layout is the same, so `states.view(dtype)` gives a tracker its own names without a copy.
    """
    return to_stored_fields(np.empty(0, dtype), stored_names).dtype
