"""Every CSV dialect gives the same readings, and an invalid file gives its line and reason."""

import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probetrack.common.errors import InputError
from probetrack.files import csv_table, recordings
from probetrack.files.csv_table import MAX_ROW_BYTES, write_rows
from probetrack.files.head_counts import read_head_counts
from probetrack.files.recordings import read_recording
from tests.support.rooms import ROOM

CANONICAL_CSV = "time,sniffer,device,rssi\n1700000000.25,s0,Zoë,-61.5\n1700000001.125,s1,007,-70\n"
HEADER = "time,sniffer,device,rssi"
FIRST_TIME, SECOND_TIME = "1700000000.25", "1700000001.125"


def replace_times(first_time, second_time):
    return CANONICAL_CSV.replace(FIRST_TIME, first_time).replace(SECOND_TIME, second_time)


DIALECTS = {
    "clean": CANONICAL_CSV,
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "no last newline": CANONICAL_CSV.rstrip(),
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "header case and spaces": CANONICAL_CSV.replace("time,sniffer,", " Time , SNIFFER,"),
    "spaces after commas": CANONICAL_CSV.replace(",", ", "),
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n,,,\n"),
    "title": 'Survey of the 5" shelf\n\n' + CANONICAL_CSV,
    "quoted": "".join(
        '"' + line.replace(",", '","') + '"\n' for line in CANONICAL_CSV.splitlines()
    ),
    "trailing separators": CANONICAL_CSV.replace("\n", ",\n"),
    "other columns": "".join(f"note,{line}\n" for line in CANONICAL_CSV.splitlines()),
    "a note of two lines": CANONICAL_CSV.replace("\n", ',"a ""b""\nc"\n').replace(
        'i,"a ""b""\nc"', "i,note"
    ),
    "minus sign": CANONICAL_CSV.replace("-", "\N{MINUS SIGN}"),
    "iso": replace_times("2023-11-14T22:13:20.25Z", "2023-11-14 23:13:21.125+01:00"),
    "aliases": CANONICAL_CSV.replace(HEADER, "Timestamp,Sensor ID,MAC_Address,Signal (dBm)"),
    "an alias beside its column": CANONICAL_CSV.replace("\n", ",x\n").replace("i,x", "i,mac"),
    "milliseconds": replace_times("1700000000250", "1700000001125"),
    "microseconds and seconds": replace_times("1700000000250000", SECOND_TIME),
    "year first": replace_times("2023/11/14 23:13:20.25", "2023.11.14 11:13:21.125 PM"),
    "month names": replace_times("14 Nov 2023 23:13:20.25", "14-NOVEMBER-2023 22:13:21.125Z"),
    "tshark time": replace_times(
        '"Nov 14, 2023 23:13:20.250000000 CET"', "Tue Nov 14 17:13:21.125 EST 2023"
    ),
    "day first": replace_times("14/11/2023 23:13:20.25", "14.11.2023 23:13:21.125"),
    "month first": replace_times("11/14/2023 11:13:20.25 pm", "11/14/2023 22:13:21.125 +0000"),
    "date column": replace_times("2023-11-14,23:13:20.25", "14 Nov 2023,23:13:21.125").replace(
        "time", "date,time"
    ),
    "utc header": replace_times("2023-11-14 22:13:20.25", "2023/11/14 22:13:21.125").replace(
        "time", "Time (UTC)"
    ),
    "serial dates": replace_times("45244.967595486", "45244.967605613"),
    "rssi units": CANONICAL_CSV.replace("-61.5", "-61.5 dBm").replace("-70", "-70dbm"),
    "repeated rssi": CANONICAL_CSV.replace("-70", '"-70,-72,-80"'),
    "unquoted repeated rssi": CANONICAL_CSV.replace("-70", "-70,-72,-80"),
    "iso in site time": replace_times("2023-11-14 23:13:20.250", "2023-11-14T23:13:21.125"),
}


def read_csv_content(tmp_path, content):
    path = tmp_path / "in [1].csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recording([path], ROOM)


@pytest.fixture(params=["one block", "many blocks"])
def _block_size(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(csv_table, "_HEADER_SEARCH_BYTES", 60)
        monkeypatch.setattr(csv_table, "_BLOCK_BYTES", 7)
        monkeypatch.setattr(csv_table, "_BLOCK_ROWS", 1)
        monkeypatch.setattr(recordings, "CHUNK_READINGS", 1)


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_readings(tmp_path, dialect):
    recording = read_csv_content(tmp_path, DIALECTS[dialect])

    assert recording.readings[["time", "sniffer", "rssi"]].tolist() == [
        (1700000000.25, 0, -61.5),
        (1700000001.125, 1, -70),
    ]
    assert [recording.labels[device] for device in recording.readings["device"]] == ["Zoë", "007"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named time"),
        (CANONICAL_CSV.replace("rssi", "loudness"), "no column named rssi.*--columns"),
        (CANONICAL_CSV.replace("rssi", "rssi,Time"), "line 1: the column 'time' appears twice"),
        ("Title\n\n" + CANONICAL_CSV.replace("-70", "loud"), "line 5: rssi 'loud' is not a number"),
        (CANONICAL_CSV.replace("\n", "\n\n").replace("007", ""), "line 5: device is empty"),
        (CANONICAL_CSV.replace("-61.5", "-61,5"), "line 2: more values than the header"),
        (
            CANONICAL_CSV.replace(FIRST_TIME, "01/02/2024 10:00"),
            "line 2: time '01/02/2024 10:00' is an ambiguous date.*--time-format",
        ),
        (
            CANONICAL_CSV.replace(FIRST_TIME, "2023-10-29 02:30"),
            "line 2: .* clock change in Europe/Paris",
        ),
        (replace_times("20231114231320", "20231114231321"), "line 2: .* not a recent Unix time"),
        (replace_times("1.70001E+12", "1.70001E+12"), "line 2: .* rounded"),
        (replace_times("45244.25", "45244.5"), "line 2: .* serial date or seconds from boot"),
        (replace_times("14 Nov 2023 10:00 IST", "1"), "line 2: .* time zone abbreviation"),
        (replace_times("14/11/23 10:00", "15/11/23 10:00"), "line 2: .* ambiguous date"),
        (replace_times("31 Feb 2023 10:00", "1"), "line 2: .* is neither"),
        (CANONICAL_CSV.replace("device", "mac,src"), "'mac' and 'src' can both be .* device"),
        (CANONICAL_CSV.replace("rssi", "signal (%)"), "no column named rssi"),
        (CANONICAL_CSV.replace("sniffer", "note"), "none of its sniffers .*SNIFFER=FILE"),
        (CANONICAL_CSV.replace("-61.5", "-1").replace("-70", "-256"), "no usable readings"),
        ("time,sniffer,device,rssi\n", "no usable readings: there are no rows"),
        (replace_times("1.70E+09", "1.70E+09"), "line 2: .* rounded"),
        (CANONICAL_CSV.encode("latin-1"), "line 2: device .* is not UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
        (CANONICAL_CSV.replace(",s0", ",a").replace(",s1", ",b"), "none of its sniffers"),
        (CANONICAL_CSV.replace("007", '"007'), "line 3: a quote is not closed"),
        ("time;sniffer;device;rssi;sequence\n1;s0;a;-5;1.200", "line 2: .* not a whole number"),
    ],
)
@pytest.mark.usefixtures("_block_size")
def test_invalid_file_error_has_line_number_and_reason(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_csv_content(tmp_path, content)


def test_a_row_may_be_as_long_as_the_limit(tmp_path):
    header, row = "time,sniffer,device,rssi,note\n", "1,s0,a,-50,".ljust(MAX_ROW_BYTES, "a")

    assert len(read_csv_content(tmp_path, header + f"{row}\n" * 5).readings) == 5
    with pytest.raises(InputError, match="line 3: the row is longer than the limit of 1 MiB"):
        read_csv_content(tmp_path, f"{header}{row}\n{row}a\n")


def test_ids_match_across_unicode_forms_and_number_formats(tmp_path):
    zones = ["cafe\u0301", "2.0", "3.0", ""]
    (path := tmp_path / "in.csv").write_text(
        "time,people,zone\n" + "".join(f"{FIRST_TIME},1.250,{zone}\n" for zone in zones)
    )

    counts = read_head_counts(path, "UTC", ["caf\u00e9", "2", "3.0", "3"])

    assert counts["zone"].to_list() == ["caf\u00e9", "2", "3.0", None]
    assert counts["people"].to_list() == [1.25] * 4


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    (path := tmp_path / "in.csv").write_text(f"time;people\n{FIRST_TIME};1.200\n")

    with pytest.raises(InputError, match=r"line 2: people '1\.200' is ambiguous"):
        read_head_counts(path, "UTC", [])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(0, len(CANONICAL_CSV)),
    st.integers(0, 8),
    st.binary(max_size=6) | st.sampled_from([b'"', b",", b"\n", b"\r", b"e99"]),
)
def test_corrupted_file_gives_readings_or_an_input_error(
    tmp_path_factory, offset, deleted_count, inserted_bytes
):
    data = CANONICAL_CSV.encode()
    corrupted = data[:offset] + inserted_bytes + data[offset + deleted_count :]
    try:
        recording = read_csv_content(tmp_path_factory.mktemp("corrupted"), corrupted)
    except InputError as error:
        assert "in [1].csv" in str(error)
    else:
        assert np.isfinite(recording.readings["time"]).all()


def test_write_rows_escapes_spreadsheet_formulas():
    file = io.BytesIO()
    table = pl.DataFrame({"time": [5.0, 5.000123], "name": ["=1+1", "@a"], "floor": ["-1", "-a"]})

    write_rows(file, table, header=True)

    assert file.getvalue() == b"time,name,floor\n5.000,'=1+1,-1\n5.000123,'@a,'-a\n"
