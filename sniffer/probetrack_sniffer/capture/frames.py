"""Parses the fields that tracking needs directly from the bytes of an 802.11 frame."""

import struct
from typing import NamedTuple

from probetrack_sniffer.capture.radio_headers import (
    BAD_CRC,
    HAS_CRC,
    HEADER_PARSERS,
    RADIOTAP,
    MalformedFrameError,
)

_PROBE_REQUEST = 0x40
_TYPE_AND_VERSION_MASK, _DATA_TYPE = 0x0F, 0x08
_DIRECTION_MASK, _TO_ACCESS_POINT = 0x03, 0x01
_ENCRYPTED, _HAS_HT_CONTROL = 0x40, 0x80
_HEADER_BYTES = 24

# The information elements that form the fingerprint. Those that list a model's capabilities (rates,
# HT, extended rates, radio measurement, VHT) are included whole. Those whose contents vary with
# location or time contribute only their id. All others are excluded: above all the network name
# (SSID), and elements that a device sends only sometimes, such as the current channel.
_FULL_ELEMENT_IDS = frozenset({1, 45, 50, 70, 191})
_ID_ONLY_ELEMENT_IDS = frozenset({10, 33, 36, 48, 51, 59, 107, 199})
_VENDOR, _EXTENDED_CAPABILITIES, _EXTENSION = 221, 127, 255
_FULL_EXTENSION_IDS = frozenset({35, 59, 108})  # HE, HE 6 GHz and EHT capabilities
_INTERWORKING_BIT = 0x80


class Probe(NamedTuple):
    address: bytes
    rssi: int | None
    frequency: int | None
    sequence: int
    fingerprint: bytes  # Distinguishes device models. Empty if unknown.
    is_data: bool


def parse_probe(frame: bytes, link_type: int = RADIOTAP, with_data: bool = False) -> Probe | None:
    """Return a frame's probe request, or None for any other kind of frame.

    With `with_data`, a data frame sent to an access point is returned too, with no fingerprint.
    Raises MalformedFrameError for a truncated frame, or one that the driver marked as corrupt.
    """
    try:
        header_start, flags, rssi_dbm, frequency_mhz = HEADER_PARSERS[link_type](frame)
        is_probe = frame[header_start] == _PROBE_REQUEST
        if not is_probe and not (with_data and _is_uplink_data(frame, header_start)):
            return None
        sequence = frame[header_start + 22] >> 4 | frame[header_start + 23] << 4
    except (IndexError, struct.error):
        raise MalformedFrameError from None
    if flags & BAD_CRC:
        raise MalformedFrameError
    control_flags, fingerprint = frame[header_start + 1], b""
    if is_probe and not control_flags & _ENCRYPTED:
        body_start = header_start + _HEADER_BYTES + (4 if control_flags & _HAS_HT_CONTROL else 0)
        body_end = len(frame) - 4 if flags & HAS_CRC else len(frame)
        fingerprint = _extract_fingerprint(frame, body_start, body_end)
    return Probe(
        frame[header_start + 10 : header_start + 16],  # The transmitter address.
        rssi_dbm if -128 < rssi_dbm < -1 else None,
        frequency_mhz if frequency_mhz >= 700 else None,
        sequence,
        fingerprint,
        not is_probe,
    )


def _is_uplink_data(frame: bytes, start: int) -> bool:
    is_data = frame[start] & _TYPE_AND_VERSION_MASK == _DATA_TYPE
    return is_data and frame[start + 1] & _DIRECTION_MASK == _TO_ACCESS_POINT


def _extract_fingerprint(frame: bytes, offset: int, end: int) -> bytes:
    """Concatenate the model-specific parts of the elements in `frame[offset:end]`."""
    fingerprint = b""
    while offset + 2 < end:
        element_id = frame[offset]
        element_end = offset + 2 + frame[offset + 1]
        if element_end > end:  # A truncated element, or a CRC that the driver did not flag.
            break
        if element_id in _FULL_ELEMENT_IDS:
            fingerprint += frame[offset:element_end]
        elif element_id == _VENDOR:
            # Only the OUI and type: the rest can hold a serial number or the device's name.
            if element_end - offset >= 6:
                fingerprint += b"\xdd" + frame[offset + 2 : offset + 6]
        elif element_id == _EXTENSION:
            if frame[offset + 2] in _FULL_EXTENSION_IDS:
                fingerprint += frame[offset:element_end]
        elif element_id == _EXTENDED_CAPABILITIES:
            capabilities = bytearray(frame[offset:element_end])
            if element_end - offset > 5:
                capabilities[5] &= ~_INTERWORKING_BIT  # Phones toggle this bit between scans.
            fingerprint += capabilities
        elif element_id in _ID_ONLY_ELEMENT_IDS:
            fingerprint += frame[offset : offset + 1]
        offset = element_end
    return fingerprint
