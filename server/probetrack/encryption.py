"""Encryption of stored secrets, with a key that is outside the database and its backups."""

import hashlib
import json
import os
import secrets
import tempfile
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from probetrack.common.errors import SecretKeyError
from probetrack.config import Settings, validate_secret_key


def encrypt_secrets(settings: Settings, values: Mapping[str, str]) -> str:
    """Return a Fernet token. Generates the key file if there is no key yet."""
    if settings.secret_key is None and not settings.secret_key_file.exists():
        _generate_key_file(settings.secret_key_file)
    return _load_cipher(settings).encrypt(json.dumps(values).encode()).decode()


def decrypt_secrets(settings: Settings, ciphertext: str) -> dict[str, str]:
    try:
        return dict(json.loads(_load_cipher(settings).decrypt(ciphertext)))
    except InvalidToken:
        source = "PROBETRACK_SECRET_KEY" if settings.secret_key else settings.secret_key_file
        raise SecretKeyError(f"{source} is not the key that encrypted them") from None


def _load_cipher(settings: Settings) -> Fernet:
    path = settings.secret_key_file
    try:
        key = settings.secret_key or validate_secret_key(path.read_text("latin-1"), str(path))
    except OSError as error:
        raise SecretKeyError(f"cannot read the key file {path}: {error.strerror}") from None
    # The key is random text and not a password, so a slow derivation would add nothing.
    return Fernet(urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))


def _generate_key_file(path: Path) -> None:
    """Create it atomically with mode 0600. If several processes race, the first key is kept."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(file.fileno())
            path.hardlink_to(file.name)
    except OSError as error:
        raise SecretKeyError(
            f"cannot create the key file {path}: {error.strerror}; set PROBETRACK_SECRET_KEY"
        ) from None
