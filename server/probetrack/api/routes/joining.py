"""Issue and revoke sniffers' credentials."""

import shlex
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from probetrack.api.auth import ADMIN
from probetrack.api.dependencies import (
    API_PREFIX,
    SITE_PREFIX,
    CurrentBackend,
    CurrentSite,
    PublicUrl,
)
from probetrack.application.sniffer_credentials import (
    create_join_token,
    exchange_join_token,
    revoke_sniffer,
)
from probetrack.network import NetworkSettings, is_loopback
from probetrack_sniffer.transport.tls import compute_certificate_fingerprint

router = APIRouter(tags=["sniffers"])

_SNIFFER_PATH = f"{SITE_PREFIX}/sniffers/{{sniffer:path}}"


class JoinLine(BaseModel):
    token: str = Field(description="Works once")
    command: str = Field(description="To run on the sniffer")
    expires: float
    warning: str | None


class Credentials(BaseModel):
    site: str
    sniffer: str
    token: str = Field(description="For the keys and batches routes")
    redis_user: str
    redis_password: str


@router.post(f"{_SNIFFER_PATH}/join-token", dependencies=[ADMIN], status_code=201)
def make_join_token(
    backend: CurrentBackend, site: CurrentSite, sniffer: str, url: PublicUrl
) -> JoinLine:
    """For a new sniffer, or new hardware: the old credentials end when the token is used."""
    token, expires = create_join_token(backend, site, sniffer)
    if (
        tls := NetworkSettings.from_environment().tls
    ):  # So that a self-signed certificate can be trusted.
        token += f".{compute_certificate_fingerprint(tls.certificate.read_text())}"
    command = shlex.join(["sudo", "probetrack-sniffer", "join", url, token])
    return JoinLine(token=token, command=command, expires=expires, warning=_get_url_warning(url))


def _get_url_warning(url: str) -> str | None:
    if is_loopback(urlsplit(url).hostname or ""):
        return "Only this machine can reach the server. Start it with --host 0.0.0.0 for others."
    if url.startswith("http:"):
        return "The server has no TLS, so the site's keys cross the network unencrypted."
    return None


@router.post(f"{API_PREFIX}/join", name="join")
def join_site(
    backend: CurrentBackend,
    bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer(scheme_name="JoinToken"))],
) -> Credentials:
    """Exchange a join token, sent as the bearer token, for a sniffer's credentials."""
    secret, _, _fingerprint = bearer.credentials.partition(".")
    credentials = exchange_join_token(backend, secret)
    if credentials is None:
        raise HTTPException(
            401,
            "the join token is wrong, used or expired; make a new one",
            {"WWW-Authenticate": "Bearer"},
        )
    return Credentials.model_validate(credentials, from_attributes=True)


@router.delete(f"{_SNIFFER_PATH}/credentials", dependencies=[ADMIN], status_code=204, name="revoke")
def revoke_credentials(backend: CurrentBackend, site: CurrentSite, sniffer: str) -> None:
    """Revoke a sniffer's credentials, and renew the keys that it had prefetched.

    Its history stays.
    """
    revoke_sniffer(backend, site, sniffer)
