"""A client's normal data as cluster centroids in a standardized feature space."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from fedbn.models.anomaly.features import MAX_Z_SCORE, FeatureExtractor
from fedbn.models.anomaly.threshold import MAX_CONTAMINATION, find_contamination

MAX_FIT_VALUE_COUNT = 1 << 22
_MIN_CLUSTER_SAMPLE_COUNT = 3  # so that no centroid is one sample, which may be private or anomalous
_MAX_CENTROID_VALUES = 1 << 18
_WHITENING_SHRINKAGE = 0.1
_MIN_VARIANCE = 1e-3
_ITERATION_COUNT = 4
_CHUNK_SIZE = 1024
_DRIFT_BLOCK_COUNT = 4
_MAX_DRIFT_FACTOR = 20
_MAX_NEIGHBOR_COUNT = 256


class ReferenceSet(nn.Module):
    """Standardizes the outputs of `extractor`, and measures their distance to the nearest of `centroids`."""

    mean: Tensor
    std: Tensor
    whitening: Tensor | None
    centroids: Tensor

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        self._min_std, self._level_count = extractor.min_std, extractor.level_count
        self._has_dependent_features = extractor.has_dependent_features
        self.register_buffer("mean", torch.zeros(extractor.feature_count))
        self.register_buffer("std", torch.ones(extractor.feature_count))
        self.register_buffer("whitening", torch.eye(extractor.feature_count) if extractor.is_whitened else None)
        centroid_count = min(extractor.max_centroid_count, math.ceil(_MAX_CENTROID_VALUES / extractor.feature_count))
        self.register_buffer("centroids", torch.zeros(centroid_count, extractor.feature_count))

    def standardize(self, features: Tensor) -> Tensor:
        z_scores = ((features - self.mean) / self.std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return z_scores if self.whitening is None else z_scores @ self.whitening

    def forward(self, z_scores: Tensor) -> Tensor:
        """Return the mean squared difference between each of `z_scores` [N, P, D] and its nearest centroid."""
        nearest = ((self.centroids**2).sum(1) - z_scores @ (2 * self.centroids).T).amin(2)
        return ((z_scores**2).sum(2) + nearest).clamp(min=0) / len(self.mean)

    def fit(self, features: np.ndarray) -> None:
        """Fit to `features` [N, P, D], whose samples are in recording order."""
        mean, std = self._measure_moments(features)
        rows = ((features - mean) / std).reshape(-1, len(mean))
        if self.whitening is not None:
            variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
            whitening = (axes / np.sqrt(variances.clip(min=0) + _WHITENING_SHRINKAGE)) @ axes.T
            self.whitening.copy_(torch.from_numpy(whitening))
            rows = rows @ whitening
        sample_indices = np.arange(len(rows)) // features.shape[1]
        cluster_count = min(len(self.centroids), math.ceil(len(rows) / (2 * _MIN_CLUSTER_SAMPLE_COUNT)))
        centroids = _fit_centroids(rows, sample_indices, cluster_count)
        for buffer, values in ((self.mean, mean), (self.std, std), (self.centroids, centroids)):
            buffer.copy_(torch.from_numpy(np.resize(values, buffer.shape)))  # repeats the centroids to fill the buffer

    def find_inliers(self, features: np.ndarray) -> np.ndarray:
        """Return a mask of the samples of `features` [N, P, D] that are not far from most of the others."""
        vectors = features.mean(1)
        low, high = np.quantile(vectors, [0.1, 0.9], axis=0).astype(np.float32)
        vectors = ((vectors - (low + high) / 2) / np.maximum(high - low, self._min_std)).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        is_outlier = _find_distant_rows(vectors)
        if self._has_dependent_features:
            # After whitening, a row is also distant if its values are typical but their combination is not.
            axes, singular_values, _ = np.linalg.svd((vectors - vectors.mean(0)).T, full_matrices=False)
            is_outlier |= _find_distant_rows(
                vectors @ axes / np.sqrt(singular_values**2 / len(vectors) + _MIN_VARIANCE)
            )
        return ~is_outlier

    def _measure_moments(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation, which is enlarged for a level that drifts.

        The factor is a channel's variance divided by its variance within consecutive blocks. If it is large, the
        recording covers only a part of the normal range, as for the temperature of a machine that is warming up.
        """
        mean, std = features.mean((0, 1)), features.std((0, 1))
        count = self._level_count
        levels, window_variance = features[:, 0, :count], np.exp(features[:, 0, count : 2 * count]).mean(0)
        blocks = np.array_split(levels, min(_DRIFT_BLOCK_COUNT, len(levels)))
        block_variance = window_variance + np.mean([block.var(0) for block in blocks], axis=0)
        std[:count] *= ((window_variance + levels.var(0)) / block_variance).clip(1, _MAX_DRIFT_FACTOR)
        return mean, np.maximum(std, self._min_std)


def _find_distant_rows(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that are far from all but `MAX_CONTAMINATION` of the others."""
    neighbors = rows[:: math.ceil(len(rows) / _MAX_NEIGHBOR_COUNT)]
    squared_distances = (rows**2).sum(1)[:, None] + _compute_relative_distances(rows, neighbors)
    # A nearer neighbor of an anomalous sample could be another one.
    distances = np.sqrt(np.quantile(squared_distances, MAX_CONTAMINATION, axis=1, method="higher").clip(min=0))
    return find_contamination(distances)


def _compute_relative_distances(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the squared distances [rows, centroids], minus each row's squared norm."""
    return (centroids**2).sum(1) - rows @ (2 * centroids.T)


def _fit_centroids(rows: np.ndarray, sample_indices: np.ndarray, cluster_count: int) -> np.ndarray:
    """Run k-means, and return the centroids of the clusters that have rows of enough distinct samples."""
    centroids = rows[np.random.default_rng(0).choice(len(rows), cluster_count, replace=False)]
    chunks = np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE))
    for _ in range(_ITERATION_COUNT):
        assignments = np.concatenate([_compute_relative_distances(chunk, centroids).argmin(1) for chunk in chunks])
        sums = torch.zeros(centroids.shape).index_add_(0, torch.from_numpy(assignments), torch.from_numpy(rows))
        row_counts = np.bincount(assignments, minlength=len(centroids))
        distinct_pairs = np.unique(sample_indices * len(centroids) + assignments)
        sample_counts = np.bincount(distinct_pairs % len(centroids), minlength=len(centroids))
        is_kept = sample_counts >= min(_MIN_CLUSTER_SAMPLE_COUNT, int(sample_counts.max()))
        centroids = (sums.numpy()[is_kept] / row_counts[is_kept, None]).astype(np.float32)
    return centroids
