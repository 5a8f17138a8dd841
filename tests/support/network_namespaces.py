"""Tap devices in a private network namespace, which replace a radio in tests and benchmarks."""

import ctypes
import fcntl
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from probetrack_sniffer.capture import interfaces

ARPHRD_ETHER, ARPHRD_RADIOTAP = 1, 803
_TUNSETIFF, _TUNSETLINK = 0x400454CA, 0x400454CD
_IFF_TAP, _IFF_NO_PI = 0x0002, 0x1000
_CLONE_NEWNET = 0x40000000


def require_test_namespace():
    """Fail if the calling thread is in the main thread's network namespace, the host's."""
    if Path("/proc/thread-self/ns/net").samefile("/proc/self/ns/net"):
        raise AssertionError("interfaces may be used only inside create_network_namespace()")


class TapDevice:
    """A virtual interface that receives each frame passed to `write_frame`."""

    def __init__(self, hardware_type=ARPHRD_RADIOTAP, name="mon0"):
        require_test_namespace()
        self._descriptor = os.open("/dev/net/tun", os.O_RDWR)
        request = struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI)
        fcntl.ioctl(self._descriptor, _TUNSETIFF, request)
        self.set_hardware_type(hardware_type)

    def set_hardware_type(self, hardware_type):
        fcntl.ioctl(self._descriptor, _TUNSETLINK, hardware_type)

    def write_frame(self, frame):
        os.write(self._descriptor, frame)

    def close(self):
        """Delete the interface."""
        os.close(self._descriptor)


@contextmanager
def create_network_namespace():
    """Yield `call(function, *arguments, **options)`, which runs in a new network namespace.

    Raises OSError without the privileges for a namespace or a tap device.
    """

    def unshare_network():
        os.close(os.open("/dev/net/tun", os.O_RDWR))
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot create a network namespace")

    # A namespace applies to one thread, and to the threads and processes that it starts.
    with ThreadPoolExecutor(1) as executor:

        def call_function(function, *arguments, **options):
            return executor.submit(function, *arguments, **options).result()

        call_function(unshare_network)
        yield call_function


def _restrict_to_test_namespace(function):
    def call_function(*arguments):
        require_test_namespace()
        return function(*arguments)

    return call_function


@pytest.fixture
def in_namespace(monkeypatch):
    """Calls a function in a new namespace. The agent's ioctl and `iw` calls fail outside one."""
    for name in ("_call_ioctl", "_run_iw"):
        monkeypatch.setattr(
            interfaces, name, _restrict_to_test_namespace(getattr(interfaces, name))
        )
    with ExitStack() as stack:
        try:
            call_function = stack.enter_context(create_network_namespace())
        except OSError as error:
            pytest.skip(f"needs root, for a tap device in a network namespace: {error}")
        yield call_function
