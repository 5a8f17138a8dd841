"""The server's listening sockets, TLS files and URLs."""

import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from probetrack.common.errors import InputError, ServiceError
from probetrack.config import load_environment


class TlsFiles(NamedTuple):
    certificate: Path
    key: Path

    def validate_files(self) -> None:
        for path in self:
            if not path.is_file():
                raise InputError(f"{path}: no such file")
        try:
            # The empty password prevents an OpenSSL passphrase prompt.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self, password="")
        except ssl.SSLError:
            raise InputError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its own key,"
                " with no passphrase"
            ) from None


@dataclass(frozen=True)
class NetworkSettings:
    public_url: str | None = None  # for join lines and sources
    guessed_url: str | None = None  # the default public_url for requests over loopback
    sniffer_redis_url: str | None = None  # "none" sends sniffers through the API
    tls: TlsFiles | None = None

    @classmethod
    def from_environment(cls) -> NetworkSettings:
        environment = load_environment()
        certificate, key = environment.tls_cert, environment.tls_key
        return cls(
            environment.public_url,
            environment.guessed_url,
            environment.sniffer_redis_url,
            TlsFiles(certificate, key) if certificate and key else None,
        )

    def apply_listener(self, listener: socket.socket, tls: TlsFiles | None) -> NetworkSettings:
        host, port = listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return replace(self, guessed_url=_format_url(host, port, tls), tls=tls)

    def to_environment(self) -> dict[str, str]:
        """Return the variables that pass `guessed_url` and `tls` to the API process."""
        certificate, key = self.tls or ("", "")
        return {
            "PROBETRACK_GUESSED_URL": self.guessed_url or "",
            "PROBETRACK_TLS_CERT": str(certificate),
            "PROBETRACK_TLS_KEY": str(key),
        }

    def get_external_url(self, request_url: str) -> str:
        """Return the server's URL for other machines, given the base URL of a request."""
        if self.public_url:
            return self.public_url
        is_local = is_loopback(urlsplit(request_url).hostname or "")
        return (self.guessed_url if is_local and self.guessed_url else request_url).rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise ServiceError(f"cannot listen on {host} port {port}: {cause.lower()}") from None


def get_local_url(listener: socket.socket, tls: TlsFiles | None) -> str:
    host, port = listener.getsockname()[:2]
    return _format_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, tls)


def _format_url(host: str, port: int, tls: TlsFiles | None) -> str:
    scheme = "https" if tls else "http"
    url_host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{url_host}:{port}"
