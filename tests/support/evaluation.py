"""Inputs and output parsing for tests of `probetrack evaluate`."""

import numpy as np

from probetrack.files.site_file import write_site
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst, write_readings

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;"


def parse_score_table(result):
    return {name: metrics for name, *metrics in map(str.split, result.stdout.splitlines()[1:])}


def write_evaluation_inputs(directory):
    """Write a site, readings and truth with markup in every user-chosen name. Return the paths."""
    floor = ROOM.floors[0].model_copy(update={"id": "<i>up</i>"})
    sniffers = [sniffer.model_copy(update={"floor": floor.id}) for sniffer in ROOM.sniffers]
    site = ROOM.model_copy(update={"name": MARKUP, "floors": [floor], "sniffers": sniffers})
    write_site(directory / "site.toml", site)
    steps = [(START_TIME_S + x, device, x, 5 * device) for x in range(3, 17) for device in (1, 2)]
    names = {1: MARKUP, 2: MARKUP + "2"}
    write_readings(
        directory / "in.csv", np.concatenate([make_room_burst(*s) for s in steps]), names.get
    )
    lines = [f"{time},{names[device]},{x},{y},{floor.id}" for time, device, x, y in steps]
    (directory / "truth.csv").write_text("\n".join(["time,device,x,y,floor", *lines]))
    return [directory / name for name in ("site.toml", "in.csv", "truth.csv")]
