"""The two transports to a sniffer's stream: directly to Redis, or through the server's API."""

import http.client
import json
import socket
import ssl
from typing import Any, Protocol
from urllib.parse import urlsplit

import redis

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import BATCH_FIELD, join_batches
from probetrack_sniffer.transport.tls import create_client_context

CONNECT_TIMEOUT_S, RESPONSE_TIMEOUT_S = 2.0, 10.0


class UnauthorizedError(SnifferError):
    """The server rejected the token (HTTP 401)."""


class CertificateError(SnifferError):
    """The server's certificate failed verification."""


class Transport(Protocol):
    """A connection to the sniffer's stream. Its methods raise SnifferError on failure."""

    name: str
    send_interval_s: float  # The pause between sends.
    delay_s: float  # Extra latency that the site's watermark must allow for this sniffer.

    def fetch_time(self) -> float:
        """Return the Redis server's time, which is the site's reference clock."""

    def send_batches(self, batches: list[bytes]) -> None:
        """Append all batches or none: after a gap, a resend would look like a duplicate."""


class RedisTransport:
    name, send_interval_s, delay_s = "redis", 0.0, 0.0

    def __init__(
        self, url: str, stream: str, pinned_pem: str | None = None, **credentials: str
    ) -> None:
        options: dict[str, Any] = {
            "socket_connect_timeout": CONNECT_TIMEOUT_S,
            "socket_timeout": RESPONSE_TIMEOUT_S,
            **credentials,
        }
        try:
            pool = redis.ConnectionPool.from_url(url, **options)
        except ValueError:
            raise SnifferError("the Redis URL must look like redis://HOST:PORT") from None
        if pinned_pem and url.startswith("rediss:"):
            pool.connection_class = _PinnedConnection
            pool.connection_kwargs["context"] = create_client_context(pinned_pem)
        self._redis: Any = redis.Redis(connection_pool=pool)
        self._stream = stream
        self._endpoint = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path

    def fetch_time(self) -> float:
        try:
            seconds, microseconds = self._redis.time()
        except (redis.RedisError, OSError) as error:
            raise self._convert_error(error) from None
        return float(seconds + microseconds / 1e6)

    def send_batches(self, batches: list[bytes]) -> None:
        transaction = self._redis.pipeline(transaction=len(batches) > 1)
        for batch in batches:
            transaction.xadd(self._stream, {BATCH_FIELD: batch})
        try:
            transaction.execute()
        except (redis.RedisError, OSError) as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: Exception) -> SnifferError:
        # redis-py's message starts by quoting the command, which contains the batch.
        cause = str(error).rpartition("caused error: ")[2].rstrip(".").rpartition(". ")[2]
        return SnifferError(f"cannot use Redis at {self._endpoint}: {cause}")


class _PinnedConnection(redis.Connection):
    """A Redis connection over TLS that trusts only the pinned certificate."""

    def __init__(self, context: ssl.SSLContext, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._context = context

    def _connect(self) -> socket.socket:
        return self._context.wrap_socket(super()._connect())  # type: ignore[no-untyped-call]


class ApiClient:
    """One HTTP connection to the server's API. It is not thread-safe."""

    def __init__(self, url: str, token: str, pinned_pem: str | None = None) -> None:
        self._url, self._token = url, token
        try:
            url_parts = urlsplit(url)
            if url_parts.scheme not in ("http", "https") or not url_parts.hostname:
                raise ValueError
            host, port, self._path_prefix = (
                url_parts.hostname,
                url_parts.port,
                url_parts.path.rstrip("/"),
            )
            self._connection = (
                http.client.HTTPConnection(host, port or 80, CONNECT_TIMEOUT_S)
                if url_parts.scheme == "http"
                else http.client.HTTPSConnection(
                    host,
                    port or 443,
                    timeout=CONNECT_TIMEOUT_S,
                    context=create_client_context(pinned_pem),
                )
            )
        except (ValueError, http.client.InvalidURL):
            raise SnifferError(f"{url!r} is not a server's URL, like https://HOST:8000") from None

    def request_json(self, method: str, path: str, body: bytes | None = None) -> Any:
        """Return the JSON object of the response, or raise SnifferError."""
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/octet-stream",
        }
        connection = self._connection
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(RESPONSE_TIMEOUT_S)
            connection.request(method, f"{self._path_prefix}/api/v1{path}", body, headers)
            response = connection.getresponse()
            response_body = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            connection.close()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise CertificateError(
                    f"the certificate of {self._url} is not trusted: {error.verify_message}"
                ) from None
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise SnifferError(f"cannot reach the server at {self._url}: {cause}") from None
        try:
            document = json.loads(response_body)
            if response.status < 300:
                return dict(document)
            detail = document["detail"]
        except (ValueError, TypeError, KeyError):
            raise SnifferError(
                f"{self._url} returned HTTP {response.status} with a body that is not probetrack's"
            ) from None
        error_class = UnauthorizedError if response.status == 401 else SnifferError
        raise error_class(f"{self._url}: {detail}")

    def close(self) -> None:
        self._connection.close()


class ApiTransport:
    # An HTTP request costs the server far more than a stream entry, so the send interval groups
    # several batches into each.
    name, send_interval_s, delay_s = "api", 0.3, 0.5

    def __init__(self, api: ApiClient, site: str) -> None:
        self._api, self._path = api, f"/sites/{site}/batches"

    def fetch_time(self) -> float:
        return float(self._api.request_json("POST", self._path, b"")["time"])

    def send_batches(self, batches: list[bytes]) -> None:
        self._api.request_json("POST", self._path, join_batches(batches))
