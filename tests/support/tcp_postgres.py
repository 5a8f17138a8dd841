"""A Postgres server that acts as an external one: TCP with password authentication."""

import signal
import socket
import subprocess
from contextlib import contextmanager

import sqlalchemy as sa

from probetrack.config import Settings
from probetrack.connections import connect_database
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.processes import (
    get_service_process_options,
    run_supervised,
    wait_for_service,
)
from probetrack.service_directories import make_service_directory, open_descriptor_path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_tcp_postgres(parent_directory, user, password, settings=()):
    """Run a server with the `settings` arguments, and yield the URL of its `postgres` database."""
    service_directory = make_service_directory(parent_directory, "tcp")
    path, descriptor = open_descriptor_path(service_directory)
    port = find_free_port()
    (service_directory / "password").write_text(password)
    initdb_options = ["--auth=scram-sha-256", "--encoding=UTF8", "--no-sync", f"--username={user}"]
    subprocess.run(
        [
            ensure_executable("initdb"),
            "-D",
            f"{path}/data",
            f"--pwfile={path}/password",
            *initdb_options,
        ],
        pass_fds=[descriptor],
        check=True,
        capture_output=True,
        **get_service_process_options(),
    )
    url = sa.URL.create("postgresql", user, password, "127.0.0.1", port, "postgres")
    server_options = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "--fsync=off", *settings]
    with run_supervised(
        [ensure_executable("postgres"), "-D", f"{path}/data", *server_options],
        stop_signal=signal.SIGINT,
        options=get_service_process_options(),
        descriptors=[descriptor],
        log=parent_directory / "tcp.log",
    ):
        client_settings = Settings(parent_directory, url.render_as_string(hide_password=False))
        wait_for_service(lambda: connect_database(client_settings).dispose(), "Postgres")
        yield url
