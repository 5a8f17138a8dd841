"""The private directories of the embedded services, and the URLs of their Unix sockets."""

import os
import pwd
from functools import cache
from pathlib import Path
from urllib.parse import quote

from probetrack.common.errors import ServiceError

POSTGRES, VALKEY = "postgres", "valkey"
DATABASE_USER = "probetrack"
VALKEY_SOCKET = "valkey.sock"


def get_service_account() -> pwd.struct_passwd | None:
    """Return the services' account, or None for the current one. Postgres rejects root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def make_service_directory(data_dir: Path, service: str) -> Path:
    # The parent's mode 0700 denies access to other processes of the service account.
    (data_dir / "services").mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = data_dir / "services" / service
    directory.mkdir(mode=0o700, exist_ok=True)
    if account := get_service_account():
        os.chown(directory, account.pw_uid, account.pw_gid)
    return directory


def open_descriptor_path(directory: Path) -> tuple[str, int]:
    """Return a path to `directory` through a descriptor, which a child must inherit to use it.

    The path bypasses inaccessible parents, and is within the 100-byte limit on socket paths.
    """
    descriptor = _open_directory(directory, directory.stat().st_ino)
    proc_path = f"/proc/self/fd/{descriptor}"
    return proc_path if Path(proc_path).exists() else str(directory), descriptor


@cache
def _open_directory(directory: Path, inode: int) -> int:
    """`inode` is part of the cache key, so that a recreated directory is opened again."""
    return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)


def get_embedded_database_url(data_dir: Path) -> str:
    socket_directory = _get_socket_directory(data_dir, POSTGRES)
    return f"postgresql://{DATABASE_USER}@/postgres?host={socket_directory}"


def get_embedded_redis_url(data_dir: Path) -> str:
    directory = _get_socket_directory(data_dir, VALKEY)
    password_file = get_valkey_password_path(data_dir)
    password = password_file.read_text() if password_file.exists() else ""
    return f"unix://:{password}@{directory}/{VALKEY_SOCKET}"


def get_valkey_password_path(data_dir: Path) -> Path:
    return data_dir / "services" / "valkey-password"


def _get_socket_directory(data_dir: Path, service: str) -> str:
    directory = data_dir / "services" / service
    if not directory.is_dir():
        raise ServiceError(
            f"no server has run in {data_dir}; start `probetrack serve`, or set"
            " PROBETRACK_DATABASE_URL and PROBETRACK_REDIS_URL"
        )
    return quote(open_descriptor_path(directory)[0])
