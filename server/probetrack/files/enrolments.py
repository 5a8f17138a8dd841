"""Enrolment files: `address`, `name` and optionally `category`."""

from pathlib import Path

import numpy as np
import polars as pl

from probetrack.analytics.categories import Category
from probetrack.common.errors import InputError
from probetrack.common.identifiers import has_control_characters, is_generated_name
from probetrack.files.csv_table import read_row_blocks
from probetrack_sniffer.protocol.pseudonyms import parse_address

MAX_ENROLMENTS = 10_000
MAX_NAME_LENGTH = 64
INVALID_ADDRESS_REASON = "not a MAC address such as 00:00:5e:00:53:01"
RESERVED_NAME_REASON = "must not look like an address, a pseudonym or a visit"


def is_reserved_name(name: str) -> bool:
    return parse_address(name) is not None or is_generated_name(name)


def read_enrolments(path: Path, default_category: Category) -> list[tuple[bytes, str, Category]]:
    """Return each row's address, name and category. An empty category is `default_category`."""
    table = pl.DataFrame(schema={"address": pl.Binary, "name": pl.String, "category": pl.String})
    for rows in read_row_blocks(path, ("address", "name"), ("category",)):
        if len(table) + len(rows) > MAX_ENROLMENTS:
            raise InputError(f"{path}: more than the limit of {MAX_ENROLMENTS:,} enrolments")
        addresses = pl.Series(list(map(parse_address, rows.get_text("address"))), dtype=pl.Binary)
        rows.reject_rows("address", addresses.is_null(), f"is {INVALID_ADDRESS_REASON}")
        names = rows.get_text("name")
        is_too_long = names.str.len_chars() > MAX_NAME_LENGTH
        rows.reject_rows("name", is_too_long, f"is longer than {MAX_NAME_LENGTH} characters")
        for is_invalid, reason in (
            (has_control_characters, "has control characters"),
            (is_reserved_name, RESERVED_NAME_REASON),
        ):
            rows.reject_rows("name", np.array(list(map(is_invalid, names))), reason)
        categories = pl.Series([default_category.value] * len(rows))
        if "category" in rows:
            text = rows.get_text("category", optional=True).str.to_lowercase()
            categories = text.replace("", default_category.value)
            is_known = categories.is_in([category.value for category in Category])
            rows.reject_rows("category", ~is_known, f"is not one of {', '.join(Category)}")
        table.extend(pl.DataFrame({"address": addresses, "name": names, "category": categories}))
        for column in "address", "name":
            is_repeated = ~table[column].is_first_distinct().tail(len(rows))
            rows.reject_rows(column, is_repeated, "is also on an earlier line")
    if table.is_empty():
        raise InputError(f"{path}: the file has no enrolments")
    return [(address, name, Category(category)) for address, name, category in table.iter_rows()]
