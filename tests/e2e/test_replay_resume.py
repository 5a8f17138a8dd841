import io

import numpy as np
import polars as pl
import pytest

from probetrack.files.recordings import Recording, read_chunks, read_recording
from probetrack.files.sorted_recording import SortedRecording
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.stream.chunks import pack_chunk
from probetrack.track.pipeline import Pipeline
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings
from tests.support.servers import wait_until


# Release 0.1.0 also sent readings from past a chunk's watermark.
@pytest.mark.parametrize("sent_past_s", [0, 5])
def test_an_interrupted_replay_resumes_from_any_chunk_boundary(
    server, site_id, tmp_path, sent_past_s
):
    file = write_readings(tmp_path / "in.csv", make_room_walks(7))
    recording, watermark = read_recording([file], ROOM), START_TIME_S + 20
    digest = SortedRecording(read_chunks([file], ROOM, Recording()), io.BytesIO()).digest
    path = f"/sites/{site_id}/replays/{digest}"
    sent = recording.readings[recording.readings["time"] < watermark + sent_past_s]
    server.add_site(site_id, ROOM)
    chunk = pack_chunk(0, sent, watermark, ROOM.sniffer_ids, recording.labels)
    server.api.post(path, content=chunk, headers={"Content-Type": "application/octet-stream"})
    wait_until(lambda: server.api.get(path).json()["chunks"])

    output = server.run_command("replay", file, "--site", site_id).stderr

    stored = pl.read_csv(server.api.get(f"/sites/{site_id}/positions?format=csv").content)
    expected = (
        Pipeline(build_tracking_context(ROOM))
        .process_readings(recording.readings, np.inf)
        .positions
    )
    expected = expected[~expected["outside"]]
    assert "Skipped" not in output
    np.testing.assert_allclose(stored["time"].sort(), np.sort(expected["time"]), rtol=0, atol=1e-4)
    if not sent_past_s:
        np.testing.assert_allclose(stored["x"].sort(), np.sort(expected["x"]), atol=1e-3)
