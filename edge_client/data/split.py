"""The deterministic train/test split for data that does not define one."""

import math

import numpy as np

from edge_client.data.recordings import split_recordings
from fedbn.config.data import DataConfig

# Below this count, test metrics are too noisy to be useful and training needs every sample.
_MIN_SAMPLE_COUNT = 50


def split_dataset(
    config: DataConfig, class_indices: np.ndarray, digests: np.ndarray, window_positions: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training and the test samples, with `config.test_fraction` of each class for testing.

    `class_indices` and `digests` contain each sample's class and the hash of its input.
    """
    is_train, is_test = np.ones(len(class_indices), bool), np.zeros(len(class_indices), bool)
    if len(class_indices) >= _MIN_SAMPLE_COUNT:
        if window_positions is not None:
            return split_recordings(class_indices, window_positions, config.input_shape[-1], config.test_fraction)
        if 2 * len(np.unique(digests)) < len(digests):
            # Duplicates are inherent in this data, as in a table of a few categorical columns. Keeping them in one
            # split would remove entire input values from training.
            digests = np.random.RandomState(0).permutation(len(digests))
        is_time_ordered = config.is_time_ordered
        order = np.argsort(class_indices, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(class_indices[order])) + 1):
            test_count = min(round(len(indices) * config.test_fraction), len(indices) - 1)
            if is_time_ordered:
                test_indices, overlapping_indices = _select_last_samples(config, indices, test_count)
                is_train[overlapping_indices] = False
            else:
                test_indices = _select_by_digest(indices, test_count, digests)
            is_test[test_indices], is_train[test_indices] = True, False
    return np.flatnonzero(is_train), np.flatnonzero(is_test)


def _select_last_samples(config: DataConfig, indices: np.ndarray, test_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the last `test_count` of `indices`, and the preceding windows that can overlap with them."""
    overlap_count = math.ceil(config.input_shape[-1] / config.stride) - 1 if config.stride else 0
    start = len(indices) - test_count
    if test_count == 0 or overlap_count >= start:
        return indices[:0], indices[:0]
    return indices[start:], indices[start - overlap_count : start]


def _select_by_digest(indices: np.ndarray, test_count: int, digests: np.ndarray) -> np.ndarray:
    """Return up to `test_count` of `indices` with the lowest digests.

    Duplicate samples stay in one split, and the result is independent of row order and file names.
    """
    keys = digests[indices]
    return indices[keys < np.partition(keys, test_count)[test_count]]
