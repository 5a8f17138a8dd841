"""`probetrack evaluate`."""

import time
from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np

from probetrack.cli.console import iterate_with_progress, print_skipped_readings
from probetrack.cli.options import Columns, ModelFile, ReadingsFiles, SiteFile, TimeFormatOption
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.cli.models import load_model
lazy from probetrack.evaluate.report import render_report_html
lazy from probetrack.evaluate.trials import (
    METHOD_NAMES,
    REFINED_METHOD,
    format_score_table,
    run_trial,
)
lazy from probetrack.files.csv_table import TableOptions
lazy from probetrack.files.disk import write_atomically
lazy from probetrack.files.recordings import read_recording
lazy from probetrack.files.site_file import read_site
lazy from probetrack.files.truth_file import map_truth_addresses, read_truth
lazy from probetrack.radio.tracking_context import build_tracking_context
lazy from probetrack.track.methods import require_known_method
lazy from probetrack.track.validation import (
    FILE_FUTURE_TOLERANCE_S,
    ReadingStatus,
    count_skipped_readings,
    validate_readings,
)

app = typer.Typer()


@app.command("evaluate")
def evaluate_methods(
    site_file: SiteFile,
    readings_files: ReadingsFiles,
    truth_file: Annotated[Path, typer.Argument(metavar="TRUTH", help="True positions (CSV).")],
    model_file: ModelFile = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            help="A method, `refined` or `all`; repeat it for more."
            " Default: the site's method, live and refined.",
        ),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write a report (HTML).")] = None,
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Compare methods against true positions."""
    site = read_site(site_file)
    requested_methods = methods or [site.tracking.method, REFINED_METHOD]
    for name in requested_methods:
        require_known_method(name, [*METHOD_NAMES, "all"])
    context = build_tracking_context(site, load_model(model_file, site))
    labels, readings_file = dict[int, str](), readings_files[0]
    truth = read_truth(truth_file, site, labels, TableOptions(time_format=time_format))
    recording = read_recording(
        readings_files, site, TableOptions(columns, time_format), map_truth_addresses(truth, labels)
    )
    statuses = validate_readings(
        recording.readings, context.radio.usable, -np.inf, time.time() + FILE_FUTURE_TOLERANCE_S
    )
    print_skipped_readings(
        count_skipped_readings(statuses), recording.unknown_sniffers, recording.warnings
    )
    readings = recording.readings[statuses == ReadingStatus.ACCEPTED]
    if not len(readings):
        raise InputError(f"{readings_file}: there are no usable readings")
    if not np.isin(truth["device"], readings["device"]).any():
        raise InputError(f"{truth_file}: none of its devices is in {readings_file}")
    if truth["time"][-1] + 1 < readings["time"].min():
        raise InputError(f"{truth_file}: it ends before {readings_file} starts; check the clocks")

    trials = []
    method_names = (
        METHOD_NAMES if "all" in requested_methods else list(dict.fromkeys(requested_methods))
    )
    for name in iterate_with_progress(method_names, "Evaluating", len(method_names)):
        try:
            trials.append(run_trial(context, name, readings, truth))
        except InputError as error:
            if name in requested_methods:
                raise
            print_status(f"Left out: {error}.")
    print(format_score_table(trials))
    if report is not None:
        with write_atomically(report) as file:
            file.write(render_report_html(site, truth, trials, labels | recording.labels).encode())
        print_status(f"Wrote the report to {report}.")
