"""Hold one channel for each site in an API process, and notify the channel's subscribers."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from probetrack.api.live.channel import Channel
from probetrack.connections import TRANSIENT_ERRORS, Backend

POLL_INTERVAL_S = 0.04
IDLE_TIMEOUT_S = 60.0


class Hub:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._channels: dict[str, Channel] = {}
        self._lock = threading.Lock()
        self._subscribers: dict[Channel, set[asyncio.Event]] = {}
        self._pollers: dict[Channel, asyncio.Task[None]] = {}

    def get_channel(self, site_id: str) -> Channel:
        with self._lock:
            if site_id not in self._channels:
                self._channels[site_id] = Channel(self._backend, site_id)
                threading.Thread(
                    target=self._evict_idle_channel, args=[site_id], daemon=True
                ).start()
            self._channels[site_id].last_used_at = time.monotonic()
            return self._channels[site_id]

    def _evict_idle_channel(self, site_id: str) -> None:
        """Release a channel's positions even if no further request arrives."""
        while True:
            time.sleep(IDLE_TIMEOUT_S)
            with self._lock:
                if time.monotonic() - self._channels[site_id].last_used_at > IDLE_TIMEOUT_S:
                    del self._channels[site_id]
                    return

    @asynccontextmanager
    async def subscribe_to_channel(self, channel: Channel) -> AsyncIterator[asyncio.Event]:
        """Yield an event that is set whenever the channel has new frames."""
        frames_available = asyncio.Event()
        subscribers = self._subscribers.setdefault(channel, set())
        subscribers.add(frames_available)
        if channel not in self._pollers:
            self._pollers[channel] = asyncio.create_task(self._poll_channel(channel, subscribers))
        try:
            yield frames_available
        finally:
            subscribers.discard(frames_available)
            if not subscribers:
                del self._subscribers[channel]
                self._pollers.pop(channel).cancel()

    async def _poll_channel(self, channel: Channel, subscribers: set[asyncio.Event]) -> None:
        notified_count = -1
        while True:
            with suppress(*TRANSIENT_ERRORS):
                await asyncio.to_thread(channel.read_new_messages)
            if channel.buffer.total_count != notified_count:
                notified_count = channel.buffer.total_count
                for frames_available in subscribers:
                    frames_available.set()
            await asyncio.sleep(POLL_INTERVAL_S)


async def _get_hub(request: HTTPConnection) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


CurrentHub = Annotated[Hub, Depends(_get_hub)]
