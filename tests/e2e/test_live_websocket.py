"""The live websocket, fed directly through Redis on a server that has no worker."""

import json
import socket
import time

import polars as pl
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from probetrack.stream.feed import FeedMessage, publish_events, publish_message, read_feed
from tests.support.live_feed import make_live_positions
from tests.support.rooms import ROOM
from tests.support.servers import WAIT_TIMEOUT_S, start_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("live"), with_worker=False) as running:
        yield running


@pytest.fixture
def publish_positions(server, site_id):
    server.add_site(site_id, ROOM)
    return lambda *message: publish_message(server.backend.redis, site_id, 1, FeedMessage(*message))


def receive_frame(websocket):
    return json.loads(websocket.recv(WAIT_TIMEOUT_S))


def connect_with_headers(server, site_id, headers, **options):
    url = f"{server.url.replace('http', 'ws')}/api/v1/sites/{site_id}/live"
    return connect(url, additional_headers=headers, max_size=None, **options)


def test_full_and_compact_formats_contain_the_same_positions(server, site_id, publish_positions):
    first = make_live_positions([(1.234, 2), (3, 4)], timestamp=1_000.5)
    moved = make_live_positions([(5, 6), (7, 8)], visits=[1, 1], timestamp=1_001)
    publish_positions(False, first, [])
    with (
        server.open_websocket(site_id) as full,
        server.open_websocket(site_id, query="?format=compact") as compact,
    ):
        assert receive_frame(full) == {
            "type": "snapshot",
            "positions": first.to_dicts(),
            "gone": [],
        }
        assert receive_frame(compact)["positions"] == first.to_dict(as_series=False) | {
            "x": [1.23, 3]
        }
        publish_positions(False, moved, ["v0"])
        assert receive_frame(full) == {
            "type": "update",
            "positions": moved.to_dicts(),
            "gone": ["v0"],
        }
        assert receive_frame(compact) == {
            "type": "update",
            "positions": moved.tail(1).to_dict(as_series=False),
            "now": 1_001,
            "gone": ["v0"],
        }


def test_a_snapshot_is_forwarded_only_if_it_changes_the_state(server, site_id, publish_positions):
    table = make_live_positions([(1, 2), (3, 4)])
    publish_positions(False, table, [])
    with server.open_websocket(site_id) as websocket:
        receive_frame(websocket)
        publish_positions(True, table.reverse(), [])
        publish_positions(False, make_live_positions([]), ["v9"])
        assert receive_frame(websocket)["gone"] == ["v9"]
        publish_positions(True, table.head(1), [])
        repair = receive_frame(websocket)
    assert (repair["type"], repair["positions"]) == ("snapshot", table.head(1).to_dicts())


def test_the_first_snapshot_leaves_earlier_updates_to_be_read(server, site_id, publish_positions):
    for is_snapshot in (False, True):
        publish_positions(is_snapshot, make_live_positions([(1, 2)]), [])

    messages, _ = read_feed(server.backend.redis, site_id, "0-0")

    assert [message.is_snapshot for message in messages] == [False, True]


@pytest.mark.parametrize("query", ["", "?format=compact"])
def test_a_viewer_receives_no_device_data(server, site_id, publish_positions, query):
    publish_positions(False, make_live_positions([(2.5, 2.5)] * 7 + [(17.77, 12)]), [])
    events = pl.DataFrame({"event": ["enter", "over-capacity"], "visit": ["v3", None]})
    with (
        server.open_websocket(site_id, server.create_token("viewer"), query) as viewer,
        server.open_websocket(site_id) as operator,
    ):
        frames = [receive_frame(viewer)]
        receive_frame(operator)
        publish_events(server.backend.redis, site_id, 1, events)
        assert receive_frame(operator)["events"] == events.to_dicts()
        while not frames[-1]["events"]:
            frames.append(receive_frame(viewer))

    assert frames[-1]["events"] == [{"event": "over-capacity", "visit": None}]
    assert {(message["type"], message["devices"]) for message in frames} == {("totals", 5)}
    assert not any(secret in json.dumps(frames) for secret in ("phone", "v3", "17.77"))
    assert [entry["who"] for entry in server.list_items(f"/sites/{site_id}/audit")] == ["admin"]


def test_a_stalled_client_blocks_no_other_and_resumes_from_a_snapshot(
    server, site_id, publish_positions
):
    small_buffer_socket = socket.socket()
    small_buffer_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    small_buffer_socket.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    headers, update_count = {"Authorization": f"Bearer {server.token}"}, 90
    table = make_live_positions([(1, 1)] * 4_000)
    with (
        connect_with_headers(
            server, site_id, headers, sock=small_buffer_socket, max_queue=1
        ) as stalled_client,
        server.open_websocket(site_id) as reading_client,
    ):
        receive_frame(reading_client)
        for timestamp in range(update_count):
            publish_positions(False, table.with_columns(time=float(timestamp)), [])
            assert f'"time":{timestamp}.0' in reading_client.recv(WAIT_TIMEOUT_S)[:100]

        messages = [receive_frame(stalled_client)]
        while not any(p["time"] == update_count - 1 for p in messages[-1]["positions"]):
            messages.append(receive_frame(stalled_client))

    assert messages[-1]["type"] == "snapshot"
    assert len(messages) < update_count / 2


def test_revoking_a_token_closes_its_websocket(server, site_id, publish_positions):
    created_token = server.api.post("/tokens", json={"name": "guard", "role": "operator"}).json()
    with server.open_websocket(site_id, created_token["token"]) as websocket:
        receive_frame(websocket)
        server.api.delete(f"/tokens/{created_token['id']}")
        with pytest.raises(ConnectionClosed, match="not valid"):
            receive_frame(websocket)


def test_the_cookie_opens_a_socket_only_from_the_servers_own_origin(
    server, site_id, publish_positions
):
    cookie = server.api.post("/session", json={"token": server.token}).headers["set-cookie"]
    headers = {"Cookie": cookie.partition(";")[0]}

    with connect_with_headers(server, site_id, headers, origin=server.url) as websocket:
        assert receive_frame(websocket)["type"] == "snapshot"
    for origin in ("http://127.0.0.1:1", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            connect_with_headers(server, site_id, headers, origin=origin)


def test_live_positions_are_aged_by_the_servers_clock(server, site_id, publish_positions):
    publish_positions(False, make_live_positions([(1, 1)], timestamp=time.time() - 300), [])

    def measure_age_s():
        with server.open_websocket(site_id, query="?format=compact") as websocket:
            message = receive_frame(websocket)
        return message["now"] - message["positions"]["time"][0]

    first_s = measure_age_s()
    time.sleep(1.1)
    assert 299 < first_s < measure_age_s() - 1
