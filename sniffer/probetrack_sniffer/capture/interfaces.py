"""Queries and configures Linux network interfaces: up/down state, monitor mode, channel."""

import errno
import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from probetrack_sniffer.capture.radio_headers import LINK_TYPE_BY_HARDWARE_TYPE
from probetrack_sniffer.errors import SnifferError

PERMISSION_HINT = "run it with sudo, or as the service that `probetrack-sniffer install` sets up"

SYSFS_NET, PROC_NET = Path("/sys/class/net"), Path("/proc/thread-self/net")
_NAMESPACE_FILE = Path("/proc/thread-self/ns/net")

_SIOCGIFFLAGS, _SIOCSIFFLAGS, _SIOCGIFHWADDR = 0x8913, 0x8914, 0x8927
_IFF_UP = 0x1
_GLOBAL_SCOPE = "00"  # In /proc/net/if_inet6.
_NETMASK_COLUMN = 7  # In /proc/net/route, whose first column is the interface name.
_IW_TIMEOUT_S = 10
_IFREQ = struct.Struct("16sH22x")


class UnusableInterfaceError(SnifferError):
    """A permanent failure: a retry will not succeed."""


class InterfaceIdentity(NamedTuple):
    """Identifies an interface across renames. An index is unique only within one namespace."""

    namespace_id: int | None
    interface_index: int  # Not reused after a replug.
    adapter_id: str | None


class InterfaceState(NamedTuple):
    identity: InterfaceIdentity
    is_monitor: bool
    is_up: bool


def _call_ioctl(name: str, request: int, value: int = 0) -> int:
    """Issue an interface ioctl, and return the 16-bit field that follows the name in the reply."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control_socket:
            reply = fcntl.ioctl(control_socket, request, _IFREQ.pack(os.fsencode(name), value))
    except PermissionError:
        raise UnusableInterfaceError(f"not allowed to change {name}; {PERMISSION_HINT}") from None
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise SnifferError(
                f"there is no interface {name}; plug the adapter in, or find its name with `iw dev`"
            ) from None
        hint = "; run `rfkill unblock wifi`" if "rf-kill" in str(error).lower() else ""
        raise SnifferError(f"cannot set up {name}: {error.strerror}{hint}") from None
    return int(_IFREQ.unpack(reply)[1])


def get_monitor_link_type(name: str) -> int | None:
    """Return the pcap link type of the interface's frames, or None if not in monitor mode."""
    return LINK_TYPE_BY_HARDWARE_TYPE.get(_call_ioctl(name, _SIOCGIFHWADDR))


def is_up(name: str) -> bool:
    return bool(_call_ioctl(name, _SIOCGIFFLAGS) & _IFF_UP)


def set_link_state(name: str, up: bool) -> None:
    if is_up(name) != up:
        _call_ioctl(name, _SIOCSIFFLAGS, _call_ioctl(name, _SIOCGIFFLAGS) ^ _IFF_UP)


def read_frame_count(name: str) -> int:
    """Return the interface's received frame count, including frames that the filter rejects."""
    rows = (line.split(":", 1) for line in (PROC_NET / "dev").read_text().splitlines()[2:])
    return next((int(counters.split()[1]) for label, counters in rows if label.strip() == name), 0)


def _list_routed_interfaces() -> set[str]:
    """Return the interfaces with a route, a global IPv6 address, or a bridge or bond master."""
    names = {name for name, *_ in _read_table("route")[1:]}
    names |= {name for _, _, _, scope, _, name in _read_table("if_inet6") if scope == _GLOBAL_SCOPE}
    return names | {path.parent.name for path in SYSFS_NET.glob("*/master")}


def has_default_route() -> bool:
    """Return whether an interface whose operstate is "up" has a default route.

    That excludes tunnels ("unknown") and unplugged cables ("down").
    """
    names = {row[0] for row in _read_table("route")[1:] if row[_NETMASK_COLUMN] == "00000000"}
    names |= {
        name for _, prefix_length, *_, name in _read_table("ipv6_route") if prefix_length == "00"
    }
    return any((SYSFS_NET / name / "operstate").read_text() == "up\n" for name in names - {"*"})


def _read_table(filename: str) -> list[list[str]]:
    path = PROC_NET / filename  # The IPv6 tables are absent when IPv6 is disabled.
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def require_monitor_capable(name: str) -> None:
    """Raise unless the interface is in monitor mode, or supports it and is not in use."""
    if get_monitor_link_type(name):
        return
    try:
        info = dict(re.findall(r"(?m)^\t(\w+) (.*)", _run_iw_on_interface(name, "info")))
    except SnifferError as error:
        raise UnusableInterfaceError(f"cannot put {name} in monitor mode: {error}") from None
    if name in _list_routed_interfaces() or "ssid" in info or info.get("type") != "managed":
        raise UnusableInterfaceError(
            f"{name} carries this machine's network, which monitor mode would cut; use a"
            " second adapter"
        )
    capabilities = _run_iw(f"phy#{info.get('wiphy')}", "info")
    if not re.search(r"Supported interface modes:(\s+\* .*)*?\s+\* monitor\b", capabilities):
        raise UnusableInterfaceError(
            f"{name} does not support monitor mode; use an adapter that does, such as one with an"
            " mt7612u"
        )


def read_adapter_id(name: str) -> str | None:
    """Return the radio's permanent MAC address, or None if `name` is not a Wi-Fi interface."""
    directory = SYSFS_NET / name
    try:
        address = (directory / "phy80211" / "macaddress").read_text().strip()
    except OSError:
        return None
    # Some drivers report an all-zero address. The device path then identifies the USB port.
    return address if address.strip("0:") else str((directory / "device").resolve())


def _read_identity(name: str) -> InterfaceIdentity:
    # The file is absent if the kernel was built without network namespaces.
    namespace_id = _NAMESPACE_FILE.stat().st_ino if _NAMESPACE_FILE.exists() else None
    return InterfaceIdentity(namespace_id, socket.if_nametoindex(name), read_adapter_id(name))


def read_state(name: str) -> InterfaceState:
    is_monitor = bool(get_monitor_link_type(name))
    return InterfaceState(_read_identity(name), is_monitor, is_up(name))


def restore_state(state: InterfaceState) -> None:
    """Undo `start_monitoring`, unless no interface has `state.identity` any more."""
    name = dict(socket.if_nameindex()).get(state.identity.interface_index)
    if name is None or _read_identity(name) != state.identity:
        return
    try:
        if get_monitor_link_type(name) and not state.is_monitor:
            set_link_state(name, False)
            _run_iw_on_interface(name, "set", "type", "managed")
    finally:
        set_link_state(name, state.is_up)


def start_monitoring(name: str) -> int:
    """Put the interface in monitor mode and up, and return its link type.

    The caller calls `require_monitor_capable` and `read_state` first.
    """
    if not get_monitor_link_type(name):
        set_link_state(name, False)
        try:
            _run_iw_on_interface(name, "set", "type", "monitor")
        except SnifferError as error:
            raise SnifferError(f"cannot put {name} in monitor mode: {error}") from None
    set_link_state(name, True)
    if not (link_type := get_monitor_link_type(name)):
        raise SnifferError(f"{name} left monitor mode; run `nmcli device set {name} managed no`")
    return link_type


def set_frequency(name: str, frequency_mhz: int) -> None:
    _run_iw_on_interface(name, "set", "freq", str(frequency_mhz))


def _run_iw_on_interface(name: str, *arguments: str) -> str:
    return _run_iw("dev", name, *arguments)


def _run_iw(*arguments: str) -> str:
    executable = shutil.which("iw", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if executable is None:
        raise SnifferError("the iw command is missing; install the package iw")
    try:
        result = subprocess.run(
            [executable, *arguments],
            capture_output=True,
            text=True,
            timeout=_IW_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SnifferError(
            f"`iw {' '.join(arguments)}` timed out after {_IW_TIMEOUT_S} s"
        ) from None
    if result.returncode:
        cause = result.stderr.strip().partition("\n")[0].removeprefix("command failed: ")
        raise SnifferError("it is not a Wi-Fi radio" if arguments[-1] == "info" else cause)
    return result.stdout
