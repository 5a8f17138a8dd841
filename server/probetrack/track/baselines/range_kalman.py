"""A scalar Kalman filter (filterpy's) on the range to each sniffer, followed by trilateration.

Each filter's state is the RSSI, which is linear in the logarithm of the range, so that the noise
is additive. The state is a random walk with the process noise
Q = (slope_db / range_m)^2 * (DIFFUSION_M2_PER_S * t + (SPEED_M_S * t)^2) over a time t.
"""

from typing import Any

import numpy as np
from filterpy import kalman
from numpy.typing import NDArray

from probetrack.common.records import (
    MEASUREMENT,
    UNKNOWN_SNIFFER,
    Bursts,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.ranges import RANGE_NOISE_DB
from probetrack.locate.simplex import SimplexLocator
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.tracker import AssignedBursts

# The number of filters in a track's state, independently of the number of sniffers.
FILTER_COUNT = 16
DIFFUSION_M2_PER_S, SPEED_M_S = 1.0, 0.7
# The range in Q is clipped to this. Beyond it, movement changes the RSSI mostly by shadowing.
MAX_PROCESS_NOISE_RANGE_M = 5.0
# A sniffer that missed a burst is still used while its variance is at most this many times the
# variance of a measurement.
MAX_VARIANCE_RATIO = 1.5
_INITIAL_VARIANCE_DB2 = 1e8
_IDENTITY = np.eye(FILTER_COUNT)

RANGE_STATE = np.dtype(
    [
        ("time", "f8"),
        ("rssi", "f8", FILTER_COUNT),
        ("variance", "f8", FILTER_COUNT),
        ("sniffer", "i2", FILTER_COUNT),
    ],
    align=True,
)
type RangeStateArray = NDArray[Any]  # RANGE_STATE


class RangeKalmanTracker:
    state_dtype = RANGE_STATE

    def __init__(self, context: TrackingContext) -> None:
        self._locator = SimplexLocator(context, "range-kalman")
        range_model = self._locator.range_model
        self._slopes_db = range_model.db_per_log_m
        sniffers = range(len(self._slopes_db))
        self._rssi_at_1m_dbm = range_model.rssi_at_1m_dbm[range_model.sniffer_floor, sniffers]

    def update(
        self, states: RangeStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        bursts, measurements = assigned.bursts
        filtered_bursts = bursts.copy()
        filtered_bursts["first"] = np.arange(len(bursts)) * FILTER_COUNT
        filtered_measurements = np.zeros(len(bursts) * FILTER_COUNT, MEASUREMENT)
        for i, burst in enumerate(bursts):
            state = states[assigned.state_indexes[i]]
            if assigned.is_new_track[i]:
                state["time"], state["sniffer"] = burst["time"], UNKNOWN_SNIFFER
                state["rssi"], state["variance"] = 0.0, _INITIAL_VARIANCE_DB2
            burst_measurements = measurements[burst["first"] :][: burst["count"]]
            self._update_filters(state, burst["time"], burst_measurements)
            usable_filters = np.flatnonzero(
                state["variance"] <= MAX_VARIANCE_RATIO * RANGE_NOISE_DB**2
            )
            output_rows = filtered_measurements[i * FILTER_COUNT :][: len(usable_filters)]
            output_rows["sniffer"] = state["sniffer"][usable_filters]
            output_rows["rssi"] = state["rssi"][usable_filters]
            filtered_bursts["count"][i] = len(usable_filters)
        filtered = Bursts(filtered_bursts, filtered_measurements)
        self._locator.locate(filtered, assigned.online_mask, positions)

    def _update_filters(
        self, state: RangeStateArray, time: float, measurements: MeasurementArray
    ) -> None:
        """Predict all the filters to `time`, and update them with the strongest measurements."""
        strongest = measurements[np.argsort(-measurements["rssi"], kind="stable")[:FILTER_COUNT]]
        sniffers, rssi_dbm, variances = state["sniffer"], state["rssi"], state["variance"]
        # (measurements, FILTER_COUNT), which is also the measurement matrix H.
        is_match = strongest["sniffer"][:, np.newaxis] == sniffers
        # A sniffer with no filter takes over the unmatched filter that has the largest variance.
        for m in np.flatnonzero(~is_match.any(axis=1)):
            evicted = np.argmax(np.where(is_match.any(axis=0), -1.0, variances))
            sniffers[evicted], rssi_dbm[evicted] = strongest[m]["sniffer"], strongest[m]["rssi"]
            variances[evicted], is_match[m, evicted] = _INITIAL_VARIANCE_DB2, True

        slope_db = self._slopes_db[sniffers].clip(1.0)
        range_m = np.exp((self._rssi_at_1m_dbm[sniffers] - rssi_dbm) / slope_db).clip(
            1.0, MAX_PROCESS_NOISE_RANGE_M
        )
        elapsed_s = abs(time - state["time"])
        displacement_m2 = DIFFUSION_M2_PER_S * elapsed_s + (SPEED_M_S * elapsed_s) ** 2
        process_noise = np.diag((slope_db / range_m) ** 2 * displacement_m2)
        mean, covariance = kalman.predict(rssi_dbm, np.diag(variances), _IDENTITY, process_noise)
        measurement_noise = RANGE_NOISE_DB**2 * _IDENTITY[: len(strongest), : len(strongest)]
        observed_dbm = strongest["rssi"].astype(float)
        mean, covariance = kalman.update(
            mean, covariance, observed_dbm, measurement_noise, is_match.astype(float)
        )
        state["time"], state["rssi"], state["variance"] = time, mean, covariance.diagonal()
