"""Parse timestamps from text into Unix seconds, for files, the API, streams and sources.

A timestamp is a number of Unix seconds (with a decimal point or comma), or an ISO 8601 date or
date and time. `parse_timestamp` defines the rules, and `parse_timestamp_column` vectorises them.
Callers check the range: the result can be negative, infinite or NaN.

Files have more forms, some of which only a whole column can settle. `TimeColumnParser` adds those.
"""

import re
from datetime import datetime, timedelta
from enum import StrEnum
from zoneinfo import ZoneInfo

lazy import polars as pl

_MINUS_SIGN = "\N{MINUS SIGN}"
# Groups: date, hours and minutes, seconds, UTC offset. It also matches forms that
# `datetime.fromisoformat` rejects, such as "UTC", "z", a leap second and a date with an offset.
_ISO_PATTERN = (
    r"^(\d{4}-\d\d-\d\d)(?:[Tt _](\d\d:\d\d)(:\d\d(?:[.,]\d+)?)?)?"
    r" ?(Z|z|UTC|[+-]\d\d(?::?\d\d)?)?$"
)
_ISO_REGEX = re.compile(_ISO_PATTERN)
# polars has its own time zone tables, which differ from zoneinfo's outside 1970..2099.
_VECTORIZED_ISO_PATTERN = _ISO_PATTERN.replace(r"\d{4}", r"(?:19[7-9]\d|20\d\d)")
INVALID_FORMAT_REASON = "is neither Unix seconds nor an ISO 8601 time"


class TimeFormat(StrEnum):
    """The values of `--time-format`, which settles what a column of times leaves ambiguous."""

    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"
    SERIAL_DAYS = "days"
    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"
    NANOSECONDS = "ns"


_TICKS_PER_S = {
    TimeFormat.SECONDS: 1.0,
    TimeFormat.MILLISECONDS: 1e3,
    TimeFormat.MICROSECONDS: 1e6,
    TimeFormat.NANOSECONDS: 1e9,
}
# The years 2001 to 2096. A number with no stated unit has the one that puts it in this range.
_USUAL_UNIX_RANGE_S = (1e9, 4e9)
_MAX_UNIX_S = 1e11
# A spreadsheet's serial dates, in days since 1899-12-30: the years 2000 to 2049, and 1970-01-01.
_SERIAL_RANGE_DAYS, _UNIX_EPOCH_SERIAL_DAYS = (36_526, 54_789), 25_569
# A Unix time in scientific notation with too few digits, such as 1.70E+09.
_ROUNDED_TIME_PATTERN = r"^\s*\d([.,]\d{0,8})?[eE]\+?0*(9|12|15|18)\s*$"
_WRITTEN_TIME_PATTERN = r"""(?xi)^
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?<first>\d+|[a-z]+)(?:st|nd|rd|th)?(?<separator>[\s./-]+)
    (?<second>\d+|[a-z]+)(?:st|nd|rd|th)?(?:[\s.,/-]+(?<third>\d+))??
    (?:(?:\s+at\s+|[\s,T_:-]+)(?<hour>\d\d?):(?<minute>\d\d)(?<seconds>:\d\d(?:[.,]\d+)?)?)?
    \s*(?<meridiem>[ap]m)?
    \s*(?:(?:UTC|GMT)?(?<offset>[+-]\d\d(?::?\d\d)?)|(?<zone>[a-z]{1,5}))?
    (?:\s+(?<trailing_year>\d{4}))?$"""
# These are matched against a date's three fields, joined by spaces.
_DATE_FORMATS = ("%Y %m %d", "%d %B %Y", "%B %d %Y", "%Y %B %d")
_DATE_FORMATS_BY_ORDER = {
    TimeFormat.DAY_FIRST: ("%d %m %Y", "%d %m %y", "%d %B %y"),
    TimeFormat.MONTH_FIRST: ("%m %d %Y", "%m %d %y", "%B %d %y"),
}
# Abbreviations that have one meaning. Others, such as CST, are read only in their own time zone.
_ZONE_OFFSETS_H = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_ZONE_OFFSETS_H |= {"EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "MDT": -6, "PDT": -7}


class TimestampError(ValueError):
    """A rejected timestamp. The caller prefixes the message with the parameter and its value."""

    def __init__(self, reason: str, row_index: int = 0) -> None:
        super().__init__(reason)
        self.row_index = row_index


def parse_timestamp(
    text: str, timezone: str | None = None, *, allow_clock_change: bool = False
) -> float:
    """Return `text` as Unix seconds, or raise TimestampError.

    A time with no UTC offset is local to `timezone`, and is rejected if `timezone` is None. A
    local time that a clock change repeats or skips is rejected too, unless `allow_clock_change`
    is set, which selects the offset in force before the change.
    """
    # This runs for every plain stream entry, so the two common forms return first.
    try:
        return float(text)
    except ValueError:
        pass
    try:
        if (parsed := datetime.fromisoformat(text)).tzinfo:
            return parsed.timestamp()
    except ValueError:
        pass
    text = text.strip().replace(_MINUS_SIGN, "-")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        parsed = _parse_datetime(text)
    if parsed.tzinfo:
        return parsed.timestamp()
    if timezone is None:
        raise TimestampError("has no UTC offset; add one, such as Z")
    local = parsed.replace(tzinfo=ZoneInfo(timezone))
    if not allow_clock_change and local.utcoffset() != local.replace(fold=1).utcoffset():
        raise TimestampError(f"falls in a clock change in {timezone}; add a UTC offset")
    return local.timestamp()


def _parse_datetime(text: str) -> datetime:
    if not text:
        raise TimestampError("is empty")
    leap_second = timedelta(0)
    if match := _ISO_REGEX.match(text):
        date, hour_minute, second, offset = match.groups("")
        if second.startswith(":60"):
            second, leap_second = second.replace(":60", ":59"), timedelta(seconds=1)
        offset = "Z" if offset in ("z", "UTC") else offset
        text = f"{date}T{hour_minute or '00:00'}{second}{offset}"
    try:
        return datetime.fromisoformat(text) + leap_second
    except ValueError, OverflowError:
        raise TimestampError(INVALID_FORMAT_REASON) from None


def parse_timestamp_column(texts: pl.Series, timezone: str | None = None) -> pl.Series:
    """Return `parse_timestamp(text, timezone)` for each of `texts`, as a Float64 column.

    Raise the TimestampError of the first rejected row, with its `row_index`.
    """
    seconds = texts.cast(pl.Float64, strict=False)
    if not seconds.null_count():
        return seconds
    stripped = texts.str.strip_chars()
    seconds = parse_number_column(stripped)
    if seconds.null_count():
        seconds = seconds.fill_null(_parse_iso_column(stripped, timezone))
    # Rare forms and invalid values are left to the scalar parser.
    row_indexes = seconds.is_null().arg_true()
    remaining_seconds = []
    for row_index, text in zip(row_indexes, texts.gather(row_indexes), strict=True):
        try:
            remaining_seconds.append(parse_timestamp(text or "", timezone))
        except TimestampError as error:
            error.row_index = row_index
            raise
    return seconds.scatter(row_indexes, pl.Series(remaining_seconds, dtype=pl.Float64))


def parse_number_column(texts: pl.Series) -> pl.Series:
    """Cast to Float64, accepting a decimal comma and U+2212 as minus. Invalid text gives null."""
    normalized = texts.str.replace(_MINUS_SIGN, "-").str.replace(",", ".", literal=True)
    return normalized.cast(pl.Float64, strict=False)


def _parse_iso_column(texts: pl.Series, timezone: str | None) -> pl.Series:
    """Return Unix seconds for the common ISO 8601 forms, and null for every other row."""
    groups = texts.str.extract_groups(_VECTORIZED_ISO_PATTERN)
    date, hour_minute, second, offset = groups.struct.unnest()
    second = second.fill_null(":00").str.replace(",", ".")
    local_texts = date + "T" + hour_minute.fill_null("00:00") + second
    aware = (local_texts + offset.str.replace(r"^(z|UTC)$", "Z")).str.to_datetime(
        "%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", time_zone="UTC", strict=False
    )
    microseconds = aware.dt.epoch("us")
    if timezone is not None:
        naive = local_texts.set(offset.is_not_null(), None).str.to_datetime(
            "%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False
        )
        localized = naive.dt.replace_time_zone(timezone, ambiguous="null", non_existent="null")
        microseconds = microseconds.fill_null(localized.dt.epoch("us"))
    # Converting through text rounds correctly, so the float equals that of the same time in
    # Unix seconds.
    return (microseconds.cast(pl.String) + "e-6").cast(pl.Float64)


class TimeColumnParser:
    """Parses one file's times, block by block. The first block settles an unstated format."""

    def __init__(self, time_format: TimeFormat | None, *, allow_boot_times: bool) -> None:
        """With `allow_boot_times`, a small number can be seconds from a sniffer's boot."""
        self._unit = None if time_format in _DATE_FORMATS_BY_ORDER else time_format
        self._date_order = time_format if time_format in _DATE_FORMATS_BY_ORDER else None
        self._allow_boot_times = allow_boot_times
        self._is_first_block = True

    def parse_block(self, texts: pl.Series, timezone: str) -> pl.Series:
        """Return Unix seconds, or raise the TimestampError of a rejected row."""
        try:
            numbers = parse_timestamp_column(texts, timezone)
        except TimestampError:
            numbers = parse_timestamp_column(self._convert_to_iso(texts, timezone), timezone)
        _reject_rows(~numbers.is_finite(), INVALID_FORMAT_REASON)
        _reject_rows(
            texts.str.contains(_ROUNDED_TIME_PATTERN),
            "was rounded by a spreadsheet; format the column as a number",
        )
        if self._is_first_block and self._unit is None and self._has_serial_dates(numbers):
            self._unit = TimeFormat.SERIAL_DAYS
        self._is_first_block = False
        if self._unit is None:
            return _scale_by_magnitude(numbers)
        is_number = parse_number_column(texts.str.strip_chars()).is_not_null()
        if self._unit is TimeFormat.SERIAL_DAYS:
            _reject_rows(is_number & ~numbers.is_between(0, 1e5), "is not a serial date")
            milliseconds = (numbers.set(~is_number, 0) - _UNIX_EPOCH_SERIAL_DAYS) * 86_400_000
            local_times = milliseconds.round().cast(pl.Int64).cast(pl.Datetime("ms"))
            seconds = parse_timestamp_column(local_times.cast(pl.String), timezone)
        else:
            seconds = _divide_exactly(numbers, _TICKS_PER_S[self._unit])
        return seconds.zip_with(is_number, numbers)

    def _has_serial_dates(self, numbers: pl.Series) -> bool:
        if not numbers.is_between(*_SERIAL_RANGE_DAYS).all():
            return False
        # As seconds from boot, such times would span under 1 s and be finer than a microsecond.
        is_implausible_in_seconds = (numbers - numbers[0]).abs().lt(1).all() and (
            (numbers - numbers.round(6)).abs().gt(1e-10).any()
        )
        if self._allow_boot_times and not is_implausible_in_seconds:
            raise TimestampError(
                "is a spreadsheet's serial date or seconds from boot;"
                " give --time-format days or --time-format s"
            )
        return True

    def _convert_to_iso(self, texts: pl.Series, timezone: str) -> pl.Series:
        """Rewrite the dates that are not ISO 8601. Every other row is returned unchanged."""
        stripped = texts.str.strip_chars()
        fields = (
            stripped.set(stripped.str.contains(_ISO_PATTERN).fill_null(value=False), None)
            .str.extract_groups(_WRITTEN_TIME_PATTERN)
            .struct.unnest()
        )
        hour, meridiem = pl.col("hour").cast(pl.Int8, strict=False), pl.col("meridiem")
        hour_of_day = (
            pl.when(meridiem.is_null())
            .then(hour.fill_null(0))
            .when(hour.is_between(1, 12))
            .then(hour % 12 + 12 * (meridiem.str.to_lowercase() == "pm"))
        )
        fields = fields.with_columns(date=self._parse_dates(fields))
        iso_texts = pl.concat_str(
            pl.col("date").cast(pl.String),
            pl.lit("T"),
            hour_of_day.cast(pl.String).str.zfill(2),
            ":" + pl.col("minute").fill_null("00"),
            pl.col("seconds").fill_null(""),
            pl.coalesce("offset", _find_zone_offsets(fields, timezone), pl.lit("")),
        )
        return fields.select(iso_texts).to_series().fill_null(texts)

    def _parse_dates(self, fields: pl.DataFrame) -> pl.Series:
        """Return the dates of the groups of _WRITTEN_TIME_PATTERN, with null for invalid ones."""
        texts = fields.select(
            pl.concat_str("first", "second", pl.coalesce("third", "trailing_year"), separator=" ")
        ).to_series()
        dates = _try_date_formats(texts, _DATE_FORMATS)
        day_first, month_first = (
            dates.fill_null(_try_date_formats(texts, formats))
            for formats in _DATE_FORMATS_BY_ORDER.values()
        )
        # A date with a two-digit year, such as 24/06/10, can also begin with the year.
        has_short_year = dates.is_null() & ~texts.str.contains(r" \d{4}$")
        if self._date_order is None and not has_short_year.any():
            # No locale writes the month first with dots.
            has_dots = fields["separator"].str.starts_with(".")
            if (has_dots & dates.is_null() & day_first.is_not_null()).any():
                self._date_order = TimeFormat.DAY_FIRST
            else:
                fitting_orders = [
                    order
                    for order, candidates, others in (
                        (TimeFormat.DAY_FIRST, day_first, month_first),
                        (TimeFormat.MONTH_FIRST, month_first, day_first),
                    )
                    if (candidates.is_not_null() & others.is_null()).any()
                ]
                self._date_order = fitting_orders[0] if len(fitting_orders) == 1 else None
        if self._date_order is None:
            _reject_rows(
                day_first.ne_missing(month_first) | (has_short_year & day_first.is_not_null()),
                "is an ambiguous date; write it as YYYY-MM-DD, or give"
                " --time-format day-first or --time-format month-first",
            )
        return month_first if self._date_order is TimeFormat.MONTH_FIRST else day_first


def _try_date_formats(texts: pl.Series, formats: tuple[str, ...]) -> pl.Series:
    """Return each date in the first of `formats` that it has, or null."""
    candidates = (pl.first().str.to_date(date_format, strict=False) for date_format in formats)
    # %Y also matches a year of two digits.
    dates = pl.coalesce(pl.when(date.dt.year() >= 1970).then(date) for date in candidates)
    return texts.to_frame().select(dates).to_series()


def _find_zone_offsets(fields: pl.DataFrame, timezone: str) -> pl.Series:
    """Return the UTC offset, as ISO 8601 text, of each row's `zone` abbreviation, or null."""
    offsets = {name: f"{hours:+03}:00" for name, hours in _ZONE_OFFSETS_H.items()}
    for year in fields["date"].dt.year().drop_nulls().unique():
        for month in (1, 7):
            local = datetime(min(year, 9999), month, 1, tzinfo=ZoneInfo(timezone))
            offsets[f"{local:%Z}"] = f"{local:%:z}"
    zones = fields["zone"].str.to_uppercase()
    row_offsets = zones.replace_strict(offsets, default=None, return_dtype=pl.String)
    _reject_rows(
        fields["date"].is_not_null() & zones.is_not_null() & row_offsets.is_null(),
        f"has a time zone abbreviation that {timezone} does not use; write a UTC offset",
    )
    return row_offsets


def _scale_by_magnitude(numbers: pl.Series) -> pl.Series:
    """Convert Unix milliseconds, microseconds and nanoseconds to seconds."""
    if (numbers > _MAX_UNIX_S).any():
        for ticks_per_s in _TICKS_PER_S.values():
            seconds = _divide_exactly(numbers, ticks_per_s)
            numbers = seconds.zip_with(seconds.is_between(*_USUAL_UNIX_RANGE_S), numbers)
        if (numbers > _MAX_UNIX_S).all():
            raise TimestampError("is not a recent Unix time; give its unit with --time-format")
    return numbers


def _divide_exactly(numbers: pl.Series, divisor: float) -> pl.Series:
    """Round correctly. polars multiplies by the reciprocal, which can change the last bit."""
    return pl.Series(numbers.to_numpy() / divisor)


def _reject_rows(invalid_mask: pl.Series, reason: str) -> None:
    if invalid_mask.any():
        raise TimestampError(reason, invalid_mask.arg_true()[0])
