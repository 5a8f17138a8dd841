"""Readings labelled with the device's true position."""

from typing import NamedTuple

from probetrack.common.records import Floats, Ints, ReadingArray
from probetrack.radio.model import Spot


class Survey(NamedTuple):
    """Parallel arrays, all (N,)."""

    readings: ReadingArray
    x_m: Floats
    y_m: Floats
    floor: Ints


class RecordedSurvey(NamedTuple):
    """A survey whose indexes refer to the current plan, with -1 for a deleted floor or sniffer."""

    survey: Survey
    sniffer_spots: dict[int, Spot]  # by sniffer index: its stated position at the time of recording
