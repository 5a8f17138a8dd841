"""Replace the MAC addresses in a replayed file, so that none is sent to the server."""

import secrets
from typing import Any

import numpy as np

from probetrack.common.identifiers import encode_device_name
from probetrack.files.sorted_recording import RecordingSegment
from probetrack.site.days import DaySchedule, group_by_key_day
from probetrack_sniffer.protocol.pseudonyms import KEY_BYTES, Pseudonymizer, parse_address


class AddressPseudonymizer:
    """Names enrolled addresses, drops excluded ones, and hashes the rest with a daily key."""

    def __init__(self, enrolments: list[Any], day_schedule: DaySchedule) -> None:
        self._names_by_address = {
            parse_address(entry["address"]): entry["name"] for entry in enrolments
        }
        self._listed_addresses = {
            encode_device_name(address.hex(":")): address
            for address in self._names_by_address
            if address
        }
        self._day_schedule = day_schedule
        self._keys: dict[float, Pseudonymizer] = {}  # by key day; random and never stored

    @property
    def has_hashed(self) -> bool:
        return bool(self._keys)

    @property
    def devices_by_address(self) -> dict[int, int]:
        """The device ids that a capture's enrolled and excluded addresses must get when read."""
        return {int.from_bytes(address): d for d, address in self._listed_addresses.items()}

    def pseudonymize_segment(self, segment: RecordingSegment) -> RecordingSegment:
        readings, watermark, labels = segment
        addresses = {
            device: address for device, label in labels.items() if (address := parse_address(label))
        }
        # A capture has no labels.
        listed_ids = np.fromiter(self._listed_addresses, np.int64)
        for device in listed_ids[np.isin(listed_ids, readings["device"])].tolist():
            addresses[device] = self._listed_addresses[device]
        labels = {device: name for device, name in labels.items() if device not in addresses}
        listed_devices = [
            device for device in addresses if addresses[device] in self._names_by_address
        ]
        for device in listed_devices:
            name = self._names_by_address[addresses.pop(device)]
            is_device = readings["device"] == device
            if name is None:  # excluded
                readings = readings.compress(~is_device)
            else:
                readings["device"][is_device] = encode_device_name(name, labels)
                readings["randomized"][is_device] = False
        devices = readings["device"]
        rows = np.flatnonzero(np.isin(devices, np.fromiter(addresses, np.int64)))
        for day, day_indexes in group_by_key_day(readings["time"][rows], self._day_schedule):
            key = self._keys.setdefault(day, Pseudonymizer(secrets.token_bytes(KEY_BYTES)))
            unique_devices, inverse_indexes = np.unique(
                devices[rows[day_indexes]], return_inverse=True
            )
            pseudonyms = [key.hash_address(addresses[device]) for device in unique_devices.tolist()]
            devices[rows[day_indexes]] = np.array(pseudonyms)[inverse_indexes]
        return RecordingSegment(readings, watermark, labels)
