"""Map enrolled addresses to their names, and drop excluded ones, before tracking."""

import time

import numpy as np

from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import ReadingArray
from probetrack.site.privacy import DAY_S
from probetrack.store.enrolled import list_enrolments
from probetrack.store.keys import ensure_day_keys
from probetrack.worker.stage import RunContext
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer


class EnrolmentMapper:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        with context.backend.database.connect() as connection:
            self._enrolments = list_enrolments(connection, context.site.key)
        for enrolment in self._enrolments:
            if enrolment.name is not None:
                context.enrolled_names[encode_device_name(enrolment.name)] = enrolment.name
        # By pseudonym: the index of its enrolment, and the end time of its key.
        self._enrolment_by_pseudonym: dict[int, tuple[int, float]] = {}
        self._rehash_time = 0.0
        self._device_numbers = np.array(
            [encode_device_name(enrolment.name or "") for enrolment in self._enrolments]
        )
        self._is_excluded = np.array([enrolment.name is None for enrolment in self._enrolments])

    def apply_enrolments(self, readings: ReadingArray) -> ReadingArray:
        """Return `readings` without excluded devices. Enrolled ones are renumbered in place."""
        if not (self._enrolments and len(readings)):
            return readings
        if (now := time.time()) >= self._rehash_time:
            self._hash_addresses(now)
        indexes = np.searchsorted(self._sorted_pseudonyms, readings["device"]) % len(
            self._sorted_pseudonyms
        )
        rows = np.flatnonzero(self._sorted_pseudonyms[indexes] == readings["device"])
        if not len(rows):
            return readings
        enrolment_indexes = self._enrolment_indexes[indexes[rows]]
        readings["device"][rows], readings["randomized"][rows] = (
            self._device_numbers[enrolment_indexes],
            False,
        )
        self._context.labels.update(self._context.enrolled_names)
        return np.delete(readings, rows[self._is_excluded[enrolment_indexes]])

    def _hash_addresses(self, now: float) -> None:
        """Use today's and tomorrow's keys. Old pseudonyms stay a day, for late readings."""
        with self._context.backend.database.begin() as connection:
            keys = ensure_day_keys(connection, self._context.site, now)[:2]
        self._enrolment_by_pseudonym = {
            pseudonym: (index, key_end)
            for pseudonym, (index, key_end) in self._enrolment_by_pseudonym.items()
            if key_end > now - DAY_S
        }
        for key in keys:
            pseudonyms = Pseudonymizer(key.key)
            for index, enrolment in enumerate(self._enrolments):
                self._enrolment_by_pseudonym[pseudonyms.hash_address(enrolment.address)] = (
                    index,
                    key.end,
                )
        self._rehash_time = keys[0].end
        self._sorted_pseudonyms = np.array(sorted(self._enrolment_by_pseudonym))
        self._enrolment_indexes = np.array(
            [
                self._enrolment_by_pseudonym[device][0]
                for device in sorted(self._enrolment_by_pseudonym)
            ]
        )
