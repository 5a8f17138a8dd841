"""Send a recording to a server in chunks, no faster than its worker stores them."""

import math
import time
from collections import deque
from pathlib import Path
from typing import Any

from probetrack.cli.client import Client, format_site_path
from probetrack.cli.console import iterate_with_progress, print_skipped_readings
from probetrack.cli.recomputation import wait_for_results
from probetrack.cli.recording import open_recording
from probetrack.cli.replay_addresses import AddressPseudonymizer
from probetrack.common.errors import ServiceError
from probetrack.common.logs import print_status
from probetrack.files.csv_table import TableOptions
from probetrack.files.sorted_recording import SortedRecording
from probetrack.site.plan import Site, parse_site
from probetrack.stream.chunks import list_time_spans, pack_chunk
from probetrack.track.recording_checks import clear_rssi

MAX_PENDING_CHUNKS = 4
RESEND_INTERVAL_S = 30.0
STORAGE_TIMEOUT_S = 300.0
MAX_NAME_LENGTH = 200


def replay_files(client: Client, site_id: str, paths: list[Path], options: TableOptions) -> None:
    site = parse_site(client.request_json("GET", format_site_path(site_id))["plan"], site_id)
    enrolments = client.request_json("GET", f"{format_site_path(site_id)}/enrolled")["items"]
    pseudonymizer = AddressPseudonymizer(enrolments, site.day_schedule)
    name = "".join(filter(str.isprintable, ", ".join(path.name for path in paths)))
    with open_recording(paths, site, options, pseudonymizer.devices_by_address) as (
        recording,
        diagnostics,
    ):
        progress = _upload_recording(
            client, site_id, site, recording, pseudonymizer, diagnostics.stuck_sniffers, name
        )
    if progress is None:
        print_status("This recording has been replayed before, so nothing new was stored.")
        return
    if pseudonymizer.has_hashed:
        print_status("Hashed the devices that are MAC addresses; the server got only pseudonyms.")
    print_skipped_readings(progress["skipped"], diagnostics.unknown_sniffers, diagnostics.warnings)
    print_status(f"Replayed {recording.reading_count:,} readings into {site_id}.")


def _upload_recording(
    client: Client,
    site_id: str,
    site: Site,
    recording: SortedRecording,
    pseudonymizer: AddressPseudonymizer,
    stuck_sniffers: list[int],
    name: str,
) -> Any:
    """Return the replay's last progress report, or None if it had finished before."""
    path = f"{format_site_path(site_id)}/replays/{recording.digest}"
    spans = list_time_spans((segment.readings for segment in recording), time.time())
    progress = client.request_json(
        "PUT", path, json={"name": name[:MAX_NAME_LENGTH], "spans": spans}
    )
    if progress["finished"]:
        wait_for_results(client, path)
        return None
    pending_chunks: deque[tuple[int, bytes]] = deque()
    # Resume by watermark: the chunk count depends on how the recording was segmented.
    remaining_segments = recording.iterate_segments(progress["watermark"] or -math.inf)
    remaining_count = len(recording) - progress["chunks"]
    segments = map(
        pseudonymizer.pseudonymize_segment,
        iterate_with_progress(remaining_segments, "Replaying", remaining_count),
    )
    for index, (readings, watermark, labels) in enumerate(segments, progress["chunks"]):
        clear_rssi(readings, stuck_sniffers)
        pending_chunks.append(
            (index, pack_chunk(index, readings, watermark, site.sniffer_ids, labels))
        )
        max_pending = MAX_PENDING_CHUNKS if watermark < math.inf else 0
        progress = _send_chunk(client, path, pending_chunks, max_pending)
    wait_for_results(client, path)
    return progress


def _send_chunk(
    client: Client, path: str, pending_chunks: deque[tuple[int, bytes]], max_pending: int
) -> Any:
    """Send the newest (index, chunk), and wait until at most `max_pending` are not stored."""
    unsent_chunks = [pending_chunks[-1]]
    start_time = last_send_time = time.monotonic()
    while True:
        try:
            for _, chunk in unsent_chunks:
                headers = {"Content-Type": "application/octet-stream"}
                client.request("POST", path, content=chunk, headers=headers)
            unsent_chunks, progress = [], client.request_json("GET", path)
        except ServiceError:
            if time.monotonic() - start_time > RESEND_INTERVAL_S:
                raise
            time.sleep(1)
            continue
        while pending_chunks and pending_chunks[0][0] < progress["chunks"]:
            pending_chunks.popleft()
        if len(pending_chunks) <= max_pending:
            return progress
        if time.monotonic() - start_time > STORAGE_TIMEOUT_S:
            raise ServiceError("no worker is storing the replay; run it again to resume")
        if time.monotonic() - last_send_time > RESEND_INTERVAL_S:  # Redis may have lost them.
            unsent_chunks, last_send_time = list(pending_chunks), time.monotonic()
        time.sleep(0.03)
