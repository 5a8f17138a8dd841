"""Read surveys: a row for each reading, or a row for each scan with a column for each sniffer."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from probetrack.common.errors import InputError
from probetrack.common.identifiers import Labels
from probetrack.common.records import Ints, ReadingArray, allocate_readings
from probetrack.files.clock_alignment import ClockAlignment
from probetrack.files.csv_table import (
    DEFAULT_OPTIONS,
    RowBlock,
    TableOptions,
    format_sniffer_column,
    read_row_blocks,
)
from probetrack.files.recordings import (
    OPTIONAL_COLUMNS,
    READING_COLUMNS,
    Recording,
    check_sniffers,
    find_sniffer_indexes,
    list_coordinate_columns,
    parse_coordinates,
    parse_devices,
    parse_readings,
)
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site
from probetrack.track.recording_checks import RssiRanges, clear_rssi, has_valid_rssi
from probetrack.track.validation import ReadingStatus, count_skipped_readings, validate_readings

# The time between the rows of a wide survey with no times. It keeps their scans separate.
_SCAN_INTERVAL_S = 3.0
# Where every cell has a valid RSSI, a minimum at or below this stands for "not detected".
_MAX_PLACEHOLDER_DBM = -100.0


def read_survey(path: Path, site: Site, options: TableOptions = DEFAULT_OPTIONS) -> Survey:
    return read_survey_with_diagnostics(path, site, options)[0]


def read_survey_with_diagnostics(
    path: Path, site: Site, options: TableOptions
) -> tuple[Survey, dict[str, int], Recording]:
    """Return the usable readings, the number skipped for each reason, and the diagnostics."""
    diagnostics, labels, chunks, row_count = Recording(), Labels(), [], 0
    required_columns, optional_columns = list_coordinate_columns(site)
    for rows in read_row_blocks(
        path,
        required_columns,
        (*READING_COLUMNS, *OPTIONAL_COLUMNS, *optional_columns),
        options=options,
        sniffer_columns=site.sniffer_ids,
    ):
        x_m, y_m, floors = parse_coordinates(rows, site)
        missing_ids = [name for name in site.sniffer_ids if format_sniffer_column(name) not in rows]
        if len(missing_ids) == len(site.sniffers):
            rows.require_columns("sniffer", *READING_COLUMNS)
            readings = parse_readings(rows, site.timezone, labels)
            readings["sniffer"] = find_sniffer_indexes(rows.get_text("sniffer"), site, diagnostics)
            chunks.append((readings, x_m, y_m, floors))
        else:
            readings, row_indexes = _parse_wide_rows(rows, site, row_count, labels)
            chunks.append((readings, x_m[row_indexes], y_m[row_indexes], floors[row_indexes]))
            diagnostics.has_known_sniffer = True
            if missing_ids and not row_count:
                diagnostics.warnings.append(
                    f"{path}: {len(missing_ids):,} of the site's sniffers have no column,"
                    f" such as {missing_ids[0]!r}"
                )
        row_count += len(rows)
    if not chunks:
        raise InputError(f"{path}: the survey has no rows")
    readings, x_m, y_m, floor_indexes = map(np.concatenate, zip(*chunks, strict=True))
    readings = ClockAlignment(diagnostics.warnings).align_readings(readings, site.sniffer_ids)
    if similar_names := _find_similar_names(labels.values()):
        diagnostics.warnings.append(
            f"{path}: {similar_names[0]!r} and {similar_names[1]!r} are read as two devices"
        )
    rssi_ranges = RssiRanges(len(site.sniffers))
    rssi_ranges.add_readings(readings)
    check_sniffers(path, site, diagnostics, rssi_ranges)
    clear_rssi(readings, diagnostics.stuck_sniffers)
    statuses = validate_readings(readings, np.ones(len(site.sniffers), np.bool_), -np.inf, np.inf)
    accepted = statuses == ReadingStatus.ACCEPTED
    survey = Survey(readings[accepted], x_m[accepted], y_m[accepted], floor_indexes[accepted])
    return survey, count_skipped_readings(statuses), diagnostics


def _find_similar_names(names: Iterable[str]) -> tuple[str, str] | None:
    """Return two names that differ only as hand-typed ones do: in case, width or a final period."""
    names_by_key: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first_name := names_by_key.setdefault(key, name)) != name:
            return first_name, name
    return None


def _parse_wide_rows(
    rows: RowBlock, site: Site, first_row_index: int, labels: Labels
) -> tuple[ReadingArray, Ints]:
    """Return a reading for each detection, and the index in `rows` of each."""
    columns = {
        index: column
        for index, column in enumerate(map(format_sniffer_column, site.sniffer_ids))
        if column in rows
    }
    rssi_dbm = np.column_stack(
        [rows.parse_numbers(column, optional=True) for column in columns.values()]
    )
    is_detected = has_valid_rssi(rssi_dbm)
    if is_detected.all() and rssi_dbm.min() <= _MAX_PLACEHOLDER_DBM:
        is_detected = rssi_dbm > rssi_dbm.min()
    row_indexes, column_indexes = np.nonzero(is_detected)
    readings = allocate_readings(len(row_indexes))
    readings["rssi"] = rssi_dbm[row_indexes, column_indexes]
    readings["sniffer"] = np.array(list(columns))[column_indexes]
    if "time" in rows:
        readings["time"] = rows.parse_timestamps("time", site.timezone)[row_indexes]
    else:
        readings["time"] = (first_row_index + row_indexes) * _SCAN_INTERVAL_S
    if "device" in rows:
        readings["device"] = parse_devices(rows, labels)[row_indexes]
    return readings, row_indexes
