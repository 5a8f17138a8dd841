"""Binary COPY from numpy columns, without a Python object per row."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import psycopg
import sqlalchemy as sa
from numpy.typing import ArrayLike, NDArray
from psycopg import sql

from probetrack.common.jit import kernel
from probetrack.common.records import Ints

_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_NULL = -1
_POSTGRES_EPOCH_S = 946_684_800  # 2000-01-01 in Unix seconds
# A row is a 2-byte field count, and then a 4-byte length and the data of each field.
_FIELD_COUNT_BYTES, _LENGTH_BYTES = 2, 4

type ByteArray = NDArray[np.uint8]


class EncodedColumn(NamedTuple):
    """Row i's value is `lengths[i]` bytes of `data` from `starts[i]`."""

    data: ByteArray
    starts: Ints
    lengths: Ints


def encode_numbers(values: ArrayLike, dtype: str) -> EncodedColumn:
    """`dtype` is numpy's name for the column's type, such as "i8" for bigint."""
    array = np.ascontiguousarray(values, f">{dtype}")
    size = array.itemsize
    return EncodedColumn(
        array.view(np.uint8), np.arange(len(array)) * size, np.full(len(array), size)
    )


def encode_timestamps(unix_seconds: ArrayLike) -> EncodedColumn:
    return encode_microseconds((np.asarray(unix_seconds) * 1e6).astype(np.int64))


def encode_microseconds(unix_us: Ints) -> EncodedColumn:
    return encode_numbers(unix_us - _POSTGRES_EPOCH_S * 10**6, "i8")


def encode_texts(choices: Sequence[str | None], indexes: Ints) -> EncodedColumn:
    """Return a text column whose row i is `choices[indexes[i]]`. None is NULL."""
    encoded = [(choice or "").encode() for choice in choices]
    sizes = np.array([len(text) for text in encoded], np.int64)
    lengths = np.where([choice is None for choice in choices], _NULL, sizes)
    data = np.frombuffer(bytearray().join(encoded), np.uint8)
    return EncodedColumn(data, (sizes.cumsum() - sizes)[indexes], lengths[indexes])


def encode_slices(records: NDArray[Any], first: Ints, count: Ints) -> EncodedColumn:
    """Return a bytea column whose row i is `records[first[i] : first[i] + count[i]]`."""
    size = records.itemsize
    return EncodedColumn(
        records.view(np.uint8), first.astype(np.int64) * size, count.astype(np.int64) * size
    )


class EncodedRows(NamedTuple):
    names: list[str]
    data: ByteArray


def encode_rows(columns: Mapping[str, EncodedColumn]) -> EncodedRows:
    field_sizes = [_LENGTH_BYTES + np.maximum(column.lengths, 0) for column in columns.values()]
    row_sizes = _FIELD_COUNT_BYTES + np.sum(field_sizes, axis=0)
    data = np.zeros(row_sizes.sum(), np.uint8)
    offsets = row_sizes.cumsum() - row_sizes + _FIELD_COUNT_BYTES
    data[offsets - 1] = len(columns)  # the low byte of the big-endian field count
    for column in columns.values():
        _append_field(data, offsets, *column)
    return EncodedRows(list(columns), data)


def copy_rows(connection: sa.Connection, table: str, rows: EncodedRows) -> None:
    with open_copy(connection, table, rows.names) as copy:
        for part in (_HEADER, rows.data.data, _TRAILER):
            copy.write(part)


@contextmanager
def open_copy(connection: sa.Connection, table: str, columns: list[str]) -> Iterator[psycopg.Copy]:
    names = sql.SQL(", ").join(map(sql.Identifier, columns))
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)")
    driver = cast("psycopg.Connection[Any]", connection.connection.driver_connection)
    with (
        driver.cursor() as cursor,
        cursor.copy(statement.format(sql.Identifier(table), names)) as copy,
    ):
        yield copy


@kernel
def _append_field(
    rows: ByteArray, offsets: Ints, data: ByteArray, starts: Ints, lengths: Ints
) -> None:
    """Write one column's field into each row at `offsets`, and advance `offsets` past it."""
    for i in range(len(offsets)):
        offset, start, length = offsets[i], starts[i], lengths[i]
        for byte in range(_LENGTH_BYTES):
            rows[offset + byte] = (length >> (24 - 8 * byte)) & 0xFF
        for byte in range(length):
            rows[offset + _LENGTH_BYTES + byte] = data[start + byte]
        offsets[i] = offset + _LENGTH_BYTES + max(length, 0)
