"""The frame and radio header parsers, against scapy and hand-built headers."""

import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.dot11 import Dot11, Dot11Elt, Dot11ProbeReq, PrismHeader, RadioTap

from probetrack_sniffer.batcher import Batcher
from probetrack_sniffer.capture import radio_headers as headers
from probetrack_sniffer.capture.frames import parse_probe
from probetrack_sniffer.capture.radio_headers import MalformedFrameError
from tests.support.frame_builders import (
    build_bare_probe,
    build_probe,
    build_radiotap_header,
    build_tzsp_packet,
    make_address,
)

PROBE_BODY = build_bare_probe(make_address(1), 77)
# The fields that scapy can write.
RADIOTAP_FIELDS = (
    "TSFT Flags Rate Channel dBm_AntSignal dBm_AntNoise Lock_Quality Antenna RXFlags TXFlags"
    " ChannelPlus MCS A_MPDU VHT timestamp HE"
)


def build_avs_header(rssi, channel, signal_type=2):
    return struct.pack(
        ">II16x6IiiII", 0x80211001, 64, 4, channel, 10, 0, 0, signal_type, rssi, 0, 0, 0
    )


def build_prism_header(byte_order, message_code, item_id_scale, **items):
    item_numbers = {"channel": 3, "rssi": 4, "signal": 6}
    values = {item_numbers[name]: value for name, value in items.items()}
    return struct.pack(byte_order + "II16x", message_code, 144) + b"".join(
        struct.pack(
            byte_order + "IHHi",
            item_number * item_id_scale + message_code,
            item_number not in values,
            4,
            values.get(item_number, 9),
        )
        for item_number in range(1, 11)
    )


def build_ppi_header(flags=0, leading_fields=b"", options=0):
    common = struct.pack("<HH8xHHHH2xbb", 2, 20, flags, 2, 5180, 0, -44, -90)
    return struct.pack("<BBHI", 0, options, 32 + len(leading_fields), 105) + leading_fields + common


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    present=st.sets(st.sampled_from(RADIOTAP_FIELDS.split())),
    rssi=st.integers(-128, 127),
    frequencies=st.tuples(st.integers(2_412, 7_115), st.integers(2_412, 7_115)),
    sender=st.binary(min_size=6, max_size=6),
    sequence=st.integers(0, 4095),
    subtype=st.sampled_from([4, 4, 4, 0, 5, 8]),
    name=st.binary(max_size=32),
)
def test_radiotap_parsing_matches_scapy(
    present, rssi, frequencies, sender, sequence, subtype, name
):
    header = RadioTap(
        present="+".join(sorted(present)) or 0,
        Flags=0,
        dBm_AntSignal=rssi,
        ChannelFrequency=frequencies[0],
        ChannelPlusFrequency=frequencies[1],
        notdecoded=b"\0",  # scapy omits the last of XChannel's 8 bytes, the maximum power.
    )
    dot11 = Dot11(type=0, subtype=subtype, addr2=sender.hex(":"), SC=sequence << 4 | 3)
    frame = bytes(header / dot11 / Dot11ProbeReq() / Dot11Elt(ID=0, info=name))

    actual, expected = parse_probe(frame), RadioTap(frame)

    assert (actual is not None) == (Dot11ProbeReq in expected)
    if actual is not None:
        signal = expected.dBm_AntSignal
        assert actual.address.hex(":") == expected.addr2
        assert actual.sequence == expected.SC >> 4
        assert actual.rssi == (signal if signal and -128 < signal < -1 else None)
        assert actual.frequency == (expected.ChannelFrequency or expected.ChannelPlusFrequency)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(rssi=st.integers(-127, -2), channel=st.integers(1, 13))
def test_a_prism_header_built_by_scapy_is_parsed(rssi, channel):
    header = PrismHeader(
        msgcode=0x44, rssi_did=0x40044, rssi=rssi % 2**32, channel_did=0x30044, channel=channel
    )

    actual = parse_probe(bytes(header) + PROBE_BODY, headers.PRISM)

    assert (actual.rssi, actual.frequency) == (rssi, 2407 + 5 * channel)


def build_radiotap_with_presence(*presence, data):
    """Return a radiotap header with the given presence words, followed by `data`."""
    return (
        struct.pack(f"<HH{len(presence)}I", 0, 4 + 4 * len(presence) + len(data), *presence) + data
    )


EXTENDED, VENDOR_NAMESPACE, RADIOTAP_NAMESPACE, SIGNAL = 1 << 31, 1 << 30, 1 << 29, 1 << 5


@pytest.mark.parametrize(
    ("link_type", "header", "rssi", "frequency"),
    [
        (
            127,
            build_radiotap_with_presence(
                SIGNAL | RADIOTAP_NAMESPACE | EXTENDED, SIGNAL, data=b"\xd8\xc0"
            ),
            -40,
            None,
        ),
        (
            127,
            build_radiotap_with_presence(
                2 | RADIOTAP_NAMESPACE | EXTENDED, SIGNAL, data=b"\x00\xc0"
            ),
            -64,
            None,
        ),
        (
            127,
            build_radiotap_with_presence(1 | SIGNAL | EXTENDED, 0, data=bytes(4 + 8) + b"\xd8"),
            -40,
            None,
        ),
        (
            127,
            build_radiotap_with_presence(SIGNAL | EXTENDED, 1 << 3, data=b"\xd8 unknown"),
            -40,
            None,
        ),
        (127, build_radiotap_with_presence(2 | EXTENDED, SIGNAL, data=b"\x00\xd8"), None, None),
        (127, build_radiotap_with_presence(1 << 12, data=b"\xd8"), None, None),
        (127, build_radiotap_with_presence(SIGNAL, data=b""), None, None),
        (119, build_prism_header("<", 0x41, 0x1000, rssi=-70, channel=6), -70, 2437),
        (119, build_prism_header(">", 0x44, 0x10000, rssi=25, signal=-71, channel=36), -71, 5180),
        (119, build_prism_header("<", 0x44, 0x10000), None, None),
        (119, build_avs_header(-55, 11), -55, 2462),
        (163, build_avs_header(-55, 5_745), -55, 5745),
        (163, build_avs_header(-55, 2_412_000, signal_type=3), None, 2412),
        (192, build_ppi_header(), -44, 5180),
        (192, build_ppi_header(leading_fields=b"\x09\x00\x01\x00x\0\0\0", options=1), -44, 5180),
        (192, struct.pack("<BBHI", 0, 0, 8, 127) + build_radiotap_header(-33), -33, 2412),
        (105, b"", None, None),
        (113, struct.pack(">HH12x", 0, 803) + build_radiotap_header(-33), -33, 2412),
        (276, struct.pack(">8xH10x", 803) + build_radiotap_header(-33), -33, 2412),
        (headers.TZSP, build_tzsp_packet(b"", -81, 149), -81, 5745),
        (headers.TZSP, b"\x01\x00\x00\x7e\x01" + build_radiotap_header(-33), -33, 2412),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_header_type_gives_its_rssi_and_frequency(link_type, header, rssi, frequency):
    assert parse_probe(header + PROBE_BODY, link_type)[:4] == (make_address(1), rssi, frequency, 77)


def test_vendor_namespaces_of_any_size_are_skipped():
    for size, trailing_fields in (
        (1, b"\xd8\0\0"),
        (3, b"\xd8"),
    ):  # The same length and presence words.
        block = b"\x00\x11\x22\x00" + struct.pack("<H", size) + b"\x99" * size
        header = build_radiotap_with_presence(
            VENDOR_NAMESPACE | EXTENDED,
            7 | RADIOTAP_NAMESPACE | EXTENDED,
            SIGNAL,
            data=block + trailing_fields,
        )
        assert parse_probe(header + PROBE_BODY).rssi == -40


@pytest.mark.parametrize(
    ("link_type", "frame"),
    [
        (127, build_radiotap_header(-50, flags=0x50) + PROBE_BODY),
        (127, build_probe(make_address(1))[:30]),
        (192, build_ppi_header(flags=5) + PROBE_BODY),
        (headers.TZSP, b"\x01\x00\x00\x12\x11\x01\x01\x01" + PROBE_BODY),
    ],
    ids=["bad CRC", "truncated", "PPI bad CRC", "TZSP bad CRC"],
)
def test_a_malformed_frame_raises(link_type, frame):
    with pytest.raises(MalformedFrameError):
        parse_probe(frame, link_type)


def test_a_fingerprint_depends_on_the_model_and_not_on_the_owner():
    def extract_fingerprint(ssid=b"", channel=b"", serial=b"0", ht=b"\x2d\x01", flags=0, crc=b""):
        elements = [
            (0, ssid),
            (1, b"\x02\x04"),
            (3, channel),
            (45, ht),
            (221, b"\0P\xf2\4" + serial),
        ]
        body = b"".join(
            bytes([element_id, len(value)]) + value
            for element_id, value in elements
            if value or element_id == 0
        )
        return parse_probe(
            build_radiotap_header(-50, flags=flags)
            + build_bare_probe(make_address(1), 0, body + crc)
        ).fingerprint

    assert extract_fingerprint() == extract_fingerprint(
        b"Home", b"\x06", b"Ann's phone", flags=0x10, crc=b"\x01\x02ab"
    )
    assert extract_fingerprint() == extract_fingerprint(
        crc=b"\x01\x7fab"
    )  # A CRC that the driver does not flag.
    assert extract_fingerprint() != extract_fingerprint(ht=b"\x6f\x01")


def test_the_batcher_never_raises_on_fuzzed_frames():
    rng, batcher = random.Random(4), Batcher(bytes(32), with_enrolled=True)
    vendor = build_radiotap_with_presence(
        VENDOR_NAMESPACE | EXTENDED, RADIOTAP_NAMESPACE | EXTENDED, SIGNAL, data=bytes(8)
    )
    seed_headers = [
        (127, build_radiotap_header(-50)),
        (127, vendor),
        (119, build_prism_header("<", 0x41, 0x1000)),
        (105, b""),
    ]
    seed_headers += [
        (163, build_avs_header(-5, 1)),
        (192, build_ppi_header()),
        (headers.TZSP, build_tzsp_packet(b"", -5)),
        (113, bytes(16)),
    ]
    for _ in range(60_000):
        link_type, header = rng.choice(seed_headers)
        frame = bytearray(header + PROBE_BODY + b"\xff\x02\x23\x00\x7f\x04abcd\xdd\x05abcde")
        for _ in range(rng.randrange(6)):
            frame[rng.randrange(len(frame))] = rng.choice([0, 0xFF, 0x80, rng.randrange(256)])
        batcher.add_frame(1.0, bytes(frame[: rng.choice([None, rng.randrange(200)])]), link_type)

    assert batcher.skip_counts["broken_frames"] > 5_000
    assert batcher.reading_count > 5_000
