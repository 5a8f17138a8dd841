"""Conversion of device and visit ids: int64 in arrays and tables, text in files and the API."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from probetrack.common.records import Floats, Ints

# Device names that are not pseudonyms, by device id.
Labels = dict[int, str]

MAX_NAME_LENGTH = 128
# A visit id is (start time in ms << VISIT_BITS) | a value that distinguishes simultaneous visits.
VISIT_BITS = 21

_PSEUDONYM_PATTERN = re.compile(r"[0-9a-f]{16}")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_VISIT_ID_PATTERN = re.compile(r"v[0-7][0-9a-f]{15}")


def encode_device_name(name: str, labels: Labels | None = None) -> int:
    """Return the int64 id of a device name.

    A pseudonym (16 hex digits) is decoded. Any other name is hashed, and is added to `labels`
    because the hash cannot be inverted.
    """
    if _PSEUDONYM_PATTERN.fullmatch(name):
        return int.from_bytes(bytes.fromhex(name), signed=True)
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
    device_id = int.from_bytes(digest, signed=True)
    if labels is not None:
        labels[device_id] = name
    return device_id


def has_control_characters(text: str) -> bool:
    """Unlike `isprintable`, this allows the joiners that emoji and Persian need."""
    return _CONTROL_CHARACTER_PATTERN.search(text) is not None


def is_device_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and not has_control_characters(name)


def parse_visit_id(name: str) -> int | None:
    return int(name[1:], 16) if _VISIT_ID_PATTERN.fullmatch(name) else None


def get_visit_start_times(visits: Ints) -> Floats:
    """Return the Unix time at which each visit's first burst closed, rounded down to 1 ms."""
    return (visits >> VISIT_BITS) / 1000


def is_generated_name(name: str) -> bool:
    """Return whether `name` has the format of a pseudonym or a visit id."""
    return bool(_PSEUDONYM_PATTERN.fullmatch(name) or _VISIT_ID_PATTERN.fullmatch(name))


def map_id_indexes(old_ids: Sequence[str], new_ids: Sequence[str]) -> Ints:
    """Return the index in `new_ids` of each of `old_ids`, or -1 where it is absent."""
    index_by_id = {new_id: index for index, new_id in enumerate(new_ids)}
    return np.array([index_by_id.get(old_id, -1) for old_id in old_ids], np.int64)
