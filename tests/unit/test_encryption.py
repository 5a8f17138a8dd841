from concurrent.futures import ThreadPoolExecutor

import pytest

from probetrack.common.errors import SecretKeyError
from probetrack.config import Settings
from probetrack.encryption import decrypt_secrets, encrypt_secrets

VALUES = {"secret": "value"}


def test_concurrent_first_uses_generate_one_private_key(tmp_path):
    settings = Settings(tmp_path / "data")
    with ThreadPoolExecutor(8) as pool:
        ciphertexts = list(pool.map(encrypt_secrets, [settings] * 8, [VALUES] * 8))

    assert [decrypt_secrets(settings, text) for text in ciphertexts] == [VALUES] * 8
    assert list(settings.data_dir.iterdir()) == [settings.secret_key_file]
    assert settings.secret_key_file.stat().st_mode & 0o777 == 0o600


def test_the_environment_variable_replaces_the_key_file(tmp_path, monkeypatch):
    first = Settings(tmp_path / "first")
    ciphertext = encrypt_secrets(first, VALUES)
    monkeypatch.setenv("PROBETRACK_SECRET_KEY", first.secret_key_file.read_text())
    second = Settings.from_environment(tmp_path / "second")

    assert decrypt_secrets(second, ciphertext) == VALUES
    assert decrypt_secrets(first, encrypt_secrets(second, VALUES)) == VALUES
    assert not second.secret_key_file.exists()
    monkeypatch.setenv("PROBETRACK_SECRET_KEY", "short")
    with pytest.raises(SecretKeyError, match="PROBETRACK_SECRET_KEY has 5 characters"):
        Settings.from_environment(tmp_path)
