"""The embedded PostgreSQL."""

import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probetrack.common.errors import ServiceError
from probetrack.config import Settings
from probetrack.connections import connect_database
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.processes import (
    get_service_process_options,
    run_supervised,
    wait_for_service,
)
from probetrack.service_directories import (
    DATABASE_USER,
    POSTGRES,
    make_service_directory,
    open_descriptor_path,
)

_SERVER_PARAMETERS = {
    # Every local connection is trusted, so there is no TCP port: only a private Unix socket.
    "listen_addresses": "",
    "shared_buffers": "512MB",
    "max_wal_size": "2GB",
    "work_mem": "32MB",
    "random_page_cost": "1.1",
    "jit": "off",
    # Failed statements would otherwise be logged with their devices.
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
    "log_checkpoints": "off",
}


@contextmanager
def run_embedded_postgres(data_dir: Path) -> Iterator[None]:
    directory = make_service_directory(data_dir, POSTGRES)
    path, descriptor = open_descriptor_path(directory)
    if not (directory / "data").exists():
        _create_cluster(directory)
    parameters = _SERVER_PARAMETERS | {"unix_socket_directories": path}
    log_path = data_dir / "services" / "postgres.log"
    arguments = [f"--{name}={value}" for name, value in parameters.items()]
    with run_supervised(
        [ensure_executable("postgres"), "-D", f"{path}/data", *arguments],
        stop_signal=signal.SIGINT,  # Its fast shutdown, which does not wait for clients.
        options=get_service_process_options(),
        descriptors=[descriptor],
        log=log_path,
    ):
        wait_for_service(
            lambda: connect_database(Settings(data_dir)).dispose(), "Postgres", log_path
        )
        yield


def _create_cluster(directory: Path) -> None:
    """Run initdb in a staging directory, so that an interruption leaves no partial cluster."""
    path, descriptor = open_descriptor_path(directory)
    shutil.rmtree(directory / "new", ignore_errors=True)
    options = ["--auth=trust", "--encoding=UTF8", "--locale=C", f"--username={DATABASE_USER}"]
    result = subprocess.run(
        [ensure_executable("initdb"), "-D", f"{path}/new", *options],
        pass_fds=[descriptor],
        capture_output=True,
        text=True,
        **get_service_process_options(),
    )
    if result.returncode:
        raise ServiceError(f"could not create the database: {' '.join(result.stderr.split())}")
    (directory / "new").rename(directory / "data")
