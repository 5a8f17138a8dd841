"""A whole server: embedded services where no URL is set, the API and a worker."""

import fcntl
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from probetrack.common.errors import InputError, ServiceError
from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.network import NetworkSettings, TlsFiles, get_local_url, is_loopback, open_listener
from probetrack.runtime.postgres import run_embedded_postgres
from probetrack.runtime.processes import run_supervised, wait_for_service
from probetrack.runtime.server_discovery import LocalServer, register_server, write_private_file
from probetrack.runtime.valkey import ValkeyEndpoint, run_embedded_valkey
from probetrack.store.migrate import migrate_database

DEFAULT_REDIS_PORT = 6380


@contextmanager
def run_embedded_services(
    settings: Settings, valkey_port: ValkeyEndpoint | None = None
) -> Iterator[None]:
    """Lock the data directory, and run whichever of Postgres and Valkey has no URL."""
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        if settings.database_url is None or settings.redis_url is None:
            lock_file = stack.enter_context((settings.data_dir / "lock").open("w"))
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ServiceError(f"a server is already running in {settings.data_dir}") from None
        if settings.redis_url is None:
            stack.enter_context(run_embedded_valkey(settings.data_dir, valkey_port))
        if settings.database_url is None:
            stack.enter_context(run_embedded_postgres(settings.data_dir))
        yield


@contextmanager
def run_server(
    settings: Settings,
    host: str,
    port: int,
    *,
    with_worker: bool = True,
    discoverable: bool = True,
    tls: TlsFiles | None = None,
    redis_port: int | None = None,
    on_listening: Callable[[str], object] = lambda _: None,
) -> Iterator[LocalServer]:
    """Run a server for the duration of the block. `port` 0 selects a free port.

    Local commands discover it if `discoverable`. `on_listening` receives the URL for browsers,
    which with TLS differs from the yielded URL for local commands.
    """
    with ExitStack() as stack:
        # Bound here, so that a port in use fails immediately and a restarted API keeps its port.
        listeners = [stack.enter_context(open_listener(host, port))]
        if tls is not None:
            tls.validate_files()
            # Commands on this machine could not verify a certificate issued for another host name.
            listeners.append(stack.enter_context(open_listener("127.0.0.1", 0)))
        network_settings = NetworkSettings.from_environment().apply_listener(listeners[0], tls)
        on_listening((tls and network_settings.public_url) or get_local_url(listeners[0], tls))
        valkey_port = (
            None if settings.redis_url else _select_valkey_endpoint(listeners[0], redis_port, tls)
        )
        stack.enter_context(run_embedded_services(settings, valkey_port))
        with closing(connect_backend(settings)) as backend:
            migrate_database(backend.database, settings)
        token = settings.admin_token or _ensure_admin_token(get_admin_token_path(settings))
        environment = replace(settings, admin_token=token).to_environment()
        environment |= network_settings.to_environment()
        server = LocalServer(get_local_url(listeners[-1], None), token)
        if discoverable:
            stack.enter_context(register_server(server, settings.data_dir))
        python_command = [sys.executable, "-P", "-m"]
        descriptors = [listener.fileno() for listener in listeners]
        api_command = [*python_command, "probetrack.api", *map(str, descriptors)]
        stack.enter_context(
            run_supervised(api_command, descriptors=descriptors, environment=environment)
        )
        if with_worker:
            worker_command = [*python_command, "probetrack", "worker"]
            stack.enter_context(run_supervised(worker_command, environment=environment))
        wait_for_service(lambda: _require_healthy(server.url), "the API")
        yield server


def _select_valkey_endpoint(
    api_listener: socket.socket, requested_port: int | None, tls: TlsFiles | None
) -> ValkeyEndpoint | None:
    """Return Valkey's TCP endpoint on the API's host. By default a loopback host gets none."""
    host = api_listener.getsockname()[0]
    if requested_port == 0 or (requested_port is None and is_loopback(host)):
        return None
    try:
        test_socket = open_listener(host, requested_port or DEFAULT_REDIS_PORT)
    except ServiceError:
        if requested_port:
            raise
        test_socket = open_listener(
            host, 0
        )  # Sniffers ask the API for the port, so any free port works.
    with test_socket:
        return ValkeyEndpoint(host, test_socket.getsockname()[1], tls)


def get_admin_token_path(settings: Settings) -> Path:
    return settings.data_dir / "admin-token"


def _ensure_admin_token(path: Path) -> str:
    if not path.exists():
        write_private_file(path, secrets.token_urlsafe(32))
    if not (token := path.read_text().strip()):
        raise InputError(f"{path} is empty; delete it to generate a new token")
    return token


def _require_healthy(url: str) -> None:
    try:
        httpx.get(f"{url}/healthz", timeout=30, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise ServiceError(str(error).splitlines()[0]) from None
