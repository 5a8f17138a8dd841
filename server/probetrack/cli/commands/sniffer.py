"""`probetrack sniffer` and `probetrack source`."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from probetrack.cli.options import SiteId
from probetrack.common.logs import print_status
lazy from probetrack.cli.client import Client, format_site_path

app = typer.Typer()
sniffer_app, source_app = typer.Typer(no_args_is_help=True), typer.Typer(no_args_is_help=True)
app.add_typer(sniffer_app, name="sniffer", help="Join, list and revoke sniffers.")
app.add_typer(source_app, name="source", help="Take input from find3 scanners or Meraki.")


def _request_site_resource(method: str, site_id: str, *path: str, **options: Any) -> Any:
    parts = [format_site_path(site_id), *(quote(part, safe="") for part in path)]
    response = Client().request(method, "/".join(parts), **options)
    return response.json() if response.content else None


@sniffer_app.command("join")
def join_sniffer(sniffer: str, site_id: SiteId) -> None:
    """Print the line to run on a sniffer, or on the hardware that replaces it. It works once."""
    join_response = _request_site_resource("POST", site_id, "sniffers", sniffer, "join-token")
    if join_response["warning"]:
        print_status(join_response["warning"])
    print(join_response["command"])


@sniffer_app.command("list")
def list_sniffers(site_id: SiteId) -> None:
    """List each sniffer's id and state, and the likely fix."""
    for sniffer in _request_site_resource("GET", site_id, "sniffers")["items"]:
        print(sniffer["id"], sniffer["state"], sniffer["fix"] or "", sep="\t")


@sniffer_app.command("revoke")
def revoke_sniffer(sniffer: str, site_id: SiteId) -> None:
    """End a sniffer's credentials. Its history stays."""
    _request_site_resource("DELETE", site_id, "sniffers", sniffer, "credentials")


@source_app.command("add")
def add_source(
    kind: Annotated[str, typer.Argument(help="find3 or meraki.")],
    site_id: SiteId,
    name: Annotated[str | None, typer.Option(help="Default: the kind.")] = None,
    validator: Annotated[str | None, typer.Option(help="From Meraki's dashboard.")] = None,
    delay: Annotated[float | None, typer.Option(help="How many seconds late it reports.")] = None,
) -> None:
    """Make a source, and print how to point it here. Its secret cannot be shown again."""
    request_body = {"name": name or kind, "kind": kind, "validator": validator}
    request_body["delay_s"] = None if delay is None else str(delay)  # JSON has no NaN.
    print(_request_site_resource("POST", site_id, "sources", json=request_body)["instructions"])


@source_app.command("list")
def list_sources(site_id: SiteId) -> None:
    """List each source's name, kind and delay in seconds."""
    for source in _request_site_resource("GET", site_id, "sources")["items"]:
        print(source["name"], source["kind"], f"{source['delay_s']:g}", sep="\t")


@source_app.command("remove")
def remove_source(name: str, site_id: SiteId) -> None:
    """Remove a source, which ends its secret."""
    _request_site_resource("DELETE", site_id, "sources", name)
