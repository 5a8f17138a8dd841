"""`probetrack calibrate`."""

import time
from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np

from probetrack.cli.console import print_skipped_readings
from probetrack.cli.options import Columns, SiteFile, TimeFormatOption
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.calibration import fitting
lazy from probetrack.common.records import ReadingArray
lazy from probetrack.files.csv_table import TableOptions
lazy from probetrack.files.model_file import write_model
lazy from probetrack.files.recordings import read_recording
lazy from probetrack.files.site_file import read_site
lazy from probetrack.files.survey_file import read_survey_with_diagnostics
lazy from probetrack.site.plan import Site
lazy from probetrack.track.validation import (
    FILE_FUTURE_TOLERANCE_S,
    ReadingStatus,
    count_skipped_readings,
    validate_readings,
)

app = typer.Typer()

_STRATEGY_HELP = (
    "auto, empirical, shared, per-sniffer, positions, per-floor, per-region or densify."
)


@app.command("calibrate")
def calibrate_site(
    site_file: SiteFile,
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    survey: Annotated[Path | None, typer.Option(help="Readings from known places (CSV).")] = None,
    unlabelled: Annotated[
        Path | None, typer.Option(help="Readings of ordinary traffic, from unknown places.")
    ] = None,
    strategy: Annotated[str, typer.Option(help=_STRATEGY_HELP)] = "auto",
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Fit a site's radio model to a survey, to ordinary traffic, or to both."""
    fitting.validate_strategy_inputs(
        strategy, has_survey=survey is not None, has_unlabelled=unlabelled is not None
    )
    input_paths = [path for path in (survey, unlabelled) if path]
    if out.resolve() in [path.resolve() for path in (site_file, *input_paths)]:
        raise InputError(f"{out}: the model would overwrite one of its inputs")
    site = read_site(site_file)
    survey_data, options = None, TableOptions(columns, time_format)
    if survey:
        survey_data, skipped, diagnostics = read_survey_with_diagnostics(survey, site, options)
        print_skipped_readings(skipped, diagnostics.unknown_sniffers, diagnostics.warnings)
        options = options._replace(columns=None)
    traffic = _read_traffic(unlabelled, site, options) if unlabelled else None
    try:
        model = fitting.fit_radio_model(site, survey_data, traffic, strategy)
    except InputError as error:
        raise InputError(f"{' and '.join(map(str, input_paths))}: {error}") from None
    write_model(out, model)
    quality = model.quality
    if len(quality.tried_db) > 1:
        errors_by_strategy = ", ".join(
            f"{name} {error_db:.2f}" for name, error_db in quality.tried_db.items()
        )
        print_status(f"Held-out error in dB, each with the residual: {errors_by_strategy}.")
    if quality.held_out_db is not None:
        position_error = (
            f", and {quality.held_out_m} m from one burst" if quality.held_out_m else ""
        )
        print_status(f"Held-out error: {quality.held_out_db} dB{position_error}.")
    for note in quality.notes:
        print_status(note)
    print_status(f"Wrote a model of {len(model.sniffers)} sniffers ({model.strategy}) to {out}.")


def _read_traffic(path: Path, site: Site, options: TableOptions) -> ReadingArray:
    recording = read_recording([path], site, options)
    is_usable = np.ones(len(site.sniffers), np.bool_)
    statuses = validate_readings(
        recording.readings, is_usable, -np.inf, time.time() + FILE_FUTURE_TOLERANCE_S
    )
    print_skipped_readings(
        count_skipped_readings(statuses), recording.unknown_sniffers, recording.warnings
    )
    return recording.readings.compress(statuses == ReadingStatus.ACCEPTED)
