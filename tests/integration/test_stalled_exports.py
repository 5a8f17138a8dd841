"""Clients that stop reading a CSV export hold bounded resources, for a bounded time."""

import socket
import threading
from contextlib import ExitStack
from itertools import repeat

import httpx
import polars as pl
import psutil
import pytest
import uvicorn
from fastapi import FastAPI

from probetrack.api import responses
from probetrack.api.responses import MAX_DOWNLOADS, build_csv_download, set_stall_timeout
from tests.support.servers import wait_until

TABLE = pl.DataFrame({"row": range(200_000)})


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def client(listener):
    """A client of a real HTTP server, whose export repeats TABLE `page_count` times."""
    app = FastAPI()

    @app.get("/")
    def export_rows(page_count: int):
        return build_csv_download(repeat(TABLE, page_count), "rows.csv")

    server = uvicorn.Server(uvicorn.Config(app, http="h11", log_config=None))
    thread = threading.Thread(target=server.run, args=[[listener]])
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread.start()
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client
    server.should_exit = True
    thread.join()


def open_stalled_exports(stack, client):
    streams = (client.stream("GET", "/?page_count=1000000") for _ in range(MAX_DOWNLOADS))
    return [stack.enter_context(stream).raise_for_status() for stream in streams]


def test_exports_past_the_limit_are_refused_until_one_closes(client):
    with ExitStack() as stack:
        stalled = open_stalled_exports(stack, client)

        response = client.get("/?page_count=1")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "10")
        assert f"{MAX_DOWNLOADS} concurrent CSV exports" in response.json()["detail"]

        stalled[0].close()
        wait_until(lambda: client.get("/?page_count=0").is_success)
        assert pl.read_csv(client.get("/?page_count=2").content).equals(pl.concat([TABLE] * 2))


def test_an_export_that_is_not_read_is_aborted_visibly(client, monkeypatch, caplog):
    monkeypatch.setattr(responses, "SEND_TIMEOUT_S", 1)
    with ExitStack() as stack:
        stalled = open_stalled_exports(stack, client)

        wait_until(lambda: caplog.text.count("aborted a CSV export") == MAX_DOWNLOADS)

        assert client.get("/?page_count=1").is_success
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            stalled[0].read()
    assert "Traceback" not in caplog.text


def test_the_socket_of_an_aborted_export_is_released(listener, client, monkeypatch):
    monkeypatch.setattr(responses, "SEND_TIMEOUT_S", 2)
    set_stall_timeout(listener)
    port = listener.getsockname()[1]

    def count_accepted_sockets():
        connections = psutil.Process().net_connections("tcp")
        return sum(1 for item in connections if item.raddr and item.laddr.port == port)

    with client.stream("GET", "/?page_count=1000000"):
        assert count_accepted_sockets() == 1
        wait_until(lambda: count_accepted_sockets() == 0)
