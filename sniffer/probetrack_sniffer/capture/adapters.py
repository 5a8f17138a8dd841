"""Selecting the Wi-Fi adapter to capture on, and finding it again after a reboot or a rename."""

import socket
from collections.abc import Sequence
from pathlib import Path

from probetrack_sniffer.capture import interfaces
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.state import read_json, write_json

# Maps each --interface name to the id of its adapter.
ADAPTERS_FILE = "adapters.json"
_DEFAULT_KEY = ""  # The entry that applies without --interface.


def find_interface(requested_name: str | None, state_directory: Path) -> str:
    """Return the current name of the interface to capture on. Nothing is modified."""
    path = state_directory / ADAPTERS_FILE
    adapter_id = (read_json(path) or {}).get(requested_name or _DEFAULT_KEY)
    if adapter_id is None:
        return requested_name or find_radio()
    if not (names := _list_interfaces(adapter_id)):
        raise SnifferError(
            f"the adapter {adapter_id} is missing; plug it in, or select another by running"
            f" `probetrack-sniffer install` again or deleting {path}"
        )
    return next(filter(interfaces.get_monitor_link_type, names), names[0])


def save_adapters(requested_names: Sequence[str], state_directory: Path) -> None:
    """Replace the saved adapters with those that now have `requested_names`."""
    adapter_ids = {name: _get_exclusive_adapter_id(name) for name in requested_names}
    known_ids = {name: adapter_id for name, adapter_id in adapter_ids.items() if adapter_id}
    write_json(state_directory / ADAPTERS_FILE, known_ids)


def save_default_adapter(name: str, state_directory: Path) -> None:
    """Save the adapter of interface `name` as the one to use without --interface."""
    path, adapter_id = state_directory / ADAPTERS_FILE, _get_exclusive_adapter_id(name)
    saved_ids = read_json(path) or {}
    if adapter_id and _is_usb(name) and _DEFAULT_KEY not in saved_ids:
        write_json(path, saved_ids | {_DEFAULT_KEY: adapter_id})


def find_radio() -> str:
    """Select the one interface in monitor mode, else the one USB adapter that is safe to use."""
    names = [name for _, name in socket.if_nameindex()]
    candidates = [name for name in names if interfaces.get_monitor_link_type(name)]
    rejections = []
    if not candidates:
        for name in filter(interfaces.read_adapter_id, names):
            try:
                _require_spare_adapter(name)
            except SnifferError as error:
                rejections.append(str(error))
            else:
                candidates.append(name)
    candidates = list(filter(_is_usb, candidates)) or candidates
    if len(candidates) > 1:
        raise interfaces.UnusableInterfaceError(
            f"there are several radios ({', '.join(candidates)}); give --interface"
        )
    if not candidates:
        reasons = "".join(f" ({rejection})" for rejection in rejections)
        raise SnifferError(
            f"there is no spare Wi-Fi radio{reasons}; plug in an adapter, or give --interface"
        )
    return candidates[0]


def _require_spare_adapter(name: str) -> None:
    """Raise SnifferError unless `name` is a USB adapter that cannot be the machine's uplink.

    An uplink has no route until it connects, so the absence of a route is not sufficient.
    """
    if not _is_usb(name):
        raise SnifferError(f"{name} is built in, and could be this machine's uplink")
    if not _get_exclusive_adapter_id(name):
        raise SnifferError(f"{name} shares its radio with another interface")
    interfaces.require_monitor_capable(name)
    if not interfaces.has_default_route():
        raise SnifferError(f"{name} could be this machine's uplink: there is no default route yet")


def _get_exclusive_adapter_id(name: str) -> str | None:
    """Return None if the radio has other interfaces, since its id would match those as well."""
    adapter_id = interfaces.read_adapter_id(name)
    return adapter_id if adapter_id and _list_interfaces(adapter_id) == [name] else None


def _list_interfaces(adapter_id: str) -> list[str]:
    return [
        name for _, name in socket.if_nameindex() if interfaces.read_adapter_id(name) == adapter_id
    ]


def _is_usb(name: str) -> bool:
    return (interfaces.SYSFS_NET / name / "device" / "subsystem").resolve().name == "usb"
