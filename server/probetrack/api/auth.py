"""Authentication and authorization. Every protected route depends on one of these roles."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, HTTPException
from starlette.requests import HTTPConnection

from probetrack.connections import Backend
from probetrack.store.tokens import Role, Token, find_token, hash_secret

BUILT_IN_ADMIN = Token(0, "admin", "admin", None, None)
_GRANTED_ROLES: dict[Role, set[Role]] = {
    "sniffer": {"sniffer"},
    "viewer": {"viewer"},
    "operator": {"viewer", "operator"},
    "admin": {"viewer", "operator", "admin"},
}


def get_cookie_name(request: HTTPConnection) -> str:
    # Browsers share cookies between ports, and a demo may run beside a real server.
    return f"probetrack_{request.url.port or 0}"


def resolve_token(backend: Backend, secret: str) -> Token:
    admin_secret = backend.settings.admin_token
    if admin_secret and secrets.compare_digest(hash_secret(secret), hash_secret(admin_secret)):
        return BUILT_IN_ADMIN
    with backend.database.connect() as connection:
        token = find_token(connection, secret)
    if token is None:
        raise HTTPException(401, "the token is not valid", {"WWW-Authenticate": "Bearer"})
    return token


def require_same_origin(request: HTTPConnection) -> None:
    """Reject cross-origin requests: SameSite does not distinguish ports or subdomains."""
    origin = request.headers.get("origin")
    if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin") or (
        origin is not None and origin.partition("://")[2] != request.headers.get("host")
    ):
        raise HTTPException(403, "the sign-in cookie cannot be used from another origin")


def authenticate_request(request: HTTPConnection) -> Token:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        secret = unquote(request.cookies.get(get_cookie_name(request), ""))
        if not secret:
            raise HTTPException(401, "a token is needed", {"WWW-Authenticate": "Bearer"})
        require_same_origin(request)
    return resolve_token(request.app.state.backend, secret.strip())


def has_role(token: Token, role: Role) -> bool:
    return role in _GRANTED_ROLES[token.role]


def require_role(role: Role) -> Callable[[HTTPConnection], Token]:
    """Return a dependency that requires `role`, for the site in the path if there is one."""

    def authorize_request(request: HTTPConnection) -> Token:
        token = authenticate_request(request)
        if not has_role(token, role):
            raise HTTPException(403, f"this needs the {role} role")
        if token.site is not None and request.path_params.get("site", token.site) != token.site:
            raise HTTPException(403, "the token is for another site")
        return token

    return authorize_request


# For a route's or a router's `dependencies`, which run before its parameters are validated.
VIEWER: Any = Depends(require_role("viewer"))
OPERATOR: Any = Depends(require_role("operator"))
ADMIN: Any = Depends(require_role("admin"))
SNIFFER: Any = Depends(require_role("sniffer"))

Viewer = Annotated[Token, VIEWER]
Operator = Annotated[Token, OPERATOR]
Admin = Annotated[Token, ADMIN]
Sniffer = Annotated[Token, SNIFFER]
