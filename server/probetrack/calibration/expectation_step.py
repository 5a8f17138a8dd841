"""The expectation step of self-calibration: soft assignment of unlabelled scans to coarse cells."""

from typing import NamedTuple

import numpy as np

from probetrack.calibration.forward_backward import ForwardBackwardSmoother
from probetrack.calibration.likelihood import ORIGIN_DBM, compute_scan_likelihood
from probetrack.calibration.samples import Samples, build_coarse_cells, count_point_pairs
from probetrack.calibration.scans import Scans, compute_group_means
from probetrack.calibration.strategies import SnifferLayout
from probetrack.common.records import Bools, Floats, Ints
from probetrack.radio.detection import MIN_DETECTION_PROBABILITY
from probetrack.radio.model import MAX_POINT_PAIRS, RadioModel
from probetrack.radio.radio_map import DEVICE_GAIN_STD_DB
from probetrack.radio.signal_field import Prediction, SignalField

CELLS_PER_FLOOR, MAX_CELLS = 600, 2_000
MAX_SCANS = 5_000
# Tracks are cut into segments of this length, which are kept, dropped or held out as a unit.
SEGMENT_S = 60.0
# Tracks are more informative than single scans, so subsampling takes several segments at a time.
SEGMENTS_PER_ROUND = 8
# Standard deviation of a device's gain between scans, caused by the hand and the body.
BODY_LOSS_STD_DB = 2.0
# Cells and rows with a lower expected count are dropped from the samples.
MIN_EXPECTED_SCANS = 0.02


class Expectation(NamedTuple):
    samples: Samples  # with device gains and `mean_gain_db` subtracted
    mean_gain_db: float  # over the devices
    noise_db: float  # standard deviation of readings about the model
    log_likelihood: Floats  # (segments,) under the model


def assign_segments(scans: Scans) -> Ints:
    """Return each scan's segment index, (T,). Segments are ordered by device and time."""
    interval = ((scans.time - scans.time.min()) // SEGMENT_S).astype(np.int64)
    segment: Ints = np.unique(scans.device << 32 | interval, return_inverse=True)[1]
    return segment


def subsample_scans(scans: Scans) -> Scans:
    """Keep up to MAX_SCANS, round-robin over the devices so that no fixture dominates."""
    segment = assign_segments(scans)
    device = compute_group_means(segment, scans.device)
    tiebreaker = np.random.default_rng(0).random(len(device))
    order = np.lexsort((tiebreaker, device))
    rank_in_device = np.empty(len(device))
    rank_in_device[order] = np.arange(len(device)) - np.searchsorted(device, device)
    order = np.argsort(rank_in_device // SEGMENTS_PER_ROUND + tiebreaker)
    cumulative_scans = np.bincount(segment)[order].cumsum()
    return scans.select_scans(np.isin(segment, order[cumulative_scans <= MAX_SCANS]))


class ExpectationStep:
    """Computes expected counts and mean RSSI at each cell, under the scans' smoothed posteriors.

    Device gains, sniffers' excess variances and the outside prior persist between calls.
    """

    def __init__(self, layout: SnifferLayout, scans: Scans) -> None:
        max_cells = min(CELLS_PER_FLOOR * len(layout.site.floors), MAX_CELLS)
        self._cells, self._prior, self._is_outside = build_coarse_cells(
            layout.site, max_cells, include_outside=True
        )
        self._layout, self._device = layout, scans.device
        self._smoother = ForwardBackwardSmoother(scans, self._cells, self._prior)
        self._segment_of_step = compute_group_means(
            self._smoother.step_of_scan, assign_segments(scans)
        ).astype(int)
        self._rssi_dbm = scans.to_rssi_matrix(layout.sniffer_count)
        self._device_scan_counts = np.bincount(scans.device)[scans.device]  # (T,)
        self._gain_db = np.zeros(len(scans.device))
        self._excess_variance_db2 = np.zeros((layout.sniffer_count, 1), np.float32)

    def compute_expectation(self, model: RadioModel, pass_count: int = 1) -> Expectation:
        """Alternate `pass_count` times between estimating positions and gains, under `model`."""
        field = SignalField(self._layout.site, model, self._layout.building)
        prediction = field.predict_signal(self._cells)
        # A sniffer with no readings was offline, so its missed detections carry no information.
        is_offline = np.isnan(self._rssi_dbm).all(axis=0)
        prediction.detection_probability[is_offline] = MIN_DETECTION_PROBABILITY
        # The initial mean gain matches the mean of all readings to the model's mean.
        weights = (prediction.detection_probability * self._prior)[field.usable]
        expected_dbm = np.average(prediction.dbm[field.usable], weights=weights)
        mean_gain_db = float(np.nanmean(self._rssi_dbm) - expected_dbm)
        for _ in range(pass_count):
            expectation = self._run_pass(
                prediction, field.usable, model.noise.reading_db, mean_gain_db
            )
            mean_gain_db = expectation.mean_gain_db
        return expectation

    def _run_pass(
        self, prediction: Prediction, usable: Bools, noise_db: float, mean_gain_db: float
    ) -> Expectation:
        rssi_dbm = self._rssi_dbm - (self._gain_db + mean_gain_db).astype(np.float32)[:, np.newaxis]
        gain_variance_db2 = DEVICE_GAIN_STD_DB**2 / self._device_scan_counts + BODY_LOSS_STD_DB**2
        likelihood = compute_scan_likelihood(
            np.where(usable, rssi_dbm, np.nan),
            prediction._replace(std_db=np.sqrt(prediction.std_db**2 + self._excess_variance_db2)),
            noise_db,
            np.sqrt(gain_variance_db2)[:, np.newaxis],
        )
        step_posterior, step_log_likelihood = self._smoother.compute_posteriors(
            likelihood.log_likelihood, self._prior
        )
        posterior = step_posterior[self._smoother.step_of_scan]  # (T, C)

        # Sufficient statistics of the RSSI minus the gain, all (S, C).
        detected = np.isfinite(rssi_dbm).T
        rssi_db = np.nan_to_num(rssi_dbm - ORIGIN_DBM).T
        weighted_gain_db = posterior * likelihood.gain_db
        detection_counts = detected @ posterior
        sum_db = rssi_db @ posterior - detected @ weighted_gain_db
        sum_of_squares_db2 = (
            rssi_db**2 @ posterior
            - 2 * rssi_db @ weighted_gain_db
            + detected @ (weighted_gain_db * likelihood.gain_db)
        )

        mean_db = prediction.dbm - ORIGIN_DBM
        squared_error_db2 = (
            sum_of_squares_db2 - 2 * mean_db * sum_db + mean_db**2 * detection_counts
        ).sum(axis=1)
        # Add the gain's posterior variance, since its estimate absorbs part of the error.
        gain_precision = detected.sum(axis=0) / noise_db**2 + 1 / gain_variance_db2
        squared_error_db2 += detected @ (1 / gain_precision)
        variance_db2 = squared_error_db2 / detected.sum(axis=1).clip(1)
        median_variance_db2 = float(np.median(variance_db2[detected.any(axis=1) & usable]))
        # Down-weight a sniffer with large errors: if it has moved, it would bias the positions.
        self._excess_variance_db2[:, 0] = 2 * np.maximum(
            variance_db2 - 1.3 * median_variance_db2, 0
        )

        mean_gain_change_db = self._update_gains(weighted_gain_db.sum(axis=1))
        scan_counts = posterior.sum(axis=0)
        self._update_outside_prior(scan_counts)
        dbm = sum_db / np.maximum(detection_counts, 1e-9) + ORIGIN_DBM
        log_likelihood = np.bincount(self._segment_of_step, step_log_likelihood).astype(np.float64)
        return Expectation(
            samples=self._build_samples(scan_counts, detection_counts, dbm),
            mean_gain_db=mean_gain_db + mean_gain_change_db,
            noise_db=median_variance_db2**0.5,
            log_likelihood=log_likelihood,
        )

    def _update_gains(self, correction_db: Floats) -> float:
        """Set each scan's gain to the shrunken leave-one-out mean of its device's scans.

        The gains are centred on the mean over devices, which is returned.
        """
        scan_gain_db, counts = self._gain_db + correction_db, self._device_scan_counts
        device_gain_db = compute_group_means(self._device, scan_gain_db)
        mean_db = float(device_gain_db.mean())
        other_scans_sum_db = (device_gain_db[self._device] - mean_db) * counts - (
            scan_gain_db - mean_db
        )
        self._gain_db = other_scans_sum_db / (
            counts - 1 + (BODY_LOSS_STD_DB / DEVICE_GAIN_STD_DB) ** 2
        )
        return mean_db

    def _update_outside_prior(self, scan_counts: Floats) -> None:
        """Rescale the prior so that the outside cells have their fraction of `scan_counts` (C,)."""
        if self._is_outside.any():
            observed_fraction = scan_counts[self._is_outside].sum() / scan_counts.sum()
            fraction = float(np.clip(observed_fraction, 0.02, 0.8))
            previous = self._prior[self._is_outside].sum()
            self._prior *= np.where(
                self._is_outside, fraction / previous, (1 - fraction) / (1 - previous)
            )

    def _build_samples(self, scan_counts: Floats, detection_counts: Floats, dbm: Floats) -> Samples:
        """Use the cells as reference points, dropping the emptiest until within the size limit."""
        min_scan_count = MIN_EXPECTED_SCANS
        while True:
            keep_mask = scan_counts > min_scan_count
            sniffer, cell = np.nonzero((detection_counts > MIN_EXPECTED_SCANS) & keep_mask)
            if count_point_pairs(sniffer, self._cells.floor[cell]) <= MAX_POINT_PAIRS / 6:
                break
            min_scan_count *= 1.3
        cell_count = len(scan_counts)
        return Samples(
            reference_points=self._cells,
            scan_counts=scan_counts.astype(np.float64),
            is_surveyed=np.zeros(cell_count, np.bool_),
            fold=np.full(cell_count, -1),
            session=np.zeros(cell_count, np.int64),
            point_index=cell,
            sniffer=sniffer,
            dbm=dbm[sniffer, cell].astype(np.float64),
            detection_counts=detection_counts[sniffer, cell].astype(np.float64),
        ).select_points(keep_mask)
