"""Receives the frames that a router streams over UDP, encapsulated in TZSP."""

import ipaddress
import socket
import time

from probetrack_sniffer.capture.capture_file import Frame
from probetrack_sniffer.capture.frame_source import MAX_FRAMES_PER_DRAIN, FrameSource
from probetrack_sniffer.capture.radio_headers import TZSP
from probetrack_sniffer.errors import SnifferError

DEFAULT_PORT = 37_008
_ETHERNET_ENCAPSULATION = b"\x00\x01"


class TzspInput(FrameSource):
    """Accepts only `router`: a sniffer has one position, and TZSP is unauthenticated."""

    def __init__(self, router: ipaddress.IPv4Address, port: int) -> None:
        super().__init__()
        self._router = str(router)
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
        try:
            self._socket.bind(("127.0.0.1" if router.is_loopback else "", port))
        except OSError as error:
            self._socket.close()
            raise SnifferError(f"cannot listen on UDP port {port}: {error.strerror}") from None

    def drain_frames(self) -> list[Frame]:
        frames = []
        self.until = time.monotonic()
        for _ in range(MAX_FRAMES_PER_DRAIN):
            try:
                packet, (sender, _) = self._socket.recvfrom(4_096)
            except BlockingIOError:
                break
            if sender != self._router:
                self.warning = f"ignoring TZSP from {sender}; each router needs its own agent"
            elif packet[2:4] == _ETHERNET_ENCAPSULATION:
                self._set_problem(
                    "the router sends Ethernet frames; stream from its wireless sniffer instead"
                )
            else:
                self.problem, self.last_frame_time = None, self.until
                frames.append((self.until, TZSP, packet))
        return frames

    def close(self) -> None:
        self._socket.close()
