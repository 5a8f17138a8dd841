"""The agent's connection to a site: its stream, keys, channel and transport."""

import logging
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self
from urllib.parse import urlsplit

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import format_stream_key
from probetrack_sniffer.protocol.keys import DayKey, KeyLookup
from probetrack_sniffer.state import read_json, write_json
from probetrack_sniffer.transport.clients import (
    ApiClient,
    ApiTransport,
    RedisTransport,
    Transport,
    UnauthorizedError,
)

CREDENTIALS_FILE, KEYS_FILE = "credentials.json", "keys.json"
DEFAULT_CHANNEL = 1

log = logging.getLogger(__name__)


class SiteConnection(Protocol):
    """Implemented by JoinedConnection (after `join`) and StandaloneConnection (from options)."""

    stream: str
    channel: int
    transport: Transport

    def get_key(self, timestamp: float) -> DayKey | None:
        """Return the key for `timestamp`, in server time, or None if there is none."""

    def refresh_config(self) -> None:
        """Fetch the current configuration from the server, or raise SnifferError."""

    def delete_expired_keys(self, timestamp: float) -> None:
        """Delete the keys that expired at or before `timestamp`."""

    def switch_transport(self) -> None:
        """Fail over to the other transport, if there is one."""


class StandaloneConnection:
    """Writes to a user-managed Redis, with keys derived from a key file."""

    def __init__(self, redis_url: str, site: str, sniffer: str, get_key: KeyLookup) -> None:
        self.stream, self.channel = format_stream_key(site, sniffer), DEFAULT_CHANNEL
        self.transport: Transport = RedisTransport(redis_url, self.stream)
        self._get_key = get_key

    def get_key(self, timestamp: float) -> DayKey | None:
        return self._get_key(timestamp)

    def refresh_config(self) -> None:
        pass

    def delete_expired_keys(self, timestamp: float) -> None:
        pass

    def switch_transport(self) -> None:
        pass


class Credentials(NamedTuple):
    url: str
    pinned_pem: str | None
    site: str
    sniffer: str
    token: str
    redis_user: str
    redis_password: str

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Parse the contents of credentials.json."""
        return cls(
            url=document["url"],
            pinned_pem=document["pinned_pem"],
            site=document["site"],
            sniffer=document["sniffer"],
            token=document["token"],
            redis_user=document["redis_user"],
            redis_password=document["redis_password"],
        )

    def to_json(self) -> dict[str, str | None]:
        return {
            "url": self.url,
            "pinned_pem": self.pinned_pem,
            "site": self.site,
            "sniffer": self.sniffer,
            "token": self.token,
            "redis_user": self.redis_user,
            "redis_password": self.redis_password,
        }


class JoinedConnection:
    """Fetches its keys, channel and Redis endpoint with the credentials from `join`."""

    def __init__(self, state_directory: Path, *, api_only: bool = False) -> None:
        if not (document := read_json(state_directory / CREDENTIALS_FILE)):
            raise SnifferError(
                f"this sniffer has not joined a site (nothing in {state_directory}); run the"
                " join line from the dashboard, or give --redis-url, --site, --sniffer and"
                " --key-file"
            )
        self.credentials = Credentials.from_json(document)
        self.stream = format_stream_key(self.credentials.site, self.credentials.sniffer)
        self._keys_file, self._api_only = state_directory / KEYS_FILE, api_only
        self._api_transport = ApiTransport(self._create_api_client(), self.credentials.site)
        self.transport: Transport = self._api_transport
        self.redis_transport: RedisTransport | None = None
        self._config: dict[str, Any] = {}
        self._config_lock = threading.Lock()
        # Load the cached configuration, so that a restart during an outage still has keys.
        self._apply_config(read_json(self._keys_file) or {})

    def _create_api_client(self) -> ApiClient:
        return ApiClient(self.credentials.url, self.credentials.token, self.credentials.pinned_pem)

    def get_key(self, timestamp: float) -> DayKey | None:
        return next((key for key in self._keys if key.start <= timestamp < key.end), None)

    def refresh_config(self) -> None:
        with closing(self._create_api_client()) as api:
            try:
                self._update_config(api.request_json("GET", f"/sites/{self.credentials.site}/keys"))
            except UnauthorizedError:
                self._update_config({})
                raise UnauthorizedError(
                    "this sniffer was revoked or replaced; run a new join line from the dashboard"
                ) from None
        if (redis_transport := self.redis_transport) and self.transport is not redis_transport:
            with suppress(SnifferError):
                redis_transport.fetch_time()
                self.transport = redis_transport

    def delete_expired_keys(self, timestamp: float) -> None:
        if any(key.end <= timestamp for key in self._keys):
            unexpired_keys = [key for key in self._config.get("keys", []) if key["end"] > timestamp]
            self._update_config(self._config | {"keys": unexpired_keys})

    def switch_transport(self) -> None:
        is_on_api = self.transport is self._api_transport
        self.transport = (
            self.redis_transport if is_on_api and self.redis_transport else self._api_transport
        )

    def _update_config(self, config: dict[str, Any]) -> None:
        with self._config_lock:
            if config != self._config:
                self._apply_config(config)
                try:
                    write_json(self._keys_file, config)
                except OSError as error:
                    log.warning("cannot save %s: %s", self._keys_file, error.strerror)

    def _apply_config(self, config: dict[str, Any]) -> None:
        """Apply a response of GET /sites/{site}/keys, which is also the format of keys.json."""
        self._keys = [
            DayKey(
                day["start"],
                day["end"],
                bytes.fromhex(day["key"]),
                _parse_pseudonyms(day["enrolled"]),
            )
            for day in config.get("keys", [])
        ]
        self.channel: int = config.get("channel", DEFAULT_CHANNEL)
        if (endpoint := config.get("redis")) != self._config.get("redis") and not self._api_only:
            self.redis_transport = endpoint and self._create_redis_transport(
                endpoint["host"], endpoint["port"], endpoint["tls"], endpoint["database"]
            )
            self.transport = self.redis_transport or self._api_transport
        self._config = config

    def _create_redis_transport(
        self, host: str | None, port: int, tls: bool, database: int
    ) -> RedisTransport | None:
        credentials = self.credentials
        # Never downgrade from HTTPS to plaintext.
        if urlsplit(credentials.url).scheme == "https" and not tls:
            return None
        host = host or urlsplit(credentials.url).hostname or ""
        address = f"[{host}]" if ":" in host else host
        return RedisTransport(
            f"{'rediss' if tls else 'redis'}://{address}:{port}/{database}",
            self.stream,
            credentials.pinned_pem,
            username=credentials.redis_user,
            password=credentials.redis_password,
        )


def _parse_pseudonyms(hex_strings: list[str]) -> frozenset[int]:
    return frozenset(
        int.from_bytes(bytes.fromhex(hex_string), "big", signed=True) for hex_string in hex_strings
    )
