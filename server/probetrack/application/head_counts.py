"""Add, list and delete head counts, and fit the occupancy models to them.

Models are applied when roll-ups are read, so a new fit changes all of a site's history.
"""

import hashlib

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.aggregation.presence import FEATURE_COLUMNS
from probetrack.analytics.areas import WHOLE_SITE, ZONE_PREFIX
from probetrack.analytics.occupancy_model import (
    PRIOR_OCCUPANCY_MODEL,
    OccupancyEstimate,
    OccupancyModel,
    SiteOccupancyModels,
    compute_presence_rates,
)
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.errors import ConflictError
from probetrack.common.records import Floats
from probetrack.store import head_counts as head_count_store
from probetrack.store.sites import StoredSite, lock_site

# Only the newest are fitted: probing behaviour changes over the years, and the fit must stay fast.
MAX_FITTED_HEAD_COUNTS = 5_000
# A head count whose window has a lower sniffer coverage is not fitted.
_MIN_COVERAGE = 0.5
# From this many head counts of an area, the others outweigh a wrong one.
_MIN_ROBUST_FIT_COUNT = 3


def add_head_counts(
    connection: sa.Connection, site: StoredSite, counts: pl.DataFrame, *, is_confirmed: bool = False
) -> list[int]:
    """Store `counts` (time, people, zone, optional line), refit the models, and return the ids.

    Unless `is_confirmed`, an implausible count raises ConflictError; the caller must roll back.
    """
    lock_site(connection, site.key)
    counts = counts.unique(["time", "zone"], keep="last", maintain_order=True)
    head_count_ids = head_count_store.upsert_head_counts(
        connection, site, counts, is_confirmed=is_confirmed
    )
    if not is_confirmed:
        _reject_implausible_counts(
            connection, site, counts.with_columns(id=pl.Series(head_count_ids))
        )
    _fit_site_models(connection, site)
    return head_count_ids


def add_head_count(
    connection: sa.Connection,
    site: StoredSite,
    timestamp: float,
    people: float,
    zone: str | None,
    *,
    is_confirmed: bool = False,
) -> dict[str, object]:
    """Store one head count, and return it with the refitted model's estimate."""
    counts = pl.DataFrame({"time": [timestamp], "people": [people], "zone": [zone]})
    head_count_ids = add_head_counts(connection, site, counts, is_confirmed=is_confirmed)
    stored = head_count_store.load_head_counts(connection, site, head_count_ids=head_count_ids)
    models = head_count_store.load_occupancy_models(connection, site)
    return _add_estimates(stored, models).row(0, named=True)


def delete_head_count(connection: sa.Connection, site: StoredSite, head_count_id: int) -> None:
    lock_site(connection, site.key)
    head_count_store.delete_head_count(connection, site.key, head_count_id)
    _fit_site_models(connection, site)


def list_head_counts(
    connection: sa.Connection,
    site: StoredSite,
    time_range: tuple[float, float],
    limit: int,
    offset: int,
) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return head counts, newest first and each with its estimate, and the models' basis."""
    stored = head_count_store.load_head_counts(
        connection, site, time_range=time_range, limit=limit, offset=offset
    )
    models = head_count_store.load_occupancy_models(connection, site)
    return _add_estimates(stored, models), describe_model_basis(models)


def describe_model_basis(models: SiteOccupancyModels) -> dict[str, int]:
    """Return the `basis` object of analytics responses."""
    return {"fitted": models.head_count_total > 0, "head_counts": models.head_count_total}


def refit_occupancy_models(connection: sa.Connection, site: StoredSite) -> None:
    """Refit if the head counts' roll-ups have changed. A site without head counts is not locked."""
    if not head_count_store.has_head_counts(connection, site.key):
        return
    lock_site(connection, site.key)
    counts = _load_usable_counts(connection, site)
    digest = _compute_input_digest(counts)
    stored_digest = head_count_store.load_input_digest(connection, site.key)
    fitted_count = head_count_store.load_occupancy_models(connection, site).head_count_total
    if stored_digest is None and fitted_count == len(counts):
        # An earlier release fitted these models. Keep them, so that an upgrade changes no figure.
        head_count_store.store_input_digest(connection, site.key, digest)
    elif stored_digest != digest:
        _fit_site_models(connection, site)


def _load_usable_counts(connection: sa.Connection, site: StoredSite) -> pl.DataFrame:
    counts = head_count_store.load_head_counts(connection, site, limit=MAX_FITTED_HEAD_COUNTS)
    return counts.filter(pl.col("covered_s") >= _MIN_COVERAGE * WINDOW_S)


def _compute_input_digest(counts: pl.DataFrame) -> str:
    values = np.column_stack([counts["time"], counts["people"], _compute_window_rates(counts)])
    return hashlib.sha256(values.tobytes()).hexdigest()


def _reject_implausible_counts(
    connection: sa.Connection, site: StoredSite, counts: pl.DataFrame
) -> None:
    """Raise ConflictError if the models, which must not yet be refitted, contradict `counts`."""
    stored = head_count_store.load_head_counts(
        connection, site, head_count_ids=counts["id"].to_list()
    )
    estimate = _estimate_occupancy(stored, head_count_store.load_occupancy_models(connection, site))
    estimates = pl.DataFrame({"id": stored["id"], "estimate": estimate.people})
    implausible = counts.join(
        estimates.filter(estimate.contradicts(stored["people"].to_numpy())),
        "id",
        maintain_order="left",
    )
    if implausible.is_empty():
        return
    first = implausible.row(0, named=True)
    location = f"the file, line {first['line']}: " if "line" in first else ""
    total = f" (the first of {len(implausible):,} such lines)" if len(implausible) > 1 else ""
    raise ConflictError(
        f"{location}a count of {first['people']:,.10g} people is far from the estimate of"
        f" {first['estimate']:,.0f} for that time{total}; nothing was stored. Correct it, or repeat"
        " the request with ?confirm=true"
    )


def _fit_site_models(connection: sa.Connection, site: StoredSite) -> None:
    """Fit the site's model, then use it as the prior of each zone that has head counts.

    The caller must hold the site's lock.
    """
    counts = _load_usable_counts(connection, site)
    counts_by_area = {area_key: table for (area_key,), table in counts.group_by("area_key")}
    site_counts = counts_by_area.pop(WHOLE_SITE.key, counts.clear())
    site_model = _fit_plausible_counts(PRIOR_OCCUPANCY_MODEL, site_counts)
    models = {
        area_key: _fit_plausible_counts(site_model.inflate_covariance(), zone_counts)
        for area_key, zone_counts in counts_by_area.items()
    }
    models[WHOLE_SITE.key] = site_model
    fitted_models = {key: model for key, model in models.items() if model.head_count_total}
    head_count_store.replace_occupancy_models(connection, site, fitted_models)
    head_count_store.store_input_digest(connection, site.key, _compute_input_digest(counts))


def _fit_plausible_counts(prior: OccupancyModel, counts: pl.DataFrame) -> OccupancyModel:
    """Omit an isolated implausible count, which is accepted if it precedes its roll-ups."""
    if len(counts) < _MIN_ROBUST_FIT_COUNT:
        estimate = _fit_model(prior, counts.filter("confirmed")).estimate_occupancy(
            _compute_window_rates(counts), counts["listened_s"].to_numpy()
        )
        is_implausible = estimate.contradicts(counts["people"].to_numpy())
        counts = counts.filter(counts["confirmed"].to_numpy() | ~is_implausible)
    return _fit_model(prior, counts)


def _fit_model(prior: OccupancyModel, counts: pl.DataFrame) -> OccupancyModel:
    times, people = counts["time"].to_numpy(), counts["people"].to_numpy()
    return prior.fit_head_counts(times, _compute_window_rates(counts), people)


def _compute_window_rates(counts: pl.DataFrame) -> Floats:
    """Return the presence rates in each head count's window, (N, len(FEATURE_COLUMNS))."""
    features = counts.select(FEATURE_COLUMNS).to_numpy()
    return compute_presence_rates(features, counts["listened_s"].to_numpy())


def _estimate_occupancy(counts: pl.DataFrame, models: SiteOccupancyModels) -> OccupancyEstimate:
    return models.estimate_occupancy(
        counts["area_key"].to_list(), _compute_window_rates(counts), counts["listened_s"].to_numpy()
    )


def _add_estimates(counts: pl.DataFrame, models: SiteOccupancyModels) -> pl.DataFrame:
    """Return the columns id, time, people, zone and estimate."""
    estimate = _estimate_occupancy(counts, models)
    area_key = pl.col("area_key")
    return counts.select(
        "id",
        "time",
        "people",
        zone=pl.when(area_key != WHOLE_SITE.key).then(area_key.str.strip_prefix(ZONE_PREFIX)),
        estimate=pl.Series(np.round(estimate.people, 2), nan_to_null=True),
    )
