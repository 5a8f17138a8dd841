"""Limits and headers that apply to every request, before routing."""

import asyncio

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from probetrack.api.auth import authenticate_request
from probetrack.api.dependencies import API_PREFIX
from probetrack.files.value_limit import MAX_VALUES, TOO_MANY_VALUES_MESSAGE, count_values

MAX_BODY_BYTES = 32 * 2**20
MAX_ANONYMOUS_BODY_BYTES = 2**18
_SOURCES_PREFIX = f"{API_PREFIX}/sources/"  # Sources have their own secrets and limits.
_TOO_LARGE_MESSAGE = f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB"
_DEFAULT_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


class RequestLimitsMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received_bytes = value_count = 0
        headers = Headers(scope=scope)
        is_source = scope["path"].startswith(_SOURCES_PREFIX)
        is_json = is_source or "json" in headers.get("content-type", "").lower()

        async def receive_within_limit() -> Message:
            nonlocal received_bytes, value_count
            message = await receive()
            body = message.get("body", b"")
            previous_bytes, received_bytes = received_bytes, received_bytes + len(body)
            if previous_bytes <= MAX_ANONYMOUS_BODY_BYTES < received_bytes and not is_source:
                # FastAPI reads and parses a body before it runs the authentication dependency.
                await asyncio.to_thread(authenticate_request, HTTPConnection(scope))
            if received_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE_MESSAGE)
            if is_json and (value_count := value_count + count_values(body)) > MAX_VALUES:
                raise HTTPException(413, f"the body {TOO_MANY_VALUES_MESSAGE}")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _DEFAULT_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        app = self._app
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            app = JSONResponse({"detail": _TOO_LARGE_MESSAGE}, 413)
        elif "\0" in scope["path"] or b"%00" in scope["query_string"]:  # Invalid in Postgres.
            app = JSONResponse({"detail": "the URL holds a NUL character"}, 422)
        return await app(scope, receive_within_limit, send_with_headers)
