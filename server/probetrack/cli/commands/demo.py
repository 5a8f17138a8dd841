"""`probetrack demo`."""

from typing import Annotated

import typer

from probetrack.cli.signals import run_until_interrupted
lazy from probetrack.demo.run import run_demo

app = typer.Typer()


@app.command("demo")
def start_demo(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes any free one.")] = 0,
    days: Annotated[int, typer.Option(min=0, max=30, help="Of history, today included.")] = 7,
) -> None:
    """Show a simulated venue, live, in the browser. Nothing is kept afterwards."""
    with run_until_interrupted():
        run_demo(port, days)
