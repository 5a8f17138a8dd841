"""Evaluate a complete radio model (path loss, residual and detection) at arbitrary points."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from probetrack.common.records import Floats, Ints
from probetrack.radio.building import Building, Points
from probetrack.radio.detection import (
    MIN_DETECTION_PROBABILITY,
    POOLING_LENGTH_FRACTION,
    compute_detection_logits,
    compute_local_logits,
    compute_scan_weights,
    logits_to_probability,
)
from probetrack.radio.fingerprints import spots_to_points
from probetrack.radio.matching import get_valid_fits
from probetrack.radio.model import RadioModel
from probetrack.radio.path_loss_field import PathLossField, Paths
from probetrack.radio.residual import compute_correlation, compute_covariance_db2
from probetrack.site.plan import Site

# Standard deviation of an uncalibrated sniffer's sensitivity about the site's default.
UNFITTED_STD_DB = 4.0
MAX_PAIRS_PER_CHUNK = 4_000_000


class Prediction(NamedTuple):
    """For S sniffers and N points, all (S, N)."""

    dbm: Floats  # mean RSSI of a zero-gain device, given that it is detected
    std_db: Floats  # standard deviation of the true local mean about `dbm`
    detection_probability: Floats  # of one scan


class _FloorResidual(NamedTuple):
    """The Gaussian process conditioned on the P reference points of one floor."""

    reference_points: Points
    weights: Floats  # (S, P); the posterior mean is weights @ correlation
    # By sniffer: the indexes of its reference points, and their inverse Cholesky factor.
    whiteners: dict[int, tuple[Ints, Floats]]
    effective_counts: Floats  # (3, S, P) detections, expected detections and scans


class SignalField:
    """Path loss plus a Gaussian-process regression of its residuals, for each sniffer and floor.

    For residuals r with covariance K at the reference points, and covariance k between those and
    a query point, the posterior mean is k' K^-1 r and the variance is shadow_db^2 - k' K^-1 k.
    """

    def __init__(self, site: Site, model: RadioModel, building: Building | None = None) -> None:
        self.path_loss = PathLossField(site, model, building or Building(site))
        sniffers = self.path_loss.sniffers
        self.usable = np.array([sniffer is not None for sniffer in sniffers], np.bool_)
        self._model = model
        fits = get_valid_fits(site, model)
        self._is_unfitted = np.array([name not in fits for name in site.sniffer_ids], np.bool_)
        self._sniffer_logits = np.array([s.hearing_logit if s else 0 for s in sniffers])
        points = spots_to_points(site, model.places if model.residual else [])
        self._floor_residuals = {
            floor: self._fit_floor_residual(points, np.flatnonzero(points.floor == floor))
            for floor in set(points.floor.tolist()) - {-1}
        }

    def compute_paths(self, points: Points) -> Paths:
        """Return the paths to `points`, with the residual's posterior mean added to `dbm`."""
        paths = self.path_loss.compute_paths(points)
        for chunk, residual, correlation in self._iter_correlation_chunks(points):
            paths.dbm[:, chunk] += residual.weights @ correlation
        return paths

    def predict_signal(self, points: Points) -> Prediction:
        paths = self.path_loss.compute_paths(points)
        shadow_db2 = self._model.noise.shadow_db**2
        variance_db2 = np.full_like(paths.dbm, shadow_db2)
        variance_db2[self._is_unfitted] += UNFITTED_STD_DB**2
        local_logits = np.zeros_like(paths.dbm)
        for chunk, residual, correlation in self._iter_correlation_chunks(points):
            paths.dbm[:, chunk] += residual.weights @ correlation
            for sniffer, (point_indexes, whitener) in residual.whiteners.items():
                whitened = whitener @ correlation[point_indexes]
                squared_norms = np.einsum("pn,pn->n", whitened, whitened)
                variance_db2[sniffer, chunk] -= shadow_db2**2 * squared_norms
            pooling_weights = np.maximum(correlation, 1e-3) ** (1 / POOLING_LENGTH_FRACTION)
            pooled_counts = residual.effective_counts @ pooling_weights
            local_logits[:, chunk] = compute_local_logits(self._model, *pooled_counts)
        std_db = np.sqrt(np.maximum(variance_db2, 0))
        probability = logits_to_probability(local_logits + self._compute_global_logits(paths))
        probability[~self.usable] = MIN_DETECTION_PROBABILITY
        return Prediction(paths.dbm, std_db, probability)

    def _compute_global_logits(self, paths: Paths) -> Floats:
        """Return the log-odds of detection without the local correction, (S, N)."""
        logits = compute_detection_logits(self._model.hearing, *paths)
        logits += self._sniffer_logits[:, np.newaxis]
        return logits

    def _iter_correlation_chunks(
        self, points: Points
    ) -> Iterator[tuple[Ints, _FloorResidual, Floats]]:
        """Yield n indexes into `points` on one floor, its residual, and the correlation (P, n)."""
        length_m = self._model.noise.shadow_m
        for floor, residual in self._floor_residuals.items():
            on_floor = np.flatnonzero(points.floor == floor)
            chunk_size = MAX_PAIRS_PER_CHUNK // len(residual.reference_points.x_m)
            for start in range(0, len(on_floor), chunk_size):
                chunk = on_floor[start : start + chunk_size]
                correlation = compute_correlation(
                    residual.reference_points, points.select_rows(chunk), length_m
                )
                yield chunk, residual, correlation

    def _fit_floor_residual(self, all_points: Points, on_floor: Ints) -> _FloorResidual:
        """Condition on the reference points whose indexes in `all_points` are `on_floor`."""
        noise, points = self._model.noise, all_points.select_rows(on_floor)
        local_index = np.full(len(all_points.x_m), -1)  # -1 for a point on another floor
        local_index[on_floor] = np.arange(len(on_floor))
        paths = self.path_loss.compute_paths(points)
        weights, detections, online_scans = np.zeros((3, *paths.dbm.shape), np.float32)
        scan_counts = np.array([self._model.places[index].scans for index in on_floor])
        whiteners = {}
        for sniffer, fit in enumerate(self.path_loss.sniffers):
            if fit is None or not fit.heard.places:
                continue
            indexes, offline_indexes = local_index[fit.heard.places], local_index[fit.heard.down]
            online_scans[sniffer] = scan_counts
            online_scans[sniffer, offline_indexes[offline_indexes >= 0]] = 0
            is_on_floor = indexes >= 0
            if not is_on_floor.any():
                continue
            indexes = indexes[is_on_floor]
            dbm = np.array(fit.heard.dbm)[is_on_floor]
            counts = np.array(fit.heard.scans)[is_on_floor]
            detections[sniffer, indexes] = np.minimum(counts, online_scans[sniffer, indexes])
            detected_points = points.select_rows(indexes)
            correlation = compute_correlation(detected_points, detected_points, noise.shadow_m)
            factor = cholesky(compute_covariance_db2(correlation, counts, noise), lower=True)
            whitener = solve_triangular(factor, np.eye(len(indexes)), lower=True)
            whitened_residuals = whitener @ (dbm - paths.dbm[sniffer, indexes])
            weights[sniffer, indexes] = noise.shadow_db**2 * (whitened_residuals @ whitener)
            # Products of negligible entries would be denormal numbers, which are very slow.
            whitener = np.where(abs(whitener) > 1e-9, whitener, 0)
            whiteners[sniffer] = indexes, whitener.astype(np.float32)
        chunk_count = len(on_floor) ** 2 // MAX_PAIRS_PER_CHUNK + 1
        for chunk in np.array_split(local_index[on_floor], chunk_count):
            correlation = compute_correlation(points, points.select_rows(chunk), noise.shadow_m)
            paths.dbm[:, chunk] += weights @ correlation
        expected = online_scans * logits_to_probability(self._compute_global_logits(paths))
        scan_weights = compute_scan_weights(scan_counts)
        effective_counts = np.stack([detections, expected, online_scans]) * scan_weights
        return _FloorResidual(points, weights, whiteners, effective_counts.astype(np.float32))
