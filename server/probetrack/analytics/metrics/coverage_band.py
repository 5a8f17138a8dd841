"""The coverage term of the occupancy interval."""

from collections.abc import Mapping

import numpy as np

from probetrack.analytics.occupancy_model import OccupancyEstimate
from probetrack.common.records import Floats

# Keeps the interval finite for an area that no remaining sniffer reaches.
_MAX_MISSED_FRACTION = 0.98


def widen_for_outages(
    estimate: OccupancyEstimate, values: Mapping[str, Floats]
) -> OccupancyEstimate:
    """Raise the upper bound by the scans that offline sniffers missed, given the sums `values`.

    The estimate itself is not scaled, because an area's people need not be spread evenly.
    """
    missed_fraction = values["missed_s"] / np.maximum(values["listened_s"], 1)
    return estimate._replace(
        high=estimate.high / (1 - missed_fraction.clip(0, _MAX_MISSED_FRACTION))
    )
