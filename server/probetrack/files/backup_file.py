"""The backup file format: a pg_dump archive, JSON metadata and a footer with a checksum.

pg_restore ignores the bytes after the archive.
"""

import hashlib
import json
import os
import struct
from pathlib import Path
from typing import IO, Any, BinaryIO

from probetrack.common.errors import InputError

_MAGIC = b"probetrack backup 1\n"
# Metadata length in bytes, SHA-256 of the archive and the metadata, magic string.
_FOOTER = struct.Struct(f"<Q32s{len(_MAGIC)}s")
_CHUNK_BYTES = 2**20


class BackupWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hasher = hashlib.sha256()

    def copy_archive(self, archive: IO[bytes]) -> None:
        while chunk := archive.read(_CHUNK_BYTES):
            self._hasher.update(chunk)
            self._file.write(chunk)

    def write_footer(self, metadata: dict[str, Any]) -> None:
        """Append `metadata` and the footer, and sync the file to disk."""
        metadata_json = json.dumps(metadata).encode()
        self._hasher.update(metadata_json)
        footer = _FOOTER.pack(len(metadata_json), self._hasher.digest(), _MAGIC)
        self._file.write(metadata_json + footer)
        self._file.flush()
        if self._file.seekable():
            os.fsync(self._file.fileno())


def verify_backup(file: IO[bytes], path: Path) -> dict[str, Any]:
    """Verify the checksum of `file` and return its metadata. `path` is for error messages."""
    content_bytes = file.seek(0, os.SEEK_END) - _FOOTER.size
    file.seek(max(content_bytes, 0))
    footer = file.read()
    if content_bytes < 0 or not footer.endswith(_MAGIC):
        raise InputError(f"{path}: not a probetrack backup, or one that was cut short")
    metadata_bytes, checksum, _ = _FOOTER.unpack(footer)
    hasher = hashlib.sha256()
    for offset in range(file.seek(0), content_bytes, _CHUNK_BYTES):
        hasher.update(file.read(min(_CHUNK_BYTES, content_bytes - offset)))
    if hasher.digest() == checksum and metadata_bytes <= content_bytes:
        file.seek(content_bytes - metadata_bytes)
        try:
            return dict(json.loads(file.read(metadata_bytes)))
        except ValueError, TypeError:
            pass
    raise InputError(f"{path}: the backup is damaged (SHA-256 checksum mismatch)")
