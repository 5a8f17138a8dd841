"""`probetrack reprocess` and `probetrack history`."""

from typing import Annotated

import typer

from probetrack.cli.options import SiteId
from probetrack.common.logs import print_status
lazy from probetrack.cli.client import Client, format_site_path
lazy from probetrack.cli.recomputation import wait_for_reprocessing

app = typer.Typer()
history_app = typer.Typer(no_args_is_help=True)
app.add_typer(history_app, name="history", help="Delete a time range of a site's history.")

_TIME_HELP = "Unix seconds or ISO 8601; with no offset, the site's local time."
_START = typer.Option("--from", metavar="T", help=_TIME_HELP)
_END = typer.Option("--to", metavar="T", help="The end of the range, which is not included.")


@app.command("reprocess")
def reprocess_history(
    site_id: SiteId,
    start: Annotated[str | None, _START] = None,
    end: Annotated[str | None, _END] = None,
) -> None:
    """Recompute positions and analytics with the current plan, model and enrolments."""
    client, parameters = Client(), {"from": start or "", "to": end or ""}
    plan = client.request_json("POST", f"{format_site_path(site_id)}/reprocess", params=parameters)
    wait_for_reprocessing(client, site_id)
    print_status(f"Reprocessed {_format_days(plan['queued_days'])} of {site_id}.")
    if plan["kept_days"]:
        print_status(
            f"Kept the figures of {_format_days(plan['kept_days'])}, because {plan['reason']}."
        )


@history_app.command("delete")
def delete_history(
    site_id: SiteId, start: Annotated[str, _START], end: Annotated[str, _END]
) -> None:
    """Delete the readings, positions, events and analytics of whole hours, irreversibly."""
    parameters = {"from": start, "to": end}
    Client().request("DELETE", f"{format_site_path(site_id)}/history", params=parameters)
    print_status(f"Deleted the history of {site_id} from {start} to {end}.")


def _format_days(day_count: int) -> str:
    return "1 day" if day_count == 1 else f"{day_count:,} days"
