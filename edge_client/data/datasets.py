"""The dataset interface that training uses: a length, and batches by index."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xxhash

Batch = tuple[np.ndarray, np.ndarray | None]

_SCAN_BATCH_SIZE = 64


class BatchDataset(Protocol):
    def __len__(self) -> int: ...

    @property
    def is_labeled(self) -> bool: ...

    def get_batch(self, indices: np.ndarray) -> Batch:
        """Return copies of the raw inputs at `indices`, and of their targets (None if the dataset is unlabeled).

        Images are NCHW and can be uint8. Each target matches `TaskType.get_target_spec`.
        """
        ...


class IndexableArray(Protocol):
    """An array in memory or on disk that supports indexing by an array of row indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class ArrayDataset:
    inputs: IndexableArray
    targets: IndexableArray | None = None
    get_name: Callable[[int], str] | None = None
    window_positions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def is_labeled(self) -> bool:
        return self.targets is not None

    def get_batch(self, indices: np.ndarray) -> Batch:
        return self.inputs[indices], None if self.targets is None else self.targets[indices]


@dataclass(frozen=True, eq=False)
class _Subset:
    dataset: BatchDataset
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def is_labeled(self) -> bool:
        return self.dataset.is_labeled

    def get_batch(self, indices: np.ndarray) -> Batch:
        return self.dataset.get_batch(self.indices[indices])


@dataclass(frozen=True)
class DatasetSplits:
    """One client's data. The `test` split is used only for reporting."""

    train: BatchDataset
    test: BatchDataset | None = None
    measured_keys: dict[str, Any] = field(default_factory=dict)
    """The [data] keys that were measured on this data. Prediction must decode with the same values."""
    precomputed_digests: np.ndarray | None = None

    @cached_property
    def sample_digests(self) -> np.ndarray:
        """The uint64 `hash_sample` of each training sample, then of each test sample."""
        if self.precomputed_digests is not None:
            return self.precomputed_digests
        digests = (
            hash_sample(input_array, None if targets is None else targets[index])
            for dataset in (self.train, self.test)
            if dataset is not None
            for inputs, targets in _iter_batches(dataset)
            for index, input_array in enumerate(inputs)
        )
        return np.fromiter(digests, np.uint64)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the inputs and targets of each split. It is independent of file names and of sample order."""
        train_digests, test_digests = np.split(self.sample_digests, [len(self.train)])
        return xxhash.xxh3_128_hexdigest(np.sort(train_digests).tobytes() + b"\0" + np.sort(test_digests).tobytes())


def hash_sample(input_array: np.ndarray, target: np.ndarray | None) -> int:
    """Return a 64-bit hash of the content of one sample."""
    return xxhash.xxh3_64_intdigest(input_array.tobytes() + (b"" if target is None else target.tobytes()))


def get_sample_name(dataset: BatchDataset, index: int) -> str:
    """Return the file and row of the sample at `index`, or "item N" if it was not loaded from a file."""
    while isinstance(dataset, _Subset):
        index, dataset = int(dataset.indices[index]), dataset.dataset
    return dataset.get_name(index) if isinstance(dataset, ArrayDataset) and dataset.get_name else f"item {index}"


def get_window_positions(dataset: BatchDataset) -> np.ndarray | None:
    """Return each sample's `WINDOW_POSITION_DTYPE`, or None unless they are windows cut from longer recordings."""
    if isinstance(dataset, _Subset):
        positions = get_window_positions(dataset.dataset)
        return None if positions is None else positions[dataset.indices]
    return dataset.window_positions if isinstance(dataset, ArrayDataset) else None


def select_subset(dataset: BatchDataset, indices: np.ndarray) -> BatchDataset:
    """Return a view of the samples of `dataset` at `indices`."""
    return _Subset(dataset, np.asarray(indices, dtype=np.int64))


def count_classes(dataset: BatchDataset, class_count: int) -> np.ndarray:
    """Return the number of samples of each class in `dataset`, whose targets are class indices."""
    sample_counts = np.zeros(class_count, np.int64)
    for _, targets in _iter_batches(dataset):
        sample_counts += np.bincount(np.asarray(targets), minlength=class_count)
    return sample_counts


def _iter_batches(dataset: BatchDataset) -> Iterator[Batch]:
    for start in range(0, len(dataset), _SCAN_BATCH_SIZE):
        yield dataset.get_batch(np.arange(start, min(start + _SCAN_BATCH_SIZE, len(dataset))))
