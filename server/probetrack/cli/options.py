"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated
lazy from zoneinfo import available_timezones

import typer

from probetrack.common.errors import InputError
from probetrack.common.timestamps import TimeFormat

SiteFile = Annotated[Path, typer.Argument(metavar="SITE", help="A site file (TOML).")]
ReadingsFiles = Annotated[
    list[Path],
    typer.Argument(
        metavar="READINGS...",
        help="CSV files or captures. Name a file after its sniffer, or give SNIFFER=FILE.",
    ),
]
Columns = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="The columns in order, such as time,device,-,rssi (- skips one). Default: the header.",
    ),
]
TimeFormatOption = Annotated[
    TimeFormat | None,
    typer.Option(help="The order of an ambiguous date, or the unit of a time that is a number."),
]
ModelFile = Annotated[
    Path | None,
    typer.Option("--model", help="A model from `calibrate`. Default: usual path-loss values."),
]
DataDir = Annotated[
    Path | None,
    typer.Option(envvar="PROBETRACK_DATA_DIR", help="Where the server keeps its data."),
]
SiteId = Annotated[str, typer.Option("--site", help="The site's id on the server.")]


def require_timezone(timezone: str) -> None:
    if timezone != "UTC" and timezone not in available_timezones():
        raise InputError(f"--timezone: {timezone!r} is not a time zone such as 'Europe/Paris'")
