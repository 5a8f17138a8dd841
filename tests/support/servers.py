"""Real servers and commands, for tests and benchmarks."""

import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
from websockets.sync.client import connect as connect_websocket

from probetrack.config import Settings
from probetrack.connections import Backend, connect_backend
from probetrack.runtime.server import run_server

# Covers the first compilation of the kernels on a loaded machine. It is not a performance bound.
WAIT_TIMEOUT_S = 200


def build_environment(**overrides):
    """Return the environment without its PROBETRACK_ variables, and with `overrides`."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("PROBETRACK_")
    }
    return inherited | overrides


def run_probetrack(*arguments, check=True, **environment):
    """Run the CLI in a subprocess. Assert no traceback and, if `check`, exit status 0."""
    result = subprocess.run(
        [sys.executable, "-m", "probetrack", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=build_environment(**environment),
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout_s=WAIT_TIMEOUT_S):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} was not true within {timeout_s} s"
        time.sleep(0.05)
    return result


@dataclass
class Server:
    """A client of a running server, authenticated as its admin."""

    url: str
    token: str
    backend: Backend

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        self.api = httpx.Client(
            base_url=f"{self.url}/api/v1", headers=headers, timeout=WAIT_TIMEOUT_S
        )

    def close(self):
        self.api.close()
        self.backend.close()

    def run_command(self, *arguments, check=True):
        return run_probetrack(
            *arguments, check=check, PROBETRACK_URL=self.url, PROBETRACK_TOKEN=self.token
        )

    def add_site(self, site_id, site, model=None):
        request_body = {
            "plan": site.model_dump(mode="json"),
            "model": model and model.model_dump(mode="json"),
        }
        response = self.api.put(f"/sites/{site_id}", json=request_body)
        assert response.status_code == 200, response.text

    def create_token(self, role, site=None):
        response = self.api.post("/tokens", json={"name": role, "role": role, "site": site})
        return response.json()["token"]

    def list_items(self, path, **parameters):
        return self.api.get(path, params=parameters).raise_for_status().json()["items"]

    def open_websocket(self, site_id, token=None, query=""):
        return connect_websocket(
            f"{self.url.replace('http', 'ws', 1)}/api/v1/sites/{site_id}/live{query}",
            additional_headers={"Authorization": f"Bearer {token or self.token}"},
            max_size=None,
            max_queue=None,
        )


@contextmanager
def start_server(data_dir, port=0, **options):
    settings = Settings(data_dir)
    with (
        run_server(settings, "127.0.0.1", port, discoverable=False, **options) as local_server,
        closing(Server(local_server.url, local_server.token, connect_backend(settings))) as server,
    ):
        yield server
