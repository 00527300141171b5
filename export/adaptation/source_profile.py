"""The distribution of the model's outputs on the client's training data (the source domain).

It lets the adapter distinguish covariate shift from label shift. BatchNorm statistics alone cannot: a sequence of one
class changes them as much as fog does. Under label shift the outputs stay close to a source centroid, and under
covariate shift they are far from every centroid. No labels are used: the task type groups the outputs by prediction.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from export.adaptation.online_graph import WINDOW_SIZE, OnlineGraph
from export.metadata import SourceStatistics
from fedbn.errors import FedbnError

_MAX_PRIOR_DISTANCE = 0.1  # with a uniform prior over ten classes, a window of only two classes has a distance of 0.4
_MAX_COMPONENT_COUNT = 32
_MAX_SINGLE_GROUP_WINDOW_COUNT = 32
_MIXED_WINDOW_COUNT = 12


class WindowScore(NamedTuple):
    """How the outputs of a window compare with those of the source domain."""

    outlier_score: float
    """The mean distance to the nearest centroid. It is about 1 in the source domain, for any class distribution."""
    matches_class_prior: bool
    """Whether the group frequencies are close to those of the source domain."""


class SourceProfile:
    """Scores windows against the `statistics` that are stored in an online file."""

    def __init__(self, statistics: SourceStatistics) -> None:
        self._projection = np.array(statistics.projection)
        self._centroids = np.array(statistics.centroids)
        self._proportions = np.array(statistics.proportions)
        self.max_mixed_drift = np.array(statistics.max_mixed_drift)
        self.max_single_group_drift = np.array(statistics.max_single_group_drift)

    def score_window(self, logits: np.ndarray) -> WindowScore:
        distances = _compute_distances(logits @ self._projection, self._centroids)
        frame_count = len(logits)
        group_counts = np.bincount(distances.argmin(1), minlength=len(self._proportions))
        # An unbiased estimate of the squared distance between the stream's group proportions and the source's.
        prior_distance = (
            group_counts @ (group_counts - 1) / (frame_count * (frame_count - 1))
            - (2 * group_counts / frame_count - self._proportions) @ self._proportions
        )
        return WindowScore(float(distances.min(1).sum()) / frame_count, bool(prior_distance < _MAX_PRIOR_DISTANCE))


def fit_source_profile(
    graph: OnlineGraph,
    load_frames: Callable[[np.ndarray], np.ndarray],
    frame_count: int,
    group_outputs: Callable[[np.ndarray], np.ndarray],
) -> SourceStatistics:
    """Measure the outputs and the drift of `graph` on `frame_count` training frames.

    `load_frames` returns the frames at the given indices, and is called with one window at a time. `group_outputs`
    maps each row of logits to a group label.
    """
    indices = np.arange(frame_count)
    windows = np.split(indices, range(WINDOW_SIZE, frame_count, WINDOW_SIZE))
    window_logits = [graph.run_inference(load_frames(window), graph.trained_state) for window in windows]
    logits = np.concatenate(window_logits).astype(np.float64)
    if not np.isfinite(logits).all():
        raise FedbnError(
            "the model's outputs on this device's data are not finite: check the data for missing or extreme values"
        )
    _, groups, group_sizes = np.unique(group_outputs(logits), return_inverse=True, return_counts=True)
    centroids = np.stack([logits[groups == group].mean(0) for group in range(len(group_sizes))])
    projection = _fit_whitening_projection(logits, logits - centroids[groups], len(group_sizes))

    # Leave-one-out correction: a frame is closer to a centroid that includes it than an unseen frame would be.
    distances = _compute_distances(logits @ projection, centroids @ projection)
    correction = group_sizes / np.maximum(group_sizes - 1, 1)
    distances[indices, groups] = np.where(
        group_sizes[groups] > 1, distances[indices, groups] * correction[groups], np.inf
    )
    projection /= max(distances.min(1).mean(), 1e-6)

    rng = np.random.default_rng(0)

    def measure_max_drift(index_pools: list[np.ndarray]) -> np.ndarray:
        sampled_windows = (load_frames(rng.choice(pool, WINDOW_SIZE)) for pool in index_pools)
        states = (graph.fit_state(frames, graph.probe_layer_count)[0] for frames in sampled_windows)
        return np.max([graph.measure_drift(state, graph.trained_state) for state in states], axis=0) + 1e-3

    largest_groups = np.argsort(-group_sizes)[:_MAX_SINGLE_GROUP_WINDOW_COUNT]
    group_indices = [np.flatnonzero(groups == group) for group in largest_groups]
    return SourceStatistics(
        projection=projection.tolist(),
        centroids=(centroids @ projection).tolist(),
        proportions=(group_sizes / frame_count).tolist(),
        max_mixed_drift=measure_max_drift([indices] * _MIXED_WINDOW_COUNT).tolist(),
        max_single_group_drift=measure_max_drift(group_indices).tolist(),
    )


def _compute_distances(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(points[:, None] - centroids).sum(2))


def _fit_whitening_projection(logits: np.ndarray, residuals: np.ndarray, group_count: int) -> np.ndarray:
    """Return a projection onto the principal components of `logits` that whitens the within-group `residuals`."""
    components = np.linalg.svd(logits - logits.mean(0), full_matrices=False)[2][:_MAX_COMPONENT_COUNT].T
    covariance = (residuals @ components).T @ (residuals @ components) / max(len(logits) - group_count, 1)
    # `ridge` prevents a direction with a near-zero sample variance from dominating the distance.
    ridge = (0.1 * np.trace(covariance) + 0.001 * logits.var(0).sum()) / len(covariance) + 1e-12
    return components @ np.linalg.cholesky(np.linalg.inv(covariance + ridge * np.eye(len(covariance))))
