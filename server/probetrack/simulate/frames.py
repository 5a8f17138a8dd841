"""Probe requests as a monitor-mode radio delivers them: a radiotap header, then 802.11."""

import struct
from collections.abc import Iterator

from probetrack.common.records import ReadingArray

# Version, padding, length, present (flags, rate, channel, signal), then those fields.
_RADIOTAP = struct.Struct("<BBHIBBHHb")
_PRESENT_FLAGS, _RATE_1_MBIT, _CCK_2_GHZ = 0b101110, 2, 0x00A0
# The frame control field of a probe request, and a duration of zero.
_PROBE_REQUEST_PREFIX = b"\x40\0\0\0"
_BROADCAST = b"\xff" * 6
# A wildcard SSID, and the 802.11b rates.
BASIC_ELEMENTS = b"\x00\x00\x01\x04\x02\x04\x0b\x16"


def build_probe_frame(
    address: bytes,
    rssi: int,
    sequence: int = 0,
    elements: bytes = BASIC_ELEMENTS,
    frequency: int = 2412,
) -> bytes:
    radiotap = _RADIOTAP.pack(
        0, 0, _RADIOTAP.size, _PRESENT_FLAGS, 0, _RATE_1_MBIT, frequency, _CCK_2_GHZ, rssi
    )
    sequence_control = struct.pack("<H", (sequence % 4096) << 4)
    header = _PROBE_REQUEST_PREFIX + _BROADCAST + address + _BROADCAST + sequence_control
    return radiotap + header + elements


def generate_frames(readings: ReadingArray) -> Iterator[tuple[float, int, bytes]]:
    """Yield the time, sniffer index and frame of each simulated reading."""
    columns = ["time", "sniffer", "device", "rssi", "sequence", "signature", "frequency"]
    for time, sniffer, device, rssi, sequence, signature, frequency in readings[columns].tolist():
        elements = _build_elements(signature)
        yield (
            time,
            sniffer,
            build_probe_frame(device.to_bytes(6), int(rssi), sequence, elements, frequency),
        )


def _build_elements(signature: int) -> bytes:
    """Return information elements whose HT capabilities encode `signature`."""
    capabilities = b"\x2d\x40\x1b\xff" + signature.to_bytes(4) + bytes(18)
    return BASIC_ELEMENTS + b"\x2d\x1a" + capabilities
