"""Write the output directory of `probetrack simulate`."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.common.records import Floats, Ints, ReadingArray
from probetrack.common.tabular import format_device_names
from probetrack.files.csv_table import write_rows
from probetrack.files.site_file import write_site
from probetrack.radio.survey import Survey
from probetrack.simulate.frames import generate_frames
from probetrack.simulate.radios import ProbeArray, RadioKind
from probetrack.simulate.truth import HeadCountAccumulator, Stretch, attach_burst_truth
from probetrack.site.plan import Site
from probetrack_sniffer.capture.radio_headers import RADIOTAP

# Magic, version 2.4, two unused fields, snapshot length and link type.
_PCAP_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65_535, RADIOTAP)
# Seconds, microseconds, captured length and original length.
_PCAP_RECORD_HEADER = struct.Struct("<IIII")


def write_simulation(
    output_directory: Path,
    site: Site,
    survey: Survey,
    stretches: Iterable[Stretch],
    *,
    write_captures: bool,
) -> int:
    """Write all files into the empty `output_directory`, and return the number of readings."""
    floors = [floor.model_copy(update={"plan_image": None}) for floor in site.floors]
    write_site(output_directory / "site.toml", site.model_copy(update={"floors": floors}))
    zone_ids = [zone.id for zone in site.zones]
    coordinates = _build_coordinate_table(survey.x_m, survey.y_m, survey.floor, site)
    _append_csv(
        output_directory / "survey.csv",
        _build_reading_table(survey.readings, site).hstack(coordinates),
    )
    head_counts = HeadCountAccumulator()
    reading_count = 0
    for stretch, truth in attach_burst_truth(stretches, len(site.sniffers)):
        _append_csv(output_directory / "readings.csv", _build_reading_table(stretch.readings, site))
        _append_csv(output_directory / "truth.csv", _build_truth_table(truth, site))
        _append_csv(output_directory / "people.csv", _convert_records(stretch.people))
        zones = _gather_ids(zone_ids, stretch.stays["zone"])
        _append_csv(
            output_directory / "stays.csv", _convert_records(stretch.stays).with_columns(zone=zones)
        )
        if write_captures:
            _append_frames(output_directory / "captures", stretch.readings, site)
        head_counts.add_stretch(stretch)
        reading_count += len(stretch.readings)
    times, people_by_floor, people_by_zone = head_counts.compute_window_means()
    site_counts = pl.DataFrame({"time": times, "people": people_by_floor.sum(axis=1).round(2)})
    _append_csv(output_directory / "headcounts.csv", site_counts)
    _append_csv(
        output_directory / "floor-headcounts.csv",
        _build_head_count_table(times, people_by_floor, "floor", site.floor_ids),
    )
    _append_csv(
        output_directory / "zone-headcounts.csv",
        _build_head_count_table(times, people_by_zone, "zone", zone_ids),
    )
    return reading_count


def _append_csv(path: Path, table: pl.DataFrame) -> None:
    with path.open("ab") as file:
        write_rows(file, table, header=not file.tell())


def _gather_ids(ids: list[str], indexes: Ints) -> pl.Series:
    return pl.Series(ids, dtype=pl.String).gather(indexes)


def _convert_records(rows: NDArray[Any]) -> pl.DataFrame:
    """Convert a structured array of any dtype, with floats to 3 decimals and booleans as 0/1."""
    table = pl.DataFrame({name: rows[name] for name in rows.dtype.names or ()})
    return table.with_columns(pl.col(pl.Float64).round(3)).cast({pl.Boolean: pl.UInt8})


def _build_coordinate_table(
    x_m: Floats, y_m: Floats, floor_indexes: Ints, site: Site
) -> pl.DataFrame:
    floors = _gather_ids(site.floor_ids, floor_indexes)
    return pl.DataFrame({"x": x_m.round(2), "y": y_m.round(2), "floor": floors})


def _build_reading_table(readings: ReadingArray, site: Site) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "time": readings["time"],
            "sniffer": _gather_ids(site.sniffer_ids, readings["sniffer"]),
            "device": format_device_names(readings["device"], {}),
            "rssi": readings["rssi"].astype(np.int8),
        }
    ).hstack(_convert_records(readings[["frequency", "signature", "randomized", "sequence"]]))


def _build_truth_table(probes: ProbeArray, site: Site) -> pl.DataFrame:
    return (
        pl.DataFrame({"time": probes["time"], "device": format_device_names(probes["device"], {})})
        .hstack(_build_coordinate_table(probes["x"], probes["y"], probes["floor"], site))
        .hstack(_convert_records(probes[["outside", "person", "radio"]]))
        .with_columns(kind=_gather_ids([kind.name.lower() for kind in RadioKind], probes["kind"]))
    )


def _build_head_count_table(
    times: Floats, people: Floats, area_column: str, area_ids: list[str]
) -> pl.DataFrame:
    """Convert `people`, of shape (times, areas), to one row for each time and area."""
    time_indexes, area_indexes = np.indices(people.shape).reshape(2, -1)
    return pl.DataFrame(
        {
            "time": times[time_indexes],
            "people": people.ravel().round(2),
            area_column: _gather_ids(area_ids, area_indexes),
        }
    )


def _append_frames(capture_directory: Path, readings: ReadingArray, site: Site) -> None:
    records_by_sniffer: defaultdict[int, bytearray] = defaultdict(bytearray)
    for time, sniffer_index, frame in generate_frames(readings):
        seconds, microseconds = divmod(round(time * 1e6), 10**6)
        record_header = _PCAP_RECORD_HEADER.pack(seconds, microseconds, len(frame), len(frame))
        records_by_sniffer[sniffer_index] += record_header + frame
    capture_directory.mkdir(exist_ok=True)
    for sniffer_index, records in records_by_sniffer.items():
        # Percent-encode the sniffer id, which may contain a slash.
        file_stem = quote(site.sniffers[sniffer_index].id, safe=" ")
        with (capture_directory / f"{file_stem}.pcap").open("ab") as file:
            file.write(records if file.tell() else _PCAP_HEADER + records)
