"""`probetrack token`."""

from typing import Annotated

import typer

lazy from probetrack.cli.client import Client

app = typer.Typer()
token_app = typer.Typer(no_args_is_help=True)
app.add_typer(token_app, name="token", help="Make, list and revoke access tokens.")


@token_app.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")],
    role: Annotated[str, typer.Option(help="viewer, operator or admin.")] = "viewer",
    site: Annotated[str | None, typer.Option(help="Limit it to one site.")] = None,
) -> None:
    """Print a new token, which cannot be shown again."""
    request_body = {"name": name, "role": role, "site": site}
    print(Client().request_json("POST", "/tokens", json=request_body)["token"])


@token_app.command("list")
def list_tokens() -> None:
    """List each token's id, role, site and name."""
    for token in Client().request_json("GET", "/tokens")["items"]:
        print(token["id"], token["role"], token["site"] or "*", token["name"], sep="\t")


@token_app.command("revoke")
def revoke_token(token_id: Annotated[int, typer.Argument(metavar="ID")]) -> None:
    """Revoke a token. Its open websockets close within five seconds."""
    Client().request("DELETE", f"/tokens/{token_id}")
