"""Open the files that `track` and `replay` are given."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from probetrack.cli.console import show_progress_bar
from probetrack.files.captures import get_total_bytes
from probetrack.files.csv_table import TableOptions
from probetrack.files.recordings import Recording, read_chunks
from probetrack.files.sorted_recording import SortedRecording
from probetrack.site.plan import Site


@contextmanager
def open_recording(
    paths: list[Path],
    site: Site,
    options: TableOptions,
    devices_by_address: Mapping[int, int] | None = None,
) -> Iterator[tuple[SortedRecording, Recording]]:
    """Read, validate and sort all input. The `Recording` has only warnings and unknown sniffers."""
    diagnostics = Recording()
    with tempfile.TemporaryFile() as temporary_file:
        with show_progress_bar("Reading", get_total_bytes(paths)) as advance:
            recording = SortedRecording(
                read_chunks(paths, site, diagnostics, advance, options, devices_by_address),
                temporary_file,
            )
        yield recording, diagnostics
