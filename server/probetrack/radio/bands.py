"""Wi-Fi bands: a device is several dB weaker at 5 and 6 GHz than at 2.4 GHz."""

import numpy as np

from probetrack.common.records import Floats, Ints, MeasurementArray, ReadingArray

BANDS = ("2.4 GHz", "5 GHz", "6 GHz")
UNKNOWN_BAND = len(BANDS)
_BAND_EDGES_MHZ = (3_000, 5_925)


def get_band_index(frequency_mhz: Ints) -> Ints:
    """Return indexes into BANDS, or UNKNOWN_BAND where `frequency_mhz` is 0."""
    return np.where(
        frequency_mhz == 0, UNKNOWN_BAND, np.searchsorted(_BAND_EDGES_MHZ, frequency_mhz)
    )


def normalize_band_rssi(
    rows: ReadingArray | MeasurementArray, band_db: Floats
) -> ReadingArray | MeasurementArray:
    """Subtract each row's band offset from its RSSI, to match the radio map's reference band.

    `band_db` is (3,). An unknown band has no offset. `rows` is not modified.
    """
    offsets_db = np.append(band_db, 0.0)[get_band_index(rows["frequency"])]
    if offsets_db.any():
        rows = rows.copy()
        rows["rssi"] -= offsets_db
    return rows
