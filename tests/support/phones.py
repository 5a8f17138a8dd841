"""The eleven real phones of ../shared/phones, and the precision and recall of address links."""

from typing import NamedTuple

import numpy as np

from probetrack.common.records import READING
from probetrack_sniffer.capture.capture_file import CaptureReader
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer
from tests.support.shared_data import SHARED_DIRECTORY

CHANNEL_1_MHZ = 2412
START = 1_700_040_000.0


def read_phones():
    """Return each phone's readings in time order, under one key so that signatures compare.

    The dataset scrambled the bit that marks a randomised address, so all are marked as randomised.
    """
    pseudonyms, phones = Pseudonymizer(bytes(32)), {}
    for path in sorted((SHARED_DIRECTORY / "phones").glob("*.pcap.gz")):
        with path.open("rb") as file:
            rows = [
                (
                    time,
                    pseudonyms.hash_address(probe.address),
                    pseudonyms.hash_fingerprint(probe.fingerprint),
                    probe.rssi,
                    probe.frequency,
                    probe.sequence,
                    True,
                    0,
                )
                for time, probe in CaptureReader(file, str(path), print).read_probes()
            ]
        phones[path.name.removesuffix(".pcap.gz")] = np.sort(np.array(rows, READING), order="time")
    return phones


def overlap_recordings(phones, seed, duration_s=1_000):
    """Return each phone's first `duration_s`, shifted to overlap, and each address's phone.

    A gap of over five minutes in a recording is shortened to one minute.
    """
    rng, parts = np.random.default_rng(seed), []
    for readings in phones:
        gaps_s = np.diff(readings["time"], prepend=readings["time"][0])
        elapsed_s = np.cumsum(np.where(gaps_s > 300, 60, gaps_s))
        parts.append(readings[elapsed_s < duration_s])
        parts[-1]["time"] = START + rng.uniform(0, 60) + elapsed_s[elapsed_s < duration_s]
    phone_by_address = {
        device: i for i, part in enumerate(parts) for device in part["device"].tolist()
    }
    return np.concatenate(parts), phone_by_address


class LinkScore(NamedTuple):
    device_count: int
    address_count: int
    visit_count: int
    link_count: int  # address changes within a visit
    correct_link_count: int  # those between two addresses of one device

    @property
    def precision(self):
        return self.correct_link_count / max(self.link_count, 1)

    @property
    def recall(self):
        """The fraction made of the links that would join all of each device's addresses."""
        return self.correct_link_count / (self.address_count - self.device_count)


def score_links(positions, radios):
    """Score `positions`, in pipeline order, against the true radio of each one in `radios`."""
    visit_rows = np.flatnonzero(positions["visit"])
    visit_rows = visit_rows[np.argsort(positions["visit"][visit_rows], kind="stable")]
    visit, device, radio = (
        positions["visit"][visit_rows],
        positions["device"][visit_rows],
        radios[visit_rows],
    )
    is_link = (np.diff(visit) == 0) & (device[1:] != device[:-1])
    distinct_counts = (len(np.unique(column)) for column in (radio, device, visit))
    is_correct = is_link & (np.diff(radio) == 0)
    return LinkScore(*distinct_counts, int(is_link.sum()), int(is_correct.sum()))
