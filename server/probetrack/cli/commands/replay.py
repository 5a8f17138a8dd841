"""`probetrack replay` and `probetrack replays`."""

from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

import typer

from probetrack.cli.options import Columns, ReadingsFiles, SiteId, TimeFormatOption
from probetrack.common.logs import print_status
lazy from probetrack.cli.client import Client, format_site_path
lazy from probetrack.cli.recomputation import wait_for_reprocessing
lazy from probetrack.cli.upload import replay_files
lazy from probetrack.files.csv_table import TableOptions

app = typer.Typer()
replays_app = typer.Typer(no_args_is_help=True)
app.add_typer(replays_app, name="replays", help="List and delete replays.")


@app.command("replay")
def replay_recording(
    readings_files: ReadingsFiles,
    site_id: SiteId,
    columns: Columns = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Send a recording through a server, times unchanged, and wait until it is stored."""
    replay_files(Client(), site_id, readings_files, TableOptions(columns, time_format))


@replays_app.command("list")
def list_replays(site_id: SiteId) -> None:
    """List each replay's id, first and last time, state and files."""
    for replay in Client().request_json("GET", f"{format_site_path(site_id)}/replays")["items"]:
        times = map(_format_time, (replay["start"], replay["end"]))
        state = "finished" if replay["finished"] else "incomplete"
        print(replay["id"], *times, state, replay["name"] or "-", sep="\t")


@replays_app.command("delete")
def delete_replay(
    replay_id: Annotated[str, typer.Argument(metavar="REPLAY", help="An id from `replays list`.")],
    site_id: SiteId,
) -> None:
    """Delete a replay's readings and results, and recompute the days that it shared."""
    client = Client()
    client.request("DELETE", f"{format_site_path(site_id)}/replays/{quote(replay_id, safe='')}")
    wait_for_reprocessing(client, site_id)
    print_status(f"Deleted replay {replay_id} from {site_id}.")


def _format_time(timestamp: float | None) -> str:
    if timestamp is None:
        return "-"
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
