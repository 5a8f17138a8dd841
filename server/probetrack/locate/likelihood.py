"""The measurement model: the likelihood of a burst's RSSI values and detections in each cell."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probetrack.common.jit import routine
from probetrack.common.records import Floats, MeasurementArray
from probetrack.locate.fast_math import f32, log

# Fading lowers RSSI more than it raises it, so the residual follows a two-piece Student's t
# distribution. In standard deviations: its mode, and its scales above and below the mode.
RESIDUAL_MODE, RESIDUAL_SCALE_ABOVE, RESIDUAL_SCALE_BELOW = 0.3, 0.68, 1.1
DEGREES_OF_FREEDOM = 10.0
# The number of factors multiplied before each logarithm; this many cannot overflow float32.
_TERMS_PER_LOG = 8

# A probe sent on an adjacent channel is attenuated by at least this much at all sniffers.
OFF_CHANNEL_ATTENUATION_DB = 18.0

SCAN_GAP_S, MAX_SCAN_S = 1.0, 2.0
MAX_SCAN_MEASUREMENTS = 24  # the measurements of a scan that a track stores
# The first few repeats of a scan are still informative, so a scan's weight is at least this
# fraction of the previous scan's.
_MIN_WEIGHT_RATIO = 0.75
# The fields that `update_scan` needs in a track's state. They are part of the checkpoint format.
SCAN_FIELDS = [
    ("time", "f8"),  # of the latest burst
    ("scan_start", "f8"),
    ("scan_count", "i8"),  # the number of measurements in the current scan
    ("scan_weight", "f4"),
    ("scan_sniffers", "i2", MAX_SCAN_MEASUREMENTS),
    ("scan_dbm", "i1", MAX_SCAN_MEASUREMENTS),
]
type ScanStateArray = NDArray[Any]  # any dtype that includes SCAN_FIELDS

# The rows of the output of `compute_log_likelihood`. The last is scratch space.
LOG_LIKELIHOOD, GAIN_SHIFT, GAIN_PRECISION, _PRODUCT = range(4)
LIKELIHOOD_ROW_COUNT = 4


class MeasurementModel(NamedTuple):
    """The measurement model at N cells or blocks, in float32."""

    rssi_dbm: Floats  # (S, N) the expected RSSI
    inverse_std: Floats  # (S, N) 1 / the standard deviation of one reading
    detection_term: Floats  # (S, N) log(detection odds) + log(inverse_std)
    # (detection counts, N) the log factor that turns the product of the detecting sniffers' odds
    # into the probability that exactly those sniffers detect the scan
    missed_detection_term: Floats


class Scan(NamedTuple):
    """A burst's role in its scan, which may consist of several bursts."""

    # the likelihood's exponent: below 1 if errors correlate with the previous scan's
    weight: float
    previous_measurement_count: int  # the number of measurements in the scan's earlier bursts


class GainEstimate(NamedTuple):
    """A Gaussian estimate of a device's gain."""

    mean_db: float
    variance: float


@routine
def update_scan(
    state: ScanStateArray,
    is_new_track: bool,
    time: float,
    measurements: MeasurementArray,
    correlation_time_s: float,
) -> Scan:
    """Add a burst to the current scan in `state`, or start a new scan with it.

    A scan ends after a gap of SCAN_GAP_S, after MAX_SCAN_S, or when a sniffer repeats. A scan that
    starts gap_s after the previous one has the weight gap_s / (gap_s + correlation_time_s).
    """
    is_same_scan = (
        not is_new_track
        and time - state["time"] < SCAN_GAP_S
        and time - state["scan_start"] < MAX_SCAN_S
    )
    stored_sniffers, stored_rssi_dbm = state["scan_sniffers"], state["scan_dbm"]
    for stored_index in range(min(int(state["scan_count"]), MAX_SCAN_MEASUREMENTS)):
        for i in range(len(measurements) if is_same_scan else 0):
            is_same_scan &= measurements[i]["sniffer"] != stored_sniffers[stored_index]
    if not is_same_scan:
        gap_s = max(time - state["scan_start"], 0.01)
        weight = max(gap_s / (gap_s + correlation_time_s), _MIN_WEIGHT_RATIO * state["scan_weight"])
        state["scan_weight"] = 1.0 if is_new_track else weight
        state["scan_start"], state["scan_count"] = time, 0
    previous_count = int(state["scan_count"])
    for i in range(min(len(measurements), MAX_SCAN_MEASUREMENTS - previous_count)):
        stored_sniffers[previous_count + i] = measurements[i]["sniffer"]
        stored_rssi_dbm[previous_count + i] = min(max(int(measurements[i]["rssi"] - 0.5), -128), 0)
    state["time"], state["scan_count"] = time, previous_count + len(measurements)
    return Scan(np.float64(state["scan_weight"]), previous_count)


@routine
def copy_scan_measurements(state: ScanStateArray, measurements: MeasurementArray) -> None:
    """Fill `measurements` with the first measurements of the current scan, rounded to 1 dB."""
    for i in range(len(measurements)):
        measurements[i]["sniffer"] = state["scan_sniffers"][i]
        measurements[i]["rssi"] = state["scan_dbm"][i]
        measurements[i]["readings"] = 1


@routine
def compute_precision_factor(reading_count: int) -> float:
    """Return the precision of a mean of `reading_count` readings, relative to one reading.

    70% of the variance is common to the readings and does not average out.
    """
    return 1 / (0.7 + 0.3 / max(reading_count, 1))


@routine
def compute_max_residual_db(
    model: MeasurementModel, index: int, measurements: MeasurementArray
) -> float:
    """Return the maximum over `measurements` of measured minus expected RSSI at cell `index`."""
    max_residual_db = -np.inf
    for i in range(len(measurements)):
        max_residual_db = max(
            max_residual_db,
            measurements[i]["rssi"] - model.rssi_dbm[measurements[i]["sniffer"], index],
        )
    return max_residual_db


@routine
def compute_log_likelihood(
    model: MeasurementModel,
    measurements: MeasurementArray,
    scan: Scan,
    gain: GainEstimate,
    start: int,
    end: int,
    out: Floats,
) -> np.float32:
    """Fill `out[:, start:end]`, and return the maximum log-likelihood truncated to an integer.

    `out` is (LIKELIHOOD_ROW_COUNT, N). This is a profile likelihood: in each cell the gain takes
    its Gaussian MAP value, which is GAIN_SHIFT above `gain.mean_db` and has GAIN_PRECISION. With
    weight w = `scan.weight`, nu = DEGREES_OF_FREEDOM and a = `compute_precision_factor`:

        z = (rssi - gain.mean_db - shift - rssi_dbm) * inverse_std - RESIDUAL_MODE
        log L = w * (missed_detection_term + sum(detection_term)) - shift^2 / (2 * gain.variance)
                - w * (nu + 1) / 2 * sum(log(1 + a * z^2 / (nu * scale(z)^2)))
    """
    expected_dbm, inverse_std, detection_term = (
        model.rssi_dbm,
        model.inverse_std,
        model.detection_term,
    )
    first_cell, end_cell = np.uint64(start), np.uint64(end)
    weight, gain_precision = f32(scan.weight), f32(1 / gain.variance)
    _write_missed_detection_term(
        model.missed_detection_term, scan, len(measurements), start, end, out
    )
    for cell in range(first_cell, end_cell):
        out[GAIN_SHIFT, cell], out[GAIN_PRECISION, cell], out[_PRODUCT, cell] = 0, gain_precision, 1
    for i in range(len(measurements)):
        sniffer = measurements[i]["sniffer"]
        measured_dbm = f32(measurements[i]["rssi"] - gain.mean_db)
        precision_factor = weight * f32(compute_precision_factor(measurements[i]["readings"]))
        for cell in range(first_cell, end_cell):
            precision = precision_factor * inverse_std[sniffer, cell] * inverse_std[sniffer, cell]
            out[GAIN_SHIFT, cell] += precision * (measured_dbm - expected_dbm[sniffer, cell])
            out[GAIN_PRECISION, cell] += precision
            out[LOG_LIKELIHOOD, cell] += weight * detection_term[sniffer, cell]
    for cell in range(first_cell, end_cell):
        shift_db = out[GAIN_SHIFT, cell] / out[GAIN_PRECISION, cell]
        out[GAIN_SHIFT, cell] = shift_db
        out[LOG_LIKELIHOOD, cell] -= f32(0.5) * gain_precision * shift_db * shift_db
    # Second pass: the Student's t terms, given each cell's gain.
    t_exponent = weight * f32((DEGREES_OF_FREEDOM + 1) / 2)
    for i in range(len(measurements)):
        sniffer = measurements[i]["sniffer"]
        measured_dbm = f32(measurements[i]["rssi"] - gain.mean_db)
        t_factor = f32(compute_precision_factor(measurements[i]["readings"]) / DEGREES_OF_FREEDOM)
        precision_above, precision_below = (
            f32(1 / RESIDUAL_SCALE_ABOVE**2),
            f32(1 / RESIDUAL_SCALE_BELOW**2),
        )
        for cell in range(first_cell, end_cell):
            residual_db = measured_dbm - expected_dbm[sniffer, cell] - out[GAIN_SHIFT, cell]
            z = residual_db * inverse_std[sniffer, cell] - f32(RESIDUAL_MODE)
            out[_PRODUCT, cell] *= f32(1) + t_factor * z * z * (
                precision_below + (precision_above - precision_below) * f32(z > f32(0))
            )
        if i % _TERMS_PER_LOG == _TERMS_PER_LOG - 1 or i == len(measurements) - 1:
            for cell in range(first_cell, end_cell):
                out[LOG_LIKELIHOOD, cell] -= t_exponent * log(out[_PRODUCT, cell])
                out[_PRODUCT, cell] = 1
    return _find_max_log_likelihood(out, start, end)


@routine
def compute_detection_log_likelihood(
    model: MeasurementModel,
    measurements: MeasurementArray,
    scan: Scan,
    start: int,
    end: int,
    out: Floats,
) -> np.float32:
    """Like `compute_log_likelihood`, but ignore RSSI and write only the LOG_LIKELIHOOD row."""
    inverse_std, detection_term, weight = model.inverse_std, model.detection_term, f32(scan.weight)
    _write_missed_detection_term(
        model.missed_detection_term, scan, len(measurements), start, end, out
    )
    for i in range(len(measurements)):
        sniffer = measurements[i]["sniffer"]
        for cell in range(np.uint64(start), np.uint64(end)):
            out[LOG_LIKELIHOOD, cell] += weight * (
                detection_term[sniffer, cell] - log(inverse_std[sniffer, cell])
            )
    return _find_max_log_likelihood(out, start, end)


@routine
def _write_missed_detection_term(
    table: Floats, scan: Scan, measurement_count: int, start: int, end: int, out: Floats
) -> None:
    """Initialise the LOG_LIKELIHOOD row with the missed-detection term.

    A later burst of a scan subtracts the term of the earlier bursts, so that it counts once.
    """
    max_count = len(table) - 1
    previous_count = min(scan.previous_measurement_count, max_count)
    total_count = min(scan.previous_measurement_count + measurement_count, max_count)
    has_previous = f32(scan.previous_measurement_count > 0)
    # Extrapolate linearly beyond the table's last row.
    overflow_count = f32(measurement_count - (total_count - previous_count))
    weight = f32(scan.weight)
    for cell in range(np.uint64(start), np.uint64(end)):
        slope = table[max_count, cell] - table[max_count - 1, cell]
        increment = (
            table[total_count, cell]
            - has_previous * table[previous_count, cell]
            + overflow_count * slope
        )
        out[LOG_LIKELIHOOD, cell] = weight * increment


@routine
def _find_max_log_likelihood(out: Floats, start: int, end: int) -> np.float32:
    # LLVM vectorises a maximum over integers, but not over floats.
    maximum = np.int32(-(2**30))
    for cell in range(np.uint64(start), np.uint64(end)):
        maximum = max(maximum, np.int32(max(out[LOG_LIKELIHOOD, cell], f32(-(2**30)))))
    return f32(maximum)
