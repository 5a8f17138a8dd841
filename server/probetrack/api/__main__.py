"""The API process, on the listening sockets that `probetrack serve` passes to it.

With TLS there are two: the public one, and a plain one on loopback for local commands.
"""

import asyncio
import socket
import sys
from typing import Any

import uvicorn

from probetrack.api.app import create_app
from probetrack.api.responses import set_stall_timeout
from probetrack.common.errors import ProbetrackError
from probetrack.common.logs import start_logging
from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.network import NetworkSettings

start_logging()
try:
    app = create_app(connect_backend(Settings.from_environment(), "probetrack api"))
except ProbetrackError as error:
    sys.exit(f"probetrack: {error}")


def _create_server(**options: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        # URLs contain device names, and some contain a source's secret.
        access_log=False,
        log_config=None,
        log_level="warning",
        timeout_graceful_shutdown=2,
        # httptools would accept headers of any size.
        http="h11",
        h11_max_incomplete_event_size=65_536,
        ws_max_size=65_536,
        # Deflate would compress the same update once for each client.
        ws_per_message_deflate=False,
        **options,
    )
    return uvicorn.Server(config)


async def _run_servers() -> None:
    listeners = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    for listener in listeners:
        set_stall_timeout(listener)
    await asyncio.gather(
        *(server.serve([listener]) for server, listener in zip(servers, listeners, strict=True))
    )


servers = [_create_server()]
if tls := NetworkSettings.from_environment().tls:
    servers.insert(
        0, _create_server(ssl_certfile=tls.certificate, ssl_keyfile=tls.key, lifespan="off")
    )
with asyncio.Runner(loop_factory=servers[0].config.get_loop_factory()) as runner:
    runner.run(_run_servers())
