"""Deliver events, with one thread for each destination so that a slow one delays no other."""

import json
import logging
import threading
import time
from contextlib import closing, suppress

import sqlalchemy as sa

from probetrack.common.errors import NotFoundError, SecretKeyError
from probetrack.connections import TRANSIENT_ERRORS, Backend
from probetrack.notify.mqtt_connection import MqttConnection
from probetrack.notify.network import DeliveryError, Endpoint, parse_url
from probetrack.notify.topics import OFFLINE, SiteState, SiteTopics
from probetrack.notify.webhook import post_event
from probetrack.store import destinations, events
from probetrack.store.destinations import Destination
from probetrack.store.sites import StoredSite
from probetrack.worker.live_counts import estimate_live_counts

# If its deadline is not extended for this long, the site has moved to another worker.
DELIVERY_TIMEOUT_S = 15.0
STATE_PUBLISH_INTERVAL_S = 5.0
_MQTT_BATCH_SIZE = 200

log = logging.getLogger(__name__)


class DeliveryWorker(threading.Thread):
    """It stops at the first failure. The delivery job starts a new one after the backoff."""

    def __init__(self, backend: Backend, site: StoredSite, destination: Destination) -> None:
        super().__init__(name=f"destination {destination.id}", daemon=True)
        self._database, self._destination = backend.database, destination
        self._settings = backend.settings
        self.extend_deadline(site, has_pending_events=True)

    def extend_deadline(self, site: StoredSite, *, has_pending_events: bool) -> None:
        self._site, self._has_pending_events, self._deadline = (
            site,
            has_pending_events,
            time.monotonic() + DELIVERY_TIMEOUT_S,
        )

    def run(self) -> None:
        with suppress(*TRANSIENT_ERRORS):
            try:
                ciphertext = self._destination.ciphertext
                url, secret = destinations.decrypt_destination(self._settings, ciphertext)
                self._deliver_events(parse_url(url), secret)
            except (DeliveryError, SecretKeyError) as error:
                self._record_failure(str(error))
            except TRANSIENT_ERRORS:
                raise
            except Exception:
                log.exception("%s failed", self.name)
                self._record_failure("a fault in probetrack; see the worker's log")

    def _deliver_events(self, endpoint: Endpoint, secret: str) -> None:
        raise NotImplementedError

    def _record_failure(self, cause: str) -> None:
        with self._database.begin() as connection:
            destinations.record_failure(connection, self._destination.id, cause)

    def _record_success(self, event_ids: list[int]) -> None:
        with self._database.begin() as connection:
            destinations.record_success(connection, self._destination.id, event_ids)


class WebhookDeliveryWorker(DeliveryWorker):
    def _deliver_events(self, endpoint: Endpoint, secret: str) -> None:
        while time.monotonic() < self._deadline:
            # One at a time, so that an event is not sent after it has been erased.
            with self._database.connect() as connection:
                pending_events = events.load_undelivered_events(
                    connection, self._site, self._destination.id, 1
                )
            if not pending_events:
                return
            post_event(endpoint, secret, pending_events[0])
            self._record_success([pending_events[0]["id"]])


class MqttDeliveryWorker(DeliveryWorker):
    def _deliver_events(self, endpoint: Endpoint, secret: str) -> None:
        destination = self._destination
        topics = SiteTopics(
            self._site.id, str(destination.topic_prefix), destination.discovery_prefix
        )
        # The same for every worker, so that the broker closes the old connection when a new one
        # opens. The old one's last will then cannot follow the new one's "online".
        client_id = f"probetrack{secret}"
        with closing(MqttConnection(endpoint, client_id, (topics.status, OFFLINE))) as broker:
            for topic_filter in topics.owned_topic_filters:
                broker.discover_retained(topic_filter)
            try:
                self._publish_updates(broker, topics)
            except NotFoundError:  # The destination or its site was deleted.
                broker.sync_retained({})
                broker.disconnect()

    def _publish_updates(self, broker: MqttConnection, topics: SiteTopics) -> None:
        destination_id, next_state_time, is_first = self._destination.id, 0.0, True
        while time.monotonic() < self._deadline:
            if not self._has_pending_events and time.monotonic() < next_state_time:
                broker.run_network_loop(0.1)
                continue
            site, next_state_time = self._site, time.monotonic() + STATE_PUBLISH_INTERVAL_S
            with self._database.connect() as connection:
                destinations.load_destination(connection, site.key, destination_id)
                pending_events = events.load_undelivered_events(
                    connection, site, destination_id, _MQTT_BATCH_SIZE
                )
                state = _load_site_state(connection, site)
            broker.sync_retained(topics.build_retained_messages(site.plan, state))
            broker.publish_messages((topics.events, json.dumps(event)) for event in pending_events)
            if pending_events or is_first:
                self._record_success([event["id"] for event in pending_events])
            self._has_pending_events, is_first = len(pending_events) == _MQTT_BATCH_SIZE, False


def _load_site_state(connection: sa.Connection, site: StoredSite) -> SiteState:
    full_zones = set(events.load_capacity_alarms(connection, site.key))
    return SiteState(
        estimate_live_counts(connection, site),
        full_zones,
        events.load_device_zones(connection, site),
    )
