"""Interfaces and stored formats that a rename could change unnoticed.

After an intended change, rewrite the snapshots with `UPDATE_SNAPSHOTS=1 make test` or by running
this file with that variable, and give the reason in the commit message.
"""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from probetrack.files.model_file import read_model
from probetrack.files.site_file import read_site
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.store.runs import LIVE, load_checkpoint_and_journal
from probetrack.store.sites import load_site
from probetrack.track.methods import TRACKERS
from probetrack.track.pipeline import Pipeline
from tests.compatibility.test_release_0_2_0 import EXPECTED, RELEASE, add_entries, load_dump
from tests.support.runs import load_live_run
from tests.support.servers import build_environment, start_server

SNAPSHOTS = Path(__file__).with_name("snapshots")


def assert_matches_snapshot(name, text):
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / name).write_text(text)
    assert text.splitlines() == (SNAPSHOTS / name).read_text().splitlines()


def test_openapi_document(server):
    document = server.api.get(f"{server.url}/openapi.json").raise_for_status().json()

    assert_matches_snapshot("openapi.json", json.dumps(document, indent=1, sort_keys=True) + "\n")


def collect_help(package, *command):
    """Return the help of `command`, followed by that of each subcommand that it lists."""
    text = subprocess.check_output(
        [sys.executable, "-m", package, *command, "--help"],
        text=True,
        env=build_environment(COLUMNS="100", HOME="/home/user", PROBETRACK_SNIFFER_DIR="/state"),
    )
    subcommands = re.findall(r"(?m)^  (\S+)", text.partition("\nCommands:\n")[2])
    if choices := re.search(r"(?m)^  \{([a-z,]+)\}$", text):
        subcommands = choices[1].split(",")
    return "\n".join([text, *(collect_help(package, *command, name) for name in subcommands)])


@pytest.mark.parametrize("package", ["probetrack", "probetrack_sniffer"])
def test_help_of_every_command(package):
    assert_matches_snapshot(f"{package}.help.txt", collect_help(package))


def describe_dtype(dtype):
    """Return one line for each field. The length of a string depends on the data."""
    if dtype.fields is None:
        return "str" if dtype.kind == "U" else dtype.str
    fields = [f"\n    {offset} {name} {kind}" for name, (kind, offset) in dtype.fields.items()]
    return f"{dtype.itemsize} bytes" + "".join(fields)


def test_checkpoint_keys_and_dtypes(tmp_path):
    load_dump(tmp_path)
    with start_server(tmp_path, with_worker=False) as server:
        add_entries(server.backend.redis, EXPECTED["streams"])
        load_live_run(server.backend, "room").prepare_commit(checkpoint=True)()
        with server.backend.database.connect() as connection:
            checkpoint, _ = load_checkpoint_and_journal(
                connection, load_site(connection, "room").key, LIVE
            )

    with np.load(io.BytesIO(checkpoint)) as arrays:
        lines = [f"{k}: {arrays[k].ndim}-d, {describe_dtype(arrays[k].dtype)}" for k in arrays]
        header = json.loads(arrays["header"].tobytes())
    lines += [
        f"header keys: {sorted(header)}",
        f"header intake keys: {sorted(header['intake'])}",
        f"header sniffer keys: {sorted(header['intake']['sniffers']['s1'])}",
    ]
    assert_matches_snapshot("checkpoint.txt", "\n".join(sorted(lines)) + "\n")


def test_checkpointed_state_of_every_tracker():
    tracking_context = build_tracking_context(
        read_site(RELEASE / "site.toml"), read_model(RELEASE / "model.json")
    )

    lines = []
    for method in sorted(TRACKERS):
        states = Pipeline(tracking_context, method).create_checkpoint()["states"]
        lines.append(f"{method}: {describe_dtype(states.dtype)}")

    assert_matches_snapshot("tracker_states.txt", "\n".join(lines) + "\n")
