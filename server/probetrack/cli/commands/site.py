"""`probetrack site`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from probetrack.cli.options import ModelFile, SiteFile
from probetrack.common.logs import print_status
lazy from probetrack.cli.client import Client, format_site_path
lazy from probetrack.cli.models import load_model
lazy from probetrack.cli.plan_images import download_images, read_images, upload_images
lazy from probetrack.files.site_file import read_site, write_site
lazy from probetrack.site.plan import parse_site

ERASURE_TIMEOUT_S = 60.0

app = typer.Typer()
site_app = typer.Typer(no_args_is_help=True)
app.add_typer(site_app, name="site", help="Move sites between files and a server.")


@site_app.command("import")
def import_site(
    site_file: SiteFile,
    site_id: Annotated[str, typer.Option("--id", help="The site's name in URLs and commands.")],
    model_file: ModelFile = None,
) -> None:
    """Create or replace a site on the server, with the plan images that lie beside its file.

    Zones that the file makes private have their earlier positions erased.
    """
    site = read_site(site_file)
    images = read_images(site, site_file.parent)
    request_body = {"plan": site.model_dump(mode="json")}
    if model_file is not None:
        request_body["model"] = load_model(model_file, site).model_dump(mode="json")
    client = Client()
    saved_site = client.request_json("PUT", format_site_path(site_id), json=request_body)
    upload_images(client, site_id, images)
    print_status(f"Imported {site_file} as {site_id}, revision {saved_site['revision']}.")
    _report_erasure(client, f"{format_site_path(site_id)}/zone-erasures", saved_site["revision"])


def _report_erasure(client: Client, path: str, revision: int) -> None:
    """Wait up to ERASURE_TIMEOUT_S for the erasure that `revision` caused, if any."""
    deadline = time.monotonic() + ERASURE_TIMEOUT_S
    while True:
        erasures = client.request_json("GET", path)["items"]
        erasure = next((item for item in erasures if item["revision"] == revision), None)
        if erasure is None:
            return
        if erasure["finished"] or time.monotonic() > deadline:
            zone_ids, position_count = ", ".join(erasure["zones"]), erasure["position_count"]
            print_status(f"Now private: {zone_ids}. Erased {position_count:,} earlier positions.")
            if not erasure["finished"]:
                print_status("The server is still erasing the rest, and serves none of them.")
            return
        time.sleep(0.25)


@site_app.command("export")
def export_site(
    site_id: Annotated[str, typer.Argument(metavar="ID")],
    out: Annotated[Path, typer.Option(help="The site file to write.")],
) -> None:
    """Write a server's site to a file, and its plan images beside it."""
    client = Client()
    site = parse_site(client.request_json("GET", format_site_path(site_id))["plan"], site_id)
    write_site(out, site)
    if out.is_file() and not out.is_symlink():  # /dev/stdout has no directory for images.
        write_site(out, download_images(client, site_id, site, out.parent))
    print_status(f"Wrote {out}.")
