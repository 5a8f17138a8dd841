"""Keyed BLAKE2s hashes that replace MAC addresses and frame fingerprints."""

import hashlib
import re

KEY_BYTES = 32

# It has no backreference, so that the server can also match it with polars.
ADDRESS_PATTERN = re.compile(
    "|".join(
        [
            *(rf"[0-9a-f]{{1,2}}(?:[{separator}][0-9a-f]{{1,2}}){{5}}" for separator in ":- ."),
            *(rf"[0-9a-f]{{4}}(?:[{separator}][0-9a-f]{{4}}){{2}}" for separator in ".-"),
            "[0-9a-f]{6}[:-]?[0-9a-f]{6}",
        ]
    )
)


class Pseudonymizer:
    def __init__(self, key: bytes) -> None:
        # Copying a keyed hash is cheaper than keying a new one.
        self._address_hasher = hashlib.blake2s(key=key, digest_size=8, person=b"device")
        self._fingerprint_hasher = hashlib.blake2s(key=key, digest_size=4, person=b"sign")

    def hash_address(self, address: bytes) -> int:
        """Return the signed 64-bit pseudonym of a six-byte address."""
        hasher = self._address_hasher.copy()
        hasher.update(address)
        return int.from_bytes(hasher.digest(), "big", signed=True)

    def hash_fingerprint(self, fingerprint: bytes) -> int:
        """Return an unsigned 32-bit signature, which is 0 only for an empty `fingerprint`."""
        if not fingerprint:
            return 0
        hasher = self._fingerprint_hasher.copy()
        hasher.update(fingerprint)
        return int.from_bytes(hasher.digest(), "big") or 1


def derive_day_key(secret: bytes, day_start: float) -> bytes:
    """Derive one day's key from a long-lived `secret`, so that pseudonyms change daily."""
    return hashlib.blake2s(b"%d" % day_start, key=secret, person=b"day").digest()


def parse_address(text: str) -> bytes | None:
    """Parse a MAC address in any common notation. Return None if `text` is not one."""
    text = text.strip().lower()
    if not ADDRESS_PATTERN.fullmatch(text):
        return None
    return bytes.fromhex("".join(part.zfill(2) for part in re.split(r"[:\- .]", text)))


def is_randomized(address: bytes) -> bool:
    """Return whether the address has the locally administered bit set."""
    return bool(address[0] & 0x02)
