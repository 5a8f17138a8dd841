"""The scalar and column timestamp parsers follow the same rules."""

import random
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from probetrack.common.timestamps import TimestampError, parse_timestamp, parse_timestamp_column

TIMEZONES = [None, "UTC", "Europe/Paris", "America/New_York", "Australia/Lord_Howe"]
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def generate_timestamp(rng, timezone_name):
    """Return a random instant as text in a random form, and as Unix seconds."""
    microseconds = rng.randrange(2**33 * 10**6)
    instant = EPOCH + timedelta(microseconds=microseconds)
    shifted = instant.astimezone(timezone(timedelta(minutes=15 * rng.randint(-48, 56))))
    separator, decimal_mark = rng.choice("Tt _"), rng.choice(".,")
    time_format = f"%Y-%m-%d{separator}%H:%M:%S{decimal_mark}%f{rng.choice(['', '999'])}"
    texts = [
        f"{microseconds // 10**6}{decimal_mark}{microseconds % 10**6:06}",
        instant.strftime(time_format) + rng.choice(["Z", "z", "UTC", " UTC", "+00"]),
        shifted.strftime(time_format + rng.choice(["%z", "%:z", " %:z"])),
        shifted.strftime(rng.choice(["%Y%m%dT%H%M%S.%f%z", "%G-W%V-%uT%H:%M:%S.%f%:z"])),
    ]
    if timezone_name:
        local = instant.astimezone(ZoneInfo(timezone_name))
        if local.replace(fold=0).utcoffset() == local.replace(fold=1).utcoffset():
            texts.append(local.strftime(time_format))
    padding = rng.choice(["", " "])
    return padding + rng.choice(texts) + padding, microseconds / 10**6


def mutate_text(rng, text):
    start = rng.randrange(len(text))
    replacement = rng.choice([*"0123456789-+:.,TZe_ \N{MINUS SIGN}", "", "60", "24"])
    end = rng.choice([start, start + 1, start + 2, len(text)])
    return text[:start] + replacement + text[end:]


@pytest.mark.parametrize("timezone_name", TIMEZONES)
def test_every_form_of_an_instant_parses_to_the_same_float(timezone_name):
    rng = random.Random(1)
    samples = [generate_timestamp(rng, timezone_name) for _ in range(2_000)]
    texts, expected = map(list, zip(*samples, strict=True))

    assert [parse_timestamp(text, timezone_name) for text in texts] == expected
    assert parse_timestamp_column(pl.Series(texts), timezone_name).to_list() == expected


@pytest.mark.parametrize("timezone_name", TIMEZONES)
def test_scalar_and_column_agree_on_mutated_text(timezone_name):
    rng = random.Random(2)
    accepted, rejected = {}, {}
    for _ in range(2_000):
        text = mutate_text(rng, generate_timestamp(rng, timezone_name)[0])
        try:
            accepted[text] = parse_timestamp(text, timezone_name)
        except TimestampError as error:
            rejected[text] = str(error)

    assert min(len(accepted), len(rejected)) > 300
    column = parse_timestamp_column(pl.Series(list(accepted)), timezone_name)
    assert column.to_list() == list(accepted.values())
    for text in rng.sample(list(rejected), 40):
        with pytest.raises(TimestampError) as raised:
            parse_timestamp_column(pl.Series(["1", text, "invalid"]), timezone_name)
        assert (raised.value.row_index, str(raised.value)) == (1, rejected[text])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-01", 1704063600),
        ("2024-01-01Z", 1704067200),
        ("2024-01-01+02:00", 1704060000),
        ("2024-01-01T00:00\N{MINUS SIGN}01:00", 1704070800),
        ("2023-12-31T24:00Z", 1704067200),
        ("2016-12-31T23:59:60.5Z", 1483228800.5),
        ("20240101", 20240101),
        ("1.7e9", 1700000000),
    ],
)
def test_rare_forms(text, expected):
    assert parse_timestamp(text, "Europe/Paris") == expected
    assert parse_timestamp_column(pl.Series([text]), "Europe/Paris").to_list() == [expected]


@pytest.mark.parametrize(
    ("text", "expected"), [("2023-10-29 02:30", 1698539400), ("2023-03-26 02:30", 1679794200)]
)
def test_local_time_in_a_clock_change_is_rejected_unless_allowed(text, expected):
    with pytest.raises(TimestampError, match="clock change in Europe/Paris"):
        parse_timestamp_column(pl.Series([text]), "Europe/Paris")
    assert parse_timestamp(text, "Europe/Paris", allow_clock_change=True) == expected


def test_local_time_is_rejected_without_a_timezone():
    with pytest.raises(TimestampError, match="no UTC offset"):
        parse_timestamp_column(pl.Series(["2024-01-01T10:00"]))
