"""Parse destination URLs and connect to them, blocking cloud metadata addresses (SSRF)."""

import socket
import ssl
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from probetrack.common.errors import InputError, ServiceError

TIMEOUT_S = 10.0
DEFAULT_PORTS = {"http": 80, "https": 443, "mqtt": 1883, "mqtts": 8883}
# Loopback and private networks are allowed: brokers and Home Assistant usually run there.
BLOCKED_NETWORKS = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",
        "169.254.0.0/16",
        "224.0.0.0/3",
        "::/128",
        "fe80::/10",
        "ff00::/8",
        # The metadata services that are not link-local: Alibaba, Azure, Oracle, AWS and Google.
        "100.100.100.200/32",
        "168.63.129.16/32",
        "192.0.0.192/32",
        "fd00:ec2::/32",
        "fd20:ce::254/128",
    )
]
_NAT64_NETWORK = ip_network("64:ff9b::/96")


class DeliveryError(ServiceError):
    """A failed delivery. Admins see the message, so it never has a URL's path or a password."""


class Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str  # including the query string
    username: str | None
    password: str | None

    @property
    def is_broker(self) -> bool:
        return self.scheme.startswith("mqtt")

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def origin(self) -> str:
        """The scheme, host and port. The rest of the URL may be secret."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def url(self) -> str:
        if self.username is None:
            return self.origin + self.path
        userinfo = f"{quote(self.username, safe='')}:{quote(self.password or '', safe='')}"
        return self.origin.replace("://", f"://{userinfo}@") + self.path


def parse_url(url: str) -> Endpoint:
    if not url.isprintable() or " " in url:
        raise InputError("url: spaces and control characters are not allowed")
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise InputError("url: the host or port is malformed") from None
    if parts.scheme not in DEFAULT_PORTS:
        raise InputError("url: must start with http://, https://, mqtt:// or mqtts://")
    if not host or port == 0 or set(host) & set(" %/?#@[]\\"):
        raise InputError("url: the host or port is missing or malformed")
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    endpoint = Endpoint(
        parts.scheme,
        host,
        port or DEFAULT_PORTS[parts.scheme],
        quote(path, safe="%/?:@!$&'()*+,;=[]"),
        None if parts.username is None else unquote(parts.username),
        unquote(parts.password) if parts.password else None,
    )
    if endpoint.is_broker and path != "/":
        raise InputError("url: a broker's URL has no path; set topic_prefix instead")
    return endpoint


def is_blocked(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        # Check the IPv4 address that a mapped, 6to4 or NAT64 address embeds.
        nat64_address = IPv4Address(address.packed[-4:]) if address in _NAT64_NETWORK else None
        address = address.ipv4_mapped or address.sixtofour or nat64_address or address
    return any(address in network for network in BLOCKED_NETWORKS)


def resolve_host(endpoint: Endpoint) -> list[str]:
    """Return the host's IP addresses. Raise DeliveryError if any of them is blocked."""
    try:
        address_infos = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise DeliveryError(f"the host {endpoint.host} was not found") from None
    addresses = [str(socket_address[0]) for *_, socket_address in address_infos]
    if any(is_blocked(ip_address(address)) for address in addresses):
        raise DeliveryError(f"{endpoint.host} is a link-local, metadata or multicast address")
    return addresses


def open_socket(endpoint: Endpoint) -> socket.socket:
    """Connect to a checked IP address, not the host name, to prevent DNS rebinding."""
    *other_addresses, last_address = resolve_host(endpoint)
    for address in other_addresses:
        try:
            return socket.create_connection(
                (address, endpoint.port), TIMEOUT_S / len(other_addresses)
            )
        except OSError:
            continue
    return socket.create_connection((last_address, endpoint.port), TIMEOUT_S)


@cache
def get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def describe_error(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS certificate verification failed: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed; check that the port uses TLS"
    if isinstance(error, TimeoutError):
        return f"no response within {TIMEOUT_S:g} s"
    return (error.strerror or "the connection was closed").lower()
