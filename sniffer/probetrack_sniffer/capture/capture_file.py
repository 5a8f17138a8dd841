"""A streaming reader of pcap and pcapng, optionally gzipped. It never seeks, so pipes work."""

import gzip
import io
import logging
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from probetrack_sniffer.capture.frames import Probe, parse_probe
from probetrack_sniffer.capture.radio_headers import HEADER_PARSERS, MalformedFrameError
from probetrack_sniffer.errors import SnifferError

# Timestamp, link type, frame bytes.
Frame = tuple[float, int, bytes]

STANDARD_INPUT = Path("-")
MAX_RECORD_BYTES = 2**24
MAX_INTERFACES = 2**15

_GZIP_FIRST_BYTE = b"\x1f"
_SECTION_HEADER_BLOCK = b"\x0a\x0d\x0d\x0a"
# By magic number: byte order, ticks per second, and padding bytes in each record header.
_PCAP_FORMATS = {
    struct.pack(byte_order + "I", magic): (byte_order, ticks_per_s, padding)
    for byte_order in "<>"
    for magic, ticks_per_s, padding in (
        (0xA1B2C3D4, 1e6, 0),
        (0xA1B23C4D, 1e9, 0),
        (0xA1B2CD34, 1e6, 8),
    )
}
_PCAPNG_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE_BLOCK, _OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK, _ENHANCED_PACKET_BLOCK = 1, 2, 3, 6
_NAME_OPTION, _RESOLUTION_OPTION, _OFFSET_OPTION = 2, 9, 14
_MAX_NAME_BYTES = 512
_ETHERNET_LINK_TYPE = 1
_CORRUPTION_ERRORS = (zlib.error, gzip.BadGzipFile, struct.error, IndexError)
# Names that an operating system gives to radios. Several of these are one sniffer's radios.
_RADIO_NAME_PATTERN = re.compile(r"(wl|mon|phy|ath|wifi|en|ra)\d.*|wl(an|[psx]).*|\\Device.*|-?")


class _InterfaceDescription(NamedTuple):
    link_type: int
    ticks_per_s: int
    offset_s: int
    name: str


class CaptureArgument(NamedTuple):
    """A `FILE` or `SNIFFER=FILE` argument."""

    path: Path
    sniffer_name: str
    is_name_explicit: bool

    def select_sniffer_name(
        self, interface_names: Sequence[str], index: int, known_names: Collection[str] = ()
    ) -> str:
        """Return the sniffer of the interface at `index`. `known_names` are a site's sniffers."""
        file_name, interface_name = self.sniffer_name, interface_names[index]
        has_several = len(interface_names) > 1
        if self.is_name_explicit:
            listed_names = file_name.split(",")
            if not has_several or len(listed_names) == 1 or file_name in known_names:
                return file_name
            if len(listed_names) != len(interface_names):
                raise SnifferError(
                    f"{self.path}: {len(listed_names)} sniffers are named for its"
                    f" {len(interface_names)} interfaces"
                )
            return listed_names[index]
        if interface_name in known_names and has_several:
            return interface_name
        if file_name in known_names:
            return file_name
        is_sniffer_name = has_several and not _RADIO_NAME_PATTERN.fullmatch(interface_name)
        return interface_name if is_sniffer_name or interface_name in known_names else file_name


def parse_capture_argument(argument: Path) -> CaptureArgument:
    name, _, path_text = str(argument).partition("=")
    if path_text and "/" not in name and not argument.exists():
        return CaptureArgument(Path(path_text).expanduser(), name, is_name_explicit=True)
    return CaptureArgument(argument, get_sniffer_name(argument), is_name_explicit=False)


def get_sniffer_name(path: PurePath) -> str:
    """Return the file's stem as the sniffer name: `door.pcap.gz` gives `door`."""
    return "stdin" if path == STANDARD_INPUT else PurePath(path.name.removesuffix(".gz")).stem


def has_capture_magic(file: io.BufferedReader) -> bool:
    try:
        return _decompress_stream(file).read(4) in (_SECTION_HEADER_BLOCK, *_PCAP_FORMATS)
    except (EOFError, *_CORRUPTION_ERRORS):
        return False


def _decompress_stream(file: io.BufferedReader) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == _GZIP_FIRST_BYTE else file


class CaptureReader:
    """A single-pass reader of one capture.

    Corruption after the file header is reported to `warn`. An unusable file raises SnifferError.
    """

    def __init__(self, file: io.BufferedReader, name: str, warn: Callable[[str], None]) -> None:
        self._file, self._read = file, file.read
        self._name, self._warn = name, warn
        self._link_types: set[int] = set()
        # The 802.11 interfaces so far, and the index among them of the frame last yielded.
        self.interface_names: list[str] = []
        self.interface_index = 0

    def read_probes(self) -> Iterator[tuple[float, Probe]]:
        """Yield the timestamp and fields of each probe request."""
        malformed_count = valid_count = 0
        for timestamp, link_type, frame in self.read_frames():
            try:
                probe = parse_probe(frame, link_type)
            except MalformedFrameError:
                malformed_count += 1
                continue
            valid_count += 1
            if probe is not None:
                yield timestamp, probe
        if malformed_count:
            hint = "" if valid_count else "; was it captured on a radio in monitor mode?"
            self._warn(f"{self._name}: skipped {malformed_count:,} broken frames{hint}")

    def read_frames(self) -> Iterator[Frame]:
        """Yield the frames of supported link types, up to the first corrupt record."""
        frame_count, defect = 0, None
        try:
            for frame in self._read_records():
                frame_count += 1
                yield frame
        except EOFError:
            defect = "cut short"
        except _CORRUPTION_ERRORS:
            defect = "damaged"
        if not self._link_types:
            if defect:
                raise SnifferError(f"{self._name}: the capture's header is {defect}")
        elif self._link_types.isdisjoint(HEADER_PARSERS):
            raise self._make_link_type_error()
        if defect:
            self._warn(f"{self._name}: the capture is {defect} after {frame_count:,} whole frames")

    def _read_records(self) -> Iterator[Frame]:
        self._read = _decompress_stream(self._file).read
        magic = self._read(4)
        if magic == _SECTION_HEADER_BLOCK:
            return self._read_pcapng()
        if magic in _PCAP_FORMATS:
            return self._read_pcap(*_PCAP_FORMATS[magic])
        raise SnifferError(f"{self._name}: {'not a pcap or pcapng capture' if magic else 'empty'}")

    def _make_link_type_error(self) -> SnifferError:
        link_type = min(self._link_types)
        description = (
            "Ethernet frames"
            if link_type == _ETHERNET_LINK_TYPE
            else f"frames of link type {link_type}"
        )
        return SnifferError(
            f"{self._name}: holds {description}, not 802.11; capture on a radio in monitor mode"
        )

    def _read_exactly(self, size: int) -> bytes:
        if not 0 <= size <= MAX_RECORD_BYTES:
            raise struct.error(f"size={size} is outside 0..{MAX_RECORD_BYTES}")
        data = self._read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _read_pcap(self, byte_order: str, ticks_per_s: float, padding: int) -> Iterator[Frame]:
        link_type = struct.unpack(byte_order + "16xI", self._read_exactly(20))[0] & 0xFFFF
        self._link_types.add(link_type)
        if link_type not in HEADER_PARSERS:
            return
        self.interface_names.append("")
        record_header = struct.Struct(f"{byte_order}III{4 + padding}x")
        while header := self._read(record_header.size):
            if len(header) < record_header.size:
                raise EOFError
            seconds, ticks, size = record_header.unpack(header)
            yield seconds + ticks / ticks_per_s, link_type, self._read_exactly(size)

    def _read_pcapng(self) -> Iterator[Frame]:
        # The current section's interfaces, each with its index in `interface_names`.
        interfaces: list[tuple[_InterfaceDescription, int]] = []
        timestamp = 0.0
        for byte_order, block_type, body in self._read_blocks():
            if block_type in (_ENHANCED_PACKET_BLOCK, _OBSOLETE_PACKET_BLOCK):
                layout = "IIII" if block_type == _ENHANCED_PACKET_BLOCK else "H2xIII"
                interface_id, ticks_high, ticks_low, size = struct.unpack_from(
                    byte_order + layout, body
                )
                interface, self.interface_index = interfaces[interface_id]
                link_type, ticks_per_s, offset_s, _ = interface
                timestamp = (ticks_high << 32 | ticks_low) / ticks_per_s + offset_s
                if link_type in HEADER_PARSERS:
                    yield timestamp, link_type, body[20 : 20 + size]
            elif block_type == _SIMPLE_PACKET_BLOCK:
                interface, self.interface_index = interfaces[0]
                if interface.link_type in HEADER_PARSERS:
                    # A simple packet block has no timestamp, so it uses the previous packet's.
                    (size,) = struct.unpack_from(byte_order + "I", body)
                    yield timestamp, interface.link_type, body[4 : 4 + size]
            elif block_type == _INTERFACE_BLOCK:
                if MAX_INTERFACES in (len(interfaces), len(self.interface_names)):
                    raise struct.error(f"more than {MAX_INTERFACES} interfaces")
                interface = _parse_interface_block(byte_order, body)
                interfaces.append((interface, len(self.interface_names)))
                self._link_types.add(interface.link_type)
                if interface.link_type in HEADER_PARSERS:
                    self.interface_names.append(interface.name)
            elif block_type is None:
                interfaces = []

    def _read_blocks(self) -> Iterator[tuple[str, int | None, bytes]]:
        """Yield each pcapng block's byte order, type (None for a section header) and body."""
        type_bytes, byte_order = _SECTION_HEADER_BLOCK, "<"
        while type_bytes:
            header = type_bytes + self._read_exactly(8 - len(type_bytes))
            length_bytes, block_type = header[4:8], None
            if type_bytes == _SECTION_HEADER_BLOCK:
                byte_order_magic = self._read_exactly(4)
                if byte_order_magic not in _PCAPNG_BYTE_ORDERS:
                    raise struct.error(f"unknown byte_order_magic={byte_order_magic.hex()}")
                byte_order = _PCAPNG_BYTE_ORDERS[byte_order_magic]
                header += byte_order_magic
            else:
                (block_type,) = struct.unpack(byte_order + "I", type_bytes)
            (block_length,) = struct.unpack(byte_order + "I", length_bytes)
            remainder = self._read_exactly(block_length - len(header))
            if remainder[-4:] != length_bytes:
                raise struct.error(f"the block's trailer does not repeat length={block_length}")
            yield byte_order, block_type, remainder[:-4]
            type_bytes = self._read(4)


def open_capture(path: Path) -> CaptureReader:
    """Open `path`, or standard input for `-`. The file stays open until the process exits."""
    # Descriptor 0, not sys.stdin: the reader thread would hold that object's lock at exit.
    source, name = (0, "standard input") if path == STANDARD_INPUT else (path, str(path))
    file: io.BufferedReader = io.BufferedReader(io.FileIO(source), 2**16)
    return CaptureReader(file, name, logging.getLogger(__name__).warning)


def _parse_interface_block(byte_order: str, body: bytes) -> _InterfaceDescription:
    (link_type,) = struct.unpack_from(byte_order + "H", body)
    offset, ticks_per_s, offset_s, name = 8, 10**6, 0, ""
    while offset + 4 <= len(body):
        option, size = struct.unpack_from(byte_order + "HH", body, offset)
        if option == _NAME_OPTION:
            name_bytes = body[offset + 4 : offset + 4 + min(size, _MAX_NAME_BYTES)]
            name = name_bytes.decode(errors="replace").rstrip("\0")
        elif option == _RESOLUTION_OPTION:
            resolution = body[offset + 4]
            base = 2 if resolution & 0x80 else 10
            ticks_per_s = base ** (resolution & 0x7F)
        elif option == _OFFSET_OPTION:
            (offset_s,) = struct.unpack_from(byte_order + "q", body, offset + 4)
        offset += 4 + size + -size % 4
    return _InterfaceDescription(link_type, ticks_per_s, offset_s, name)
