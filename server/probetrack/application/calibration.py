"""Calibrate a site's radio model, on request or on a schedule, and select a model version."""

import time
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from probetrack.application.sites import validate_tracker
from probetrack.application.surveys import load_survey
from probetrack.calibration.fitting import fit_survey, validate_strategy_inputs
from probetrack.calibration.holdout import HoldoutEvaluator
from probetrack.calibration.scans import group_into_scans
from probetrack.calibration.self_calibration import SelfCalibrationResult, fit_unlabelled_scans
from probetrack.calibration.sniffer_displacement import SnifferDisplacement, find_displaced_sniffers
from probetrack.calibration.strategies import SnifferLayout
from probetrack.calibration.survey_preparation import prepare_survey
from probetrack.common.errors import ConflictError, InputError
from probetrack.common.records import ReadingArray
from probetrack.connections import Backend
from probetrack.radio.matching import check_model
from probetrack.radio.model import RadioModel
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site
from probetrack.store import calibration, sites
from probetrack.store.calibration import CalibrationCheck, DisplacementWarning, ModelSummary
from probetrack.store.sites import StoredSite
from probetrack.store.traffic import load_traffic

CHECK_INTERVAL_S = 3 * 3_600
RETRY_INTERVAL_S = 600
TRAFFIC_WINDOW_S = 86_400
MAX_TRAFFIC_BURSTS = 20_000
# Fewer scans than this come from too few people to be representative of the site.
MIN_SCHEDULED_SCANS = 1_000


class Calibration(NamedTuple):
    """A fitted model, and the held-out errors of the model that it replaces."""

    model: RadioModel
    outcome: str  # a message for the user
    displacements: list[SnifferDisplacement]
    previous_error_db: float | None
    previous_error_m: float | None


def calibrate_site(
    backend: Backend, site: StoredSite, strategy: str
) -> tuple[Calibration, ModelSummary]:
    """Fit a model to the survey, or to recent traffic if there is none, and put it in use.

    Raise ConflictError, and store nothing, if the plan has changed since `site` was loaded.
    """
    now = time.time()
    with backend.database.connect() as connection:
        previous_model = sites.load_model(connection, site.key, site.model_version)
        survey = load_survey(connection, site)
    if survey is not None:
        origin, result = "survey", _fit_to_survey(site.plan, previous_model, survey, strategy)
    else:
        traffic = _load_recent_traffic(backend, site, now)
        origin, result = "traffic", _fit_to_traffic(site.plan, previous_model, traffic, strategy)
    validate_tracker(site.plan, result.model)
    with backend.database.begin() as connection:
        _lock_unchanged_site(connection, site)
        version = sites.add_model(connection, site.key, result.model, origin)
        _save_outcome(connection, site, now, result.outcome, result.displacements)
        (summary,) = calibration.list_versions(connection, site.key, version + 1, 1)
    return result, summary


def run_self_calibration(backend: Backend, site: StoredSite) -> None:
    """Fit a model to recent traffic if a check is due, and put it in use if it is better.

    The result is discarded if the plan or the model in use changes during the fit.
    """
    now = time.time()
    if not (site.plan.tracking.self_calibrate and _claim_due_check(backend, site, now)):
        return
    traffic = _load_recent_traffic(backend, site, now)
    if len(traffic) < MIN_SCHEDULED_SCANS:
        return
    scans = group_into_scans(traffic)
    if len(scans.time) < MIN_SCHEDULED_SCANS:
        return
    with backend.database.connect() as connection:
        previous_model = sites.load_model(connection, site.key, site.model_version)
    try:
        result = fit_unlabelled_scans(site.plan, previous_model, scans)
    except InputError as error:
        result = SelfCalibrationResult(None, f"Nothing was learnt: {error}.", [])
    with suppress(ConflictError), backend.database.begin() as connection:
        if _lock_unchanged_site(connection, site).model_version != site.model_version:
            return
        outcome = result.outcome
        if result.model and site.model_version != calibration.get_newest_version(
            connection, site.key
        ):
            outcome = "A better model was found, but an earlier one was chosen by hand and stays."
        elif result.model:
            sites.add_model(connection, site.key, result.model, "traffic")
        _save_outcome(connection, site, now, outcome, result.displacements)


def select_model(backend: Backend, site: StoredSite, version: int) -> ModelSummary | None:
    """Put a stored model in use. Return its summary, or None for the default model, version 0."""
    with backend.database.begin() as connection:
        _lock_unchanged_site(connection, site)
        model = sites.load_model(connection, site.key, version)
        check_model(site.plan, model)
        validate_tracker(site.plan, model)
        sites.activate_model(connection, site.key, version)
        return next(iter(calibration.list_versions(connection, site.key, version + 1, 1)), None)


def list_active_warnings(plan: Site, check: CalibrationCheck | None) -> list[DisplacementWarning]:
    """Return the warnings of `check` whose sniffer has not been edited in `plan` since."""
    sniffers = [sniffer.model_dump() for sniffer in plan.sniffers]
    warnings = check.warnings if check else []
    return [warning for warning in warnings if warning["planned"] in sniffers]


def _fit_to_survey(
    plan: Site, previous_model: RadioModel, survey: Survey, strategy: str
) -> Calibration:
    validate_strategy_inputs(strategy, has_survey=True, has_unlabelled=False)
    layout = SnifferLayout(plan)
    prepared = prepare_survey(layout, survey)
    return Calibration(
        fit_survey(layout, prepared, strategy),
        "Calibrated from the survey.",
        find_displaced_sniffers(layout, prepared.samples, prepared.base_model.noise),
        *HoldoutEvaluator(layout, prepared).compute_held_out_errors(previous_model),
    )


def _fit_to_traffic(
    plan: Site, previous_model: RadioModel, traffic: ReadingArray, strategy: str
) -> Calibration:
    if not len(traffic) or strategy != "auto":
        raise InputError("the site has no survey yet; record some points first")
    model, outcome, displacements = fit_unlabelled_scans(
        plan, previous_model, group_into_scans(traffic)
    )
    if model is None:
        raise InputError(f"{outcome} Record some survey points instead.")
    quality = previous_model.quality
    return Calibration(model, outcome, displacements, quality.held_out_db, quality.held_out_m)


def _load_recent_traffic(backend: Backend, site: StoredSite, now: float) -> ReadingArray:
    with backend.database.connect() as connection:
        return load_traffic(connection, site, now - TRAFFIC_WINDOW_S, MAX_TRAFFIC_BURSTS)


def _claim_due_check(backend: Backend, site: StoredSite, now: float) -> bool:
    """Return whether a check is due, and if so postpone the next one by RETRY_INTERVAL_S.

    This stops a second worker, or the retry of a failed fit, from repeating the check at once.
    """
    with backend.database.begin() as connection:
        sites.lock_site(connection, site.key)
        last_check = calibration.load_check(connection, site.key)
        if last_check is not None and now < last_check.due:
            return False
        check = last_check or CalibrationCheck(
            now, now, "Waiting for enough traffic to learn from.", []
        )
        calibration.save_check(connection, site.key, check._replace(due=now + RETRY_INTERVAL_S))
    return True


def _lock_unchanged_site(connection: sa.Connection, site: StoredSite) -> StoredSite:
    """Lock and reload `site`. Raise ConflictError if its plan has changed since it was loaded."""
    sites.lock_site(connection, site.key)
    current = sites.load_site(connection, site.id)
    if (current.key, current.revision) != (site.key, site.revision):
        raise ConflictError(
            f"the site's plan changed during the request (revision {current.revision}, not"
            f" {site.revision}), so nothing was stored; repeat the request"
        )
    return current


def _save_outcome(
    connection: sa.Connection,
    site: StoredSite,
    now: float,
    outcome: str,
    displacements: list[SnifferDisplacement],
) -> None:
    warnings = []
    for sniffer_index, message in displacements:
        sniffer = site.plan.sniffers[sniffer_index]
        warnings.append(
            DisplacementWarning(sniffer=sniffer.id, message=message, planned=sniffer.model_dump())
        )
    check = CalibrationCheck(now, now + CHECK_INTERVAL_S, outcome, warnings)
    calibration.save_check(connection, site.key, check)
