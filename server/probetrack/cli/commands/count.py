"""`probetrack count`."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np
lazy import polars as pl

from probetrack.cli.console import iterate_with_progress, print_skipped_readings, show_progress_bar
from probetrack.cli.options import Columns, TimeFormatOption, require_timezone
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.analytics.single_sniffer import SingleSnifferCounter
lazy from probetrack.common.identifiers import Labels
lazy from probetrack.common.records import ReadingArray
lazy from probetrack.files.captures import get_total_bytes, list_sniffer_names
lazy from probetrack.files.clock_alignment import ClockAlignment
lazy from probetrack.files.csv_table import TableOptions, write_rows
lazy from probetrack.files.disk import write_atomically
lazy from probetrack.files.head_counts import read_head_counts
lazy from probetrack.files.recordings import read_chunks_without_site
lazy from probetrack.files.sorted_recording import SortedRecording
lazy from probetrack.site.days import DaySchedule
lazy from probetrack.track.validation import (
    FILE_FUTURE_TOLERANCE_S,
    ReadingStatus,
    count_skipped_readings,
    validate_readings,
)

app = typer.Typer()


@app.command("count")
def count_people(
    capture_files: Annotated[
        list[Path],
        typer.Argument(metavar="READINGS...", help="Captures or CSV files of one sniffer."),
    ],
    out: Annotated[Path, typer.Option(help="The counts file to write (CSV).")],
    headcounts: Annotated[
        Path | None, typer.Option(help="True counts for some of the time (CSV: time, people).")
    ] = None,
    timezone: Annotated[str, typer.Option(help="For times with no UTC offset.")] = "UTC",
    sniffers: Annotated[
        list[str] | None,
        typer.Option("--sniffer", help="The sniffer to count, if a file has several. Repeatable."),
    ] = None,
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Count the people near one sniffer, every five minutes, with a 90% band."""
    require_timezone(timezone)
    options = TableOptions(columns, time_format)
    times = people = np.zeros(0)
    if headcounts is not None:
        head_counts = read_head_counts(
            headcounts, timezone, zone_ids=[], options=options.to_head_count_options()
        )
        times, people = head_counts["time"].to_numpy(), head_counts["people"].to_numpy()
    warnings, skipped = list[str](), Counter[str]()
    max_time = time.time() + FILE_FUTURE_TOLERANCE_S

    def read_valid_chunks() -> Iterator[tuple[ReadingArray, Labels]]:
        names: list[str] = []
        clocks = ClockAlignment(warnings, is_single_sniffer=not sniffers)
        with show_progress_bar("Reading", get_total_bytes(capture_files)) as advance:
            for readings, _ in read_chunks_without_site(
                capture_files, DaySchedule(timezone), names, warnings, advance, options, clocks
            ):
                if sniffers:
                    readings = readings.compress(np.isin(names, sniffers)[readings["sniffer"]])
                readings["sniffer"] = 0
                statuses = validate_readings(readings, np.ones(1, np.bool_), -np.inf, max_time)
                skipped.update(count_skipped_readings(statuses))
                yield readings.compress(statuses == ReadingStatus.ACCEPTED), {}
        _check_sniffer_selection(capture_files, names, sniffers)

    counter = SingleSnifferCounter(timezone, times, people)
    with tempfile.TemporaryFile() as temporary_file:
        recording = SortedRecording(read_valid_chunks(), temporary_file)
        print_skipped_readings(skipped, Counter(), warnings)
        if not recording.reading_count:
            raise InputError(
                f"{capture_files[0]}: no probe request with a signal strength to count"
            )
        for readings, watermark, _ in iterate_with_progress(recording, "Counting", len(recording)):
            counter.process_readings(readings, watermark)
    counts = counter.estimate_occupancy()
    if headcounts is not None and not counts.head_count_total:
        raise InputError(
            f"{headcounts}: no head count falls within the captures; give the captures of"
            " the counted days too, and check the time zone"
        )
    estimates = {name: values.round(2) for name, values in counts.estimate._asdict().items()}
    with write_atomically(out) as file:
        write_rows(
            file, pl.DataFrame({"time": counts.time.astype(float), **estimates}), header=True
        )
    basis = (
        f"{counts.head_count_total:,} head counts"
        if counts.head_count_total
        else "default parameters"
    )
    print_status(
        f"Wrote {len(counts.time):,} counts to {out}, fitted to {basis};"
        f" signals under about {counts.threshold_dbm:.0f} dBm were classified as outside."
    )


def _check_sniffer_selection(
    paths: list[Path], names: list[str], selected_names: list[str] | None
) -> None:
    """Raise InputError if a selected name is unknown, or if several sniffers need a selection."""
    listed_names = ", ".join(map(repr, names[:5]))
    if unknown_names := set(selected_names or ()) - set(names):
        raise InputError(f"--sniffer: {min(unknown_names)!r} is not one of {listed_names}")
    # Names that come from the files' names may be one sniffer's days.
    inner_names = set(names) - set(list_sniffer_names(paths))
    if not selected_names and inner_names and len(names) > 1:
        raise InputError(
            f"{paths[0]}: there are several sniffers ({listed_names}); choose one with --sniffer"
        )
