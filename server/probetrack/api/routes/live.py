"""The live websocket."""

import asyncio
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, HTTPException, WebSocket, WebSocketDisconnect

from probetrack.api.auth import Viewer, require_role
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.live.channel import CACHE_TTL_S
from probetrack.api.live.hub import CurrentHub, Hub
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.common.errors import NotFoundError
from probetrack.connections import TRANSIENT_ERRORS
from probetrack.store import audit
from probetrack.store.tokens import Role

TOKEN_CHECK_INTERVAL_S = 5.0
POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013

router = APIRouter(prefix=SITE_PREFIX)


@router.websocket("/live")
async def stream_live(
    websocket: WebSocket,
    token: Viewer,
    policy: CurrentPolicy,
    site: CurrentSite,
    backend: CurrentBackend,
    hub: CurrentHub,
    format: Literal["json", "compact", "totals"] = "json",
) -> None:
    def write_audit_entry() -> None:
        with backend.database.begin() as connection:
            audit.record_action(connection, site.key, token, "live")

    sends_positions = policy.shows_devices and format != "totals"
    if sends_positions:
        await asyncio.to_thread(write_audit_entry)
    await websocket.accept()
    coroutines = (
        _send_positions(websocket, hub, site.id, compact=format == "compact")
        if sends_positions
        else _send_totals(websocket, hub, site.id),
        _recheck_token(websocket, "operator" if sends_positions else "viewer"),
        _wait_for_disconnect(websocket),
    )
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    with suppress(WebSocketDisconnect, RuntimeError):
        try:
            done.pop().result()
        except HTTPException as error:
            await websocket.close(POLICY_VIOLATION, error.detail)
        except NotFoundError:
            await websocket.close(POLICY_VIOLATION, "the site was deleted")
        except TRANSIENT_ERRORS:
            await websocket.close(TRY_AGAIN_LATER)


async def _send_positions(websocket: WebSocket, hub: Hub, site_id: str, *, compact: bool) -> None:
    """Send frames as the socket accepts them. There is no queue for each client."""
    channel, sent_count = hub.get_channel(site_id), -1
    async with hub.subscribe_to_channel(channel) as frames_available:
        while True:
            frames_available.clear()
            unsent = channel.buffer.get_frames_after(sent_count)
            if unsent is None:
                frame, sent_count = await asyncio.to_thread(channel.get_snapshot)
            elif unsent:
                frame, sent_count = unsent[0], sent_count + 1
            else:
                await frames_available.wait()
                continue
            await websocket.send_text(frame.compact_json if compact else frame.full_json)


async def _send_totals(websocket: WebSocket, hub: Hub, site_id: str) -> None:
    channel, sent_count = hub.get_channel(site_id), -1
    while True:
        totals = await asyncio.to_thread(channel.get_summary)
        buffer = channel.buffer
        new_frames = buffer.get_frames_after(sent_count) or ()
        events = [event for frame in new_frames for event in frame.zone_events]
        sent_count = buffer.total_count
        await websocket.send_json({"type": "totals", **totals, "events": events})
        await asyncio.sleep(CACHE_TTL_S)


async def _recheck_token(websocket: WebSocket, role: Role) -> None:
    """Raise HTTPException once the token that opened `websocket` is no longer valid."""
    while True:
        await asyncio.sleep(TOKEN_CHECK_INTERVAL_S)
        with suppress(*TRANSIENT_ERRORS):
            await asyncio.to_thread(require_role(role), websocket)


async def _wait_for_disconnect(websocket: WebSocket) -> None:
    while (await websocket.receive())["type"] != "websocket.disconnect":
        pass
