"""`probetrack-sniffer read`."""

import csv
import logging
import secrets
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from probetrack_sniffer.capture.capture_file import (
    STANDARD_INPUT,
    open_capture,
    parse_capture_argument,
)
from probetrack_sniffer.capture.frames import Probe
from probetrack_sniffer.capture.kismet_log import create_capture_reader
from probetrack_sniffer.protocol.keys import read_key_file
from probetrack_sniffer.protocol.pseudonyms import KEY_BYTES, Pseudonymizer, is_randomized

COLUMNS = ("time", "sniffer", "device", "rssi", "frequency", "signature", "randomized", "sequence")


def main(arguments: Namespace) -> None:
    key_file = arguments.key_file
    pseudonyms = Pseudonymizer(
        read_key_file(key_file) if key_file else secrets.token_bytes(KEY_BYTES)
    )
    rows = (
        (
            f"{timestamp:.6f}",
            name,
            f"{pseudonyms.hash_address(probe.address) % 2**64:016x}",
            probe.rssi,
            probe.frequency,
            f"{pseudonyms.hash_fingerprint(probe.fingerprint):08x}" if probe.fingerprint else None,
            int(is_randomized(probe.address)),
            probe.sequence,
        )
        for argument in arguments.captures
        for timestamp, name, probe in _read_probes(argument, arguments.sniffer)
    )
    # Read one row first, so that an invalid file fails before the CSV header is written.
    first_row = next(rows, None)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([COLUMNS, first_row] if first_row else [COLUMNS])
    writer.writerows(rows)


def _read_probes(argument: Path, sniffer_name: str | None) -> Iterator[tuple[float, str, Probe]]:
    """Yield each probe request with its timestamp and its sniffer's name."""
    capture = parse_capture_argument(argument)
    if sniffer_name and not capture.is_name_explicit:
        capture = capture._replace(sniffer_name=sniffer_name, is_name_explicit=True)
    warn = logging.getLogger(__name__).warning
    with nullcontext() if capture.path == STANDARD_INPUT else capture.path.open("rb") as file:
        reader = (
            create_capture_reader(file, capture.path, warn) if file else open_capture(capture.path)
        )
        for timestamp, probe in reader.read_probes():
            name = capture.select_sniffer_name(reader.interface_names, reader.interface_index)
            yield timestamp, name, probe
