"""`probetrack-sniffer join`."""

import re
import ssl
from argparse import Namespace
from contextlib import closing
from urllib.parse import urlsplit

from probetrack_sniffer.commands.install import restart_service
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.state import write_json
from probetrack_sniffer.transport.clients import RESPONSE_TIMEOUT_S, ApiClient, CertificateError
from probetrack_sniffer.transport.site_connection import (
    CREDENTIALS_FILE,
    KEYS_FILE,
    Credentials,
    JoinedConnection,
)
from probetrack_sniffer.transport.tls import compute_certificate_fingerprint


def main(arguments: Namespace) -> None:
    url, state_directory = arguments.url.rstrip("/"), arguments.state_dir
    if not re.fullmatch(r"[\w-]+(\.[0-9a-f]+)?", arguments.token, re.ASCII):
        raise SnifferError("TOKEN is not a join token; copy the whole join line again")
    secret, _, expected_fingerprint = arguments.token.partition(".")
    # The token is single-use, so check first that the state directory is writable.
    write_json(state_directory / "write-test", None)
    (state_directory / "write-test").unlink()
    try:
        credentials = _redeem_token(url, secret, None)
    except CertificateError:
        if not expected_fingerprint:
            raise
        credentials = _redeem_token(url, secret, _fetch_certificate(url, expected_fingerprint))
    (state_directory / KEYS_FILE).unlink(missing_ok=True)
    write_json(state_directory / CREDENTIALS_FILE, credentials.to_json())
    print(f"Joined the site {credentials.site} as {credentials.sniffer}.")
    JoinedConnection(state_directory).refresh_config()
    if restart_service(state_directory):
        print("The service is running. `sudo probetrack-sniffer doctor` checks it.")
    else:
        print(
            "Start it with `probetrack-sniffer run`, or as a service: `probetrack-sniffer install`."
        )


def _redeem_token(url: str, secret: str, pinned_pem: str | None) -> Credentials:
    with closing(ApiClient(url, secret, pinned_pem)) as api:
        response = api.request_json("POST", "/join")
    return Credentials.from_json(response | {"url": url, "pinned_pem": pinned_pem})


def _fetch_certificate(url: str, expected_fingerprint: str) -> str:
    """Fetch the server's certificate as PEM, and verify it against the token's fingerprint."""
    url_parts = urlsplit(url)
    address = url_parts.hostname or "", url_parts.port or 443
    pem = ssl.get_server_certificate(address, timeout=RESPONSE_TIMEOUT_S)
    if compute_certificate_fingerprint(pem) != expected_fingerprint:
        raise SnifferError(
            f"the certificate of {url} is not the one whose fingerprint is in the token"
        )
    return pem
