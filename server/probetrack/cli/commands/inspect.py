"""`probetrack inspect`."""

import tempfile
import time
from typing import Annotated

import typer

from probetrack.cli.console import iterate_with_progress, show_progress_bar
from probetrack.cli.options import Columns, ReadingsFiles, TimeFormatOption, require_timezone
from probetrack.common.errors import InputError
lazy from probetrack.cli.inspection_table import format_inspection_table
lazy from probetrack.evaluate.inspection import list_problems, summarize_sniffers
lazy from probetrack.files.captures import get_total_bytes
lazy from probetrack.files.clock_alignment import ClockAlignment
lazy from probetrack.files.csv_table import TableOptions
lazy from probetrack.files.recordings import read_chunks_without_site
lazy from probetrack.files.sorted_recording import SortedRecording
lazy from probetrack.site.days import DaySchedule
lazy from probetrack.track.validation import FILE_FUTURE_TOLERANCE_S

app = typer.Typer()


@app.command("inspect")
def inspect_recording(
    readings_files: ReadingsFiles,
    timezone: Annotated[
        str, typer.Option(help="For the report, and for times with no UTC offset.")
    ] = "UTC",
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Summarise each sniffer in some files, and say what looks wrong. It needs no site."""
    require_timezone(timezone)
    sniffer_names, warnings = list[str](), list[str]()
    clocks, options = ClockAlignment(warnings), TableOptions(columns, time_format)
    with tempfile.TemporaryFile() as temporary_file:
        with show_progress_bar("Reading", get_total_bytes(readings_files)) as advance:
            chunks = read_chunks_without_site(
                readings_files,
                DaySchedule(timezone),
                sniffer_names,
                warnings,
                advance,
                options,
                clocks,
            )
            recording = SortedRecording(((readings, {}) for readings, _ in chunks), temporary_file)
        if not recording.reading_count:
            cause = "; ".join(warnings[:3]) or "there are no rows"
            raise InputError(f"{readings_files[0]}: there are no readings: {cause}")
        segments = iterate_with_progress(recording, "Inspecting", len(recording))
        summaries = summarize_sniffers(
            ((segment.readings, segment.watermark) for segment in segments), sniffer_names
        )
    problems = list_problems(summaries, clocks.reports, time.time() + FILE_FUTURE_TOLERANCE_S)
    warnings += (f"Sniffer {sniffer_id!r} {problem}" for sniffer_id, problem in problems)
    print(format_inspection_table(summaries, clocks.reports, timezone), end="\n\n")
    print("\n".join(warnings) or "No problems found.")
