"""Parsers of the header before an 802.11 frame: radiotap, Prism, AVS, PPI, TZSP, or none.

A parser raises IndexError or struct.error on a truncated header.
"""

import struct
from collections import defaultdict
from collections.abc import Callable

from probetrack_sniffer.capture.channels import get_frequency_mhz

# pcap link types.
BARE, LINUX_COOKED, PRISM, RADIOTAP, AVS, PPI, LINUX_COOKED_2 = 105, 113, 119, 127, 163, 192, 276
TZSP = 2**16  # A private value: pcap defines no link type for TZSP.
# The link type of each kind of Linux monitor interface (ARPHRD_IEEE80211 and its variants).
LINK_TYPE_BY_HARDWARE_TYPE = {801: BARE, 802: PRISM, 803: RADIOTAP}

# Radiotap's flags; the other headers' are translated to these.
HAS_CRC, BAD_CRC = 0x10, 0x40

# Offset of the 802.11 frame, flags, RSSI in dBm, frequency in MHz. 0 means unknown. A plain tuple,
# because one is built per frame.
RadioHeader = tuple[int, int, int, int]


class MalformedFrameError(ValueError):
    """The frame is truncated, has an invalid header, or failed the driver's CRC check."""


# Alignment and size of each radiotap field, by its bit.
_RADIOTAP_FIELDS = (
    *((8, 8), (1, 1), (1, 1), (2, 4), (2, 2), (1, 1), (1, 1), (2, 2), (2, 2), (2, 2)),
    *((1, 1), (1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (1, 1), (1, 1), (4, 8), (1, 3)),
    *((4, 8), (2, 12), (8, 12), (2, 12), (2, 12), (2, 6), (1, 1), (2, 4)),
)
_FLAGS_BIT, _CHANNEL_BIT, _SIGNAL_BIT, _XCHANNEL_BIT = 1, 3, 5, 18
_RADIOTAP_NAMESPACE, _VENDOR_NAMESPACE = 1 << 29, 1 << 30
_MAX_CACHED_LAYOUTS = 256
# Cache from the header's length and presence words to the offsets of flags, signal, channel and
# XChannel (0 if absent). It is a plain dict: vendor layouts are not cacheable, and the agent does
# not depend on cachetools.
_layout_cache: dict[bytes, tuple[int, int, int, int]] = {}


def _parse_radiotap(frame: bytes) -> RadioHeader:
    fields_offset = 8
    while frame[fields_offset - 1] & 0x80:  # Bit 31: another presence word follows.
        fields_offset += 4
    layout = _layout_cache.get(frame[:fields_offset]) or _compute_layout(frame, fields_offset)
    flags_offset, signal_offset, channel_offset, xchannel_offset = layout
    frequency_mhz = channel_offset and frame[channel_offset] | frame[channel_offset + 1] << 8
    if xchannel_offset and not frequency_mhz:
        frequency_mhz = frame[xchannel_offset + 4] | frame[xchannel_offset + 5] << 8
    length = frame[2] | frame[3] << 8
    flags = flags_offset and frame[flags_offset]
    rssi_dbm = signal_offset and (frame[signal_offset] ^ 0x80) - 0x80  # Sign-extends the byte.
    return length, flags, rssi_dbm, frequency_mhz


def _compute_layout(frame: bytes, fields_offset: int) -> tuple[int, int, int, int]:
    length = frame[2] | frame[3] << 8
    if frame[0] != 0 or length < fields_offset:
        raise MalformedFrameError
    presence_words = struct.unpack_from(f"<{fields_offset // 4 - 1}I", frame, 4)
    offsets = _find_field_offsets(frame, presence_words, length)
    layout = (
        offsets[_FLAGS_BIT],
        offsets[_SIGNAL_BIT],
        offsets[_CHANNEL_BIT],
        offsets[_XCHANNEL_BIT],
    )
    # A vendor namespace has a variable length, so the presence words do not determine the later
    # offsets.
    if not any(word & _VENDOR_NAMESPACE for word in presence_words):
        if len(_layout_cache) >= _MAX_CACHED_LAYOUTS:
            _layout_cache.clear()
        _layout_cache[frame[:fields_offset]] = layout
    return layout


def _find_field_offsets(
    frame: bytes, presence_words: tuple[int, ...], length: int
) -> dict[int, int]:
    """Return each field's first offset by presence bit, up to the first field of unknown size."""
    offsets = defaultdict[int, int](int)
    offset, first_bit, is_vendor_namespace = 4 + 4 * len(presence_words), 0, False
    for word in presence_words:
        for bit in (
            () if is_vendor_namespace else (first_bit + i for i in range(29) if word >> i & 1)
        ):
            if bit >= len(_RADIOTAP_FIELDS):
                return offsets
            alignment, size = _RADIOTAP_FIELDS[bit]
            offset += -offset % alignment
            if offset + size > length:
                return offsets
            offsets.setdefault(bit, offset)
            offset += size
        first_bit += 32
        if word & _VENDOR_NAMESPACE:
            offset += offset % 2 + 6
            if offset > length:
                return offsets
            offset += frame[offset - 2] | frame[offset - 1] << 8
            is_vendor_namespace = True
        elif word & _RADIOTAP_NAMESPACE:
            first_bit, is_vendor_namespace = 0, False
    return offsets


_AVS_MAGIC = b"\x80\x21\x10"
_AVS_HEADER = struct.Struct(">4xI20xI12xIi")
_AVS_DBM = 2


def _parse_avs(frame: bytes) -> RadioHeader:
    length, channel, signal_type, rssi_dbm = _AVS_HEADER.unpack_from(frame)
    if frame[:3] != _AVS_MAGIC or length < _AVS_HEADER.size:
        raise MalformedFrameError
    return length, 0, rssi_dbm if signal_type == _AVS_DBM else 0, _convert_to_mhz(channel)


# Prism headers use the capturing machine's byte order, and have two item numbering schemes.
_PRISM_BYTE_ORDERS = {
    b"\x41\0\0\0": "<",
    b"\x44\0\0\0": "<",
    b"\0\0\0\x41": ">",
    b"\0\0\0\x44": ">",
}
_PRISM_ITEMS = {0x3041: "channel", 0x4041: "rssi", 0x6041: "signal"}
_PRISM_ITEMS |= {0x30044: "channel", 0x40044: "rssi", 0x60044: "signal"}


def _parse_prism(frame: bytes) -> RadioHeader:
    byte_order = _PRISM_BYTE_ORDERS.get(frame[:4])
    if byte_order is None:  # Some drivers declare Prism but send AVS, or no header.
        return _parse_avs(frame) if frame[:3] == _AVS_MAGIC else _parse_no_header(frame)
    (length,) = struct.unpack_from(byte_order + "I", frame, 4)
    if length < 24:
        raise MalformedFrameError
    items = {
        _PRISM_ITEMS.get(item): value
        for item, is_missing, value in struct.iter_unpack(
            byte_order + "IH2xi", frame[24 : length - length % 12]
        )
        if not is_missing
    }
    # Drivers differ in which of the two items is in dBm. The other is a positive quality value.
    rssi_dbm = items.get("rssi", 0) if items.get("rssi", 0) < 0 else items.get("signal", 0)
    return length, 0, rssi_dbm, _convert_to_mhz(items.get("channel", 0))


_PPI_COMMON, _PPI_ALIGNED = 2, 0x01
_PPI_HAS_CRC, _PPI_ERROR_FLAGS = 0x01, 0x0C


def _parse_ppi(frame: bytes) -> RadioHeader:
    version, options, length, link_type = struct.unpack_from("<BBHI", frame)
    if version != 0 or length < 8:
        raise MalformedFrameError
    offset, flags, rssi_dbm, frequency_mhz = 8, 0, 0, 0
    while offset + 4 <= length:
        field_type, size = struct.unpack_from("<HH", frame, offset)
        if field_type == _PPI_COMMON and size >= 20:
            ppi_flags, frequency_mhz, rssi_dbm = struct.unpack_from("<8xH2xH4xb", frame, offset + 4)
            flags = HAS_CRC * bool(ppi_flags & _PPI_HAS_CRC) | BAD_CRC * bool(
                ppi_flags & _PPI_ERROR_FLAGS
            )
        offset += 4 + size + (-size % 4 if options & _PPI_ALIGNED else 0)
    frame_offset, inner_flags, inner_rssi_dbm, inner_frequency_mhz = _parse_inner_header(
        frame, length, link_type
    )
    return (
        frame_offset,
        flags | inner_flags,
        rssi_dbm or inner_rssi_dbm,
        frequency_mhz or inner_frequency_mhz,
    )


_TZSP_RECEIVED = b"\x01\x00"
_TZSP_LINK_TYPES = {18: BARE, 119: PRISM, 126: RADIOTAP, 127: AVS}
_TAG_PADDING, _TAG_END, _TAG_SIGNAL, _TAG_BAD_CRC, _TAG_CHANNEL = 0, 1, 10, 17, 18


def _parse_tzsp(frame: bytes) -> RadioHeader:
    if frame[:2] != _TZSP_RECEIVED:
        raise MalformedFrameError
    offset, tags = 4, defaultdict[int, bytes](bytes)
    while frame[offset] != _TAG_END:
        if frame[offset] == _TAG_PADDING:
            offset += 1
        else:
            tags[frame[offset]] = frame[offset + 2 : offset + 2 + frame[offset + 1]]
            offset += 2 + frame[offset + 1]
    link_type = _TZSP_LINK_TYPES.get(frame[2] << 8 | frame[3])
    frame_offset, flags, rssi_dbm, frequency_mhz = _parse_inner_header(frame, offset + 1, link_type)
    return (
        frame_offset,
        flags | BAD_CRC * any(tags[_TAG_BAD_CRC]),
        rssi_dbm or int.from_bytes(tags[_TAG_SIGNAL], "big", signed=True),
        frequency_mhz or get_frequency_mhz(int.from_bytes(tags[_TAG_CHANNEL], "big")),
    )


def _parse_linux_cooked(frame: bytes) -> RadioHeader:
    return _parse_inner_header(frame, 16, LINK_TYPE_BY_HARDWARE_TYPE.get(frame[2] << 8 | frame[3]))


def _parse_linux_cooked_2(frame: bytes) -> RadioHeader:
    return _parse_inner_header(frame, 20, LINK_TYPE_BY_HARDWARE_TYPE.get(frame[8] << 8 | frame[9]))


def _parse_inner_header(frame: bytes, offset: int, link_type: int | None) -> RadioHeader:
    """Parse the encapsulated header of `link_type` that starts at `offset`."""
    if link_type not in (BARE, PRISM, RADIOTAP, AVS):
        raise MalformedFrameError
    frame_offset, flags, rssi_dbm, frequency_mhz = HEADER_PARSERS[link_type](frame[offset:])
    return offset + frame_offset, flags, rssi_dbm, frequency_mhz


def _parse_no_header(frame: bytes) -> RadioHeader:
    return 0, 0, 0, 0


def _convert_to_mhz(value: int) -> int:
    """Convert a Prism or AVS channel field (a channel number, MHz or kHz) to MHz, or 0."""
    if value < 256:
        return get_frequency_mhz(value)
    frequency_mhz = value if value < 10_000 else value // 1000
    return frequency_mhz if frequency_mhz < 2**16 else 0


HEADER_PARSERS: dict[int, Callable[[bytes], RadioHeader]] = {
    RADIOTAP: _parse_radiotap,
    PRISM: _parse_prism,
    AVS: _parse_avs,
    PPI: _parse_ppi,
    TZSP: _parse_tzsp,
    BARE: _parse_no_header,
    LINUX_COOKED: _parse_linux_cooked,
    LINUX_COOKED_2: _parse_linux_cooked_2,
}
