"""Parsing of the PROBETRACK_* environment variables."""

import os
import traceback

import pytest

from probetrack.common.errors import ProbetrackError
from probetrack.config import Environment, Settings, load_environment

VARIABLE_NAMES = [field.alias for field in Environment.model_fields.values()]


@pytest.fixture(autouse=True)
def empty_variables(monkeypatch):
    for name in VARIABLE_NAMES:
        monkeypatch.setenv(name, "")


def test_empty_variables_count_as_unset():
    assert load_environment().model_dump(exclude_defaults=True) == {}


def test_only_the_exact_variable_name_is_read(monkeypatch):
    for name in "probetrack_token", "token", "TOKEN":
        monkeypatch.setenv(name, "unrelated")

    assert load_environment().token is None


@pytest.mark.parametrize(
    ("field_name", "text", "expected"),
    [
        ("admin_token", " abc\n", "abc"),
        ("token", " ", None),
        ("url", "http://localhost:1/", "http://localhost:1"),
        ("public_url", " https://localhost/ ", "https://localhost"),
        ("sniffer_redis_url", "none", "none"),
        ("no_tls", "1 ", True),
    ],
)
def test_values_are_normalized(monkeypatch, field_name, text, expected):
    monkeypatch.setenv(f"PROBETRACK_{field_name.upper()}", text)

    assert getattr(load_environment(), field_name) == expected


@pytest.mark.parametrize("suffix", ["SECRET_KEY", "PUBLIC_URL", "SNIFFER_REDIS_URL", "NO_TLS"])
def test_an_error_names_the_variable_and_not_its_value(monkeypatch, suffix):
    monkeypatch.setenv(f"PROBETRACK_{suffix}", "redis://:hunter2@localhost:x")

    with pytest.raises(ProbetrackError, match=f"^PROBETRACK_{suffix}") as error:
        load_environment()

    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_an_option_overrides_its_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("PROBETRACK_DATA_DIR", str(tmp_path / "variable"))

    assert Settings.from_environment().data_dir == tmp_path / "variable"
    assert Settings.from_environment(tmp_path / "option").data_dir == tmp_path / "option"


def test_a_child_process_inherits_exactly_the_given_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("PROBETRACK_DATABASE_URL", "postgresql://localhost/production")
    settings = Settings(tmp_path, admin_token="hunter2")

    monkeypatch.setattr(os, "environ", settings.to_environment())

    assert Settings.from_environment() == settings
    assert "hunter2" not in repr(settings) + repr(load_environment())
