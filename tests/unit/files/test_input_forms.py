"""Logs, surveys and captures in the forms that other tools write."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from probetrack.common.errors import InputError
from probetrack.common.timestamps import TimeFormat
from probetrack.files import csv_table
from probetrack.files.csv_table import TableOptions
from probetrack.files.recordings import read_recording
from probetrack.files.survey_file import read_survey, read_survey_with_diagnostics
from tests.support.frame_builders import build_multi_interface_pcapng, build_probe, make_address
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst, make_room_walks, write_readings


def write_file(path, text):
    path.write_text(text)
    return path


def read_rows(paths, **options):
    readings = read_recording(paths, ROOM, TableOptions(**options)).readings
    return readings[["time", "sniffer", "rssi"]].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "5.5\taa\tAcme, Inc\t-60,-62,-64\n",
        "\ufeff5.5,aa,,-60,extra\n",
        "5.5 aa Acme -60\n",
        "Sniffer log\nwhen;who;vendor;level\n5,5;aa;Acme;-60\n",
    ],
)
def test_columns_option_names_the_columns_and_the_file_names_the_sniffer(tmp_path, text):
    paths = [write_file(tmp_path / "s2.log", text), Path(f"s4={tmp_path}/s2.log")]

    assert read_rows(paths, columns="time,device,-,rssi") == [(5.5, 2, -60), (5.5, 4, -60)]
    with pytest.raises(InputError, match="--columns"):
        read_rows(paths)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("time,device,rsi", "'rsi' is not one of"),
        ("time,device", "must include time, device, rssi"),
        ("time,device,rssi,rssi", "'rssi' appears twice"),
        ("time,device,-,-,rssi", "no line has the 5 values"),
    ],
)
def test_an_invalid_columns_option_is_rejected(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_rows([write_file(tmp_path / "s0.log", "1,a,-50\n")], columns=columns)


def test_tshark_fields_give_only_probe_requests(tmp_path):
    text = (
        "frame.time\tframe.time_epoch\twlan.fc.type_subtype\twlan.ta\twlan.sa"
        "\tradiotap.dbm_antsignal\twlan.seq\tradiotap.channel.freq\n"
        "x\t7.5\t0x0004\ta\ta\t-38,-38,-44\t12\t2437\n"
        "x\t8.5\t0x001d\t\t\t-50\t\t2437\n"
    )

    readings = read_recording([write_file(tmp_path / "s1.tsv", text)], ROOM).readings

    fields = ["time", "sniffer", "rssi", "sequence", "frequency"]
    assert readings[fields].tolist() == [(7.5, 1, -38, 12, 2437)]


@pytest.mark.parametrize(
    ("header", "text", "time_format", "expected"),
    [
        ("time", "01/02/2024 01:00", TimeFormat.DAY_FIRST, 1706745600),
        ("time", "1/2/24 1:00", TimeFormat.MONTH_FIRST, 1704153600),
        ("time", "45292.5", TimeFormat.SERIAL_DAYS, 1704106800),
        ("time", "45292.5", TimeFormat.SECONDS, 45292.5),
        ("time", "1500", TimeFormat.MILLISECONDS, 1.5),
        ("timestamp_us", "1500000000", None, 1500),
    ],
)
def test_a_stated_time_format_settles_an_ambiguous_time(
    tmp_path, header, text, time_format, expected
):
    path = write_file(tmp_path / "s0.csv", f"{header},device,rssi\n{text},a,-50\n")

    assert read_rows([path], time_format=time_format) == [(expected, 0, -50)]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["12", "45292.123456789"], [12, 45292.123456789]),
        (["01/31/2024 01:00", "02/01/2024 01:00"], [1706659200, 1706745600]),
    ],
)
def test_the_first_block_settles_the_time_format(tmp_path, monkeypatch, texts, expected):
    monkeypatch.setattr(csv_table, "_BLOCK_ROWS", 1)
    text = "time,device,rssi\n" + "".join(f"{time},a,-50\n" for time in texts)

    assert [row[0] for row in read_rows([write_file(tmp_path / "s0.csv", text)])] == expected


def test_every_spelling_of_an_address_is_one_device_as_first_spelled(tmp_path):
    spellings = [
        "0A-1B-00-3D-4E-5F",
        "0a:1b:00:3d:4e:5f",
        "a:1b:0:3d:4e:5f",
        "0a1b.003d.4e5f",
        "0A1B003D4E5F",
    ]
    paths = [
        write_file(
            tmp_path / f"s{index}.csv",
            "time,mac,rssi\n" + "".join(f"1,{name},-50\n" for name in names),
        )
        for index, names in enumerate([spellings, spellings[::-1], ["Phone", "phone"]])
    ]

    recording = read_recording(paths, ROOM)

    labels = [recording.labels[device] for device in recording.readings["device"]]
    assert labels == [spellings[0]] * 10 + ["Phone", "phone"]


def test_a_stuck_sniffer_has_no_rssi(tmp_path):
    readings = make_room_walks(1)
    is_stuck = readings["sniffer"] == 3
    readings["rssi"][is_stuck] = -42

    recording = read_recording([write_readings(tmp_path / "in.csv", readings)], ROOM)

    np.testing.assert_array_equal(np.isnan(recording.readings["rssi"]), is_stuck)
    assert "'s3' reports -42 dBm in all" in recording.warnings[0]


def test_a_sniffer_equally_far_from_every_device_is_not_stuck(tmp_path):
    bursts = [make_room_burst(START_TIME_S + time, x, x, 2) for time in range(30) for x in (3, 17)]

    recording = read_recording([write_readings(tmp_path / "in.csv", np.concatenate(bursts))], ROOM)

    assert not np.isnan(recording.readings["rssi"]).any()


@pytest.mark.parametrize("placeholder", ["100", "", "NaN", "-110", "-100"])
def test_a_wide_survey_has_a_scan_for_each_row(tmp_path, placeholder):
    text = f"S2,s0,other,X (m),Y (m)\n-50,{placeholder},-9,1,2\n-60 dBm,-70,-9,3,4\n"

    survey = read_survey(write_file(tmp_path / "survey.csv", text), ROOM)

    assert survey.readings[["time", "sniffer", "rssi"]].tolist() == [
        (0, 2, -50),
        (3, 0, -70),
        (3, 2, -60),
    ]
    assert (survey.x_m.tolist(), survey.y_m.tolist()) == ([1, 3, 3], [2, 4, 4])


def test_a_survey_reports_a_device_name_in_two_spellings(tmp_path):
    path = write_file(tmp_path / "survey.csv", "device,s0,x,y\nphone,-50,1,2\nPhone.,-51,1,2\n")

    *_, diagnostics = read_survey_with_diagnostics(path, ROOM, TableOptions())

    assert "'phone' and 'Phone.' are read as two devices" in diagnostics.warnings[-1]


def test_a_survey_in_another_unit_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no column named x, y"):
        read_survey(write_file(tmp_path / "survey.csv", "s0,x (ft),y (ft)\n-50,1,2\n"), ROOM)


@pytest.mark.parametrize(
    ("prefix", "stem", "interface_names", "expected"),
    [
        ("", "all", ["s3", "s1"], [3, 1]),
        ("", "all", ["s3", "elsewhere"], [3, -1]),
        ("", "all", ["s3"], [3]),
        ("", "s2", ["wlan0", "wlan1"], [2, 2]),
        ("s5=", "all", ["s3", "s1"], [5, 5]),
        ("s4,s0=", "all", ["wlan0", "wlan0"], [4, 0]),
    ],
)
def test_pcapng_interfaces_are_matched_to_sniffers(
    tmp_path, prefix, stem, interface_names, expected
):
    frames = [(START_TIME_S, build_probe(make_address(1)))]
    path = tmp_path / f"{stem}.pcapng"
    path.write_bytes(build_multi_interface_pcapng([(name, frames) for name in interface_names]))

    assert [row[1] for row in read_rows([Path(f"{prefix}{path}")] * 2)] == expected * 2


def write_kismet_log(path, frame):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE datasources (uuid TEXT, name TEXT, interface TEXT)")
        connection.execute(
            "CREATE TABLE packets"
            " (ts_sec INT, ts_usec INT, datasource TEXT, dlt INT, packet BLOB, error INT)"
        )
        connection.execute(
            "INSERT INTO datasources VALUES ('A', 's4', 'wlan0'), ('B', 's1', 'wlan0')"
        )
        connection.executemany(
            "INSERT INTO packets VALUES (1700000000, ?, ?, ?, ?, ?)",
            [
                (250_000, "A", 127, frame, 0),
                (500_000, "B", 127, frame, 0),
                (600_000, "B", 127, frame, 1),
                (700_000, "C", 256, b"bluetooth", 0),
            ],
        )
    return path


def test_a_kismet_log_has_a_sniffer_for_each_data_source(tmp_path):
    path = write_kismet_log(tmp_path / "log #1?.db", build_probe(make_address(1), -61))

    assert read_rows([path]) == [(1700000000.25, 4, -61), (1700000000.5, 1, -61)]


def test_an_unusable_kismet_log_is_rejected(tmp_path):
    path = write_kismet_log(tmp_path / "s0.kismet", None)
    with pytest.raises(InputError, match="was it stripped"):
        read_rows([path])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="not readable as a kismetdb log"):
        read_rows([path])
