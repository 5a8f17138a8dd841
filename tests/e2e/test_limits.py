"""Input is accepted at each stated limit and rejected above it, in bounded memory and CPU time."""

import gzip
import io
import json
import resource
import struct
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import tomli_w
from PIL import Image

from probetrack.api.middleware import MAX_BODY_BYTES
from probetrack.files.site_file import MAX_SITE_BYTES, write_site
from probetrack.site import plan
from probetrack.store.tokens import create_token
from probetrack.track.track_table import MAX_TRACKS
from probetrack_sniffer.protocol.batch import MAX_READINGS, RECORD, Batch, join_batches, pack_batch
from tests.support.plan_images import encode_png_with_declared_size
from tests.support.processes import run_server_process, wait_for_service_pid
from tests.support.rooms import ROOM, START_TIME_S

pytestmark = pytest.mark.slow

MIB = 2**20
MEMORY_LIMIT_BYTES, CPU_LIMIT_S = 2 * 2**30, 60


def make_polygon(corner_count, radius_m=10):
    angles = np.linspace(0, 2 * np.pi, corner_count, endpoint=False)
    return (radius_m * np.column_stack([np.cos(angles), np.sin(angles)])).tolist()


def make_floor(floor_id="0", **overrides):
    return {"id": floor_id, "elevation_m": 0, "outline": [make_polygon(4)], **overrides}


def set_resource_limits(pid=0):
    resource.prlimit(pid, resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    resource.prlimit(pid, resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S))


def run_with_resource_limits(working_directory, *arguments):
    command = [sys.executable, "-m", "probetrack", *arguments]
    return subprocess.run(
        command,
        cwd=working_directory,
        preexec_fn=set_resource_limits,
        capture_output=True,
        text=True,
    )


# Factories of site fields, by a substring of the expected error message.
OVERSIZED_SITES = {
    "at most 5000 items": lambda: {
        "floors": [make_floor(outline=[make_polygon(plan.MAX_CORNERS * 10)])]
    },
    "the limit is 5,000 m": lambda: {
        "floors": [make_floor(outline=[make_polygon(4, radius_m=1e7)])]
    },
    "at most 64 items": lambda: {"floors": [make_floor(str(index)) for index in range(1_000)]},
    "at most 2000 items": lambda: {"sniffers": [{"id": str(index)} for index in range(50_000)]},
    "the limit of 16 MiB": lambda: {"name": "a" * MAX_SITE_BYTES},
}


@pytest.mark.parametrize("message", OVERSIZED_SITES)
def test_a_site_above_a_limit_is_rejected(tmp_path, message):
    site_fields = ROOM.model_dump(mode="json", exclude_defaults=True) | OVERSIZED_SITES[message]()
    (tmp_path / "site.toml").write_text(tomli_w.dumps(site_fields))

    result = run_with_resource_limits(tmp_path, "site", "import", "site.toml", "--id", "big")

    assert result.returncode == 1
    assert message in result.stderr


def test_above_max_tracks_visits_end_early_and_no_position_is_lost(tmp_path):
    """Each device sends two bursts, which confirm its track. Device 0 sends a third at 200 s."""
    write_site(tmp_path / "site.toml", ROOM)
    devices = np.arange(MAX_TRACKS + 60_000)
    times = np.concatenate([devices / 2_000, devices / 2_000 + 3, [200]]) + START_TIME_S
    readings = {"time": times, "device": np.concatenate([devices, devices, [0]])}
    pl.DataFrame(readings | {"sniffer": "s0", "rssi": -50}).write_csv(tmp_path / "in.csv")

    result = run_with_resource_limits(tmp_path, "track", "site.toml", "in.csv", "--out", "out.csv")

    assert result.returncode == 0, result.stderr
    positions = pl.read_csv(tmp_path / "out.csv")
    assert len(positions) == len(times)
    assert positions["visit"].n_unique() == len(devices) + 1


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    """A server with the site `room`, whose API process runs under the resource limits."""
    with run_server_process(tmp_path_factory.mktemp("capped"), "--no-worker") as (process, server):
        set_resource_limits(wait_for_service_pid(process.pid, "api"))
        server.add_site("room", ROOM)
        yield server


@pytest.fixture(scope="module")
def sniffer_token(limited_server):
    with limited_server.backend.database.begin() as connection:
        _, token = create_token(connection, "s0", "sniffer", "room")
    return token


def encode_site(**overrides):
    return json.dumps({"plan": ROOM.model_dump(mode="json") | overrides}).encode()


def make_square_floors(side_m):
    return [make_floor(outline=[[(0, 0), (side_m, 0), (side_m, side_m), (0, side_m)]])]


def encode_batches(reading_count, batch_count=1):
    batch = Batch(1, 1, 1.0, bytes(RECORD.size * reading_count), {})
    return join_batches([pack_batch(batch)] * batch_count)


def encode_blank_png(width_px, height_px):
    buffer = io.BytesIO()
    Image.new("1", (width_px, height_px)).save(buffer, "PNG")
    return buffer.getvalue()


def encode_head_counts(row_count):
    rows = (b"%d,1\n" % (START_TIME_S + index) for index in range(row_count))
    return b"time,people\n" + b"".join(rows)


def encode_json_members(key_count):
    return b",".join(b'"%x":0' % number for number in range(key_count))


JSON, BINARY, CSV = "application/json", "application/octet-stream", "text/csv"
ROUTES = {
    "site": ("PUT", "/sites/big", JSON),
    "site file": ("POST", "/site-file", BINARY),
    "batches": ("POST", "/sites/room/batches", BINARY),
    "chunk": ("POST", f"/sites/room/replays/{'a' * 32}", BINARY),
    "image": ("PUT", "/sites/room/plan-image?name=a", BINARY),
    "survey": ("POST", "/sites/room/survey/upload", CSV),
    "head counts": ("POST", "/sites/room/headcounts/upload", CSV),
}
SURVEY_HEADER, SURVEY_ROW = b"time,sniffer,device,rssi,x,y,floor\n", b"1,s0,a,-50,1,1,0\n"
# A key of ROUTES, a body factory, and a substring of the expected error or None for success.
BODY_CASES = [
    ("site", lambda: encode_site().ljust(MAX_BODY_BYTES), None),
    ("site", lambda: encode_site().ljust(MAX_BODY_BYTES + 1), "limit of 32 MiB"),
    ("site", lambda: (b" " * MIB for _ in range(200)), "limit of 32 MiB"),
    ("site", lambda: b"[" + b"[]," * 10**7, "limit of 3,000,000 values"),
    (
        "site",
        lambda: encode_site(floors=[make_floor(walls=[[0] * 5_000] * 590)]),
        "walls[0][0]: Input",
    ),
    ("site", lambda: b'{"plan":{%s}}' % encode_json_members(10**5), "100,000 keys"),
    ("site", lambda: encode_site(floors=[make_floor(outline=[make_polygon(5_000)])]), None),
    (
        "site",
        lambda: encode_site(floors=[make_floor(outline=[make_polygon(5_001)])]),
        "at most 5000 items",
    ),
    ("site", lambda: encode_site(floors=make_square_floors(5_000)), None),
    ("site", lambda: encode_site(floors=make_square_floors(5_001)), "the limit is 5,000 m"),
    ("site file", lambda: b"a=[" + b"0," * 8 * 10**6, "limit of 3,000,000 values"),
    ("site file", lambda: b"[[a]]\n" * 100_001, "limit of 100,000 keys"),
    ("site file", lambda: b"\n" + b"a." * 10**6 + b"a=1", "more than the allowed 1000 parts"),
    (
        "site file",
        lambda: b"".join(b"k%d" % index + b".a" * 80 + b"=1\n" for index in range(90_000)),
        "limit of 512 MiB",
    ),
    ("batches", lambda: encode_batches(MAX_READINGS), None),
    ("batches", lambda: encode_batches(MAX_READINGS + 1), "limit of 65,536 readings"),
    ("batches", lambda: encode_batches(10**6), "limit of 65,536 readings"),
    ("batches", lambda: encode_batches(1, 1_000), None),
    ("batches", lambda: encode_batches(1, 1_001), "1,000 batches"),
    ("chunk", lambda: struct.pack("<I", 2**25) + b"[" + b"{}," * 10**7, "3,000,000 values"),
    ("image", lambda: encode_blank_png(10_000, 8_000), None),
    ("image", lambda: encode_png_with_declared_size(10_000, 8_001), "80 million pixels"),
    ("image", lambda: encode_png_with_declared_size(10**6, 10**6), "80 million pixels"),
    ("image", lambda: encode_png_with_declared_size(1, 80 * 10**6), "limit of 65,535 pixels"),
    ("image", lambda: bytes(20 * MIB + 1), "limit of 20 MiB"),
    ("survey", lambda: SURVEY_HEADER + b"a" * 31 * MIB, "line 2: the row is longer than the limit"),
    (
        "survey",
        lambda: SURVEY_HEADER + SURVEY_ROW + b'"' + SURVEY_ROW * 10**6,
        "line 3: a quote is not closed",
    ),
    ("survey", lambda: gzip.compress(SURVEY_HEADER + SURVEY_ROW * 10**5), "not UTF-8 text"),
    ("head counts", lambda: encode_head_counts(50_001), "limit of 50,000 head counts"),
]


@pytest.mark.parametrize(("route", "make_body", "expected_error"), BODY_CASES)
def test_a_body_is_accepted_up_to_each_limit(
    limited_server, sniffer_token, route, make_body, expected_error
):
    method, path, content_type = ROUTES[route]
    headers = {"Content-Type": content_type}
    if route == "batches":
        headers["Authorization"] = f"Bearer {sniffer_token}"

    response = limited_server.api.request(method, path, content=make_body(), headers=headers)

    if expected_error is None:
        assert response.is_success, response.text
    else:
        assert response.status_code in (413, 422)
        assert expected_error in response.json()["detail"]


def test_oversized_headers_are_rejected(limited_server):
    assert limited_server.api.get("/sites", headers={"Note": "a" * 60_000}).status_code == 200
    assert limited_server.api.get("/sites", headers={"Note": "a" * 400_000}).status_code == 400


@pytest.mark.parametrize("metric", ["occupancy", "visits", "dwell", "flows", "heatmap"])
def test_a_time_range_is_accepted_up_to_400_days(limited_server, metric):
    def query_range(duration_s):
        time_range = {"from": START_TIME_S, "to": START_TIME_S + duration_s}
        return limited_server.api.get(f"/sites/room/analytics/{metric}", params=time_range)

    limit_s = 400 * 86_400
    above_limit = query_range(limit_s + 1)

    assert query_range(limit_s).status_code == 200
    assert above_limit.status_code == query_range(5e9).status_code == 422
    assert "limit of 400 days" in above_limit.text
