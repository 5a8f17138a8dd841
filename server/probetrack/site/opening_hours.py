"""The `[opening_hours]` table of a site file: ranges of local time, by weekday."""

import re
from datetime import timedelta
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

type Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday.__value__)

# Minutes are multiples of 5, the length of the shortest roll-up period.
_TIME_PATTERN = r"([01][0-9]|2[0-3]|24(?=:00)):([0-5][05])"
_RANGE_REGEX = re.compile(f"(?!24){_TIME_PATTERN}-{_TIME_PATTERN}")


def parse_time_range(text: str) -> tuple[timedelta, timedelta]:
    """Return the opening and closing times since midnight. Closing may be on the next day."""
    match = _RANGE_REGEX.fullmatch(text)
    if match is None:
        raise ValueError("expected a range such as '09:00-17:30', in multiples of 5 minutes")
    opening, closing = (
        timedelta(hours=int(match[group]), minutes=int(match[group + 1])) for group in (1, 3)
    )
    return opening, closing if closing > opening else closing + timedelta(days=1)


def _validate_time_range(text: str) -> str:
    parse_time_range(text)
    return text


def _require_open_day(hours: dict[Weekday, list[str]]) -> dict[Weekday, list[str]]:
    if not any(hours.values()):
        raise ValueError("no day has a range; omit the table for a site that is always open")
    return hours


TimeRange = Annotated[str, AfterValidator(_validate_time_range)]
OpeningHours = Annotated[
    dict[Weekday, Annotated[list[TimeRange], Field(max_length=12)]],
    AfterValidator(_require_open_day),
]
