"""Limit the number of values in JSON or TOML, which determines the cost of parsing it."""

from probetrack.common.errors import InputError

MAX_VALUES = 3_000_000
TOO_MANY_VALUES_MESSAGE = f"holds more than the limit of {MAX_VALUES:,} values"


def count_values(data: bytes) -> int:
    """Return an upper bound on the value count: each value follows a comma or an opening bracket.

    The count is additive over the chunks of a document.
    """
    return len(data) - len(data.translate(None, b",[{"))


def check_value_count(data: bytes, source: str) -> None:
    if count_values(data) > MAX_VALUES:
        raise InputError(f"{source}: {TOO_MANY_VALUES_MESSAGE}")
