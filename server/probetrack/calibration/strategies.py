"""The path-loss strategies: nested models, each of which uses a simpler one as its prior."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans

from probetrack.calibration.samples import Samples, compute_sniffer_spacing_m
from probetrack.calibration.solver import (
    FIXED_STD,
    LOWER_BOUNDS,
    PARAMETER_COUNT,
    PATH_LOSS,
    POSITION,
    UPPER_BOUNDS,
    Observations,
    X,
    Y,
    evaluate_laws,
    fit_laws,
)
from probetrack.common.records import Floats, Ints
from probetrack.radio.building import Building, Points, count_outline_crossings
from probetrack.radio.matching import get_sniffer_height_m, get_stated_spot, get_valid_fits
from probetrack.radio.model import LOSS_RANGE_DB, MAX_REGIONS, RadioModel
from probetrack.radio.path_loss import (
    DEFAULT_EXPONENT,
    DEFAULT_FLOOR_LOSS_DB,
    DEFAULT_OUTLINE_LOSS_DB,
    DEFAULT_POWER_DBM,
    DEFAULT_WALL_LOSS_DB,
    compute_range_db,
)
from probetrack.radio.path_loss_field import compute_region_weights
from probetrack.site.plan import Site


class SiteParameters(NamedTuple):
    """Names the elements of a vector of site-wide parameters."""

    power_dbm: float
    exponent: float
    floor_loss_db: float
    wall_loss_db: float
    outline_loss_db: float


# Slices of that vector: the default law of a sniffer, and the wall and outline losses.
SITE_LAW, OBSTACLE_LOSSES = slice(0, 3), slice(3, 5)
SITE_PRIOR_MEAN = np.array(
    SiteParameters(
        DEFAULT_POWER_DBM,
        DEFAULT_EXPONENT,
        DEFAULT_FLOOR_LOSS_DB,
        DEFAULT_WALL_LOSS_DB,
        DEFAULT_OUTLINE_LOSS_DB,
    )
)
SITE_PRIOR_STD = np.array(SiteParameters(15.0, 0.7, 5.0, 2.0, 2.0))
# A fitted outline loss below 6 dB indicates an imprecise outline, not a thin wall.
SITE_LOWER_BOUNDS = np.append(LOWER_BOUNDS[PATH_LOSS], [0.0, 6.0])
SITE_UPPER_BOUNDS = np.append(UPPER_BOUNDS[PATH_LOSS], [LOSS_RANGE_DB[1]] * 2)
# Tighter bounds for a fit with no survey. A crowd at the centre of a room is indistinguishable from
# a lower exponent, and the outline loss from the gains of the devices outside.
UNSURVEYED_BOUNDS = (
    np.array(SiteParameters(-np.inf, 1.9, 3, 1, DEFAULT_OUTLINE_LOSS_DB)),
    np.array(SiteParameters(np.inf, 4.5, 25, 12, DEFAULT_OUTLINE_LOSS_DB)),
)
# Prior standard deviations of (power, exponent, floor loss): of a sniffer about the site's values,
# and of a region about its sniffer's.
SNIFFER_POWER_STD_DB = 5.0
SNIFFER_PRIOR_STD = np.array([SNIFFER_POWER_STD_DB, 0.4, 4.0])
REGION_PRIOR_STD = np.array([4.0, 0.3, FIXED_STD])
FIXED_LAW_STD = np.full(3, FIXED_STD)
# Prior standard deviations of a sniffer's position, in units of the sniffer spacing.
UNKNOWN_POSITION_STD_SPACINGS, STATED_POSITION_STD_SPACINGS = 1.0, 0.4
# An unknown position starts at the centroid of the points, weighted by exp(RSSI / this scale).
CENTROID_SCALE_DB = 4.0
POINTS_PER_REGION, REGIONS_PER_FLOOR = 12, 6
NO_REGIONS = Points(np.zeros(0), np.zeros(0), np.zeros(0, np.int64))


class PathLossFit(NamedTuple):
    site_parameters: Floats  # (5,) in the order of SiteParameters
    floor: Ints  # (S,) -1 for a sniffer with no position
    laws: Floats  # (S, 5) with the solver's columns
    regions: Points = NO_REGIONS
    blend_m: float = 5.0
    regional_keys: Ints = np.zeros((0, 2), np.int64)  # (L, 2) sniffer and region
    regional_laws: Floats = np.zeros((0, PARAMETER_COUNT))  # (L, 5)


class SnifferLayout:
    """The site's sniffers as arrays, and the geometry of the paths from them."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.building = Building(site)
        self.spacing_m = compute_sniffer_spacing_m(site)
        self.sniffer_count = len(site.sniffers)
        spots = [get_stated_spot(site, sniffer) for sniffer in site.sniffers]
        floors = [
            spot.floor if spot else s.floor for spot, s in zip(spots, site.sniffers, strict=True)
        ]
        self.has_position = np.array([spot is not None for spot in spots], np.bool_)
        self.xy_m = np.array([(spot.x, spot.y) if spot else (0.0, 0.0) for spot in spots])
        self.floor = np.array([site.floor_ids.index(name) if name else -1 for name in floors])
        self.height_m = np.array([get_sniffer_height_m(sniffer) for sniffer in site.sniffers])

    def clear_positions(self, sniffers: list[int]) -> SnifferLayout:
        """Return a copy in which the positions and floors of `sniffers` are unknown."""
        layout = copy.copy(self)
        layout.has_position, layout.floor = self.has_position.copy(), self.floor.copy()
        layout.has_position[sniffers], layout.floor[sniffers] = False, -1
        return layout

    def apply_fitted_positions(self, model: RadioModel) -> SnifferLayout:
        """Return a copy in which sniffers with no stated position have the one in `model`."""
        fits = get_valid_fits(self.site, model)
        sniffers = [
            s.model_copy(update=fits[s.id].model_dump(include={"floor", "x", "y"}))
            if s.x is None and s.id in fits
            else s
            for s in self.site.sniffers
        ]
        return SnifferLayout(self.site.model_copy(update={"sniffers": sniffers}))

    def build_observations(self, samples: Samples, floor: Ints, weight: Floats) -> Observations:
        """Convert `samples` for the solver, given each sniffer's `floor` (S,) and `weight` (N,)."""
        building, points, sniffer = self.building, samples.row_points, samples.sniffer
        z_m = (building.elevation_m[floor] + self.height_m)[sniffer]
        floors = np.abs(building.storey[points.floor] - building.storey[floor][sniffer])
        up_m = building.device_z_m[points.floor] - z_m
        return Observations(
            sniffer, points.x_m, points.y_m, up_m, floors.astype(float), samples.dbm, weight
        )

    def count_crossings(self, samples: Samples, xy_m: Floats) -> Floats:
        """Count the walls and the outlines on each row's path, (N, 2), for sniffers at `xy_m`."""
        counts, points = np.zeros((len(samples.dbm), 2)), samples.row_points
        for sniffer, rows in samples.group_by_sniffer():
            x_m, y_m = xy_m[sniffer]
            counts[rows, 0] = self.building.count_wall_crossings(x_m, y_m, points.select_rows(rows))
        parts = self.building.find_sniffer_parts(
            np.where(self.has_position[:, np.newaxis], self.xy_m, xy_m), self.has_position
        )
        point_parts = self.building.find_parts(
            samples.reference_points.x_m, samples.reference_points.y_m
        )
        counts[:, 1] = count_outline_crossings(
            parts[samples.sniffer], point_parts[samples.point_index]
        )
        return counts

    def predict_rssi_dbm(self, fit: PathLossFit, samples: Samples) -> Floats:
        """Return the RSSI that `fit` predicts for each row; NaN for a sniffer with no position."""
        rows = self.build_observations(samples, fit.floor, samples.detection_counts)
        dbm = evaluate_laws(fit.laws, rows)
        if len(fit.regional_laws):
            law_indexes = np.full((len(fit.laws), len(fit.regions.x_m)), -1)
            law_indexes[tuple(fit.regional_keys.T)] = np.arange(len(fit.regional_laws))
            row, region, region_weight = _compute_memberships(samples, fit.regions, fit.blend_m)
            law = law_indexes[samples.sniffer[row], region]
            row, region_weight, law = row[law >= 0], region_weight[law >= 0], law[law >= 0]
            regional_dbm = evaluate_laws(
                fit.regional_laws, rows.select_rows(row)._replace(law_index=law)
            )
            dbm = dbm + np.bincount(row, region_weight * (regional_dbm - dbm[row]), len(dbm))
        dbm -= (
            self.count_crossings(samples, fit.laws[:, POSITION])
            @ fit.site_parameters[OBSTACLE_LOSSES]
        )
        return np.where(fit.floor[samples.sniffer] >= 0, dbm, np.nan)


class NestedModelFitter:
    """Fits strategies to one set of samples, caching each fit for the strategies built on it.

    `weight` (N,) is each row's inverse variance.
    """

    def __init__(self, layout: SnifferLayout, samples: Samples, weight: Floats) -> None:
        self._layout, self._samples = layout, samples
        self._floor, self._initial_xy_m = _estimate_initial_positions(layout, samples)
        self._rows = layout.build_observations(samples, self._floor, weight)

    def fit_strategy(self, name: str) -> PathLossFit:
        return PATH_LOSS_STRATEGIES[name].get_fit(self)

    @cached_property
    def empirical_fit(self) -> PathLossFit:
        return self._fit_sniffer_laws(SITE_PRIOR_MEAN, self._initial_xy_m, FIXED_LAW_STD)

    @cached_property
    def shared_fit(self) -> PathLossFit:
        return self._fit_sniffer_laws(
            self.per_sniffer_fit.site_parameters, self._initial_xy_m, FIXED_LAW_STD
        )

    @cached_property
    def per_sniffer_fit(self) -> PathLossFit:
        fit = self._fit_sniffer_laws(
            self._fit_site_parameters(self._initial_xy_m), self._initial_xy_m, SNIFFER_PRIOR_STD
        )
        if self._layout.has_position.all():
            return fit
        xy_m = fit.laws[:, POSITION]
        return self._fit_sniffer_laws(self._fit_site_parameters(xy_m), xy_m, SNIFFER_PRIOR_STD)

    @cached_property
    def positions_fit(self) -> PathLossFit:
        previous_fit = self.per_sniffer_fit
        if not self._layout.has_position.any():
            return previous_fit
        return self._fit_sniffer_laws(
            previous_fit.site_parameters,
            previous_fit.laws[:, POSITION],
            SNIFFER_PRIOR_STD,
            STATED_POSITION_STD_SPACINGS,
        )

    @cached_property
    def per_floor_fit(self) -> PathLossFit:
        return (
            self._fit_regional_laws(1)
            if np.ptp(self._samples.reference_points.floor)
            else self.positions_fit
        )

    @cached_property
    def per_region_fit(self) -> PathLossFit:
        return self._fit_regional_laws(REGIONS_PER_FLOOR)

    def _fit_site_parameters(self, xy_m: Floats) -> Floats:
        """Fit the SiteParameters by Bayesian linear regression, for sniffers at `xy_m` (S, 2).

        Each sniffer has a random intercept. The change from the prior mean is
        (X' W X + diag(prior_std^-2))^-1 X' W r, where r is the residual at the prior mean.
        """
        rows, sniffer_count = self._rows, len(xy_m)
        east_m, north_m = rows.x_m - xy_m[rows.law_index, X], rows.y_m - xy_m[rows.law_index, Y]
        losses = [compute_range_db(east_m, north_m, rows.up_m), rows.floor_crossings]
        losses += list(self._layout.count_crossings(self._samples, xy_m).T)
        site_features = np.column_stack([np.ones(len(east_m)), *(-loss for loss in losses)])
        sniffer_one_hot = sparse.eye_array(sniffer_count, format="csr")[rows.law_index]
        design = sparse.hstack([sparse.csr_array(site_features), sniffer_one_hot], format="csr")
        weighted = design.T @ sparse.diags_array(rows.weight)
        prior_std = np.append(SITE_PRIOR_STD, np.full(sniffer_count, SNIFFER_POWER_STD_DB))
        hessian = (weighted @ design).toarray() + np.diag(prior_std**-2)
        change = np.linalg.solve(hessian, weighted @ (rows.dbm - site_features @ SITE_PRIOR_MEAN))
        parameters: Floats = np.clip(
            SITE_PRIOR_MEAN + change[: len(SITE_PRIOR_MEAN)], SITE_LOWER_BOUNDS, SITE_UPPER_BOUNDS
        )
        if not self._samples.is_surveyed.any():
            parameters = np.clip(parameters, *UNSURVEYED_BOUNDS)
        return parameters

    def _fit_sniffer_laws(
        self,
        site_parameters: Floats,
        start_xy_m: Floats,
        prior_std: Floats,
        stated_std_spacings: float = 0.0,
    ) -> PathLossFit:
        """Fit each sniffer's law, with `site_parameters` as prior mean and `prior_std` (3,).

        Unknown positions are fitted; stated ones only if `stated_std_spacings` is positive.
        """
        layout, count = self._layout, len(start_xy_m)
        std_spacings = np.where(
            layout.has_position, stated_std_spacings, UNKNOWN_POSITION_STD_SPACINGS
        )
        position_std_m = np.maximum(std_spacings * layout.spacing_m, FIXED_STD)
        law_prior_std = np.column_stack(
            [position_std_m, position_std_m, np.tile(prior_std, (count, 1))]
        )
        prior = np.column_stack(
            [self._initial_xy_m, np.tile(site_parameters[SITE_LAW], (count, 1))]
        )
        start = np.column_stack([start_xy_m, prior[:, PATH_LOSS]])
        laws = fit_laws(
            self._remove_obstacle_losses(site_parameters, start_xy_m), prior, law_prior_std, start
        )
        return PathLossFit(site_parameters, self._floor, laws)

    def _remove_obstacle_losses(self, site_parameters: Floats, xy_m: Floats) -> Observations:
        losses_db = (
            self._layout.count_crossings(self._samples, xy_m) @ site_parameters[OBSTACLE_LOSSES]
        )
        return self._rows._replace(dbm=self._rows.dbm + losses_db)

    def _fit_regional_laws(self, max_per_floor: int) -> PathLossFit:
        """Fit a law for each sniffer and region, with the `positions` fit as its prior."""
        base_fit, samples = self.positions_fit, self._samples
        regions, blend_m = _cluster_regions(samples.reference_points, max_per_floor)
        row, region, region_weight = _compute_memberships(samples, regions, blend_m)
        pairs, law = np.unique(samples.sniffer[row] * MAX_REGIONS + region, return_inverse=True)
        keys = np.column_stack(np.divmod(pairs, MAX_REGIONS))
        rows = self._remove_obstacle_losses(
            base_fit.site_parameters, base_fit.laws[:, POSITION]
        ).select_rows(row)
        rows = rows._replace(law_index=law, weight=rows.weight * region_weight)
        prior_std = np.append(
            [STATED_POSITION_STD_SPACINGS * self._layout.spacing_m] * 2, REGION_PRIOR_STD
        )
        regional_laws = fit_laws(rows, base_fit.laws[keys[:, 0]], prior_std)
        return base_fit._replace(
            regions=regions, blend_m=blend_m, regional_keys=keys, regional_laws=regional_laws
        )


class PathLossStrategy(NamedTuple):
    min_points: int  # the minimum number of reference points
    get_fit: Callable[[NestedModelFitter], PathLossFit]


# Simplest first. The keys are the values of `--strategy`, and of `strategy` in a model file.
PATH_LOSS_STRATEGIES = {
    "empirical": PathLossStrategy(1, lambda fitter: fitter.empirical_fit),
    "shared": PathLossStrategy(3, lambda fitter: fitter.shared_fit),
    "per-sniffer": PathLossStrategy(5, lambda fitter: fitter.per_sniffer_fit),
    "positions": PathLossStrategy(8, lambda fitter: fitter.positions_fit),
    "per-floor": PathLossStrategy(8, lambda fitter: fitter.per_floor_fit),
    "per-region": PathLossStrategy(24, lambda fitter: fitter.per_region_fit),
}


def _estimate_initial_positions(layout: SnifferLayout, samples: Samples) -> tuple[Ints, Floats]:
    """Return each sniffer's floor (S,) and position (S, 2): stated, or an RSSI-weighted centroid.

    The floor is -1 for a sniffer with neither a stated position nor readings.
    """
    floor, xy_m, points = layout.floor.copy(), layout.xy_m.copy(), samples.row_points
    for sniffer, rows in samples.group_by_sniffer():
        if not layout.has_position[sniffer]:
            sniffer_points, weights = (
                points.select_rows(rows),
                np.exp(samples.dbm[rows] / CENTROID_SCALE_DB),
            )
            if floor[sniffer] < 0:
                floor[sniffer] = np.bincount(sniffer_points.floor, weights).argmax()
            xy_m[sniffer] = np.average(sniffer_points.xy_m, axis=0, weights=weights)
    has_readings = np.bincount(samples.sniffer, minlength=len(floor)) > 0
    return np.where(layout.has_position | has_readings, floor, -1), xy_m


def _cluster_regions(reference_points: Points, max_per_floor: int) -> tuple[Points, float]:
    """Return up to `max_per_floor` k-means centroids per floor, and their blending width in m."""
    centres, radii_m = [], []
    for floor in np.unique(reference_points.floor):
        xy_m = reference_points.select_rows(reference_points.floor == floor).xy_m
        count = int(np.clip(len(xy_m) // POINTS_PER_REGION, 1, max_per_floor))
        initial_m = xy_m[np.linspace(0, len(xy_m) - 1, count).astype(int)]
        centroids_m, radius_m = kmeans(xy_m, initial_m)
        centres.append(np.column_stack([centroids_m, np.full(len(centroids_m), floor)]))
        radii_m.append(radius_m)
    x_m, y_m, floors = np.concatenate(centres).T
    return Points(x_m, y_m, floors.astype(np.int64)), max(float(np.mean(radii_m)), 0.5)


def _compute_memberships(
    samples: Samples, regions: Points, blend_m: float
) -> tuple[Ints, Ints, Floats]:
    """Return parallel arrays of sample row, region and weight, for region weights above 0.01."""
    weights = compute_region_weights(samples.reference_points, regions, blend_m).T
    members = sparse.csr_array(weights * (weights > 0.01))[samples.point_index].tocoo()
    return members.row.astype(np.int64), members.col.astype(np.int64), members.data
