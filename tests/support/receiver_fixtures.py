"""Receivers on loopback: a web server, and a real Mosquitto."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.support.servers import wait_until
from tests.support.tcp_postgres import find_free_port


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.statuses.pop(0) if self.server.statuses else 204
        self.server.requests.append((self.path, self.headers, body, status))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class WebhookReceiver(ThreadingHTTPServer):
    """A webhook receiver that responds with each of `statuses` in order, and then with 204."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.requests, self.statuses = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def list_accepted_events(self):
        return [json.loads(body) for *_, body, status in self.requests if status == 204]


@pytest.fixture
def receiver():
    with WebhookReceiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def silent_port():
    """A port that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A key and a certificate for `localhost`, in one file."""
    file = tmp_path_factory.mktemp("tls") / "localhost.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    output_options = ["-addext", "subjectAltName=DNS:localhost", "-keyout", "-", "-out", "-"]
    result = subprocess.run(
        ["openssl", *request.split(), *output_options], check=True, capture_output=True
    )
    file.write_bytes(result.stdout)
    return file


class Mosquitto:
    username, password = "house", "p@ss/w:rd"

    def __init__(self, program, directory, certificate):
        self.port, self.tls_port = find_free_port(), find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._command, self._stack = [program, "-c", directory / "conf"], ExitStack()
        password_arguments = [directory / "users", self.username, self.password]
        subprocess.run(["mosquitto_passwd", "-b", "-c", *password_arguments], check=True)
        (directory / "conf").write_text(
            f"user root\npassword_file {directory}/users\nlistener {self.port} 127.0.0.1\n"
            f"listener {self.tls_port} 127.0.0.1\ncertfile {certificate}\nkeyfile {certificate}\n"
        )

    def start(self):
        process = self._stack.enter_context(
            subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        )
        self._stack.callback(process.kill)
        wait_until(self._is_listening, 20)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.tls_port)):
            return True

    def stop(self):
        self._stack.close()

    def record_messages(self):
        """Return a list to which each (topic, payload) is appended, retained messages first."""
        client, messages, ready = Client(CallbackAPIVersion.VERSION2), [], threading.Event()
        client.username_pw_set(self.username, self.password)

        def record_message(_client, _data, message):
            if message.topic == f"ready/{id(ready)}":
                ready.set()
            elif not message.topic.startswith("ready/"):
                messages.append((message.topic, message.payload.decode()))

        client.on_message = record_message
        client.connect("127.0.0.1", self.port)
        client.subscribe("#")
        client.publish(f"ready/{id(ready)}")  # It is delivered after the retained messages.
        client.loop_start()
        self._stack.callback(client.loop_stop)
        self._stack.callback(client.disconnect)
        assert ready.wait(20)
        return messages


@pytest.fixture
def mosquitto(tmp_path, certificate):
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs Mosquitto")
    broker = Mosquitto(program, tmp_path, certificate)
    broker.start()
    yield broker
    broker.stop()
