"""Run a delivery worker for each MQTT broker, and for each webhook with pending events."""

from probetrack.connections import Backend
from probetrack.store.destinations import Destination, list_ready_destinations
from probetrack.store.sites import StoredSite
from probetrack.worker.delivery_workers import (
    DeliveryWorker,
    MqttDeliveryWorker,
    WebhookDeliveryWorker,
)
from probetrack.worker.job import Job

# By site key.
_delivery_workers: dict[int, dict[Destination, DeliveryWorker]] = {}


def start_delivery_workers(backend: Backend, site: StoredSite) -> None:
    # Before the query, so that it sees the backoff that each stopped worker has recorded.
    running_workers = {
        destination: worker
        for destination, worker in _delivery_workers.get(site.key, {}).items()
        if worker.is_alive()
    }
    _delivery_workers[site.key] = running_workers
    with backend.database.connect() as connection:
        pending_by_destination = list_ready_destinations(connection, site.key)
    for destination, has_pending_events in pending_by_destination.items():
        is_broker = destination.topic_prefix is not None
        if destination in running_workers:
            running_workers[destination].extend_deadline(
                site, has_pending_events=has_pending_events
            )
        elif is_broker or has_pending_events:
            worker_class = MqttDeliveryWorker if is_broker else WebhookDeliveryWorker
            running_workers[destination] = worker_class(backend, site, destination)
            running_workers[destination].start()


JOB = Job(0.25, start_delivery_workers)
