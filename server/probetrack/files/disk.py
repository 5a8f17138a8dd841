"""File I/O: size-limited reads, reads with progress reporting, and atomic writes."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from probetrack.common.errors import InputError

# Called with the byte count of each read, to advance a progress bar.
type ProgressCallback = Callable[[int], None] | None


class _ProgressFile(io.FileIO):
    on_read: ProgressCallback = None

    def readinto(self, buffer: Any, /) -> int:
        byte_count = super().readinto(buffer) or 0
        if self.on_read:
            self.on_read(byte_count)
        return byte_count


def open_with_progress(path: Path, on_read: ProgressCallback) -> io.BufferedReader:
    file = _ProgressFile(str(path))
    file.on_read = on_read
    return io.BufferedReader(file, 2**16)


def read_prefix(path: Path, max_bytes: int) -> bytes:
    """Return at most the first `max_bytes` bytes of the file."""
    with path.open("rb") as file:
        return file.read(max_bytes)


def decode_text(data: bytes, source: str, max_bytes: int) -> str:
    """Decode UTF-8, dropping a byte-order mark. `source` names the data in error messages."""
    if len(data) > max_bytes:
        raise InputError(f"{source}: larger than the limit of {max_bytes // 2**20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{source}: not UTF-8 text; save it as UTF-8") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the `with` block succeeds."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        with path.open("wb") as file:
            yield file
        return
    if not path.parent.is_dir():
        raise InputError(f"{path}: the directory {path.parent} does not exist")
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{target_path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
