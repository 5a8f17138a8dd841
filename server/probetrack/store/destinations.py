"""Webhooks and MQTT brokers, and the queue of undelivered events of each."""

from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from probetrack.common.errors import InputError, NotFoundError, SecretKeyError
from probetrack.config import Settings
from probetrack.encryption import decrypt_secrets
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.sites import lock_site, sites

MAX_DESTINATIONS = 20
MAX_WAITING = 10_000
MAX_DELIVERY_AGE = timedelta(hours=24)
MAX_BACKOFF_S = 300

destinations = sa.Table(
    "destinations",
    metadata,
    sa.Column("id", sa.Integer, sa.Identity(), primary_key=True),
    define_site_column(primary_key=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),  # the URL's scheme, host and port
    # The encrypted DestinationSecrets. They are needed for sending, so they cannot be hashed.
    sa.Column("ciphertext", sa.Text, nullable=False),
    sa.Column("topic_prefix", sa.Text),
    sa.Column("discovery_prefix", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
    sa.Column("delivered", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("dropped", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("last_success", Timestamp),
    sa.Column("retry_at", Timestamp),
    sa.Index(None, "site"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column(
        "destination", sa.ForeignKey("destinations.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("event", sa.ForeignKey("events.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("queued", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Index(None, "event"),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)


class DestinationSecrets(NamedTuple):
    url: str  # Its login, path and query can all hold credentials.
    secret: str  # a webhook's signing key, or the unique part of an MQTT client id


class Destination(NamedTuple):
    id: int
    ciphertext: str
    topic_prefix: str | None  # None for a webhook
    discovery_prefix: str | None


_COLUMNS = [destinations.c[name] for name in Destination._fields]
_IS_OWN_DELIVERY = deliveries.c.destination == destinations.c.id


def decrypt_destination(settings: Settings, ciphertext: str) -> DestinationSecrets:
    try:
        return DestinationSecrets(**decrypt_secrets(settings, ciphertext))
    except SecretKeyError as error:
        raise SecretKeyError(
            f"its secrets cannot be decrypted: {error}. Give the API and every worker the original"
            " key (the secret-key file or PROBETRACK_SECRET_KEY), or add the destination again"
        ) from None


def find_decryption_error(settings: Settings, ciphertext: str) -> str | None:
    try:
        decrypt_destination(settings, ciphertext)
    except SecretKeyError as error:
        return str(error)
    return None


def list_decryption_errors(connection: sa.Connection, settings: Settings) -> list[str]:
    """Return a message for each destination, of any site, that the key cannot decrypt."""
    query = sa.select(destinations.c.name, sites.c.id, destinations.c.ciphertext).join(sites)
    return [
        f"destination {name!r} for site {site_id}: {error}"
        for name, site_id, ciphertext in connection.execute(query.order_by(destinations.c.id))
        if (error := find_decryption_error(settings, ciphertext))
    ]


def add_destination(connection: sa.Connection, site_key: int, **columns: str | None) -> int:
    lock_site(connection, site_key)
    count = sa.select(sa.func.count()).select_from(destinations).filter_by(site=site_key)
    if connection.execute(count).scalar_one() >= MAX_DESTINATIONS:
        raise InputError(f"a site can have {MAX_DESTINATIONS} destinations at most")
    insertion = destinations.insert().values(site=site_key, **columns).returning(destinations.c.id)
    return int(connection.execute(insertion).scalar_one())


def load_destination(connection: sa.Connection, site_key: int, destination_id: int) -> Destination:
    row = connection.execute(
        sa.select(*_COLUMNS).filter_by(site=site_key, id=destination_id)
    ).first()
    if row is None:
        raise NotFoundError(f"there is no destination {destination_id}")
    return Destination(*row)


def delete_destination(connection: sa.Connection, site_key: int, destination_id: int) -> None:
    load_destination(connection, site_key, destination_id)
    connection.execute(destinations.delete().filter_by(id=destination_id))


def list_destinations(connection: sa.Connection, site_key: int) -> list[dict[str, Any]]:
    """Return each destination's columns, and its queue length as `waiting`."""
    waiting = sa.select(sa.func.count()).where(_IS_OWN_DELIVERY).scalar_subquery().label("waiting")
    query = sa.select(destinations, waiting).filter_by(site=site_key).order_by(destinations.c.id)
    return [dict(row) for row in connection.execute(query).mappings()]


def list_ready_destinations(connection: sa.Connection, site_key: int) -> dict[Destination, bool]:
    """Return the destinations that are not in backoff, and whether each has queued events."""
    query = sa.select(*_COLUMNS, sa.exists().where(_IS_OWN_DELIVERY)).filter_by(site=site_key)
    is_ready = sa.func.coalesce(destinations.c.retry_at <= sa.func.now(), True)
    return {Destination(*row[:-1]): row[-1] for row in connection.execute(query.where(is_ready))}


def record_success(connection: sa.Connection, destination_id: int, event_ids: list[int]) -> None:
    connection.execute(
        destinations.update()
        .filter_by(id=destination_id)
        .values(error=None, failures=0, retry_at=None, last_success=sa.func.now())
        .values(delivered=destinations.c.delivered + len(event_ids))
    )
    deletion = deliveries.delete().filter_by(destination=destination_id)
    connection.execute(deletion.where(deliveries.c.event.in_(event_ids)))


def record_failure(connection: sa.Connection, destination_id: int, error: str) -> None:
    """Store `error`, and schedule a retry with exponential backoff: 2 ** failures seconds."""
    failures = destinations.c.failures
    backoff_s = sa.func.least(sa.func.power(2, sa.func.least(failures, 16)), MAX_BACKOFF_S)
    retry_at = sa.func.now() + backoff_s * sa.literal(timedelta(seconds=1))
    update = destinations.update().values(error=error, failures=failures + 1, retry_at=retry_at)
    connection.execute(update.filter_by(id=destination_id))


def trim_backlogs(connection: sa.Connection, site_key: int) -> None:
    """Drop deliveries older than MAX_DELIVERY_AGE, and all but the newest MAX_WAITING."""
    backlogged = (
        sa.select(destinations.c.id)
        .filter_by(site=site_key)
        .where(sa.exists().where(_IS_OWN_DELIVERY))
    )
    # Each is locked before its deliveries, as in `record_success`.
    for destination_id in connection.scalars(backlogged.with_for_update(key_share=True)).all():
        queue = sa.select(deliveries.c.event).filter_by(destination=destination_id)
        overflow = queue.order_by(deliveries.c.event.desc()).offset(MAX_WAITING).correlate(None)
        is_dropped = deliveries.c.event.in_(overflow) | (
            deliveries.c.queued < sa.func.now() - MAX_DELIVERY_AGE
        )
        removal = deliveries.delete().filter_by(destination=destination_id).where(is_dropped)
        if count := connection.execute(removal).rowcount:
            increment = destinations.update().values(dropped=destinations.c.dropped + count)
            connection.execute(increment.filter_by(id=destination_id))
