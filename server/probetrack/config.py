"""The schema of the PROBETRACK_* environment variables, and the settings derived from it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from probetrack.common.errors import InputError, SecretKeyError

MIN_SECRET_KEY_LENGTH = 32


def _strip_text(value: object) -> object:
    return (value.strip() or None) if isinstance(value, str) else value


StrippedText = Annotated[str | None, BeforeValidator(_strip_text)]
BaseUrl = Annotated[StrippedText, AfterValidator(lambda url: (url or "").rstrip("/") or None)]


def _get_variable_name(field_name: str) -> str:
    return f"PROBETRACK_{field_name.upper()}"


class Environment(BaseSettings):
    """Every variable that the server and the commands read. An empty variable counts as unset."""

    model_config = SettingsConfigDict(
        alias_generator=_get_variable_name, case_sensitive=True, env_ignore_empty=True, frozen=True
    )

    # Storage and services. A URL can contain a password.
    data_dir: Path | None = None
    database_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, repr=False)
    admin_token: StrippedText = Field(None, repr=False)
    secret_key: str | None = Field(None, repr=False)

    # How other machines reach the server.
    public_url: BaseUrl = None
    guessed_url: str | None = None  # internal: `serve` sets it for the API process
    sniffer_redis_url: BaseUrl = Field(None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    no_tls: Annotated[bool, BeforeValidator(lambda text: _strip_text(text) or False)] = False

    # The server that commands connect to.
    url: BaseUrl = None
    token: StrippedText = Field(None, repr=False)
    tls_fingerprint: StrippedText = None

    @field_validator("secret_key")
    @classmethod
    def _validate_secret_key(cls, key: str | None) -> str | None:
        return key and validate_secret_key(key, "PROBETRACK_SECRET_KEY")

    @field_validator("public_url")
    @classmethod
    def _validate_public_url(cls, url: str | None) -> str | None:
        return url and _validate_url(url, "PROBETRACK_PUBLIC_URL", "https", "http")

    @field_validator("sniffer_redis_url")
    @classmethod
    def _validate_sniffer_redis_url(cls, url: str | None) -> str | None:
        if url is None or url == "none":
            return url
        return _validate_url(url, "PROBETRACK_SNIFFER_REDIS_URL", "redis", "rediss")


def load_environment(**overrides: object) -> Environment:
    """Read and validate the variables. `overrides` that are not None replace them, by field."""
    values = {_get_variable_name(k): v for k, v in overrides.items() if v is not None}
    try:
        return Environment(**values)  # type: ignore[arg-type]
    except ValidationError as error:
        # str(error) would quote the value, which can be a secret.
        first_error = error.errors()[0]
        raise InputError(f"{first_error['loc'][0]}: {first_error['msg']}") from None


def validate_secret_key(text: str, source: str) -> str:
    """Return the key without surrounding whitespace. `source` names it in the error."""
    if len(key := text.strip()) < MIN_SECRET_KEY_LENGTH:
        raise SecretKeyError(
            f"{source} has {len(key)} characters, and a key needs at least {MIN_SECRET_KEY_LENGTH};"
            " `openssl rand -hex 32` generates one"
        )
    return key


def _validate_url(url: str, variable_name: str, *schemes: str) -> str:
    try:
        is_valid = urlsplit(url).scheme in schemes and urlsplit(url).port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{variable_name} must look like {schemes[0]}://HOST:PORT")
    return url


@dataclass(frozen=True)
class Settings:
    """The data directory, services and secrets of one server.

    The constructor reads no variable, so the demo and the tests cannot reach a real database.
    """

    data_dir: Path
    database_url: str | None = field(default=None, repr=False)  # None means the embedded service
    redis_url: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)  # None means `secret_key_file`

    @property
    def secret_key_file(self) -> Path:
        return self.data_dir / "secret-key"

    @classmethod
    def from_environment(cls, data_dir: Path | None = None) -> Settings:
        environment = load_environment(data_dir=data_dir)
        data_dir = environment.data_dir or platformdirs.user_data_path("probetrack")
        return cls(
            data_dir.expanduser().absolute(),
            environment.database_url,
            environment.redis_url,
            environment.admin_token,
            environment.secret_key,
        )

    def to_environment(self) -> dict[str, str]:
        """Return an environment in which a child process has exactly these settings."""
        return os.environ | {
            _get_variable_name(name): str(value or "") for name, value in vars(self).items()
        }
