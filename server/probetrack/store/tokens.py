"""Access tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import datetime
from typing import Literal, NamedTuple

import sqlalchemy as sa

from probetrack.common.errors import NotFoundError
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, metadata

Role = Literal["sniffer", "viewer", "operator", "admin"]

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", sa.Integer, sa.Identity(), primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("site", sa.Text, sa.ForeignKey("sites.id", ondelete="CASCADE")),
    sa.Column("created", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class Token(NamedTuple):
    id: int
    name: str  # a sniffer's token is named after the sniffer
    role: Role
    site: str | None  # None means every site
    created: datetime | None


_COLUMNS = [tokens.c[name] for name in Token._fields]


def generate_secret() -> str:
    return f"pt_{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> bytes:
    # Secrets are 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create_token(
    connection: sa.Connection, name: str, role: Role, site: str | None
) -> tuple[Token, str]:
    """Return the token and its secret, which cannot be read again."""
    secret = generate_secret()
    insertion = tokens.insert().values(name=name, role=role, site=site, hash=hash_secret(secret))
    return Token(*connection.execute(insertion.returning(*_COLUMNS)).one()), secret


def find_token(connection: sa.Connection, secret: str) -> Token | None:
    row = connection.execute(sa.select(*_COLUMNS).filter_by(hash=hash_secret(secret))).first()
    return None if row is None else Token(*row)


def list_tokens(connection: sa.Connection, site: str | None) -> list[Token]:
    """List one site's tokens, or with None every token."""
    query = sa.select(*_COLUMNS).where(_match_site(site)).order_by(tokens.c.id)
    return [Token(*row) for row in connection.execute(query)]


def revoke_token(connection: sa.Connection, token_id: int, site: str | None) -> None:
    if not connection.execute(
        tokens.delete().where(tokens.c.id == token_id, _match_site(site))
    ).rowcount:
        raise NotFoundError(f"there is no token {token_id}")


def _match_site(site: str | None) -> sa.ColumnElement[bool]:
    return sa.true() if site is None else tokens.c.site == site
