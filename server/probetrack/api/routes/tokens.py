"""Tokens. An admin of one site lists and creates only that site's tokens."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path
from pydantic import BaseModel, Field

from probetrack.api.auth import Admin
from probetrack.api.dependencies import API_PREFIX, CurrentBackend
from probetrack.api.responses import Page
from probetrack.site.strict_model import SITE_ID_PATTERN, Name
from probetrack.store import tokens
from probetrack.store.sites import load_site

router = APIRouter(prefix=f"{API_PREFIX}/tokens", tags=["access"])


class TokenRequest(BaseModel):
    name: Name
    role: Literal["viewer", "operator", "admin"]
    site: str | None = Field(default=None, pattern=SITE_ID_PATTERN, description="Null: every site")


class TokenInfo(BaseModel):
    id: int
    name: str
    role: tokens.Role
    site: str | None
    created: datetime


class NewToken(TokenInfo):
    token: str = Field(description="Shown only this once")


@router.get("")
def list_tokens(backend: CurrentBackend, admin: Admin) -> Page[TokenInfo]:
    with backend.database.connect() as connection:
        stored_tokens = tokens.list_tokens(connection, admin.site)
    return Page(items=[TokenInfo(**token._asdict()) for token in stored_tokens])


@router.post("", status_code=201)
def create_token(backend: CurrentBackend, admin: Admin, body: TokenRequest) -> NewToken:
    if admin.site not in (None, body.site):
        raise HTTPException(403, f"you can make tokens only for the site {admin.site!r}")
    with backend.database.begin() as connection:
        if body.site is not None:
            load_site(connection, body.site)
        token, secret = tokens.create_token(connection, body.name, body.role, body.site)
    return NewToken(**token._asdict(), token=secret)


@router.delete("/{token_id}", status_code=204)
def revoke_token(
    backend: CurrentBackend, admin: Admin, token_id: Annotated[int, Path(ge=0, lt=2**31)]
) -> None:
    with backend.database.begin() as connection:
        tokens.revoke_token(connection, token_id, admin.site)
