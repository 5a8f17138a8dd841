"""Read and write site files (TOML)."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import tomli_w

from probetrack.common.errors import InputError
from probetrack.files import toml_parser
from probetrack.files.disk import decode_text, read_prefix, write_atomically
from probetrack.files.value_limit import check_value_count
from probetrack.site.plan import Site, parse_site

MAX_SITE_BYTES = 16 * 2**20
MAX_KEYS = 100_000
_TABLE_HEADER_REGEX = re.compile(r"^[ \t]*+\[[^\n,\]]++\]", re.MULTILINE)


def read_site(path: Path) -> Site:
    return parse_site_toml(read_prefix(path, MAX_SITE_BYTES + 1), str(path))


def parse_site_toml(data: bytes, source: str) -> Site:
    text = decode_text(data, source, MAX_SITE_BYTES)
    check_value_count(data, source)
    key_count_bound = text.count("=") + len(_TABLE_HEADER_REGEX.findall(text))
    if key_count_bound > MAX_KEYS:
        raise InputError(f"{source}: holds more than the limit of {MAX_KEYS:,} keys")
    return parse_site(_parse_toml(text, source), source)


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    """Parse `text` in a subprocess with memory and CPU limits (see `toml_parser`)."""
    command = [sys.executable, "-I", "-S", toml_parser.__file__]
    process = subprocess.run(command, input=text.encode(), capture_output=True)
    if process.returncode:
        raise InputError(
            f"{source}: parsing it exceeds the limit of {toml_parser.MAX_MEMORY_BYTES // 2**20} MiB"
            f" of memory or {toml_parser.MAX_CPU_TIME_S} s"
        )
    result: dict[str, Any] | str = pickle.loads(process.stdout)
    if isinstance(result, str):
        raise InputError(f"{source}: not valid TOML: {result}")
    return result


def format_site_toml(site: Site) -> str:
    return tomli_w.dumps(site.model_dump(mode="json", exclude_defaults=True))


def write_site(path: Path, site: Site) -> None:
    with write_atomically(path) as file:
        file.write(format_site_toml(site).encode())
