"""The HTTP client with which commands call a server's API."""

import ssl
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from probetrack.common.errors import InputError, ServiceError
from probetrack.config import Settings, load_environment
from probetrack.runtime.server_discovery import LocalServer, find_local_servers
from probetrack_sniffer.transport.tls import create_client_context
lazy from probetrack.runtime.certificate import compute_fingerprint

CONNECT_TIMEOUT_S = 5
REQUEST_TIMEOUT_S = 300
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")


class Client:
    def __init__(self, server: LocalServer | None = None) -> None:
        self.url, token = server or _find_server()
        self._http = httpx.Client(
            headers={b"Authorization": f"Bearer {token}".encode()},
            timeout=httpx.Timeout(REQUEST_TIMEOUT_S, connect=CONNECT_TIMEOUT_S),
            verify=_create_pinned_context(self.url) or True,
        )

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Request `path` under /api/v1. An error response raises its `detail` message."""
        try:
            response = self._http.request(method, f"{self.url}/api/v1{path}", **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _describe_connection_error(self.url, error) from None
        if response.is_success:
            return response
        is_json = response.headers.get("content-type") == "application/json"
        detail = response.json().get("detail") if is_json else None
        error_type = ServiceError if response.is_server_error else InputError
        raise error_type(detail or f"{self.url} returned HTTP status {response.status_code}")

    def request_json(self, method: str, path: str, **options: Any) -> Any:
        return self.request(method, path, **options).json()


def format_site_path(site_id: str) -> str:
    return f"/sites/{quote(site_id, safe='')}"


def _create_pinned_context(url: str) -> ssl.SSLContext | None:
    """Trust only the certificate that has PROBETRACK_TLS_FINGERPRINT, if that is set."""
    environment = load_environment()
    expected_fingerprint = (environment.tls_fingerprint or "").replace(":", "").lower()
    if not expected_fingerprint or not environment.url:
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme != "https":
            raise InputError(f"PROBETRACK_TLS_FINGERPRINT requires an https:// URL, not {url}")
        address = parts.hostname or "", parts.port or 443
        certificate_pem = ssl.get_server_certificate(address, timeout=CONNECT_TIMEOUT_S)
    except (OSError, ValueError) as error:
        raise _describe_connection_error(url, error) from None
    if compute_fingerprint(certificate_pem) != expected_fingerprint:
        raise InputError(
            f"the certificate of {url} does not match"
            f" PROBETRACK_TLS_FINGERPRINT={expected_fingerprint}"
        )
    return create_client_context(certificate_pem)


def _describe_connection_error(url: str, error: Exception) -> ServiceError:
    hint = ""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        hint = "; set PROBETRACK_TLS_FINGERPRINT to the fingerprint that `probetrack serve` prints"
    elif url.startswith("http:") and isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
        hint = "; if the server uses TLS, change PROBETRACK_URL to https://"
    return ServiceError(f"cannot reach the server at {url}: {str(error).rstrip('.')}{hint}")


def _find_server() -> LocalServer:
    settings, servers = Settings.from_environment(), find_local_servers()
    environment = load_environment()
    url, token = environment.url, environment.token
    if url:
        # A local server's token is sent only to that server's URL.
        local_tokens_by_url = {
            local.url.replace("127.0.0.1", host): local.token
            for local in servers.values()
            for host in _LOOPBACK_HOSTS
        }
        token = token or local_tokens_by_url.get(url) or settings.admin_token
        if not token:
            raise InputError(f"set PROBETRACK_TOKEN to a token for {url}")
        return LocalServer(url, token)
    server = servers.get(settings.data_dir.resolve())
    if server is None and environment.data_dir is None and servers:
        if len(servers) > 1:
            data_directories = ", ".join(map(str, servers))
            raise InputError(
                f"several servers are running; set PROBETRACK_DATA_DIR to one of {data_directories}"
            )
        [server] = servers.values()
    if server is None:
        raise ServiceError(
            "no server is running here; start `probetrack serve`, or set PROBETRACK_URL and"
            " PROBETRACK_TOKEN"
        )
    return LocalServer(server.url, token or server.token)
