"""The embedded Valkey."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from probetrack.config import Settings
from probetrack.connections import connect_redis
from probetrack.network import TlsFiles
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.processes import (
    get_service_process_options,
    run_supervised,
    wait_for_service,
)
from probetrack.runtime.server_discovery import write_private_file
from probetrack.service_directories import (
    VALKEY,
    VALKEY_SOCKET,
    get_service_account,
    get_valkey_password_path,
    make_service_directory,
    open_descriptor_path,
)

_SERVER_PARAMETERS = {
    "port": "0",
    "save": "",
    "appendonly": "yes",
    "maxmemory": "1gb",
    # At maxmemory it must reject writes, which sniffers then spool, and never evict a stream.
    "maxmemory-policy": "noeviction",
}


class ValkeyEndpoint(NamedTuple):
    """The TCP endpoint for sniffers. The server's own processes use a Unix socket."""

    host: str
    port: int
    tls: TlsFiles | None


@contextmanager
def run_embedded_valkey(data_dir: Path, port: ValkeyEndpoint | None = None) -> Iterator[None]:
    directory = make_service_directory(data_dir, VALKEY)
    path, descriptor = open_descriptor_path(directory)
    parameters = _SERVER_PARAMETERS | {"dir": path, "unixsocket": f"{path}/{VALKEY_SOCKET}"}
    (directory / "tls.pem").unlink(missing_ok=True)
    if port is not None:
        parameters |= {"bind": port.host, "tls-port" if port.tls else "port": str(port.port)}
    if port is not None and port.tls is not None:
        _copy_tls_files(port.tls, directory / "tls.pem")
        parameters |= dict.fromkeys(("tls-cert-file", "tls-key-file"), f"{path}/tls.pem")
        parameters["tls-auth-clients"] = "no"
    # Anyone can read a command line, so it has only the password's hash.
    password_hash = _ensure_password_hash(data_dir)
    acl_arguments = ["--user", "default", "on", f"#{password_hash}", "~*", "&*", "+@all"]
    options = [argument for name, value in parameters.items() for argument in (f"--{name}", value)]
    log_path = data_dir / "services" / "valkey.log"
    with run_supervised(
        [ensure_executable("valkey-server"), *options, *acl_arguments],
        options=get_service_process_options(),
        descriptors=[descriptor],
        log=log_path,
    ):
        wait_for_service(lambda: connect_redis(Settings(data_dir)).ping(), "Valkey", log_path)
        yield


def _ensure_password_hash(data_dir: Path) -> str:
    """Return the SHA-256 digest of the password, generating the password if there is none."""
    password_file = get_valkey_password_path(data_dir)
    if not (password_file.exists() and password_file.read_text().isalnum()):
        write_private_file(password_file, secrets.token_hex(32))
    return hashlib.sha256(password_file.read_bytes()).hexdigest()


def _copy_tls_files(tls: TlsFiles, destination: Path) -> None:
    """Valkey may run as an account that cannot read the originals."""
    write_private_file(destination, "\n".join(path.read_text() for path in dict.fromkeys(tls)))
    if account := get_service_account():
        os.chown(destination, account.pw_uid, account.pw_gid)
