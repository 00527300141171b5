"""Identifies a client's data by its content, and measures how much of it has changed."""

from typing import Any, NamedTuple

import numpy as np


class DataContent(NamedTuple):
    """`training_hashes` has one uint64 hash of the input and the target of each labeled training sample."""

    fingerprint: str  # of all samples, including test and unlabeled ones
    training_hashes: np.ndarray
    measured_keys: dict[str, Any]  # as in `DatasetSplits`


class DataChange(NamedTuple):
    """The difference between the current training samples and those of the last round that a client trained.

    A sample whose label was corrected counts as one added and one removed sample.
    """

    added_count: int = 0
    removed_count: int = 0
    sample_count: int = 0

    @property
    def fraction(self) -> float:
        """The larger of `added_count` and `removed_count` relative to `sample_count`, at most 1."""
        return min(max(self.added_count, self.removed_count) / self.sample_count, 1.0) if self.sample_count else 0.0


def compute_data_change(trained_hashes: np.ndarray, current_hashes: np.ndarray) -> DataChange:
    return DataChange(
        added_count=int(np.isin(current_hashes, trained_hashes, invert=True).sum()),
        removed_count=int(np.isin(trained_hashes, current_hashes, invert=True).sum()),
        sample_count=len(current_hashes),
    )
