"""Register and test the webhooks and MQTT brokers that receive a site's events."""

import json
import secrets
import time
from contextlib import closing

from probetrack.common.errors import InputError
from probetrack.connections import Backend
from probetrack.encryption import encrypt_secrets
from probetrack.notify.mqtt_connection import MqttConnection
from probetrack.notify.network import DeliveryError, Endpoint, parse_url, resolve_host
from probetrack.notify.topics import SiteTopics
from probetrack.notify.webhook import generate_signing_secret, post_event
from probetrack.store import audit, destinations
from probetrack.store.destinations import DestinationSecrets
from probetrack.store.sites import StoredSite
from probetrack.store.tokens import Token


def validate_endpoint(url: str, username: str | None, password: str | None) -> Endpoint:
    """Parse and resolve `url`. `username` and `password` override those in the URL."""
    endpoint = parse_url(url.strip())
    endpoint = endpoint._replace(
        username=username or endpoint.username, password=password or endpoint.password
    )
    if endpoint.password is not None and endpoint.username is None:
        raise InputError("password: it needs a username")
    try:
        resolve_host(endpoint)
    except DeliveryError as error:
        raise InputError(f"url: {error}") from None
    return endpoint


def register_destination(
    backend: Backend,
    site: StoredSite,
    admin: Token,
    endpoint: Endpoint,
    *,
    name: str,
    topic_prefix: str,
    discovery_prefix: str | None,
) -> tuple[int, str | None]:
    """Store a destination. Return its id, and its signing key if it is a webhook."""
    columns: dict[str, str | None] = {"name": name, "origin": endpoint.origin}
    if endpoint.is_broker:
        columns |= {"topic_prefix": topic_prefix, "discovery_prefix": discovery_prefix}
    secret = secrets.token_hex(6) if endpoint.is_broker else generate_signing_secret()
    plaintext = DestinationSecrets(endpoint.url, secret)._asdict()
    columns["ciphertext"] = encrypt_secrets(backend.settings, plaintext)
    with backend.database.begin() as connection:
        destination_id = destinations.add_destination(connection, site.key, **columns)
        audit.record_action(connection, site.key, admin, "add destination", endpoint.origin)
    return destination_id, None if endpoint.is_broker else secret


def deliver_test_event(backend: Backend, site: StoredSite, destination_id: int) -> None:
    """Send a `test` event and reset the retry backoff. Raise DeliveryError or SecretKeyError."""
    with backend.database.connect() as connection:
        destination = destinations.load_destination(connection, site.key, destination_id)
    url, secret = destinations.decrypt_destination(backend.settings, destination.ciphertext)
    endpoint = parse_url(url)
    event = {"id": 0, "time": round(time.time(), 3), "event": "test", "site": site.id}
    if destination.topic_prefix is None:
        post_event(endpoint, secret, event)
    else:
        topic = SiteTopics(site.id, destination.topic_prefix, None).events
        with closing(MqttConnection(endpoint, f"probetrack{secrets.token_hex(6)}")) as broker:
            broker.publish_messages([(topic, json.dumps(event))])
            broker.disconnect()
    with backend.database.begin() as connection:
        destinations.record_success(connection, destination_id, [])
