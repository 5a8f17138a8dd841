"""Calibrate a site: select a strategy, fit it, and report its held-out error."""

from probetrack.calibration.densify import densify_survey
from probetrack.calibration.holdout import CrossValidator
from probetrack.calibration.model_builder import build_model
from probetrack.calibration.noise import compute_row_weights
from probetrack.calibration.scans import group_into_scans
from probetrack.calibration.self_calibration import fit_unlabelled_scans
from probetrack.calibration.sniffer_displacement import find_displaced_sniffers
from probetrack.calibration.strategies import PATH_LOSS_STRATEGIES, NestedModelFitter, SnifferLayout
from probetrack.calibration.survey_preparation import PreparedSurvey, prepare_survey
from probetrack.common.errors import InputError
from probetrack.common.records import ReadingArray
from probetrack.radio.matching import format_names
from probetrack.radio.model import Quality, RadioModel
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site

STRATEGIES = ("auto", *PATH_LOSS_STRATEGIES, "densify")
# `auto` selects the simplest strategy whose error is within this fraction of the lowest.
SELECTION_MARGIN = 0.01
_KEEP_STATED_POSITIONS = ("empirical", "shared", "per-sniffer")


def fit_radio_model(
    site: Site,
    survey: Survey | None = None,
    unlabelled: ReadingArray | None = None,
    strategy: str = "auto",
) -> RadioModel:
    """Fit a model to a survey, to validated readings from unknown positions, or to both."""
    validate_strategy_inputs(
        strategy, has_survey=survey is not None, has_unlabelled=unlabelled is not None
    )
    if survey is not None and unlabelled is not None and strategy == "densify":
        return _fit_densified_survey(site, survey, unlabelled)
    model = RadioModel()
    if survey is not None:
        layout = SnifferLayout(site)
        model = fit_survey(layout, prepare_survey(layout, survey), strategy)
    if unlabelled is None:
        return model
    result = fit_unlabelled_scans(site, model, group_into_scans(unlabelled))
    notes = [result.outcome, *(displacement.message for displacement in result.displacements)]
    quality = result.model.quality if result.model else model.quality
    quality = quality.model_copy(update={"notes": list(dict.fromkeys(model.quality.notes + notes))})
    return (result.model or model).model_copy(update={"quality": quality})


def validate_strategy_inputs(strategy: str, *, has_survey: bool, has_unlabelled: bool) -> None:
    """Raise InputError if `strategy` is unknown or does not accept this combination of inputs."""
    if strategy not in STRATEGIES:
        raise InputError(f"there is no strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    if strategy == "densify" and not (has_survey and has_unlabelled):
        raise InputError("the strategy 'densify' needs both a survey and unlabelled readings")
    if strategy in PATH_LOSS_STRATEGIES and has_unlabelled:
        raise InputError(f"the strategy {strategy!r} uses no unlabelled readings; 'auto' does")
    if strategy != "empirical" and not (has_survey or has_unlabelled):
        required_inputs = "a survey or unlabelled readings" if strategy == "auto" else "a survey"
        raise InputError(f"the strategy {strategy!r} needs {required_inputs}")


def fit_survey(layout: SnifferLayout, prepared: PreparedSurvey, strategy: str) -> RadioModel:
    """Fit `strategy`. `auto` and `densify` select one by cross-validation and add the residual."""
    samples, residual = prepared.samples, strategy not in PATH_LOSS_STRATEGIES
    base_model = prepared.base_model.model_copy(update={"residual": residual})
    point_count = samples.point_count
    min_points = PATH_LOSS_STRATEGIES["shared" if residual else strategy].min_points
    if point_count < min_points:
        raise InputError(
            f"the survey is too sparse for the strategy {strategy!r}, which needs {min_points}"
            f" reference points and has {point_count}; survey more points"
            + ("" if residual else ", or use 'auto'")
        )
    # The positions that `densify` infers are too inaccurate to detect a displaced sniffer.
    misplaced = (
        [] if strategy == "densify" else find_displaced_sniffers(layout, samples, base_model.noise)
    )
    if strategy not in _KEEP_STATED_POSITIONS:
        layout = layout.clear_positions([displacement.sniffer for displacement in misplaced])
    # `empirical` is no candidate: the residual hides its error near the survey, but not elsewhere.
    feasible_strategies = [
        name
        for name, entry in PATH_LOSS_STRATEGIES.items()
        if name != "empirical" and entry.min_points <= point_count
    ]
    validator = CrossValidator(layout, samples, base_model.noise)
    candidates = feasible_strategies if residual else [strategy]
    tried_db = validator.compute_rssi_errors_db(candidates, residual=residual)
    selected_strategy = _select_strategy(tried_db) if tried_db else candidates[0]
    fit = NestedModelFitter(
        layout, samples, compute_row_weights(samples, base_model.noise)
    ).fit_strategy(selected_strategy)
    model = build_model(layout, samples, fit, base_model)
    notes = [displacement.message for displacement in misplaced]
    if undetected_ids := sorted(set(layout.site.sniffer_ids) - {fit.id for fit in model.sniffers}):
        notes.append(f"Not heard in the survey, so not calibrated: {format_names(undetected_ids)}.")
    quality = Quality(
        held_out_db=tried_db.get(selected_strategy),
        held_out_m=validator.compute_position_error_m(selected_strategy, base_model, prepared),
        tried_db=tried_db,
        notes=notes,
    )
    return model.model_copy(update={"strategy": selected_strategy, "quality": quality})


def _select_strategy(tried_db: dict[str, float]) -> str:
    near_best = [
        name
        for name in tried_db
        if tried_db[name] <= min(tried_db.values()) * (1 + SELECTION_MARGIN)
    ]
    # Avoid `shared`: it leaves sniffer offsets to the residual, which decays away from the survey.
    return min(near_best, key=lambda name: name == "shared")


def _fit_densified_survey(site: Site, survey: Survey, unlabelled: ReadingArray) -> RadioModel:
    layout = SnifferLayout(site)
    prepared = prepare_survey(layout, densify_survey(site, survey, unlabelled))
    # The added points were inferred from all surveyed points, so held-out errors would be biased.
    model = fit_survey(layout, prepared, "densify")
    quality = Quality(notes=model.quality.notes)
    return model.model_copy(update={"strategy": "densify", "quality": quality})
