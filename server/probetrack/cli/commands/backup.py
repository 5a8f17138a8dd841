"""`probetrack backup` and `probetrack restore`."""

from pathlib import Path
from typing import Annotated

import typer

from probetrack.cli.options import DataDir
from probetrack.common.logs import print_status
lazy from probetrack.config import Settings
lazy from probetrack.runtime.backup import create_backup, restore_database

app = typer.Typer()


@app.command("backup")
def run_backup(
    out: Annotated[Path, typer.Option(help="The file to write.")], data_dir: DataDir = None
) -> None:
    """Copy everything but the hashing keys and live state to a file. The server may be running."""
    site_ids = create_backup(Settings.from_environment(data_dir), out)
    print_status(f"Backed up {_describe_sites(site_ids)} to {out}.")


@app.command("restore")
def run_restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file from `backup`.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the data that the database holds.")
    ] = False,
    data_dir: DataDir = None,
) -> None:
    """Put a backup in place of the database. The server must be stopped."""
    report = restore_database(Settings.from_environment(data_dir), file, overwrite=overwrite)
    print_status(f"Restored {_describe_sites(report.site_ids)}.")
    _print_list("Left out, because they were revoked after the backup:", report.revoked_credentials)
    _print_list(
        "These credentials are valid again. Revoke any that were revoked after the backup, and"
        " repeat later exclusions and erasures:",
        report.unverified_credentials,
    )
    _print_list("Nothing can be sent to these destinations:", report.decryption_errors)


def _print_list(heading: str, items: list[str]) -> None:
    if items:
        print_status("\n  ".join([heading, *items]))


def _describe_sites(site_ids: list[str]) -> str:
    if len(site_ids) == 1:
        return f"the site {site_ids[0]}"
    id_list = f" ({', '.join(site_ids)})" if 0 < len(site_ids) <= 5 else ""
    return f"{len(site_ids):,} sites{id_list}"
