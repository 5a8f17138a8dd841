"""A capture socket on a monitor-mode interface."""

import ctypes
import logging
import socket
import struct
import time
from contextlib import suppress

from probetrack_sniffer.capture.capture_file import Frame
from probetrack_sniffer.capture.frame_source import MAX_FRAMES_PER_DRAIN
from probetrack_sniffer.capture.interfaces import PERMISSION_HINT, UnusableInterfaceError
from probetrack_sniffer.capture.radio_headers import RADIOTAP
from probetrack_sniffer.errors import SnifferError

RECEIVE_BUFFER_BYTES = 8 * 2**20
_SNAPSHOT_BYTES = 4_096
_SOL_PACKET, _PACKET_STATISTICS, _PACKET_AUXDATA = 263, 6, 8
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33


def _build_filter_program(with_data: bool) -> list[tuple[int, int, int, int]]:
    """Return a classic BPF filter for radiotap frames, as (opcode, jt, jf, k) instructions.

    It is assembled by hand, because compiling a filter expression needs libpcap.
    """
    return [
        (0x30, 0, 0, 3),  # A = the radiotap length, which is little-endian
        (0x64, 0, 0, 8),
        (0x07, 0, 0, 0),
        (0x30, 0, 0, 2),
        (0x4C, 0, 0, 0),
        (0x07, 0, 0, 0),  # X = A
        (0x50, 0, 0, 0),  # A = the frame's type
        (0x15, 0, 1, 0x40),  # if it is a probe request, accept all of it
        (0x06, 0, 0, _SNAPSHOT_BYTES),
        (0x48, 0, 0, 0),  # A = the type and direction
        (0x54, 0, 0, 0x0F03),
        (0x15, 0, 3, 0x0801 if with_data else 0xFFFF),  # if it is data to an access point,
        (0x87, 0, 0, 0),  # accept only its headers, so that no payload leaves the kernel
        (0x04, 0, 0, 24),
        (0x16, 0, 0, 0),
        (0x06, 0, 0, 0),  # reject everything else
    ]


class CaptureSocket:
    def __init__(self, name: str, link_type: int) -> None:
        from scapy.arch.linux import L2ListenSocket

        # It warns that its 802.11 layers are not loaded.
        logging.getLogger("scapy").setLevel(logging.ERROR)
        try:
            self._socket = L2ListenSocket(iface=name, promisc=False, nofilter=1)
        except PermissionError:
            raise UnusableInterfaceError(
                f"not allowed to capture on {name}; {PERMISSION_HINT}"
            ) from None
        except (OSError, ValueError) as error:
            raise SnifferError(f"cannot capture on {name}: {error}") from None
        self._link_type, self._raw_socket = link_type, self._socket.ins
        self._raw_socket.setblocking(False)
        self._raw_socket.setsockopt(
            _SOL_PACKET, _PACKET_AUXDATA, 0
        )  # scapy would parse it for VLAN tags.
        self._raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        with suppress(PermissionError):
            self._raw_socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, RECEIVE_BUFFER_BYTES)
        self.until = time.monotonic()
        self.has_failed = False

    def attach_filter(self, with_data: bool) -> None:
        if self._link_type == RADIOTAP:
            program = _build_filter_program(with_data)
            bytecode = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
            program_buffer = ctypes.create_string_buffer(bytecode)
            sock_fprog = struct.pack("HP", len(program), ctypes.addressof(program_buffer))
            self._raw_socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, sock_fprog)

    def drain_frames(self) -> list[Frame]:
        """Return the pending frames, with their kernel timestamps converted to monotonic time."""
        start_time = time.monotonic()
        packets = []
        for _ in range(MAX_FRAMES_PER_DRAIN):
            try:
                packets.append(self._socket.recv_raw(_SNAPSHOT_BYTES))
            except BlockingIOError:
                break
            # The interface went down or was removed. Queued frames are still readable.
            except OSError:
                self.has_failed = True
        earliest, latest = self.until, time.monotonic()
        wall_to_monotonic_s = _measure_wall_to_monotonic_s()
        frames = [
            (wall_time + wall_to_monotonic_s, self._link_type, frame)
            for _, frame, wall_time in packets
            if frame and wall_time
        ]
        # If the wall clock stepped, clamping bounds the error by the interval between drains.
        if not all(earliest <= timestamp <= latest for timestamp, _, _ in frames):
            frames = [
                (min(max(timestamp, earliest), latest), link_type, frame)
                for timestamp, link_type, frame in frames
            ]
        if len(frames) == MAX_FRAMES_PER_DRAIN:  # More frames may be queued.
            self.until, _, _ = frames[-1]
        else:
            self.until = start_time
        return frames

    def read_drop_count(self) -> int:
        """Return the number of frames that the kernel dropped since the previous call."""
        statistics = self._raw_socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8)
        _, drop_count = struct.unpack("II", statistics)
        return int(drop_count)

    def close(self) -> None:
        self._socket.close()


def _measure_wall_to_monotonic_s() -> float:
    """Return monotonic time minus wall time, from the faster of two samples.

    Preemption between the two clock reads would shift every frame's timestamp.
    """
    samples = []
    for _ in range(2):
        start_time, wall_time, end_time = time.monotonic(), time.time(), time.monotonic()
        samples.append((end_time - start_time, start_time - wall_time))
    _, offset_s = min(samples)
    return offset_s
