"""Cross-validation: errors at reference points that were excluded from the fit."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from probetrack.calibration.likelihood import (
    compute_posterior,
    compute_scan_likelihood,
    estimate_positions,
)
from probetrack.calibration.model_builder import build_model
from probetrack.calibration.noise import compute_row_weights, iter_correlation_blocks
from probetrack.calibration.samples import (
    FOLD_COUNT,
    Samples,
    build_coarse_cells,
    compute_bin_size_m,
)
from probetrack.calibration.strategies import NestedModelFitter, SnifferLayout
from probetrack.calibration.survey_preparation import PreparedSurvey
from probetrack.common.records import Bools, Floats
from probetrack.radio.fingerprints import extract_survey_fingerprints
from probetrack.radio.model import Noise, RadioModel
from probetrack.radio.radio_map import DEVICE_GAIN_STD_DB
from probetrack.radio.residual import compute_covariance_db2
from probetrack.radio.signal_field import SignalField

WRONG_FLOOR_PENALTY_M = 15.0  # as in the IPIN competitions
# Sample sizes that suffice for a mean error. A large survey reaches them in fewer folds.
MAX_SCANS_PER_FOLD, TARGET_HELD_OUT_POINTS = 400, 400
MAX_CELLS = 6_000


class CrossValidator:
    """Spatial k-fold cross-validation of the strategies, over the folds of `samples`."""

    def __init__(self, layout: SnifferLayout, samples: Samples, noise: Noise) -> None:
        self._layout, self._samples, self._noise = layout, samples, noise
        self._fitters = {}
        for fold in np.unique(samples.fold[samples.fold >= 0]).tolist():
            training = samples.select_points(samples.fold != fold)
            if len(training.dbm):
                weights = compute_row_weights(training, noise)
                self._fitters[fold] = NestedModelFitter(layout, training, weights)

    def compute_rssi_errors_db(
        self, strategies: Sequence[str], *, residual: bool
    ) -> dict[str, float]:
        """Return each strategy's mean absolute error in the held-out rows' mean RSSI.

        If `residual` is true, the prediction includes the Gaussian-process mean,
        K[test, train] K[train, train]^-1 residuals[train]. Empty if no row can be predicted.
        """
        samples, fold_errors_db = self._samples, [np.zeros((0, len(strategies)))]
        blocks = list(iter_correlation_blocks(samples, self._noise)) if residual else []
        for fold, fitter in self._fitters.items():
            predicted_dbm = [
                self._layout.predict_rssi_dbm(fitter.fit_strategy(strategy), samples)
                for strategy in strategies
            ]
            residuals_db = samples.dbm[:, np.newaxis] - np.column_stack(predicted_dbm)
            is_held_out = samples.fold[samples.point_index] == fold
            for rows, correlation in blocks:
                test, train = is_held_out[rows], ~is_held_out[rows]
                if test.any() and train.any():
                    counts = samples.detection_counts[rows]
                    covariance = compute_covariance_db2(correlation, counts, self._noise)
                    weights = np.linalg.solve(
                        covariance[train][:, train], residuals_db[rows][train]
                    )
                    residuals_db[rows][test] -= covariance[test][:, train] @ weights
            is_predicted = np.isfinite(residuals_db[:, 0])
            fold_errors_db.append(np.abs(residuals_db[is_held_out & is_predicted]))
        if not len(errors_db := np.concatenate(fold_errors_db)):
            return {}
        return dict(zip(strategies, errors_db.mean(axis=0).round(2).tolist(), strict=True))

    def compute_position_error_m(
        self, strategy: str, base_model: RadioModel, survey: PreparedSurvey
    ) -> float | None:
        """Return the mean error of positions from single held-out scans, or None with no folds."""
        evaluator = HoldoutEvaluator(self._layout, survey)
        errors_m, held_out_count = [], 0
        for fold, fitter in self._fitters.items():
            training = self._samples.select_points(self._samples.fold != fold)
            model = build_model(self._layout, training, fitter.fit_strategy(strategy), base_model)
            is_held_out = survey.samples.fold == fold
            errors_m.append(evaluator.compute_position_errors_m(model, is_held_out))
            held_out_count += int(is_held_out.sum())
            if held_out_count >= TARGET_HELD_OUT_POINTS:
                break
        return round(float(np.concatenate(errors_m).mean()), 2) if errors_m else None


class HoldoutEvaluator:
    """Evaluates any model at the reference points of a survey."""

    def __init__(self, layout: SnifferLayout, survey: PreparedSurvey) -> None:
        self._layout, self._survey = layout, survey
        self._cells, self._prior, _ = build_coarse_cells(layout.site, MAX_CELLS)

    def compute_held_out_errors(self, model: RadioModel) -> tuple[float | None, float | None]:
        """Return the mean error in dB and in metres at points that `model` was not fitted to.

        With fewer than FOLD_COUNT such points, return the errors in `model.quality`.
        """
        site, samples = self._layout.site, self._survey.samples
        field = SignalField(site, model, self._layout.building)
        # Floors are placed 1 km apart, so that a nearest neighbour is on the same floor.
        fitted_m, surveyed_m = (
            np.column_stack([points.x_m, points.y_m, 1e3 * points.floor])
            for points in (extract_survey_fingerprints(site, model), samples.reference_points)
        )
        distances_m, _ = KDTree(fitted_m).query(surveyed_m)
        is_held_out = np.asarray(distances_m) > compute_bin_size_m(site)
        rows = is_held_out[samples.point_index] & field.usable[samples.sniffer]
        if is_held_out.sum() < FOLD_COUNT or not rows.any():
            return model.quality.held_out_db, model.quality.held_out_m
        paths = field.compute_paths(samples.reference_points)
        predicted_dbm = paths.dbm[samples.sniffer, samples.point_index]
        error_db = np.abs(samples.dbm - predicted_dbm)[rows].mean()
        error_m = self.compute_position_errors_m(model, is_held_out).mean()
        return round(float(error_db), 2), round(float(error_m), 2)

    def compute_position_errors_m(self, model: RadioModel, point_mask: Bools) -> Floats:
        """Return single-scan errors for up to MAX_SCANS_PER_FOLD scans at `point_mask` (P,)."""
        survey, layout = self._survey, self._layout
        scan_mask = point_mask[survey.point_of_scan]
        stride = scan_mask.sum() // MAX_SCANS_PER_FOLD + 1
        scan_mask &= np.cumsum(scan_mask) % stride == 0
        field = SignalField(layout.site, model, layout.building)
        rssi_dbm = survey.scans.select_scans(scan_mask).to_rssi_matrix(layout.sniffer_count)
        rssi_dbm[:, ~field.usable] = np.nan
        prediction = field.predict_signal(self._cells)
        likelihood = compute_scan_likelihood(
            rssi_dbm, prediction, model.noise.reading_db, DEVICE_GAIN_STD_DB
        )
        posterior = compute_posterior(likelihood.log_likelihood, self._prior)
        estimates = estimate_positions(posterior, self._cells)
        truth = survey.scan_points.select_rows(scan_mask)
        errors_m: Floats = np.hypot(estimates.x_m - truth.x_m, estimates.y_m - truth.y_m)
        errors_m[estimates.floor != truth.floor] += WRONG_FLOOR_PENALTY_M
        return errors_m
