"""Lists as JSON and CSV. Tables are serialised whole, with no Python object for a row."""

import asyncio
import io
import json
import logging
import socket
from collections.abc import Iterable, Iterator

import polars as pl
from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Message, Receive, Scope, Send

from probetrack.files.csv_table import write_rows

MAX_DOWNLOADS = 8
SEND_TIMEOUT_S = 60.0
CHUNK_BYTES = 2**19

log = logging.getLogger(__name__)


class Page[Item](BaseModel):
    items: list[Item]
    next: str | None = Field(default=None, description="Pass as `cursor` for the next page")


def build_json_page(table: pl.DataFrame, cursor: str | None = None) -> Response:
    body = f'{{"items":{table.write_json()},"next":{json.dumps(cursor)}}}'
    return Response(body, media_type="application/json")


class _LimitedStreamingResponse(StreamingResponse):
    """A streamed response that is limited in number, and aborted if its client stops reading."""

    _active_count = 0  # Changed only on the event loop.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            await asyncio.wait_for(send(message), SEND_TIMEOUT_S)

        if _LimitedStreamingResponse._active_count >= MAX_DOWNLOADS:
            detail = f"the limit of {MAX_DOWNLOADS} concurrent CSV exports is reached; retry later"
            error_response = JSONResponse({"detail": detail}, 503, {"Retry-After": "10"})
            await error_response(scope, receive, send)
            return
        _LimitedStreamingResponse._active_count += 1
        try:
            await super().__call__(scope, receive, send_with_timeout)
        except* TimeoutError:
            # The server closes an incomplete response, so the client detects the truncation.
            log.warning("aborted a CSV export whose client read nothing for %g s", SEND_TIMEOUT_S)
        finally:
            _LimitedStreamingResponse._active_count -= 1


def set_stall_timeout(listener: socket.socket) -> None:
    """Have the kernel drop each accepted connection that takes no data for 2 * SEND_TIMEOUT_S.

    The server closes a socket only after its write buffer is flushed, so without this an aborted
    export would keep its socket and buffers for as long as the client stays connected.
    """
    timeout_ms = int(2 * SEND_TIMEOUT_S * 1_000)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


def build_csv_download(tables: Iterable[pl.DataFrame], filename: str) -> StreamingResponse:
    """Stream tables as one file. `filename` goes into a header, so it must not be a user's text."""

    def generate_chunks() -> Iterator[bytes]:
        for index, table in enumerate(tables):
            file = io.BytesIO()
            write_rows(file, table, header=index == 0)
            file.seek(0)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return _LimitedStreamingResponse(generate_chunks(), media_type="text/csv", headers=headers)
