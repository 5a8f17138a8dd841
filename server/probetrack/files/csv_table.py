"""The one CSV reader and writer. It accepts what spreadsheets and sniffing tools export."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl

from probetrack.common.errors import InputError
from probetrack.common.records import Bools, Floats, Ints
from probetrack.common.timestamps import (
    TimeColumnParser,
    TimeFormat,
    TimestampError,
    parse_number_column,
)
from probetrack.files.disk import ProgressCallback, open_with_progress

MAX_ROW_BYTES = 2**20
# Other names of each column, compared without case, spaces and punctuation. The column's own name
# is preferred, then the earliest group. Two matches within one group are ambiguous. An optional
# column has only names that cannot mean anything else, because other columns must stay ignored.
_COLUMN_ALIASES = {
    "time": (
        "frame.time_epoch",
        "timestamp ts epoch epoch_time unix unix_time unix_timestamp datetime seen_at"
        " seen_time received_at arrival_time capture_time utc_time local_time t",
        "frame.time_utc",
        "frame.time",
        "frame.time_relative",
        "_ws.col.time",
        "date",
    ),
    "sniffer": (
        "sniffer_id sniffer_name ap ap_id ap_name access_point sensor sensor_id sensor_name node"
        " node_id node_name receiver receiver_id scanner scanner_id gateway gateway_id monitor"
        " monitor_id anchor anchor_id",
        "sniffer_mac ap_mac sensor_mac node_mac receiver_mac scanner_mac gateway_mac",
    ),
    "interface": ("frame.interface_name",),
    "device": (
        "wlan.sa",
        "wlan.ta",
        "mac mac_address mac_addr src src_mac src_addr source source_mac source_address sa ta addr2"
        " address addr transmitter client client_mac station station_mac sta device_id device_mac"
        " mac_hash hashed_mac phone phone_id tag tag_id",
        "wlan.sa_resolved",
        "wlan.ta_resolved",
        "device_name",
    ),
    "rssi": (
        "radiotap.dbm_antsignal",
        "wlan_radio.signal_dbm",
        "ppi.80211-common.dbm.antsignal",
        "signal signal_strength signal_level strength rss dbm power pwr rx_power ant_signal"
        " antenna_signal dbm_antsignal ssi",
    ),
    "frequency": ("radiotap.channel.freq", "wlan_radio.frequency"),
    "sequence": ("wlan.seq",),
    "randomized": ("randomised",),
    "frame_type": ("wlan.fc.type_subtype",),
    "x": ("pos_x x_pos position_x coord_x x_coord ecoord",),
    "y": ("pos_y y_pos position_y coord_y y_coord ncoord",),
    "floor": ("floor_id level storey",),
    "people": ("count head_count people_count persons occupancy occupants visitors",),
    "address": ("mac mac_address mac_addr",),
}
# Units that may follow a column's name, as in `rssi (dBm)` or `x_m`, or follow its values.
_COLUMN_UNITS = {"rssi": ("dbm", "db"), "frequency": ("mhz",), "x": ("m",), "y": ("m",)}
_TIME_UNITS = {"utc": None, "s": TimeFormat.SECONDS, "ms": TimeFormat.MILLISECONDS}
_TIME_UNITS |= {"us": TimeFormat.MICROSECONDS, "ns": TimeFormat.NANOSECONDS}
# These generic names are selected only through their aliases.
_ALIAS_ONLY_COLUMNS = ("interface", "frame_type")
# tshark prints the combined RSSI and then each antenna's. "-61,5" is a decimal comma.
_REPEATED_RSSI_PATTERN = r"^(-?\d+)(?:[,; ] *-\d+|,\d+,-?\d+)(?:[,; ] *-?\d+)*$"
_TIME_OF_DAY_PATTERN = r"^\s*\d\d?:\d\d"
_SEPARATORS = ",;\t|"
# With no header to confirm it, a separator that is less likely to be inside a value comes first.
_HEADERLESS_SEPARATORS = "\t;|, "
_SKIPPED_COLUMN = "-"
_COLUMNS_HINT = "name the columns in order with --columns, such as time,device,-,rssi"
_HEADER_SEARCH_BYTES = 65_536
_BLOCK_BYTES = 4 * 2**20
_BLOCK_ROWS = 100_000
# Internal columns: the line in the file, and the first cell beyond the header's columns.
_LINE_NUMBER_COLUMN = "line number"
_OVERFLOW_COLUMN = "overflow cell"
_MISSING_VALUES = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"]
_TRUE_VALUES = ["1", "1.0", "true", "yes", "t", "y"]
_FALSE_VALUES = ["0", "0.0", "false", "no", "f", "n"]
# A spreadsheet evaluates a cell with this prefix as a formula, unless it is a plain number.
_FORMULA_PATTERN = r"^[=+\-@\t\r]"
_NUMBER_PATTERN = r"^[+-]?\d+(\.\d+)?$"


class TableOptions(NamedTuple):
    """The command-line options that settle what a file leaves ambiguous."""

    columns: str | None = None  # the names of the columns in order, separated by commas
    time_format: TimeFormat | None = None

    def to_head_count_options(self) -> TableOptions:
        """Drop the options that describe a sniffer's log: its columns and its timer's unit."""
        is_unit = self.time_format in _TIME_UNITS.values()
        return TableOptions(time_format=None if is_unit else self.time_format)


DEFAULT_OPTIONS = TableOptions()


class _Layout(NamedTuple):
    header_line_count: int  # the lines above the first row
    separator: str
    line_end: str
    column_names: list[str]  # of every column, as written
    column_indexes: dict[str, int]  # of the selected columns, by standard name

    def get_time_unit(self) -> str:
        """Return the key of _TIME_UNITS that ends the time column's name, or an empty string."""
        if "time" not in self.column_indexes:
            return ""
        return _build_alias_keys("time")[
            _normalize_name(self.column_names[self.column_indexes["time"]])
        ].unit


class _Alias(NamedTuple):
    rank: int  # the lowest is preferred
    unit: str


@dataclass(frozen=True)
class RowBlock:
    """A block of CSV rows as strings, with column parsers whose errors give the line number."""

    path: Path
    table: pl.DataFrame
    separator: str
    time_parser: TimeColumnParser
    is_utc: bool  # the header states that times are in UTC

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, column: str) -> bool:
        return column in self.table.columns

    @property
    def line_numbers(self) -> pl.Series:
        return self.table[_LINE_NUMBER_COLUMN]

    def get_text(self, column: str, *, optional: bool = False) -> pl.Series:
        values = self.table[column].str.strip_chars().fill_null("")
        if not optional:
            self.reject_rows(column, values == "", "is empty")
        self.reject_rows(column, values.str.contains("\ufffd", literal=True), "is not UTF-8 text")
        return values

    def parse_numbers(self, column: str, *, optional: bool = False) -> Floats:
        """Return `column` as floats. If `optional`, a missing value is NaN and not an error."""
        numbers = self.table[column].cast(pl.Float64, strict=False)
        if numbers.null_count() or not numbers.is_finite().all():
            text = self.get_text(column, optional=optional)
            quantity = "rssi" if column.startswith(format_sniffer_column("")) else column
            if units := _COLUMN_UNITS.get(quantity):
                text = text.str.replace_all(rf"(?i)(\d)\s*(?:{'|'.join(units)})\b", "$1")
            if quantity == "rssi":
                text = text.str.replace(_REPEATED_RSSI_PATTERN, "$1")
            numbers = parse_number_column(text)
            invalid_mask = ~numbers.is_finite().fill_null(value=False)
            if optional:
                invalid_mask &= ~text.str.to_lowercase().is_in(_MISSING_VALUES)
            self.reject_rows(column, invalid_mask, "is not a number")
        return numbers.to_numpy()

    def deduplicate(self, column: str) -> tuple[RowBlock, Ints]:
        """Return the first row for each unique value of `column`, and each row's index into those.

        When values repeat, parsing only the unique rows is several times faster.
        """
        values = self.table[column]
        unique_rows = self.table.select(_LINE_NUMBER_COLUMN, column)[values.arg_unique()]
        inverse_indexes = values.replace_strict(
            unique_rows[column], pl.int_range(len(unique_rows), eager=True)
        )
        return replace(self, table=unique_rows), inverse_indexes.to_numpy()

    def parse_booleans(self, column: str) -> Bools:
        unique_rows, inverse_indexes = self.deduplicate(column)
        text = unique_rows.get_text(column, optional=True).str.to_lowercase()
        unique_rows.reject_rows(
            column,
            ~text.is_in(_TRUE_VALUES + _FALSE_VALUES + _MISSING_VALUES),
            "is not true or false",
        )
        return text.is_in(_TRUE_VALUES).to_numpy()[inverse_indexes]

    def parse_timestamps(self, column: str, timezone: str) -> Floats:
        """Return Unix seconds. A time with no UTC offset is local to `timezone`."""
        rows = self
        if "date" in self and self.table[column].str.contains(_TIME_OF_DAY_PATTERN).any():
            texts = self.get_text("date") + " " + self.get_text(column)
            rows = replace(self, table=self.table.with_columns(texts.alias(column)))
        try:
            return self.time_parser.parse_block(
                rows.table[column], "UTC" if self.is_utc else timezone
            ).to_numpy()
        except TimestampError as error:
            raise rows._build_error(column, error.row_index, str(error)) from None

    def filter_rows(self, mask: pl.Series) -> RowBlock:
        return replace(self, table=self.table.filter(mask))

    def require_columns(self, *columns: str) -> None:
        """Raise InputError unless the file has these columns, which were read as optional."""
        if not all(column in self for column in columns):
            raise _build_missing_column_error(self.path, columns, self.table.columns)

    def reject_rows(self, column: str, invalid_mask: pl.Series | Bools, reason: str) -> None:
        """Raise InputError for the first row where `invalid_mask` is true, if there is one."""
        if invalid_mask.any():
            raise self._build_error(column, pl.Series(invalid_mask).arg_true()[0], reason)

    def _build_error(self, column: str, row_index: int, reason: str) -> InputError:
        value, line_number = (
            self.table[column][row_index],
            self.table[_LINE_NUMBER_COLUMN][row_index],
        )
        quoted_value = f" {value[:40]!r}" if value and value.strip() else ""
        return InputError(f"{self.path}, line {line_number}: {column}{quoted_value} {reason}")


def find_id_indexes(names: pl.Series, ids: Sequence[str]) -> Ints:
    """Return each name's index in `ids`, or -1.

    A name matches in Unicode form NFC or NFD, and "1.0" (a spreadsheet's form) matches the id "1".
    """
    index_by_name = {
        f"{name}.0": index for index, name in enumerate(ids) if name.removeprefix("-").isdigit()
    }
    for unicode_form in ("NFC", "NFD"):
        index_by_name |= {
            unicodedata.normalize(unicode_form, name): index for index, name in enumerate(ids)
        }
    index_by_name |= {name: index for index, name in enumerate(ids)}
    return names.replace_strict(index_by_name, default=-1, return_dtype=pl.Int16).to_numpy()


def format_sniffer_column(sniffer_id: str) -> str:
    """Return the name under which `read_row_blocks` selects one of its `sniffer_columns`."""
    return f"rssi at {sniffer_id}"


def read_row_blocks(
    path: Path,
    required_columns: Sequence[str],
    optional_columns: Sequence[str] = (),
    on_read: ProgressCallback = None,
    options: TableOptions = DEFAULT_OPTIONS,
    *,
    sniffer_columns: Sequence[str] = (),
    allow_boot_times: bool = True,
) -> Iterator[RowBlock]:
    """Yield the named columns one block at a time, skipping empty rows.

    `sniffer_columns` are sniffer ids, which name optional columns in a file with no `rssi` column.
    With `allow_boot_times`, a small number can be seconds from boot as well as a serial date.
    """
    with open_with_progress(path, on_read) as file, ThreadPoolExecutor(1) as executor:
        prefix = file.read(_HEADER_SEARCH_BYTES)
        layout = _find_layout(
            path, prefix, required_columns, optional_columns, sniffer_columns, options.columns
        )
        time_unit = layout.get_time_unit()
        time_parser = TimeColumnParser(
            options.time_format or _TIME_UNITS.get(time_unit), allow_boot_times=allow_boot_times
        )
        line_end, line_count = layout.line_end.encode(), layout.header_line_count
        after_header = b"".join(prefix.split(line_end, line_count)[line_count:])
        blocks = _split_blocks(path, file, after_header, line_end, line_count + 1)
        futures = (
            executor.submit(_parse_block, path, layout, line_number, block)
            for line_number, block in blocks
        )
        # pairwise looks one block ahead, so it is parsed while the caller converts the current one.
        for future, _ in pairwise(chain(futures, [None])):
            if future and len(table := future.result()):
                yield RowBlock(path, table, layout.separator, time_parser, time_unit == "utc")


def _parse_block(path: Path, layout: _Layout, first_line_number: int, block: bytes) -> pl.DataFrame:
    column_count = len(layout.column_names)
    query = pl.scan_csv(
        # The leading empty row stops polars from detecting a compression format's magic number.
        layout.line_end.encode() + block.removeprefix(codecs.BOM_UTF8),
        separator=layout.separator,
        eol_char=layout.line_end,
        has_header=False,
        schema=dict.fromkeys([*map(str, range(column_count)), _OVERFLOW_COLUMN], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        encoding="utf8-lossy",
        raise_if_empty=False,
    )
    columns = [pl.col(str(index)).alias(name) for name, index in layout.column_indexes.items()]
    try:
        table = query.select(_OVERFLOW_COLUMN, *columns).collect()
    except pl.exceptions.PolarsError as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"{path}: not readable as CSV: {reason}") from None
    table = table[1:].with_row_index(_LINE_NUMBER_COLUMN, first_line_number)
    # If the first column has no empty cell then no row is empty, which is faster to check.
    first_column = table[next(iter(layout.column_indexes))]
    if not (first_column.str.strip_chars() != "").all(ignore_nulls=False):
        has_value = (table[name].str.strip_chars() != "" for name in layout.column_indexes)
        table = table.filter(pl.any_horizontal(has_value))
    overflow_rows = table.filter(pl.col(_OVERFLOW_COLUMN).str.strip_chars() != "")
    if layout.column_indexes.get("rssi") == column_count - 1:
        # tshark does not quote its repeated values, even if the separator is a comma.
        overflow_rows = overflow_rows.filter(~pl.col(_OVERFLOW_COLUMN).str.contains(r"^-\d+\s*$"))
    if len(overflow_rows):
        raise InputError(
            f"{path}, line {overflow_rows[_LINE_NUMBER_COLUMN][0]}: more values than the header"
            " has; quote a value that contains the separator"
        )
    return table


def _split_blocks(
    path: Path, file: BinaryIO, buffer: bytes, line_end: bytes, line_number: int
) -> Iterator[tuple[int, bytes]]:
    """Yield (first line number, complete rows) from `buffer` followed by the rest of `file`.

    This bounds memory. Given the file itself, polars reads hundreds of megabytes ahead and accepts
    rows of any length.
    """
    while buffer := buffer + (new_bytes := file.read(_BLOCK_BYTES)):
        byte_values = np.frombuffer(buffer, np.uint8)
        row_ends = np.flatnonzero(byte_values == ord(line_end))
        quote_offsets = np.flatnonzero(byte_values == ord('"'))
        if len(quote_offsets):
            # A line end after an odd number of quotes is inside a quoted cell.
            row_ends = row_ends[np.searchsorted(quote_offsets, row_ends) % 2 == 0]
        row_count = len(row_ends)
        # The last element is the start of the incomplete trailing row.
        row_starts = np.append(0, row_ends + 1)
        row_lengths = np.diff(row_starts, append=len(buffer) + 1) - 1
        oversized_indexes = np.flatnonzero(row_lengths > MAX_ROW_BYTES)
        if len(oversized_indexes):
            row_index = oversized_indexes[0]
            reason = f"the row is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB"
            if buffer.count(b'"', row_starts[row_index], row_starts[row_index] + MAX_ROW_BYTES) % 2:
                reason = f"a quote is not closed, so {reason}"
            raise InputError(f"{path}, line {line_number + row_index}: {reason}")
        for first_row in range(0, row_count, _BLOCK_ROWS):
            end_row = min(first_row + _BLOCK_ROWS, row_count)
            yield line_number + first_row, buffer[row_starts[first_row] : row_starts[end_row]]
        buffer = buffer[row_starts[-1] :]
        line_number += row_count
        if buffer and not new_bytes:
            if line_end in buffer:
                raise InputError(f"{path}, line {line_number}: a quote is not closed")
            yield line_number, buffer
            return


def _find_layout(
    path: Path,
    prefix: bytes,
    required_columns: Sequence[str],
    optional_columns: Sequence[str],
    sniffer_columns: Sequence[str],
    columns_option: str | None,
) -> _Layout:
    text = prefix.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8")
    line_end = "\n" if "\n" in text else "\r"
    lines = text.split(line_end)
    if columns_option is None:
        line_count, separator, names = _find_header(path, lines, required_columns)
        source = f"{path}, line {line_count}"
    else:
        names, source = [name.strip() for name in columns_option.split(",")], "--columns"
    columns = [*required_columns, *optional_columns]
    indexes = {
        column: _select_column(source, column, names, matches)
        for column in columns
        if (matches := _match_column(column, names))
    }
    if "time" in indexes and (matches := _match_column("date", names)):
        indexes["date"] = matches[0]
    if sniffer_columns and "rssi" not in indexes:
        indexes |= _match_sniffer_columns(source, sniffer_columns, names)
    if columns_option is not None:
        for index, name in enumerate(names):
            if name != _SKIPPED_COLUMN and index not in indexes.values():
                raise InputError(f"--columns: {name!r} is not one of {', '.join(columns)} or -")
        if not indexes.keys() >= set(required_columns):
            raise InputError(f"--columns: it must include {', '.join(required_columns)}")
        line_count, separator, cell_count = _find_first_row(
            path, lines, len(names), indexes[required_columns[0]]
        )
        names += [_SKIPPED_COLUMN] * (cell_count - len(names))
    return _Layout(line_count, separator, line_end, names, indexes)


def _find_header(
    path: Path, lines: list[str], required_columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the number, separator and cells of the first line with all `required_columns`."""
    best_match: list[str] = []
    for line_number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = [cell.strip() for cell in _split_line(line, separator)]
            matched_columns = [name for name in required_columns if _match_column(name, names)]
            if len(matched_columns) == len(required_columns):
                return line_number, separator, names
            best_match = max(best_match, matched_columns, key=len)
    raise _build_missing_column_error(path, required_columns, best_match)


def _find_first_row(
    path: Path, lines: list[str], column_count: int, numeric_index: int
) -> tuple[int, str, int]:
    """Return the line index, separator and cell count of the first row, after any title or header.

    That row has at least `column_count` cells, and a digit in the cell at `numeric_index`.
    """
    for line_index, line in enumerate(lines):
        for separator in _HEADERLESS_SEPARATORS:
            cells = _split_line(line, separator)
            if len(cells) >= column_count and re.search(r"\d", cells[numeric_index]):
                return line_index, separator, len(cells)
    if any(line.strip() for line in lines):
        raise InputError(f"{path}: no line has the {column_count} values that --columns names")
    return len(lines), ",", column_count


def _split_line(line: str, separator: str) -> list[str]:
    reader = csv.reader(
        [line.replace("\r", "")], delimiter=separator, skipinitialspace=separator != " "
    )
    return next(reader, [])


def _normalize_name(name: str) -> str:
    """Keep letters, digits and a percent sign, which is a unit. The micro sign becomes `u`."""
    return re.sub(r"[^\w%]|_", "", name.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))


@cache
def _build_alias_keys(column: str) -> dict[str, _Alias]:
    """Return every normalized name of `column`, with and without a unit."""
    groups = ["" if column in _ALIAS_ONLY_COLUMNS else column, *_COLUMN_ALIASES.get(column, ())]
    units = _TIME_UNITS if column == "time" else _COLUMN_UNITS.get(column, ())
    aliases: dict[str, _Alias] = {}
    for unit in ("", *units):
        for rank, group in enumerate(groups):
            for name in group.split():
                aliases.setdefault(_normalize_name(name) + unit, _Alias(rank, unit))
    return aliases


def _match_column(column: str, names: list[str]) -> list[int]:
    """Return the indexes of the most preferred of `names` that mean `column`."""
    aliases = _build_alias_keys(column)
    ranks = {
        index: (alias.rank, name.lower() != column)
        for index, name in enumerate(names)
        if (alias := aliases.get(_normalize_name(name)))
    }
    best_rank = min(ranks.values(), default=None)
    return [index for index, rank in ranks.items() if rank == best_rank]


def _match_sniffer_columns(
    source: str, sniffer_ids: Sequence[str], names: list[str]
) -> dict[str, int]:
    """Match names to sniffer ids, ignoring case only for a name that has no exact match."""
    texts = pl.Series(names, dtype=pl.String)
    exact_indexes = find_id_indexes(texts, sniffer_ids)
    caseless_indexes = find_id_indexes(
        texts.str.to_lowercase(), [sniffer_id.lower() for sniffer_id in sniffer_ids]
    )
    sniffer_indexes = np.where(exact_indexes < 0, caseless_indexes, exact_indexes)
    return {
        format_sniffer_column(sniffer_id): _select_column(source, sniffer_id, names, matches)
        for index, sniffer_id in enumerate(sniffer_ids)
        if (matches := np.flatnonzero(sniffer_indexes == index).tolist())
    }


def _select_column(source: str, column: str, names: list[str], matches: list[int]) -> int:
    if len(matches) == 1:
        return matches[0]
    first_name, second_name = (names[index].lower() for index in matches[:2])
    if first_name == second_name:
        raise InputError(f"{source}: the column {first_name!r} appears twice")
    hint = f", or {_COLUMNS_HINT}" if column in ("sniffer", "device", "rssi") else ""
    raise InputError(
        f"{source}: {first_name!r} and {second_name!r} can both be the column {column};"
        f" rename one to {column}{hint}"
    )


def _build_missing_column_error(
    path: Path, required_columns: Sequence[str], found_columns: Sequence[str]
) -> InputError:
    missing_columns = ", ".join(name for name in required_columns if name not in found_columns)
    hint = f", or {_COLUMNS_HINT}" if "rssi" in required_columns else ""
    return InputError(
        f"{path}: no column named {missing_columns};"
        f" add a header that has {', '.join(required_columns)}{hint}"
    )


def write_rows(file: BinaryIO, table: pl.DataFrame, *, header: bool) -> None:
    """Write `table` as CSV, escaping spreadsheet formulas. `time` gets 3 or 6 decimal places."""
    text_columns = pl.col(pl.String)
    is_formula = text_columns.str.contains(_FORMULA_PATTERN) & ~text_columns.str.contains(
        _NUMBER_PATTERN
    )
    table = table.with_columns(
        pl.when(is_formula).then("'" + text_columns).otherwise(text_columns).name.keep()
    )
    if table.schema.get("time") == pl.Float64:
        microseconds = (pl.col("time") * 1e6).round().cast(pl.Int64)
        decimals = (microseconds % 10**6).cast(pl.String).str.zfill(6).str.strip_suffix("000")
        table = table.with_columns(time=(microseconds // 10**6).cast(pl.String) + "." + decimals)
    table.write_csv(file, include_header=header)
