"""A product of experts: multilayer perceptrons that classify over different partitions.

    weight(cell) = prior(cell) * prod_k (P_k(region | burst) / P_k(region))^exponent

Here region is the cell's region in partition k, and exponent is EFFECTIVE_CLASSIFIER_COUNT /
PARTITION_COUNT. The classifiers train on bursts sampled from the radio map, so they need no survey.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import cachedmethod
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin
from sklearn.neural_network import MLPClassifier

from probetrack.common.records import METHODS, Bools, Bursts, Floats, Ints, PositionArray
from probetrack.locate.ranges import require_placed_sniffers
from probetrack.locate.vectors import iter_rssi_matrices, write_weighted_mean
from probetrack.radio.tracking_context import TrackingContext

PARTITION_COUNT = 5
MIN_REGIONS_PER_FLOOR, MAX_REGIONS = 24, 100
HIDDEN_UNITS = 48
EPOCH_COUNT, BURSTS_PER_EPOCH = 8, 16_000
# The maximum fraction of training readings dropped, to model collisions and offline sniffers.
MAX_DROPOUT = 0.3
# The classifiers share their input, so together they count as this many independent ones.
EFFECTIVE_CLASSIFIER_COUNT = 2.0
SEED = 0


class Ensemble(NamedTuple):
    classifiers: list[MLPClassifier]
    regions: Ints  # (PARTITION_COUNT, C) the region of each cell inside the site
    log_priors: Floats  # (PARTITION_COUNT, regions) the log of each region's prior


# A live run and its replays share a TrackingContext, and therefore one trained ensemble.
_ensemble_cache: WeakKeyDictionary[TrackingContext, Ensemble] = WeakKeyDictionary()


class PartitionsLocator:
    def __init__(self, tracking_context: TrackingContext) -> None:
        require_placed_sniffers(tracking_context, "partitions", 1)
        self._tracking_context = tracking_context
        cells, radio = tracking_context.cells, tracking_context.radio
        self._inside_cells = np.flatnonzero(~cells.outside)
        points = np.column_stack([cells.x_m, cells.y_m, cells.floor]).astype(float)
        self._points = points[self._inside_cells]
        self._prior = cells.prior[self._inside_cells] / cells.prior[self._inside_cells].sum()
        detection_weights = radio.cell_detection_probability * cells.prior + 1e-12
        self._mean_rssi_dbm = np.average(radio.cell_dbm, axis=1, weights=detection_weights)

    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        for rows, rssi_dbm in iter_rssi_matrices(bursts, len(online_mask), len(self._points)):
            features = self._compute_features(rssi_dbm).astype(float)
            log_evidence = np.zeros((len(rssi_dbm), len(self._points)), np.float32)
            for classifier, regions, log_priors in zip(*self._train_ensemble(), strict=True):
                log_ratio = np.log(classifier.predict_proba(features) + 1e-9) - log_priors
                log_evidence += log_ratio.astype(np.float32).take(regions, axis=1)
            log_evidence -= log_evidence.max(axis=1, keepdims=True)
            weights = self._prior * np.exp(
                log_evidence * (EFFECTIVE_CLASSIFIER_COUNT / PARTITION_COUNT)
            )
            cell_variance_m2 = self._tracking_context.cells.grid.step_m**2 / 12
            write_weighted_mean(positions[rows], weights, self._points, cell_variance_m2)
        positions["method"] = METHODS.index("partitions")

    @cachedmethod(lambda _: _ensemble_cache, key=lambda self: self._tracking_context)
    def _train_ensemble(self) -> Ensemble:
        """Train at the first burst, not in `__init__`, so that validating a site stays fast."""
        rng = np.random.default_rng(SEED)
        regions = np.array([self._partition_cells(seed) for seed in range(PARTITION_COUNT)])
        classifiers = [
            MLPClassifier((HIDDEN_UNITS,), batch_size=400, learning_rate_init=0.01, random_state=i)
            for i in range(PARTITION_COUNT)
        ]
        for _ in range(EPOCH_COUNT):
            cells, features = self._sample_bursts(rng)
            for classifier, cell_regions in zip(classifiers, regions, strict=True):
                classifier.partial_fit(
                    features, cell_regions[cells], classes=np.unique(cell_regions)
                )
        log_priors = np.log([np.bincount(cell_regions, self._prior) for cell_regions in regions])
        return Ensemble(classifiers, regions, log_priors)

    def _partition_cells(self, seed: int) -> Ints:
        """Return each cell's region in a Voronoi partition around k-means++ seeds."""
        site = self._tracking_context.site
        region_count = min(
            max(len(site.sniffers), MIN_REGIONS_PER_FLOOR * len(site.floors)), MAX_REGIONS
        )
        scaled_points = self._points * (1, 1, 1e5)  # No region spans two floors.
        centres = kmeans_plusplus(
            scaled_points, min(region_count, len(scaled_points)), random_state=seed
        )[0]
        regions: Ints = pairwise_distances_argmin(scaled_points, centres)
        return regions

    def _sample_bursts(self, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return the cell indexes and feature vectors of BURSTS_PER_EPOCH synthetic bursts."""
        radio = self._tracking_context.radio
        sampled_indexes = rng.choice(len(self._prior), BURSTS_PER_EPOCH, p=self._prior)
        cells, column_shape = self._inside_cells[sampled_indexes], (BURSTS_PER_EPOCH, 1)
        std_db = np.hypot(radio.noise_db, radio.cell_std_db.T[cells])
        rssi_dbm = radio.cell_dbm.T[cells] + std_db * rng.standard_normal(std_db.shape, np.float32)
        rssi_dbm += rng.normal(0, radio.gain_std_db, column_shape)
        detection_probability = (
            radio.cell_detection_probability.T[cells]
            * radio.usable
            * rng.uniform(1 - MAX_DROPOUT, 1, column_shape)
        )
        rssi_dbm[rng.random(rssi_dbm.shape, np.float32) >= detection_probability] = np.nan
        return sampled_indexes, self._compute_features(rssi_dbm)

    def _compute_features(self, rssi_dbm: Floats) -> Floats:
        """Return (bursts, 2 S): (RSSI - the sniffer's mean RSSI) / 10, then detection flags."""
        scaled_rssi = np.nan_to_num(rssi_dbm - self._mean_rssi_dbm) / 10
        return np.hstack([scaled_rssi, np.isfinite(rssi_dbm)], dtype=np.float32)
