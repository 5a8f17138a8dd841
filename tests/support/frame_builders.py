"""Builders of 802.11 frames and capture files, independent of the agent's code."""

import struct

NETWORK_NAME = b"HomeOfTheSecretOtter"
ELEMENTS = b"\x00" + bytes([len(NETWORK_NAME)]) + NETWORK_NAME + b"\x01\x04\x02\x04\x0b\x16"
BROADCAST = b"\xff" * 6


def make_address(index):
    """Return a distinct locally administered MAC address for each `index`."""
    return b"\xda\xa1" + (0x19000000 + index).to_bytes(4, "big")


def build_bare_probe(sender, sequence=0, elements=ELEMENTS, frame_control=b"\x40\x00"):
    """Return an 802.11 probe request with no radio header."""
    sequence_control = struct.pack("<H", sequence % 4096 << 4)
    return frame_control + b"\0\0" + BROADCAST + sender + BROADCAST + sequence_control + elements


def build_radiotap_header(rssi_dbm, frequency_mhz=2412, flags=0):
    return struct.pack("<BBHIBBHHb", 0, 0, 15, 0b101110, flags, 2, frequency_mhz, 0xA0, rssi_dbm)


def build_probe(sender, rssi_dbm=-50, **options):
    return build_radiotap_header(rssi_dbm) + build_bare_probe(sender, **options)


def build_data_frame(sender, rssi_dbm=-50, direction=1):
    return build_radiotap_header(rssi_dbm) + build_bare_probe(
        sender, 0, b"private payload", bytes([0x88, direction])
    )


def build_tzsp_packet(frame, rssi_dbm, channel=1):
    return (
        b"\x01\x00\x00\x12\x00" + struct.pack("BBbBBBB", 10, 1, rssi_dbm, 18, 1, channel, 1) + frame
    )


def build_pcap_header(link_type=127, byte_order="<", nanoseconds=False):
    magic = 0xA1B23C4D if nanoseconds else 0xA1B2C3D4
    return struct.pack(byte_order + "IHHiIII", magic, 2, 4, 0, 0, 65_535, link_type)


def build_pcap_record(timestamp, frame, byte_order="<", nanoseconds=False):
    seconds, ticks = divmod(round(timestamp * 1e6), 10**6)
    ticks *= 1000 if nanoseconds else 1
    return struct.pack(byte_order + "IIII", seconds, ticks, len(frame), len(frame)) + frame


def build_pcap(frames, link_type=127, **format_options):
    records = (build_pcap_record(timestamp, frame, **format_options) for timestamp, frame in frames)
    return build_pcap_header(link_type, **format_options) + b"".join(records)


def _build_pcapng_block(block_type, body, byte_order="<"):
    body += b"\0" * (-len(body) % 4)
    length = struct.pack(byte_order + "I", len(body) + 12)
    return struct.pack(byte_order + "I", block_type) + length + body + length


def build_multi_interface_pcapng(frames_by_interface):
    """`frames_by_interface` is a list of (interface name, [(timestamp, frame)])."""
    data = _build_pcapng_block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
    for name, _ in frames_by_interface:
        data += _build_pcapng_block(
            1, struct.pack("<HHIHH", 127, 0, 0, 2, len(name)) + name.encode()
        )
    for index, (_, frames) in enumerate(frames_by_interface):
        for timestamp, frame in frames:
            ticks = divmod(round(timestamp * 1e6), 2**32)
            header = struct.pack("<5I", index, *ticks, len(frame), len(frame))
            data += _build_pcapng_block(6, header + frame)
    return data


def build_pcapng(frames, byte_order="<", resolution=6, offset_s=0):
    """Write each frame twice: on interface 0 (Ethernet) and on interface 1 (radiotap)."""

    def build_block(block_type, body):
        return _build_pcapng_block(block_type, body, byte_order)

    def build_packet_block(interface_index, timestamp, frame):
        ticks_per_s = 2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution
        ticks = divmod(round((timestamp - offset_s) * 1e6) * ticks_per_s // 10**6, 2**32)
        header = struct.pack(byte_order + "5I", interface_index, *ticks, len(frame), len(frame))
        return build_block(6, header + frame)

    options = struct.pack(byte_order + "HHB3xHHqHH", 9, 1, resolution, 14, 8, offset_s, 0, 0)
    return b"".join(
        [
            build_block(0x0A0D0D0A, struct.pack(byte_order + "IHHq", 0x1A2B3C4D, 1, 0, -1)),
            build_block(1, struct.pack(byte_order + "HHI", 1, 0, 0)),
            build_block(1, struct.pack(byte_order + "HHI", 127, 0, 0) + options),
            build_block(5, b"statistics"),
            *(
                build_packet_block(0, timestamp, frame) + build_packet_block(1, timestamp, frame)
                for timestamp, frame in frames
            ),
        ]
    )


def find_leaks(data, senders):
    """Return the encodings of NETWORK_NAME and of `senders` that occur in `data`."""
    encodings = [NETWORK_NAME]
    for sender in senders:
        encodings += [
            sender,
            sender[::-1],
            *(sender.hex(*separator).encode() for separator in ([], ":", "-")),
        ]
    return [encoding for encoding in encodings if encoding in data or encoding.upper() in data]
