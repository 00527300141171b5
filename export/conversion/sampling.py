"""Deterministic sampling of calibration data."""

from collections.abc import Iterator

import numpy as np

from edge_client.data.datasets import Batch, BatchDataset

_BATCH_SIZE = 8


def sample_indices(dataset: BatchDataset, max_count: int) -> np.ndarray:
    """Return up to `max_count` distinct random indices. A prefix would be biased: data is often sorted by class."""
    return np.random.default_rng(0).choice(len(dataset), min(max_count, len(dataset)), replace=False)


def iter_batches(dataset: BatchDataset, indices: np.ndarray, input_dtype: str) -> Iterator[Batch]:
    """Yield the samples at `indices` in batches, with contiguous inputs of `input_dtype`."""
    for start in range(0, len(indices), _BATCH_SIZE):
        inputs, targets = dataset.get_batch(indices[start : start + _BATCH_SIZE])
        yield np.ascontiguousarray(inputs, input_dtype), targets
