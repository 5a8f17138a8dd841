"""`probetrack simulate`."""

import math
from datetime import datetime
from pathlib import Path
from typing import Annotated
lazy import shutil
lazy import tempfile
lazy from zoneinfo import ZoneInfo

import typer

from probetrack.cli.console import iterate_with_progress
from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
lazy from probetrack.files.simulation_directory import write_simulation
lazy from probetrack.files.site_file import read_site
lazy from probetrack.simulate.scenario import Scenario
lazy from probetrack.simulate.simulation import Simulation
lazy from probetrack.simulate.venue import build_venue

app = typer.Typer()

MAX_PEOPLE = 10_000
MAX_NON_VISITORS, MAX_ROTATORS = 500, 20
MAX_MINUTES = 92 * 24 * 60
MAX_TAG_PROBES_PER_S = 10_000


@app.command("simulate")
def simulate_site(
    out: Annotated[Path, typer.Option(help="The folder to write; new or empty.")],
    people: Annotated[
        int, typer.Option(min=0, max=MAX_PEOPLE, help="The mean number inside at once.")
    ] = 200,
    minutes: Annotated[int, typer.Option(min=1, max=MAX_MINUTES)] = 30,
    site_file: Annotated[
        Path | None, typer.Option("--site", help="Your own site file. Default: a museum to fit.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the building's radio and crowd.")] = 0,
    start: Annotated[
        datetime, typer.Option(formats=["%Y-%m-%d", "%Y-%m-%dT%H:%M"], help="In the site's time.")
    ] = "2026-06-02T12:00",  # type: ignore[assignment]
    rhythm: Annotated[
        bool, typer.Option(help="Opening hours and weekdays; --people is then the peak.")
    ] = False,
    tags: Annotated[
        float, typer.Option(min=0, max=1, help="The share of visitors who carry a steady tag.")
    ] = 0.0,
    tag_interval: Annotated[
        float, typer.Option(min=0.1, max=600, help="Seconds between a tag's probes.")
    ] = 1.0,
    staff: Annotated[
        int, typer.Option(min=0, max=MAX_NON_VISITORS, help="Staff, present from 09:00 to 17:00.")
    ] = 0,
    assets: Annotated[
        int, typer.Option(min=0, max=MAX_NON_VISITORS, help="Tagged assets, which are moved.")
    ] = 0,
    equipment: Annotated[
        int, typer.Option(min=0, max=MAX_NON_VISITORS, help="Devices switched on each morning.")
    ] = 0,
    rotators: Annotated[
        int, typer.Option(min=0, max=MAX_ROTATORS, help="Devices with a new address each second.")
    ] = 0,
    captures: Annotated[bool, typer.Option(help="Also write a pcap for each sniffer.")] = True,
) -> None:
    """Write a simulated site, survey, readings, captures, truth and head counts."""
    if not people * tags / tag_interval <= MAX_TAG_PROBES_PER_S:
        raise InputError(
            f"--tags and --tag-interval must give at most {MAX_TAG_PROBES_PER_S:,} probes a second"
        )
    if not 2000 <= start.year < 2100:
        raise InputError("--start: the year must be from 2000 to 2099")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: not an empty folder; choose another, so that nothing is replaced")
    site = read_site(site_file) if site_file else build_venue(people)
    scenario = Scenario(
        people=people,
        seed=seed,
        start=start.replace(tzinfo=ZoneInfo(site.timezone)).timestamp(),
        duration_s=60.0 * minutes,
        rhythm=rhythm,
        tags=tags,
        tag_interval_s=tag_interval,
        staff=staff,
        assets=assets,
        equipment=equipment,
        rotators=rotators,
    )
    try:
        simulation = Simulation(site, scenario)
    except InputError as error:
        raise InputError(f"{site_file}: {error}") from None
    stretch_count = math.ceil(scenario.duration_s / simulation.compute_stretch_duration_s(scenario))
    stretches = iterate_with_progress(simulation.stretches(), "Simulating", stretch_count)
    out.mkdir(parents=True, exist_ok=True)
    # An interrupted run must not leave files that look complete.
    with tempfile.TemporaryDirectory(prefix=".part-", dir=out) as staging_directory:
        reading_count = write_simulation(
            Path(staging_directory),
            site,
            simulation.simulate_survey(),
            stretches,
            write_captures=captures,
        )
        for path in Path(staging_directory).iterdir():
            shutil.move(path, out)
    print_status(
        f"Wrote {reading_count:,} simulated readings from {len(site.sniffers)} sniffers to {out}."
    )
