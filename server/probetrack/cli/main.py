"""The `probetrack` command: lists the subcommands, and prints errors with no traceback."""

import gc
import os
import sys
from typing import Annotated
lazy from importlib.metadata import version as get_package_version

import typer

from probetrack.cli.commands import (
    backup,
    calibrate,
    count,
    demo,
    evaluate,
    history,
    inspect,
    privacy,
    replay,
    serve,
    simulate,
    site,
    sniffer,
    token,
    track,
)
from probetrack.common.errors import ProbetrackError

# In the order of `probetrack --help`.
COMMAND_GROUPS = (
    backup.app,
    calibrate.app,
    count.app,
    demo.app,
    evaluate.app,
    history.app,
    inspect.app,
    privacy.app,
    replay.app,
    serve.app,
    simulate.app,
    site.app,
    sniffer.app,
    token.app,
    track.app,
)

app = typer.Typer(
    help="Indoor positions and people counts from Wi-Fi probe requests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"probetrack {get_package_version('probetrack')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


for command_group in COMMAND_GROUPS:
    app.add_typer(command_group)


def main() -> None:
    # The matrices are small: BLAS threads would only take cores from the other processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and compilation allocate many long-lived objects, which each collection would scan.
    gc.set_threshold(20_000)
    try:
        app(prog_name="probetrack")
    except ProbetrackError as error:
        sys.exit(f"probetrack: {error}")
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"probetrack: {path_prefix}{error.strerror or error}")
