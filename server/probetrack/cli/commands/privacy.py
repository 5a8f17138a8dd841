"""`probetrack enrol`, `exclude` and `notice`."""

from pathlib import Path
from typing import Annotated

import typer
lazy import polars as pl

from probetrack.analytics.categories import Category
from probetrack.cli.options import SiteId
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.cli.client import Client, format_site_path
lazy from probetrack.files.enrolments import read_enrolments

app = typer.Typer()

Address = Annotated[str, typer.Argument(help="A MAC address.")]


@app.command("enrol")
def enrol_devices(
    site_id: SiteId,
    address: Annotated[str | None, typer.Argument(help="A MAC address.")] = None,
    name: Annotated[str | None, typer.Argument()] = None,
    category: Annotated[
        Category,
        typer.Option(help="An asset is never counted as a person. Staff count only in occupancy."),
    ] = Category.ASSET,
    file: Annotated[
        Path | None,
        typer.Option(help="Enrol a CSV file's rows instead: address, name, optional category."),
    ] = None,
) -> None:
    """Track a device under a name, across days. Its owner must have agreed."""
    path = f"{format_site_path(site_id)}/enrolled"
    if file is None and name is not None:
        body = {"address": address, "name": name, "category": category}
        Client().request("POST", path, json=body)
        print_status(f"Enrolled {name} as {category}.")
    elif file is not None and address is None:
        # Parsed here, so that errors name the file and its other columns are not sent.
        rows = [(a.hex(":"), n, c.value) for a, n, c in read_enrolments(file, category)]
        table = pl.DataFrame(rows, ["address", "name", "category"], orient="row")
        headers = {"Content-Type": "text/csv"}
        Client().request("POST", f"{path}/upload", content=table.write_csv(), headers=headers)
        print_status(f"Enrolled {len(rows):,} from {file}.")
    else:
        raise InputError("give either ADDRESS and NAME, or --file")


@app.command("exclude")
def exclude_device(address: Address, site_id: SiteId) -> None:
    """Ignore a device from now on, and erase today's data and all that is under its name."""
    body = {"address": address, "excluded": True}
    Client().request("POST", f"{format_site_path(site_id)}/enrolled", json=body)
    print_status("Excluded, and its data erased.")


@app.command("notice")
def print_notice(site_id: SiteId) -> None:
    """Print a notice for the entrance, from the site's present settings."""
    print(Client().request("GET", f"{format_site_path(site_id)}/notice").text, end="")
