"""Daily pseudonym keys, and their lookup by timestamp."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.pseudonyms import derive_day_key

DAY_S = 86_400


class DayKey(NamedTuple):
    """A pseudonym key, valid for `start <= timestamp < end`."""

    start: float
    end: float
    key: bytes
    enrolled: frozenset[int] = frozenset()  # The enrolled devices' pseudonyms under this key.


KeyLookup = Callable[[float], DayKey | None]


def read_key_file(path: Path) -> bytes:
    with path.open("rb") as file:
        secret = file.read(2**16)
    if not secret.strip():
        raise SnifferError(f"{path} is empty; make a key with: head -c 32 /dev/urandom > {path}")
    return hashlib.sha256(secret).digest()


def make_daily_key_lookup(secret: bytes, reference_day_start: float) -> KeyLookup:
    """Return a lookup that derives each day's key from `secret`.

    Days start at `reference_day_start` plus any multiple of DAY_S.
    """

    def get_key(timestamp: float) -> DayKey:
        start = reference_day_start + math.floor((timestamp - reference_day_start) / DAY_S) * DAY_S
        return DayKey(start, start + DAY_S, derive_day_key(secret, start))

    return get_key
