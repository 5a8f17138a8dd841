import socket
import ssl
import threading
import time
from contextlib import closing, suppress
from ipaddress import ip_network

import pytest

from probetrack.notify import network
from probetrack.notify.mqtt_connection import MqttConnection
from probetrack.notify.network import DeliveryError, parse_url
from probetrack.notify.webhook import generate_signing_secret, post_event
from tests.support.servers import wait_until

EVENT = {"id": 1, "time": 5.25, "event": "enter"}


def post_test_event(url):
    post_event(parse_url(url), generate_signing_secret(), EVENT)


def connect_broker(mosquitto, url=None, password=None, will=None):
    credentials = {"username": mosquitto.username, "password": password or mosquitto.password}
    return closing(
        MqttConnection(parse_url(url or mosquitto.url)._replace(**credentials), "probetrack", will)
    )


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "2130706433"])
def test_a_blocked_address_is_never_connected_to(host, monkeypatch):
    """Loopback replaces the blocked networks, so no other host is contacted."""
    monkeypatch.setattr(network, "BLOCKED_NETWORKS", [ip_network("127.0.0.0/8")])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host_and_port = f"{host}:{listener.getsockname()[1]}"
        with pytest.raises(DeliveryError, match="link-local"):
            post_test_event(f"http://{host_and_port}")
        with pytest.raises(DeliveryError, match="link-local"):
            MqttConnection(parse_url(f"mqtt://{host_and_port}"), "probetrack")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_redirect_is_a_failure_and_is_not_followed(receiver):
    receiver.statuses = [307]
    with pytest.raises(DeliveryError, match="307, and redirects are not followed"):
        post_test_event(f"{receiver.url}/café?key=1")
    assert [path for path, *_ in receiver.requests] == ["/caf%C3%A9?key=1"]


def test_slow_response_exceeds_the_total_timeout(monkeypatch):
    monkeypatch.setattr(network, "TIMEOUT_S", 0.3)

    def send_slow_response(listener):
        with suppress(OSError), listener.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 200 OK\r\nSlow: ")
            while peer.send(b"."):
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_slow_response, args=[listener], daemon=True).start()
        with pytest.raises(DeliveryError, match="no response within"):
            post_test_event(f"http://127.0.0.1:{listener.getsockname()[1]}")


def test_tls_checks_the_certificate_and_the_host_name(
    receiver, mosquitto, certificate, monkeypatch
):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificate)
    receiver.socket = server_context.wrap_socket(receiver.socket, server_side=True)

    def publish_message(host):
        with connect_broker(mosquitto, f"mqtts://{host}:{mosquitto.tls_port}") as broker:
            broker.publish_messages([("t", "hello")])

    messages, client_context = (
        mosquitto.record_messages(),
        ssl.create_default_context(cafile=certificate),
    )
    for send_message in (
        publish_message,
        lambda host: post_test_event(f"https://{host}:{receiver.server_port}"),
    ):
        with pytest.raises(DeliveryError, match="certificate verification failed"):
            send_message("localhost")
        with monkeypatch.context() as patch:
            patch.setattr(network, "get_tls_context", lambda: client_context)
            with pytest.raises(DeliveryError, match="mismatch"):
                send_message("127.0.0.1")
            send_message("localhost")
    assert receiver.list_accepted_events() == [EVENT]
    assert wait_until(lambda: messages) == [("t", "hello")]


def test_broker_connection_errors_give_the_reason(mosquitto, silent_port, monkeypatch):
    with pytest.raises(DeliveryError, match="rejected the connection: not authorized"):
        connect_broker(mosquitto, password="wrong")
    mosquitto.stop()
    with pytest.raises(DeliveryError, match="connection refused"):
        connect_broker(mosquitto)
    monkeypatch.setattr(network, "TIMEOUT_S", 0.3)
    with pytest.raises(DeliveryError, match="no response"):
        connect_broker(mosquitto, f"mqtt://127.0.0.1:{silent_port}")


def test_stale_retained_messages_are_cleared_and_a_dropped_connection_publishes_its_will(mosquitto):
    messages = mosquitto.record_messages()
    with connect_broker(mosquitto, will=("status", "offline")) as broker:
        broker.sync_retained(
            {"status": "online", "theirs": "1"} | {f"ours/{i}": "1" for i in range(90)}
        )
    wait_until(lambda: dict(messages).get("status") == "offline")

    with connect_broker(mosquitto) as broker:
        broker.discover_retained("ours/+")
        for _ in range(2):
            broker.sync_retained({"ours/3": "2"})

    assert dict(mosquitto.record_messages()) == {"status": "offline", "theirs": "1", "ours/3": "2"}
