"""`probetrack track`."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from probetrack.cli.console import iterate_with_progress, print_skipped_readings
from probetrack.cli.options import Columns, ModelFile, ReadingsFiles, SiteFile, TimeFormatOption
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.cli.models import load_model
lazy from probetrack.cli.recording import open_recording
lazy from probetrack.common.tabular import build_position_table
lazy from probetrack.files.csv_table import TableOptions, write_rows
lazy from probetrack.files.disk import write_atomically
lazy from probetrack.files.site_file import read_site
lazy from probetrack.radio.tracking_context import build_tracking_context
lazy from probetrack.track.pipeline import Pipeline
lazy from probetrack.track.recording_checks import SharedDeviceCheck, clear_rssi
lazy from probetrack.track.smoothing.streaming import StreamingSmoother
lazy from probetrack.track.validation import FILE_FUTURE_TOLERANCE_S, count_skipped_readings

app = typer.Typer()

# Above this label count, the labels of devices that are no longer tracked are dropped.
MIN_LABEL_LIMIT = 200_000


@app.command("track")
def track_recording(
    site_file: SiteFile,
    readings_files: ReadingsFiles,
    out: Annotated[Path, typer.Option(help="The positions file to write (CSV).")],
    model_file: ModelFile = None,
    method: Annotated[str | None, typer.Option(help="Default: the site's, which is ukf.")] = None,
    refine: Annotated[
        bool, typer.Option("--refine", help="Let each position use its visit's later readings too.")
    ] = False,
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Turn a file of readings into positions, with no server."""
    site = read_site(site_file)
    pipeline = Pipeline(build_tracking_context(site, load_model(model_file, site)), method)
    smoother = StreamingSmoother(pipeline.tracking_context)
    max_time = time.time() + FILE_FUTURE_TOLERANCE_S
    labels, label_limit = dict[int, str](), MIN_LABEL_LIMIT
    position_count, skipped = 0, Counter[str]()
    options, shared_device_check = TableOptions(columns, time_format), SharedDeviceCheck(site)
    with (
        open_recording(readings_files, site, options) as (recording, diagnostics),
        write_atomically(out) as file,
    ):
        chunks = iterate_with_progress(recording, "Tracking", len(recording))
        for index, (readings, watermark, new_labels) in enumerate(chunks):
            labels |= {device: new_labels[device] for device in new_labels.keys() - labels.keys()}
            clear_rssi(readings, diagnostics.stuck_sniffers)
            shared_device_check.add_readings(readings)
            step = pipeline.process_readings(readings, watermark, max_time=max_time)
            positions = smoother.process_step(step) if refine else step.positions
            write_rows(
                file, build_position_table(positions, site.floor_ids, labels), header=index == 0
            )
            position_count += len(positions)
            skipped.update(count_skipped_readings(step.reading_statuses))
            if len(labels) > label_limit:
                active_devices = {
                    *pipeline.get_known_devices().tolist(),
                    *smoother.get_buffered_devices().tolist(),
                }
                labels = {device: labels[device] for device in active_devices & labels.keys()}
                label_limit = max(2 * len(labels), MIN_LABEL_LIMIT)
        warnings = diagnostics.warnings + shared_device_check.list_warnings()
        print_skipped_readings(skipped, diagnostics.unknown_sniffers, warnings)
        if skipped.total() == recording.reading_count:
            raise InputError(f"{readings_files[0]}: there are no usable readings")
    print_status(f"Wrote {position_count:,} positions to {out}.")
