"""Self-calibration: improve a model from unlabelled traffic, if held-out data confirms it."""

from typing import NamedTuple

import numpy as np

from probetrack.calibration.expectation_step import (
    ExpectationStep,
    assign_segments,
    subsample_scans,
)
from probetrack.calibration.model_builder import build_model, extract_survey_samples
from probetrack.calibration.noise import compute_row_weights
from probetrack.calibration.samples import FOLD_COUNT, Samples, concatenate_samples
from probetrack.calibration.scans import Scans
from probetrack.calibration.sniffer_displacement import SnifferDisplacement, find_displaced_sniffers
from probetrack.calibration.strategies import NestedModelFitter, SnifferLayout
from probetrack.calibration.survey_preparation import get_default_band_offsets_db, get_default_noise
from probetrack.common.errors import InputError
from probetrack.common.records import Floats
from probetrack.radio.matching import resolve_sniffer_models
from probetrack.radio.model import Noise, Quality, RadioModel
from probetrack.radio.signal_field import SignalField
from probetrack.site.plan import Site

STRATEGY = "unlabelled"
MIN_SNIFFERS, MIN_SCANS = 3, 100
# A surveyed model starts close to the optimum; the default parameters start far from it.
ITERATIONS_WITH_SURVEY, ITERATIONS_WITHOUT_SURVEY = 3, 12
# The held-out log-likelihood must rise by this many standard errors, and by this much per scan.
MIN_Z_SCORE, MIN_LOG_LIKELIHOOD_RATIO = 2.0, 0.02
# Inferred positions can degrade a good survey, so they must lower its error by this fraction.
MIN_SURVEY_IMPROVEMENT, TARGET_HELD_OUT_POINTS = 0.03, 60
# With no survey, the fractions of the readings' variance attributed to shadowing and to fading.
SHADOW_FRACTION, FADING_FRACTION = 0.2, 0.25
# Extra map error caused by inferred positions, which cannot be estimated from those positions.
INFERRED_POSITION_STD_DB = 2.5


class SelfCalibrationResult(NamedTuple):
    model: RadioModel | None  # None if it is no improvement
    outcome: str  # a message for the user
    displacements: list[SnifferDisplacement]


def fit_unlabelled_scans(site: Site, model: RadioModel, scans: Scans) -> SelfCalibrationResult:
    """Fit a model to unlabelled `scans`, and accept it only if it is better than `model`.

    The test is a paired z-test on the log-likelihoods of held-out track segments. If `model` has
    surveyed reference points, they are part of the fit, and the error at them must also fall.
    """
    layout = SnifferLayout(site)
    band_offsets_db = (
        np.append(model.band_db, 0) if model.sniffers else get_default_band_offsets_db(scans.band)
    )
    initial_model = model.model_copy(update={"band_db": tuple(band_offsets_db[:-1].tolist())})
    scans = _validate_and_subsample_scans(
        site, model, scans._replace(dbm=scans.dbm - band_offsets_db[scans.band])
    )
    survey_samples = extract_survey_samples(site, model)
    segment = assign_segments(scans)
    segment_fold = np.random.default_rng(0).permutation(segment.max() + 1) % FOLD_COUNT
    is_held_out = (segment_fold == 0)[segment]
    training_scans, test_scans = scans.select_scans(~is_held_out), scans.select_scans(is_held_out)

    candidate_model = _run_expectation_maximisation(
        layout, initial_model, survey_samples, training_scans
    )
    # A displacement is clearest under the earlier model, because the candidate has adapted to it.
    reference_model = initial_model if model.sniffers else candidate_model
    inferred = (
        ExpectationStep(layout, scans).compute_expectation(reference_model, pass_count=3).samples
    )
    misplaced = find_displaced_sniffers(
        layout.apply_fitted_positions(model), inferred, candidate_model.noise
    )
    baseline = ExpectationStep(layout, test_scans).compute_expectation(initial_model, pass_count=3)
    candidate = ExpectationStep(layout, test_scans).compute_expectation(
        candidate_model, pass_count=3
    )
    log_ratios = candidate.log_likelihood - baseline.log_likelihood
    significance_threshold = MIN_Z_SCORE * np.std(log_ratios) * np.sqrt(len(log_ratios))
    if log_ratios.sum() <= max(
        significance_threshold, MIN_LOG_LIKELIHOOD_RATIO * is_held_out.sum()
    ):
        return SelfCalibrationResult(
            None, "A model from the traffic did no better on held-out bursts.", misplaced
        )
    outcome = "A model from the traffic explained held-out bursts better"
    quality = Quality(notes=[displacement.message for displacement in misplaced])
    if len(survey_samples.dbm):
        before_db, after_db = _cross_validate_on_survey(
            layout, initial_model, survey_samples, training_scans
        )
        change = f"the error at held-out survey points went from {before_db} to {after_db} dB."
        if after_db > (1 - MIN_SURVEY_IMPROVEMENT) * before_db:
            return SelfCalibrationResult(
                None, f"A model from the traffic was set aside: {change}", misplaced
            )
        outcome += f", and {change.removesuffix('.')}"
        quality = quality.model_copy(update={"held_out_db": after_db})
    else:
        layout = layout.clear_positions([displacement.sniffer for displacement in misplaced])
    final_model = _run_expectation_maximisation(layout, initial_model, survey_samples, scans)
    final_model = final_model.model_copy(update={"strategy": STRATEGY, "quality": quality})
    return SelfCalibrationResult(final_model, f"{outcome}.", misplaced)


def _validate_and_subsample_scans(site: Site, model: RadioModel, scans: Scans) -> Scans:
    has_position = np.array(
        [fit is not None for fit in resolve_sniffer_models(site, model)], np.bool_
    )
    sniffer_count = int(has_position[np.unique(scans.sniffer)].sum())
    if sniffer_count < MIN_SNIFFERS:
        raise InputError(
            f"learning from traffic needs readings from {MIN_SNIFFERS} sniffers with known"
            f" positions, and has {sniffer_count}; give x and y in the site, or calibrate with a"
            " survey"
        )
    is_multi_sniffer = np.bincount(scans.scan, has_position[scans.sniffer]) > 1
    if is_multi_sniffer.sum() < MIN_SCANS or assign_segments(scans).max() < FOLD_COUNT - 1:
        raise InputError(
            f"learning from traffic needs {MIN_SCANS} bursts that two sniffers detected, over"
            f" {FOLD_COUNT} minutes or from {FOLD_COUNT} devices, and has"
            f" {is_multi_sniffer.sum():,} such bursts"
        )
    return subsample_scans(scans)


def _run_expectation_maximisation(
    layout: SnifferLayout, model: RadioModel, survey_samples: Samples, scans: Scans
) -> RadioModel:
    """Alternate between locating `scans` under the model (E step) and refitting it (M step)."""
    expectation_step, has_survey = ExpectationStep(layout, scans), len(survey_samples.dbm) > 0
    for _ in range(ITERATIONS_WITH_SURVEY if has_survey else ITERATIONS_WITHOUT_SURVEY):
        expectation = expectation_step.compute_expectation(model, pass_count=2 if has_survey else 1)
        samples, noise = expectation.samples, model.noise
        if not has_survey:
            samples = samples._replace(dbm=samples.dbm + expectation.mean_gain_db)
            noise = _split_noise(layout, expectation.noise_db)
        # Without a survey, a residual fitted during the iterations would reinforce its own errors.
        base_model = model.model_copy(update={"noise": noise, "residual": has_survey})
        model = _fit_model(layout, concatenate_samples(survey_samples, samples), base_model)
    if has_survey:
        return model
    fading_db = round(float(np.hypot(model.noise.fading_db, INFERRED_POSITION_STD_DB)), 3)
    noise = model.noise.model_copy(update={"fading_db": fading_db})
    return model.model_copy(update={"residual": True, "noise": noise})


def _fit_model(layout: SnifferLayout, samples: Samples, base_model: RadioModel) -> RadioModel:
    fit = NestedModelFitter(
        layout, samples, compute_row_weights(samples, base_model.noise)
    ).fit_strategy("per-sniffer")
    return build_model(layout, samples, fit, base_model)


def _split_noise(layout: SnifferLayout, noise_db: float) -> Noise:
    """Divide the variance `noise_db`^2 between shadowing, fading and scan noise."""
    fractions = np.array([SHADOW_FRACTION, FADING_FRACTION, 1 - SHADOW_FRACTION - FADING_FRACTION])
    shadow_db, fading_db, scan_db = (np.clip(noise_db, 3, 20) * np.sqrt(fractions)).round(3)
    shadow_m = round(get_default_noise(layout).shadow_m, 3)
    return Noise(shadow_db=shadow_db, shadow_m=shadow_m, fading_db=fading_db, scan_db=scan_db)


def _cross_validate_on_survey(
    layout: SnifferLayout, model: RadioModel, survey_samples: Samples, scans: Scans
) -> tuple[float, float]:
    """Return the mean absolute error in dB at held-out survey points, without and with `scans`."""
    residuals_db, held_out_count = [], 0
    for fold in np.unique(survey_samples.fold):
        test = survey_samples.select_points(survey_samples.fold == fold)
        training = survey_samples.select_points(survey_samples.fold != fold)
        if len(training.dbm) and held_out_count < TARGET_HELD_OUT_POINTS:
            survey_model = _fit_model(layout, training, model)
            traffic_model = _run_expectation_maximisation(layout, survey_model, training, scans)
            residuals_db.append(
                [
                    _compute_residuals_db(layout, fitted, test)
                    for fitted in (survey_model, traffic_model)
                ]
            )
            held_out_count += test.point_count
    if not residuals_db:
        return 0.0, 0.0
    before_db, after_db = np.abs(np.hstack(residuals_db)).mean(axis=1).round(2).tolist()
    return before_db, after_db


def _compute_residuals_db(layout: SnifferLayout, model: RadioModel, samples: Samples) -> Floats:
    field = SignalField(layout.site, model, layout.building)
    paths = field.compute_paths(samples.reference_points)
    residuals_db = samples.dbm - paths.dbm[samples.sniffer, samples.point_index]
    return np.where(field.usable[samples.sniffer], residuals_db, 0)
