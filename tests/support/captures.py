"""Reads capture files fully into memory. The product only streams them."""

from typing import NamedTuple

import numpy as np

from probetrack.common.records import ReadingArray, allocate_readings
from probetrack.files.captures import list_sniffer_names, read_capture_chunks
from probetrack.site.days import DaySchedule


class Captures(NamedTuple):
    readings: ReadingArray  # In file order; `sniffer` is an index into `sniffers`
    sniffers: list[str]
    warnings: list[str]


def read_captures(arguments, timezone="UTC"):
    warnings = []
    readings = np.concatenate(
        [allocate_readings(0), *read_capture_chunks(arguments, DaySchedule(timezone), warnings)]
    )
    return Captures(readings, list_sniffer_names(arguments), warnings)
