"""A synchronous MQTT connection. The calling thread runs the client's network loop."""

import socket
import time
from collections.abc import Callable, Iterable, Mapping

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from probetrack.notify import network
from probetrack.notify.network import DeliveryError, Endpoint

KEEPALIVE_S = 30
# Brokers limit their queues, so at most this many messages are unacknowledged at a time.
_MAX_IN_FLIGHT = 20


class _FilteredClient(mqtt.Client):
    """A paho client that connects only to addresses that `network.open_socket` allows."""

    endpoint: Endpoint

    def _create_socket_connection(self) -> socket.socket:
        return network.open_socket(self.endpoint)


class MqttConnection:
    """An MQTT connection that never reconnects. Close it after a DeliveryError."""

    def __init__(
        self, endpoint: Endpoint, client_id: str, will: tuple[str, str] | None = None
    ) -> None:
        """`will` is the MQTT last will: the (topic, payload) retained if the connection drops."""
        # Retained payloads by topic. None marks one from an earlier connection.
        self._retained: dict[str, str | None] = {}
        self._client = client = _FilteredClient(
            CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False
        )
        client.endpoint = endpoint
        if endpoint.uses_tls:
            client.tls_set_context(network.get_tls_context())
        if endpoint.username is not None:
            client.username_pw_set(endpoint.username, endpoint.password)
        if will is not None:
            client.will_set(*will, qos=1, retain=True)
        reason_codes: list[ReasonCode] = []
        client.on_connect = lambda _client, _userdata, _flags, code, _properties: (
            reason_codes.append(code)
        )
        client.on_message = lambda _client, _userdata, message: self._record_retained(message)
        try:
            client.connect(endpoint.host, endpoint.port, KEEPALIVE_S)
            self._wait_until(client.is_connected)
        except (OSError, DeliveryError) as error:
            self.close()
            if reason_codes:
                raise DeliveryError(
                    f"the broker rejected the connection: {str(reason_codes[0]).lower()}"
                ) from None
            reason = network.describe_error(error) if isinstance(error, OSError) else str(error)
            raise DeliveryError(reason) from None

    def discover_retained(self, topic_filter: str) -> None:
        """Subscribe to `topic_filter`, so that `sync_retained` can clear its stale messages."""
        self._client.subscribe(topic_filter)

    def _record_retained(self, message: mqtt.MQTTMessage) -> None:
        if message.retain:
            self._retained.setdefault(message.topic, None)

    def sync_retained(self, payloads: Mapping[str, str]) -> None:
        """Make the retained messages equal `payloads` (by topic), publishing only differences."""
        stale_topics = sorted(self._retained.keys() - payloads.keys())
        changes = dict.fromkeys(stale_topics, "")  # An empty payload deletes a retained message.
        changes |= {
            topic: payload
            for topic, payload in payloads.items()
            if self._retained.get(topic) != payload
        }
        self._retained = dict(payloads)
        self.publish_messages(changes.items(), retain=True)

    def publish_messages(
        self, messages: Iterable[tuple[str, str]], *, retain: bool = False
    ) -> None:
        """Publish (topic, payload) pairs at QoS 1, and wait for every acknowledgement."""
        messages = list(messages)
        for start in range(0, len(messages), _MAX_IN_FLIGHT):
            for topic, payload in messages[start : start + _MAX_IN_FLIGHT]:
                message_info = self._client.publish(topic, payload, qos=1, retain=retain)
                _require_success(message_info.rc)
            self._wait_until(message_info.is_published)

    def run_network_loop(self, timeout_s: float) -> None:
        _require_success(self._client.loop(timeout_s))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + network.TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise DeliveryError(network.describe_error(TimeoutError()))
            self.run_network_loop(0.25)

    def disconnect(self) -> None:
        """Disconnect cleanly, so that the broker discards the last will."""
        self._client.disconnect()

    def close(self) -> None:
        # The callback forms a reference cycle with this object, which would keep sockets open.
        self._client.on_message = None
        if (connection := self._client.socket()) is not None:
            connection.close()


def _require_success(code: MQTTErrorCode) -> None:
    if code != MQTTErrorCode.MQTT_ERR_SUCCESS:
        raise DeliveryError("the broker closed the connection")
