"""The numpy record dtypes that the pipeline's components exchange.

`sniffer` and `floor` are indexes into the site's lists. Times are Unix seconds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
# One alias for each record dtype. numpy's types cannot name a structured dtype's fields.
type ReadingArray = NDArray[Any]  # READING
type BurstArray = NDArray[Any]  # BURST
type MeasurementArray = NDArray[Any]  # MEASUREMENT
type PositionArray = NDArray[Any]  # POSITION
# A component's state, by literal keys that are part of the checkpoint format.
type CheckpointArrays = Mapping[str, NDArray[Any]]

NO_SEQUENCE = -1
NO_SIGNATURE = 0
NO_VISIT = 0
UNKNOWN_SNIFFER = -1

READING = np.dtype(
    [
        ("time", "<f8"),
        ("device", "<i8"),
        ("signature", "<u4"),
        ("rssi", "<f4"),  # dBm, NaN where unknown
        ("frequency", "<u2"),  # MHz, 0 where unknown
        ("sequence", "<i2"),
        ("randomized", "?"),
        ("sniffer", "<i2"),
    ],
    align=True,
)

BURST = np.dtype(
    [
        ("time", "<f8"),  # of its newest reading
        ("start", "<f8"),
        ("close", "<f8"),  # the time after which no reading can be added
        ("device", "<i8"),
        ("first", "<i8"),  # its MEASUREMENT rows are [first, first + count)
        ("count", "<i4"),
        ("signature", "<u4"),
        ("first_sequence", "<i2"),
        ("last_sequence", "<i2"),
        ("randomized", "?"),
    ],
    align=True,
)

# One sniffer's readings of one burst, aggregated.
MEASUREMENT = np.dtype(
    [
        ("rssi", "<f4"),  # mean of the readings, dBm
        ("sniffer", "<i2"),
        ("readings", "<u2"),  # their count
        ("frequency", "<u2"),
    ],
    align=True,
)

POSITION = np.dtype(
    [
        ("time", "<f8"),
        ("device", "<i8"),
        ("visit", "<i8"),  # NO_VISIT for a passer-by
        ("x", "<f8"),  # x, y and accuracy are in metres
        ("y", "<f8"),
        ("accuracy", "<f4"),
        ("floor", "<i2"),
        ("method", "u1"),  # an index into METHODS
        ("outside", "?"),
        ("opens", "?"),  # the first position of this device in this visit
    ],
    align=True,
)

# The positioning methods. Checkpoints store indexes into this tuple, so only append to it.
METHODS = (
    "none",
    "ukf",
    "fingerprint",
    "refined",
    "ukf-filterpy",
    "circles",
    "circles-pairs",
    "circles-centres",
    "simplex",
    "nearest",
    "partitions",
    "range-kalman",
    "ekf",
    "hmm",
    "particle",
)
NO_METHOD = METHODS.index("none")


class Bursts(NamedTuple):
    """Bursts in the order in which they closed, with their measurements."""

    rows: BurstArray
    measurements: MeasurementArray  # sorted by burst and then by sniffer


def allocate_readings(count: int) -> ReadingArray:
    """Return `count` readings whose optional fields are unknown."""
    readings = np.zeros(count, READING)
    readings["sequence"] = NO_SEQUENCE
    return readings


def to_stored_fields(array: NDArray[Any], stored_names: Mapping[str, str]) -> NDArray[Any]:
    """Return a view of `array` with the field names of the checkpoint format.

    `stored_names` maps a field's name in the code to its stored name, where the two differ.
    """
    fields: Mapping[str, Any] = array.dtype.fields or {}
    layout = {
        "names": [stored_names.get(name, name) for name in fields],
        "formats": [field[0] for field in fields.values()],
        "offsets": [field[1] for field in fields.values()],
        "itemsize": array.dtype.itemsize,
        "aligned": array.dtype.isalignedstruct,
    }
    return array.view(np.dtype(layout))  # type: ignore[call-overload]


def from_stored_fields(array: NDArray[Any], stored_names: Mapping[str, str]) -> NDArray[Any]:
    """Invert `to_stored_fields`, given the same `stored_names`."""
    return to_stored_fields(array, {stored: name for name, stored in stored_names.items()})
