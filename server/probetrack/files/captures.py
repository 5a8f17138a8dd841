"""Read probe requests from capture files, given as `FILE` or `SNIFFER=FILE` arguments."""

import hashlib
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from probetrack.common.errors import InputError
from probetrack.common.identifiers import Labels
from probetrack.common.records import NO_SIGNATURE, READING, ReadingArray
from probetrack.files.clock_alignment import ClockAlignment
from probetrack.files.disk import ProgressCallback, open_with_progress
from probetrack.site.days import DaySchedule, group_by_key_day
from probetrack_sniffer.capture.capture_file import (
    CaptureReader,
    has_capture_magic,
    parse_capture_argument,
)
from probetrack_sniffer.capture.kismet_log import create_capture_reader, has_sqlite_magic
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer, derive_day_key, is_randomized

CHUNK_READINGS = 50_000
# The fields that are hashed to derive the pseudonym secret, packed without padding.
_HASHED_FIELDS = np.dtype([(name, READING[name]) for name in ("time", "device", "signature")])
_CAPTURE_SUFFIXES = {".pcap", ".pcapng", ".cap", ".kismet"}


def is_capture(argument: Path) -> bool:
    path, _, is_name_explicit = parse_capture_argument(argument)
    if not _CAPTURE_SUFFIXES.isdisjoint(path.suffixes[-2:]):
        return True
    if not path.is_file():  # Reading the magic number from a pipe would consume it.
        return is_name_explicit
    with path.open("rb") as file:
        return has_sqlite_magic(file) or has_capture_magic(file)


def read_capture_chunks(
    arguments: Sequence[Path],
    day_schedule: DaySchedule,
    warnings: list[str],
    on_read: ProgressCallback = None,
    *,
    sniffer_names: list[str] | None = None,
    known_sniffers: Collection[str] = (),
    devices_by_address: Mapping[int, int] | None = None,
    clocks: ClockAlignment | None = None,
) -> Iterator[ReadingArray]:
    """Yield every file's probe requests, with pseudonyms that change with each key day.

    The secret is a digest of the captures, so the same files always give the same pseudonyms, and
    deriving it requires the files, which contain the addresses anyway. Readings are buffered in an
    anonymous temporary file until the digest is complete.

    `sniffer` indexes `sniffer_names`, which is filled before the first chunk: `list_sniffer_names`,
    then the interfaces that are sniffers. A name in `known_sniffers` is preferred. An address in
    `devices_by_address` gets that device id instead of a pseudonym.
    """
    index_by_name = {name: index for index, name in enumerate(list_sniffer_names(arguments))}
    # For each file: the index after its last reading, and its first entry in `sniffer_indexes`.
    file_digests, file_ends, interface_offsets = [], [], []
    sniffer_indexes: list[int] = []  # of every interface of every file
    with tempfile.TemporaryFile() as temporary_file:
        for capture in map(parse_capture_argument, arguments):
            hasher = hashlib.sha256()
            interface_offsets.append(len(sniffer_indexes))
            try:
                with open_with_progress(capture.path, on_read) as file:
                    reader = create_capture_reader(file, capture.path, warnings.append)
                    for readings in _read_raw_readings(reader, capture.path, warnings):
                        temporary_file.write(readings.tobytes())
                        hashed_fields = readings[list(_HASHED_FIELDS.names or ())]
                        hasher.update(hashed_fields.astype(_HASHED_FIELDS).tobytes())
                for index in range(len(reader.interface_names)):
                    name = capture.select_sniffer_name(
                        reader.interface_names, index, known_sniffers
                    )
                    sniffer_indexes.append(index_by_name.setdefault(name, len(index_by_name)))
            except SnifferError as error:
                raise InputError(str(error)) from None
            file_digests.append(hasher.digest())
            file_ends.append(temporary_file.tell() // READING.itemsize)
        if sniffer_names is not None:
            sniffer_names[:] = index_by_name
        secret = hashlib.sha256(b"".join(sorted(file_digests))).digest()

        def read_buffered_chunks() -> Iterator[tuple[ReadingArray, Labels]]:
            temporary_file.seek(0)
            for start in range(0, max(file_ends, default=0), CHUNK_READINGS):
                data = temporary_file.read(CHUNK_READINGS * READING.itemsize)
                readings = np.frombuffer(bytearray(data), READING)
                file_indexes = np.searchsorted(file_ends, start + np.arange(len(readings)), "right")
                interface_indexes = np.take(interface_offsets, file_indexes) + readings["sniffer"]
                readings["sniffer"] = np.take(sniffer_indexes, interface_indexes)
                yield readings, {}
            temporary_file.truncate(0)

        # Align first: a wrong clock would select another day's key for the same address.
        for readings, _ in (clocks or ClockAlignment(warnings)).align_chunks(
            read_buffered_chunks(), list(index_by_name), is_chronological=True
        ):
            _pseudonymize_readings(readings, secret, day_schedule, devices_by_address or {})
            yield readings


def list_sniffer_names(arguments: Iterable[Path]) -> list[str]:
    """Return the distinct sniffer names that the arguments give, without reading the files."""
    return list(dict.fromkeys(parse_capture_argument(path).sniffer_name for path in arguments))


def get_total_bytes(arguments: Iterable[Path]) -> int | None:
    """Return the total size of the files (captures or CSV), or None if one is a pipe."""
    paths = [parse_capture_argument(argument).path for argument in arguments]
    return sum(path.stat().st_size for path in paths) if all(map(Path.is_file, paths)) else None


def _read_raw_readings(
    reader: CaptureReader, path: Path, warnings: list[str]
) -> Iterator[ReadingArray]:
    """Yield readings with the raw address, an unkeyed CRC-32 signature and the interface index."""
    has_probes = has_rssi = False
    rows = (
        (
            time,
            int.from_bytes(probe.address),
            zlib.crc32(probe.fingerprint) if probe.fingerprint else NO_SIGNATURE,
            probe.rssi or np.nan,
            probe.frequency or 0,
            probe.sequence,
            is_randomized(probe.address),
            reader.interface_index,
        )
        for time, probe in reader.read_probes()
    )
    while len(readings := np.fromiter(islice(rows, CHUNK_READINGS), READING)):
        has_probes = True
        has_rssi = has_rssi or not np.isnan(readings["rssi"]).all()
        yield readings
    if not has_probes:
        warnings.append(f"{path}: holds no probe requests")
    elif not has_rssi:
        warnings.append(f"{path}: its frames carry no signal strength in dBm")


def _pseudonymize_readings(
    readings: ReadingArray,
    secret: bytes,
    day_schedule: DaySchedule,
    devices_by_address: Mapping[int, int],
) -> None:
    """Replace `device` and `signature` in place with pseudonyms under each day's key."""
    devices, signatures = readings["device"], readings["signature"]
    listed_indexes = np.flatnonzero(np.isin(devices, list(devices_by_address)))
    listed_devices = [devices_by_address[address] for address in devices[listed_indexes].tolist()]
    for day, day_indexes in group_by_key_day(readings["time"], day_schedule):
        pseudonyms = Pseudonymizer(derive_day_key(secret, day))
        signature_indexes = day_indexes[signatures[day_indexes] != NO_SIGNATURE]
        for column, row_indexes, compute_pseudonym in (
            (devices, day_indexes, pseudonyms.hash_address),
            (signatures, signature_indexes, pseudonyms.hash_fingerprint),
        ):
            unique_values, inverse_indexes = np.unique(column[row_indexes], return_inverse=True)
            hashed = [compute_pseudonym(value.to_bytes(6)) for value in unique_values.tolist()]
            column[row_indexes] = np.array(hashed, column.dtype)[inverse_indexes]
    devices[listed_indexes] = listed_devices
