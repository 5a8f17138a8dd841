"""A site's MQTT topics, and their Home Assistant discovery messages."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from probetrack.site.plan import Site

ONLINE, OFFLINE = "online", "offline"


class SiteState(NamedTuple):
    # Zone id (None for the whole site) to `people`, `low` and `high`, which are None in an outage.
    counts: Mapping[str | None, Mapping[str, float | None]]
    over_capacity: set[str | None]  # zone ids, and None for the whole site
    # Enrolled device name to its zone ids, or None if the device is absent.
    devices: Mapping[str, list[str] | None]


class SiteTopics:
    def __init__(self, site_id: str, prefix: str, discovery_prefix: str | None) -> None:
        self._base_topic = f"{prefix}/{site_id}"
        self._discovery_prefix = discovery_prefix
        self._node_id = f"{_slugify(prefix)}_{_slugify(site_id)}"
        self.events = f"{self._base_topic}/events"
        self.status = f"{self._base_topic}/status"

    @property
    def owned_topic_filters(self) -> list[str]:
        """The topic filters under which only this site publishes retained messages."""
        filters = [f"{self._base_topic}/zones/+", f"{self._base_topic}/devices/+"]
        if self._discovery_prefix is not None:
            filters.append(f"{self._discovery_prefix}/+/{self._node_id}/+/config")
        return filters

    def build_retained_messages(self, plan: Site, state: SiteState) -> dict[str, str]:
        """Return the payload of every retained message, by topic."""
        states: dict[str, Any] = {}
        # Discovery configurations by (Home Assistant component, object id).
        entities: dict[tuple[str, str], dict[str, Any]] = {}
        unknown_counts = dict.fromkeys(["people", "low", "high"])

        topic = f"{self._base_topic}/people"
        states[topic] = {**state.counts.get(None, unknown_counts)}
        entities["sensor", "people"] = self._build_people_sensor("People", topic)
        if plan.capacity is not None:
            is_over_capacity = None in state.over_capacity
            states[topic] |= {"capacity": plan.capacity, "over_capacity": is_over_capacity}
            entities["binary_sensor", "full"] = self._build_capacity_sensor("Over capacity", topic)
        for zone in plan.zones:
            slug, name = _slugify(zone.id), zone.name or zone.id
            topic = f"{self._base_topic}/zones/{slug}"
            states[topic] = {**state.counts.get(zone.id, unknown_counts)}
            entities["sensor", f"zone_{slug}"] = self._build_people_sensor(f"{name} people", topic)
            if zone.capacity is not None:
                is_over_capacity = zone.id in state.over_capacity
                states[topic] |= {"capacity": zone.capacity, "over_capacity": is_over_capacity}
                entities["binary_sensor", f"full_{slug}"] = self._build_capacity_sensor(
                    f"{name} over capacity", topic
                )
        for name, zones in state.devices.items():
            topic = f"{self._base_topic}/devices/{_slugify(name)}"
            states[topic] = {"device": name, "present": zones is not None, "zones": zones or []}
            entities["device_tracker", f"device_{_slugify(name)}"] = {
                "name": name,
                "state_topic": topic,
                "value_template": "{{ 'home' if value_json.present else 'not_home' }}",
                "json_attributes_topic": topic,
                "source_type": "router",
                "availability_topic": self.status,
            }
        messages = self._build_discovery_messages(plan, entities) | states
        return {topic: json.dumps(body) for topic, body in messages.items()} | {self.status: ONLINE}

    def _build_discovery_messages(
        self, plan: Site, entities: Mapping[tuple[str, str], dict[str, Any]]
    ) -> dict[str, Any]:
        if self._discovery_prefix is None:
            return {}
        device = {"identifiers": [self._node_id], "name": plan.name, "manufacturer": "probetrack"}
        return {
            f"{self._discovery_prefix}/{component}/{self._node_id}/{object_id}/config": entity
            | {"unique_id": f"{self._node_id}_{object_id}", "device": device}
            for (component, object_id), entity in entities.items()
        }

    def _build_people_sensor(self, name: str, topic: str) -> dict[str, Any]:
        return self._build_count_entity(name, topic) | {
            "value_template": "{{ value_json.people }}",
            "json_attributes_topic": topic,
            "state_class": "measurement",
            "unit_of_measurement": "people",
            "icon": "mdi:account-group",
        }

    def _build_capacity_sensor(self, name: str, topic: str) -> dict[str, Any]:
        return self._build_count_entity(name, topic) | {
            "value_template": "{{ 'ON' if value_json.over_capacity else 'OFF' }}",
            "device_class": "problem",
        }

    def _build_count_entity(self, name: str, topic: str) -> dict[str, Any]:
        """Return an entity that is unavailable, not zero, while its area's count is unknown."""
        availability_template = "{{ 'offline' if value_json.people is none else 'online' }}"
        return {
            "name": name,
            "state_topic": topic,
            "availability": [
                {"topic": self.status},
                {"topic": topic, "value_template": availability_template},
            ],
            "availability_mode": "all",
        }


def _slugify(name: str) -> str:
    """Return a topic level that Home Assistant accepts. A hash suffix keeps it unique."""
    sanitized = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if sanitized == name:
        return name
    return f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
