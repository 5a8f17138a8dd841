"""The agent's state directory, and the private JSON files in it."""

import json
import os
from pathlib import Path
from typing import Any

SYSTEM_STATE_DIRECTORY = Path("/var/lib/probetrack-sniffer")


def get_default_state_directory() -> Path:
    if configured_path := os.environ.get("PROBETRACK_SNIFFER_DIR"):
        return Path(configured_path)
    if Path("/etc/openwrt_release").exists():  # On OpenWrt, /var is a tmpfs.
        return Path("/etc/probetrack-sniffer")
    return (
        SYSTEM_STATE_DIRECTORY
        if os.geteuid() == 0
        else Path.home() / ".local/state/probetrack-sniffer"
    )


def read_json(path: Path) -> Any:
    """Return None if the file is missing or is invalid JSON, as after a power failure."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Path, document: object) -> None:
    """Replace `path` atomically, with mode 0600."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        with os.fdopen(
            os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"
        ) as file:
            # The service's account must be able to read what `sudo ... join` writes.
            if os.geteuid() == 0:
                directory_status = path.parent.stat()
                os.fchown(file.fileno(), directory_status.st_uid, directory_status.st_gid)
            json.dump(document, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
