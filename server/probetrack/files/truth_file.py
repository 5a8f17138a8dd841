"""Read ground-truth files: the true position of each device over time."""

from pathlib import Path

import numpy as np

from probetrack.common.errors import InputError
from probetrack.common.identifiers import Labels
from probetrack.evaluate.scores import TRUTH, TruthArray
from probetrack.files.csv_table import DEFAULT_OPTIONS, TableOptions, read_row_blocks
from probetrack.files.recordings import list_coordinate_columns, parse_coordinates, parse_devices
from probetrack.site.plan import Site
from probetrack_sniffer.protocol.pseudonyms import parse_address


def read_truth(
    path: Path, site: Site, labels: Labels, options: TableOptions = DEFAULT_OPTIONS
) -> TruthArray:
    """Return TRUTH rows in time order, adding the devices' names to `labels`."""
    chunks = []
    required_columns, optional_columns = list_coordinate_columns(site)
    for rows in read_row_blocks(
        path, ("time", "device", *required_columns), optional_columns, options=options
    ):
        chunk = np.zeros(len(rows), TRUTH)
        chunk["time"] = rows.parse_timestamps("time", site.timezone)
        chunk["device"] = parse_devices(rows, labels)
        chunk["x"], chunk["y"], chunk["floor"] = parse_coordinates(rows, site)
        chunks.append(chunk)
    if not chunks:
        raise InputError(f"{path}: the truth has no rows")
    truth = np.concatenate(chunks)
    return truth[np.argsort(truth["time"], kind="stable")]


def map_truth_addresses(truth: TruthArray, labels: Labels) -> dict[int, int]:
    """Return the id of each device that the truth names by its address, by that address.

    The simulator writes an address as a device id, in 16 hexadecimal digits.
    """
    devices = np.unique(truth["device"]).tolist()
    return {device: device for device in devices if 0 <= device < 2**48} | {
        int.from_bytes(address): device
        for device, label in labels.items()
        if (address := parse_address(label))
    }
