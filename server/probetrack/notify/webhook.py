"""Post events, signed as the Standard Webhooks specification describes."""

import hmac
import json
import secrets
import socket
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from probetrack.notify import network
from probetrack.notify.network import DeliveryError, Endpoint

_SECRET_PREFIX = "whsec_"


def generate_signing_secret() -> str:
    return _SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()


def post_event(endpoint: Endpoint, secret: str, event: Mapping[str, object]) -> None:
    """POST `event`, and raise DeliveryError unless the status is 2xx. Redirects are errors."""
    body = json.dumps(event).encode()
    timestamp = str(int(time.time()))
    # The time is included because event ids repeat after a restore from backup.
    message_id = f"evt_{event['id']}_{event['time']}".replace(".", "_")
    key = b64decode(secret.removeprefix(_SECRET_PREFIX))
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "probetrack",
        "Webhook-Id": message_id,
        "Webhook-Timestamp": timestamp,
        "Webhook-Signature": f"v1,{b64encode(signature).decode()}",
    }
    if endpoint.username is not None:
        credentials = f"{endpoint.username}:{endpoint.password or ''}"
        headers["Authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
    try:
        status_code = _send_request(endpoint, body, headers)
    except OSError as error:
        raise DeliveryError(network.describe_error(error)) from None
    except HTTPException:
        raise DeliveryError("the response is not valid HTTP") from None
    if not 200 <= status_code < 300:
        hint = ", and redirects are not followed" if 300 <= status_code < 400 else ""
        raise DeliveryError(f"it answered with status {status_code}{hint}")


def _send_request(endpoint: Endpoint, body: bytes, headers: dict[str, str]) -> int:
    connection = HTTPConnection(endpoint.host, endpoint.port)
    connection.default_port = network.DEFAULT_PORTS[endpoint.scheme]
    connection.sock = network.open_socket(endpoint)
    connection.sock.settimeout(None)
    with closing(connection), connection.sock.dup() as raw_socket:
        # A socket timeout restarts with each received byte, so a timer enforces the total deadline.
        watchdog = threading.Timer(network.TIMEOUT_S, _shut_down_socket, [raw_socket])
        watchdog.daemon = True
        deadline = time.monotonic() + network.TIMEOUT_S
        watchdog.start()
        try:
            if endpoint.uses_tls:
                wrap_socket = network.get_tls_context().wrap_socket
                connection.sock = wrap_socket(connection.sock, server_hostname=endpoint.host)
            connection.request("POST", endpoint.path, body, headers)
            with connection.getresponse() as response:
                return response.status
        finally:
            watchdog.cancel()
            if time.monotonic() >= deadline:
                raise TimeoutError


def _shut_down_socket(raw_socket: socket.socket) -> None:
    with suppress(OSError):
        raw_socket.shutdown(socket.SHUT_RDWR)
