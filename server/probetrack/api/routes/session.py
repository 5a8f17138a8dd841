"""The dashboard's sign-in."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Body, HTTPException, Request, Response
from pydantic import BaseModel

from probetrack.api.auth import (
    Viewer,
    get_cookie_name,
    has_role,
    require_same_origin,
    resolve_token,
)
from probetrack.api.dependencies import API_PREFIX, CurrentBackend
from probetrack.store.tokens import Role

COOKIE_MAX_AGE_S = 30 * 86_400

router = APIRouter(prefix=f"{API_PREFIX}/session", tags=["access"])


class Identity(BaseModel):
    name: str
    role: Role
    site: str | None


@router.get("")
def read_session(token: Viewer) -> Identity:
    return Identity.model_validate(token, from_attributes=True)


@router.post("", name="sign_in")
def create_session(
    request: Request,
    response: Response,
    backend: CurrentBackend,
    token: Annotated[str, Body(embed=True, max_length=1_000)],
) -> Identity:
    """Exchange a token for the dashboard's cookie."""
    require_same_origin(request)
    stored_token = resolve_token(backend, token.strip())
    if not has_role(stored_token, "viewer"):
        raise HTTPException(403, "a sniffer's token cannot sign in")
    response.set_cookie(
        get_cookie_name(request),
        quote(token.strip(), safe=""),
        COOKIE_MAX_AGE_S,
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="strict",
    )
    return read_session(stored_token)


@router.delete("", status_code=204, name="sign_out")
def delete_session(request: Request, response: Response) -> None:
    require_same_origin(request)
    response.delete_cookie(get_cookie_name(request))
