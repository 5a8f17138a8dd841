"""The probing behaviour of eleven real phones, captured at close range on channel 1.

The statistics summarise GiovanniBaccichet/ProbingPatternsDataset (Politecnico di Milano): iOS 15
and 16 and Android 13. A scan is a phone's probes up to a gap of SCAN_GAP_S.
"""

from typing import NamedTuple

SCAN_GAP_S = 2.0
QUANTILES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
# The gap between two addresses of one scan at QUANTILES, pooled over the phones.
ADDRESS_GAPS_S = (0.017, 0.026, 0.07, 0.122, 0.259, 0.519, 1.845)
PROBE_GAP_S = 0.02
# The range of a continuing sequence number's step between scans, due to probes on other channels.
SEQUENCE_STEP_RANGE = (4, 32)


class ProbeProfile(NamedTuple):
    scan_gaps_s: tuple[float, ...]  # at QUANTILES
    addresses_per_scan: float  # mean
    probes_per_address: float  # mean, within a scan
    # The probability that the sequence number continues across an address change, and within one
    # address.
    cross_address_continuity: float
    same_address_continuity: float
    off_channel_fraction: float  # of probes 20 dB or more below the phone's typical RSSI
    signature: int  # phones with the same value sent the same information elements
    alternate_signature: int
    alternate_signature_fraction: float


PROBE_PROFILES = {
    "OppoFindX3Neo-A": ProbeProfile((5, 8, 14, 20, 43, 60, 60), 1.0, 27.67, 0, 1, 0, 1, 2, 0.27),
    "S21Ultra-M": ProbeProfile((2, 8, 14, 42, 82, 118, 120), 1.09, 1.83, 0, 1, 0, 3, 3, 0),
    "iPhone11-B": ProbeProfile((2, 5, 19, 47, 78, 94, 167), 1.94, 1.75, 0.01, 0.69, 0, 4, 4, 0),
    "iPhone11-C": ProbeProfile((2, 3, 8, 39, 62, 90, 132), 1.89, 1.52, 0.01, 0.96, 0, 4, 4, 0),
    "iPhone11-F": ProbeProfile((55, 64, 73, 107, 114, 153, 191), 1.0, 1.91, 0, 1, 0.05, 4, 4, 0),
    "iPhone11-M": ProbeProfile(
        (2, 7, 17, 38, 97, 145, 196), 2.94, 1.25, 0.01, 0.88, 0.43, 5, 4, 0.43
    ),
    "iPhone12-M": ProbeProfile(
        (2, 2, 3, 16, 34, 69, 122), 2.04, 1.88, 0.01, 0.77, 0.03, 6, 4, 0.08
    ),
    "iPhone12Pro-C": ProbeProfile((79, 87, 92, 131, 157, 173, 204), 1.0, 2.05, 0, 1, 0.05, 7, 7, 0),
    "iPhone7-F": ProbeProfile((4, 4, 4, 39, 86, 135, 270), 1.33, 4.96, 1, 1, 0.25, 8, 8, 0),
    "iPhoneXR-A": ProbeProfile((59, 97, 148, 199, 255, 270, 270), 1.14, 3.5, 0.14, 1, 0, 9, 9, 0),
    "iPhoneXR-L": ProbeProfile((3, 3, 7, 26, 57, 58, 60), 2.43, 7.4, 0.04, 1, 0.65, 9, 10, 0.02),
}
