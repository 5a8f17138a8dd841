"""Read recordings from CSV files and captures."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from probetrack.common.errors import InputError
from probetrack.common.identifiers import MAX_NAME_LENGTH, Labels, encode_device_name
from probetrack.common.records import (
    NO_SEQUENCE,
    NO_SIGNATURE,
    READING,
    UNKNOWN_SNIFFER,
    Floats,
    Ints,
    ReadingArray,
    allocate_readings,
)
from probetrack.files.captures import is_capture, read_capture_chunks
from probetrack.files.clock_alignment import ClockAlignment
from probetrack.files.csv_table import (
    DEFAULT_OPTIONS,
    RowBlock,
    TableOptions,
    find_id_indexes,
    read_row_blocks,
)
from probetrack.files.disk import ProgressCallback
from probetrack.site.days import DaySchedule
from probetrack.site.plan import Site
from probetrack.track.recording_checks import RssiRanges, clear_rssi
from probetrack_sniffer.capture.capture_file import CaptureArgument, parse_capture_argument
from probetrack_sniffer.protocol.pseudonyms import ADDRESS_PATTERN

READING_COLUMNS = ("time", "device", "rssi")
OPTIONAL_COLUMNS = ("sniffer", "frequency", "signature", "randomized", "sequence")
# Do not change: a recording's digest depends on it, and servers identify replays by that digest.
CHUNK_READINGS = 500_000
_MAX_UNKNOWN_SNIFFER_NAMES = 1_000
_MAX_SNIFFERS_WITHOUT_SITE = 2_000
# Bounds the memory that keeps one spelling of each address across chunks and files.
_MAX_REMEMBERED_LABELS = 50_000
# The values of tshark's wlan.fc.type_subtype for a probe request.
_PROBE_REQUEST_PATTERN = r"(?i)^(0x)?0*4$|^probe request"

type Chunk = tuple[ReadingArray, Labels]


@dataclass
class Recording:
    """Readings with their device names, and diagnostics about the input files."""

    readings: ReadingArray = field(default_factory=lambda: np.zeros(0, READING))
    labels: Labels = field(default_factory=dict)
    unknown_sniffers: Counter[str] = field(default_factory=Counter)
    has_known_sniffer: bool = False
    warnings: list[str] = field(default_factory=list)
    # Indexes of the sniffers whose RSSI never changes. Pass them to `clear_rssi`.
    stuck_sniffers: list[int] = field(default_factory=list)


class _Context(NamedTuple):
    day_schedule: DaySchedule
    known_sniffers: Sequence[str]
    index_sniffers: Callable[[pl.Series], Ints]  # converts names to values of `sniffer`
    warnings: list[str]
    on_read: ProgressCallback
    options: TableOptions
    clocks: ClockAlignment
    devices_by_address: Mapping[int, int] | None = None
    infers_randomized: bool = False


def read_recording(
    paths: Sequence[Path],
    site: Site,
    options: TableOptions = DEFAULT_OPTIONS,
    devices_by_address: Mapping[int, int] | None = None,
) -> Recording:
    """Read any number of readings files and captures into memory, as one recording."""
    recording = Recording()
    chunks = [recording.readings]
    for readings, labels in read_chunks(paths, site, recording, None, options, devices_by_address):
        chunks.append(readings)
        recording.labels |= labels
    recording.readings = np.concatenate(chunks)
    clear_rssi(recording.readings, recording.stuck_sniffers)
    return recording


def read_chunks(
    paths: Sequence[Path],
    site: Site,
    diagnostics: Recording,
    on_read: ProgressCallback = None,
    options: TableOptions = DEFAULT_OPTIONS,
    devices_by_address: Mapping[int, int] | None = None,
) -> Iterator[Chunk]:
    """Yield chunks of readings with their device names, in file order, with aligned clocks.

    `diagnostics` is complete after the last chunk, and its `readings` stay unchanged. An address in
    a capture gets a pseudonym, unless `devices_by_address` has a device id for it.
    """
    context = _Context(
        site.day_schedule,
        site.sniffer_ids,
        partial(find_sniffer_indexes, site=site, diagnostics=diagnostics),
        diagnostics.warnings,
        on_read,
        options,
        ClockAlignment(diagnostics.warnings),
        devices_by_address,
    )
    rssi_ranges = RssiRanges(len(site.sniffers))
    for readings, labels in _read_files(paths, context, site.sniffer_ids):
        rssi_ranges.add_readings(readings)
        yield readings, labels
    check_sniffers(paths[0], site, diagnostics, rssi_ranges)


def read_chunks_without_site(
    paths: Sequence[Path],
    day_schedule: DaySchedule,
    sniffer_names: list[str],
    warnings: list[str],
    on_read: ProgressCallback = None,
    options: TableOptions = DEFAULT_OPTIONS,
    clocks: ClockAlignment | None = None,
) -> Iterator[Chunk]:
    """Like `read_chunks`, but `sniffer` indexes `sniffer_names`, to which new names are appended.

    In a file with no `randomized` column, a locally administered MAC address is randomized.
    """

    def index_sniffers(names: pl.Series) -> Ints:
        new_names = names.filter(find_id_indexes(names, sniffer_names) == UNKNOWN_SNIFFER)
        sniffer_names.extend(new_names.unique(maintain_order=True))
        if len(sniffer_names) > _MAX_SNIFFERS_WITHOUT_SITE:
            raise InputError(
                f"{paths[0]}: more than the limit of {_MAX_SNIFFERS_WITHOUT_SITE:,} sniffers"
            )
        return find_id_indexes(names, sniffer_names)

    clocks = clocks or ClockAlignment(warnings)
    context = _Context(
        day_schedule, (), index_sniffers, warnings, on_read, options, clocks, infers_randomized=True
    )
    return _read_files(paths, context, sniffer_names)


def _read_tables(paths: Sequence[Path], context: _Context) -> Iterator[Chunk]:
    first_labels = Labels()
    for path in paths:
        for readings, labels in _read_csv_chunks(parse_capture_argument(path), context):
            labels |= {device: first_labels[device] for device in labels.keys() & first_labels}
            first_labels.update(islice(labels.items(), _MAX_REMEMBERED_LABELS - len(first_labels)))
            yield readings, labels


def _read_files(
    paths: Sequence[Path], context: _Context, sniffer_names: Sequence[str]
) -> Iterator[Chunk]:
    """`sniffer_names` is the list that `context.index_sniffers` indexes."""
    capture_paths = [path for path in paths if is_capture(path)]
    table_chunks = _read_tables([path for path in paths if path not in capture_paths], context)
    yield from context.clocks.align_chunks(table_chunks, sniffer_names)
    names: list[str] = []
    for readings in read_capture_chunks(
        capture_paths,
        context.day_schedule,
        context.warnings,
        context.on_read,
        sniffer_names=names,
        known_sniffers=context.known_sniffers,
        devices_by_address=context.devices_by_address,
        clocks=context.clocks,
    ):
        readings["sniffer"] = context.index_sniffers(pl.Series(names).gather(readings["sniffer"]))
        yield readings, {}


def _read_csv_chunks(argument: CaptureArgument, context: _Context) -> Iterator[Chunk]:
    """Yield chunks of CHUNK_READINGS, so that their boundaries do not depend on the CSV dialect."""
    chunk, filled_count, chunk_labels = np.zeros(CHUNK_READINGS, READING), 0, Labels()
    optional_columns = (*OPTIONAL_COLUMNS, "interface", "frame_type")
    for rows in read_row_blocks(
        argument.path, READING_COLUMNS, optional_columns, context.on_read, context.options
    ):
        if "frame_type" in rows:
            frame_types = rows.get_text("frame_type", optional=True)
            rows = rows.filter_rows(frame_types.str.contains(_PROBE_REQUEST_PATTERN))
            if not len(rows):
                continue
        block_labels = Labels()
        readings = parse_readings(rows, context.day_schedule.timezone, block_labels)
        readings["sniffer"] = context.index_sniffers(
            _get_sniffer_names(rows, argument, context.known_sniffers)
        )
        if context.infers_randomized and "randomized" not in rows:
            addresses = _normalize_addresses(rows.get_text("device"))
            readings["randomized"] = addresses.str.contains("^.[2367abef]").fill_null(value=False)
        while len(readings):
            head, readings = np.split(readings, [len(chunk) - filled_count])
            chunk[filled_count : filled_count + len(head)] = head
            filled_count += len(head)
            chunk_labels = block_labels | chunk_labels
            if filled_count == len(chunk):
                yield chunk, chunk_labels
                chunk, filled_count, chunk_labels = np.zeros(CHUNK_READINGS, READING), 0, Labels()
    if filled_count:
        yield chunk[:filled_count], chunk_labels


def _get_sniffer_names(
    rows: RowBlock, argument: CaptureArgument, known_sniffers: Sequence[str]
) -> pl.Series:
    """Return each row's sniffer: from `SNIFFER=FILE`, else its column, else the file's name."""
    if "sniffer" in rows:
        names = rows.get_text("sniffer")
        if not argument.is_name_explicit:
            return names
        rows.reject_rows(
            "sniffer", names != names[0], "is a second sniffer in a file given as SNIFFER=FILE"
        )
    elif "interface" in rows and not argument.is_name_explicit:
        names = rows.get_text("interface", optional=True)
        return names.set(~names.is_in(known_sniffers), argument.sniffer_name)
    return pl.repeat(argument.sniffer_name, len(rows), eager=True)


def list_coordinate_columns(site: Site) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the required and the optional columns of `parse_coordinates`."""
    return (("x", "y"), ("floor",)) if len(site.floors) == 1 else (("x", "y", "floor"), ())


def parse_coordinates(rows: RowBlock, site: Site) -> tuple[Floats, Floats, Ints]:
    """Return `x` and `y` in metres, and `floor` as indexes into the site's floors."""
    floor_indexes: Ints = np.zeros(len(rows), np.int16)
    if "floor" in rows:
        floor_indexes = find_id_indexes(rows.get_text("floor"), site.floor_ids)
        rows.reject_rows(
            "floor", floor_indexes < 0, f"is not a floor of the site: {', '.join(site.floor_ids)}"
        )
    return rows.parse_numbers("x"), rows.parse_numbers("y"), floor_indexes


def parse_devices(rows: RowBlock, labels: Labels) -> Ints:
    """Return each row's device id, and add the names of new devices to `labels`.

    All spellings of a MAC address have one id, whose label is the first spelling.
    """
    unique_rows, inverse_indexes = rows.deduplicate("device")
    names = unique_rows.get_text("device")
    unique_rows.reject_rows(
        "device",
        names.str.len_chars() > MAX_NAME_LENGTH,
        f"is longer than {MAX_NAME_LENGTH} characters",
    )
    unique_rows.reject_rows("device", names.str.contains(r"\p{Cc}"), "contains a control character")
    keys = _normalize_addresses(names).fill_null(names.str.normalize("NFC"))
    key_labels = Labels()
    device_ids = [encode_device_name(key, key_labels) for key in keys.to_list()]
    if key_labels:
        for device_id, name in zip(device_ids, names.to_list(), strict=True):
            if device_id in key_labels:
                labels.setdefault(device_id, name)
    return np.array(device_ids, np.int64)[inverse_indexes]


def _normalize_addresses(names: pl.Series) -> pl.Series:
    """Return each MAC address in lower case with colons, and null for any other name."""
    texts = names.str.to_lowercase()
    is_normalized = texts.str.contains(r"^[0-9a-f]{2}(?::[0-9a-f]{2}){5}$")
    is_other_notation = texts.str.contains(f"^(?:{ADDRESS_PATTERN.pattern})$") & ~is_normalized
    converted = (
        texts.set(~is_other_notation, None)
        .str.replace_all(r"\b[0-9a-f]\b", "0$0")
        .str.replace_all("[^0-9a-f]", "")
        .str.replace("(..)" * 6, "$1:$2:$3:$4:$5:$6")
    )
    return texts.zip_with(is_normalized, converted)


def parse_readings(rows: RowBlock, timezone: str, labels: Labels) -> ReadingArray:
    """Return the rows as readings. The caller sets `sniffer`."""
    readings = allocate_readings(len(rows))
    readings["time"] = rows.parse_timestamps("time", timezone)
    readings["device"] = parse_devices(rows, labels)
    readings["rssi"] = rows.parse_numbers("rssi", optional=True).clip(-1e6, 1e6)
    if "frequency" in rows:
        frequency_mhz = rows.parse_numbers("frequency", optional=True)
        invalid_mask = (frequency_mhz != 0) & ((frequency_mhz < 700) | (frequency_mhz > 65_535))
        rows.reject_rows("frequency", invalid_mask, "is not a frequency in MHz")
        readings["frequency"] = np.nan_to_num(frequency_mhz)
    if "sequence" in rows:
        sequence = rows.parse_numbers("sequence", optional=True)
        rows.reject_rows("sequence", (sequence < 0) | (sequence > 4095), "is not from 0 to 4095")
        rows.reject_rows("sequence", sequence % 1 > 0, "is not a whole number")
        readings["sequence"] = np.nan_to_num(sequence, nan=NO_SEQUENCE)
    if "randomized" in rows:
        readings["randomized"] = rows.parse_booleans("randomized")
    if "signature" in rows:
        unique_rows, inverse_indexes = rows.deduplicate("signature")
        names = unique_rows.get_text("signature", optional=True).to_list()
        readings["signature"] = np.array([_hash_signature(name) for name in names])[inverse_indexes]
    return readings


def _hash_signature(name: str) -> int:
    digest = hashlib.blake2b(name.encode(), digest_size=4).digest()
    return int.from_bytes(digest) if name else NO_SIGNATURE


def find_sniffer_indexes(names: pl.Series, site: Site, diagnostics: Recording) -> Ints:
    """Return each name's index in the site, and count unknown names in `diagnostics`."""
    indexes = find_id_indexes(names, site.sniffer_ids)
    unknown_names = names.filter(indexes == UNKNOWN_SNIFFER)
    diagnostics.has_known_sniffer |= len(unknown_names) < len(names)
    diagnostics.unknown_sniffers.update(unknown_names)
    # Bound the memory if there are very many names, as when two columns are swapped.
    if len(diagnostics.unknown_sniffers) > _MAX_UNKNOWN_SNIFFER_NAMES:
        most_common = diagnostics.unknown_sniffers.most_common(_MAX_UNKNOWN_SNIFFER_NAMES)
        diagnostics.unknown_sniffers = Counter(dict(most_common))
    return indexes


def check_sniffers(path: Path, site: Site, diagnostics: Recording, rssi_ranges: RssiRanges) -> None:
    """Add the stuck sniffers to `diagnostics`. Raise InputError if no reading can be used."""
    if diagnostics.unknown_sniffers and not diagnostics.has_known_sniffer:
        names = ", ".join(repr(name) for name, _ in diagnostics.unknown_sniffers.most_common(3))
        raise InputError(
            f"{path}: none of its sniffers ({names}) is in the site; a file with no sniffer column"
            " must be named after its sniffer, or be given as SNIFFER=FILE"
        )
    if not rssi_ranges.reading_counts.any():
        cause = (
            "every RSSI is missing or impossible; it must be in dBm, above -128 and below -1"
            if diagnostics.has_known_sniffer
            else "there are no rows"
        )
        causes = "; ".join(diagnostics.warnings[:3]) or cause
        raise InputError(f"{path}: there are no usable readings: {causes}")
    for index, rssi_dbm in rssi_ranges.find_stuck_sniffers().items():
        diagnostics.stuck_sniffers.append(index)
        diagnostics.warnings.append(
            f"Sniffer {site.sniffer_ids[index]!r} reports {rssi_dbm:g} dBm in all of its"
            f" {rssi_ranges.reading_counts[index]:,} readings, so its RSSI is treated as missing."
        )
