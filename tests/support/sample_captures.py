"""The same nine frames in every supported capture file format."""

import gzip

from tests.support.frame_builders import build_pcap, build_pcapng, build_probe, make_address

SAMPLE_FRAMES = [
    (1_700_000_000.0 + i / 4, build_probe(make_address(i % 3), -40 - i)) for i in range(9)
]
CAPTURE_FILES = {
    "pcap": build_pcap(SAMPLE_FRAMES),
    "big-endian": build_pcap(SAMPLE_FRAMES, byte_order=">"),
    "nanoseconds": build_pcap(SAMPLE_FRAMES, nanoseconds=True),
    "gzip": gzip.compress(build_pcap(SAMPLE_FRAMES), mtime=0),
    "pcapng": build_pcapng(SAMPLE_FRAMES),
    "pcapng, big-endian, nanoseconds": build_pcapng(SAMPLE_FRAMES, ">", 9),
    "pcapng, binary ticks from an offset": build_pcapng(SAMPLE_FRAMES, "<", 0x8A, 1_000_000),
    "pcapng, two sections, gzip": gzip.compress(
        build_pcapng(SAMPLE_FRAMES[:4]) + build_pcapng(SAMPLE_FRAMES[4:], ">")
    ),
}
