"""How commands find a server that runs on the same machine and account."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import platformdirs


class LocalServer(NamedTuple):
    url: str
    token: str

    @property
    def sign_in_link(self) -> str:
        # In the fragment, which browsers send to no server and no log.
        return f"{self.url}/#token={quote(self.token, safe='')}"


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` with a file that has mode 0600 from its creation."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)


@contextmanager
def register_server(server: LocalServer, data_dir: Path) -> Iterator[None]:
    """Write the server's discovery file, which exists for the duration of the block."""
    discovery_file = _get_discovery_directory() / f"{os.getpid()}.json"
    with suppress(OSError):  # With no writable home, commands need PROBETRACK_URL.
        write_private_file(discovery_file, json.dumps([str(data_dir.resolve()), *server]))
    try:
        yield
    finally:
        with suppress(OSError):
            discovery_file.unlink()


def find_local_servers() -> dict[Path, LocalServer]:
    """Return the running servers by data directory, and delete stale discovery files."""
    servers = {}
    for discovery_file in _get_discovery_directory().glob("*.json"):
        try:
            os.kill(int(discovery_file.stem), 0)
            data_dir, url, token = json.loads(discovery_file.read_text())
        except ProcessLookupError, PermissionError:
            discovery_file.unlink(missing_ok=True)
        except ValueError, FileNotFoundError:
            continue
        else:
            servers[Path(data_dir)] = LocalServer(url, token)
    return servers


def _get_discovery_directory() -> Path:
    return platformdirs.user_state_path("probetrack") / "servers"
