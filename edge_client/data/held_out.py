"""A bounded copy of a model's held-out samples, with their labels as they were when the model was finalized."""

from dataclasses import dataclass

import numpy as np

from edge_client.data.datasets import BatchDataset, DatasetSplits, hash_sample
from fedbn.config.data import DataConfig
from fedbn.storage.checkpoints import add_prefixes, select_prefix
from fedbn.tensors import Tensors

MAX_SAMPLE_COUNT = 1000
MAX_SPLIT_BYTES = 8 << 20
_MIN_SAMPLE_LIMIT = 32  # applies if `MAX_SPLIT_BYTES` holds fewer samples
_SPLIT_NAMES = ("validation", "test", "training")
_SCAN_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class LabeledSamples:
    inputs: np.ndarray
    targets: np.ndarray
    input_hashes: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def select_rows(self, mask: np.ndarray) -> "LabeledSamples":
        return LabeledSamples(**{name: array[mask] for name, array in vars(self).items()})


@dataclass(frozen=True, eq=False)
class HeldOutData:
    splits: dict[str, LabeledSamples]
    """The "validation" and "test" splits that exist, in that order. Without either, the "training" split."""
    training_hashes: np.ndarray
    """The input hash of every sample that the model was trained on."""

    def to_tensors(self) -> Tensors:
        split_tensors = add_prefixes(**{name: vars(samples) for name, samples in self.splits.items()})
        return split_tensors | {"training_hashes": self.training_hashes}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "HeldOutData":
        splits = {name: LabeledSamples(**arrays) for name in _SPLIT_NAMES if (arrays := select_prefix(tensors, name))}
        return cls(splits, tensors["training_hashes"])


def collect_held_out_data(config: DataConfig, data: DatasetSplits, validation: BatchDataset | None) -> HeldOutData:
    """Copy samples of `validation` and `data.test`. `data.train` may include the samples of `validation`."""
    datasets = {"validation": validation, "test": data.test}
    labeled_datasets = {name: dataset for name, dataset in datasets.items() if dataset and dataset.is_labeled}
    training_hashes = np.empty(0, np.uint64)
    if data.train.is_labeled:
        labeled_datasets = labeled_datasets or {"training": data.train}
        training_hashes = _scan_dataset(config, data.train)[0]
        if validation:
            training_hashes = np.setdiff1d(training_hashes, _scan_dataset(config, validation)[0])
    splits = {name: _copy_samples(config, dataset) for name, dataset in labeled_datasets.items()}
    return HeldOutData(splits, training_hashes)


def _scan_dataset(config: DataConfig, dataset: BatchDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the input hash and the class index of each sample. The class is 0 if the task has no class labels."""
    input_hashes, class_indices = np.empty(len(dataset), np.uint64), np.zeros(len(dataset), np.int64)
    has_class_labels = config.get_task_type().has_class_labels
    for start in range(0, len(dataset), _SCAN_BATCH_SIZE):
        indices = np.arange(start, min(start + _SCAN_BATCH_SIZE, len(dataset)))
        inputs, targets = dataset.get_batch(indices)
        input_hashes[indices] = np.fromiter((hash_sample(input_array, None) for input_array in inputs), np.uint64)
        if has_class_labels and targets is not None:
            class_indices[indices] = targets
    return input_hashes, class_indices


def _copy_samples(config: DataConfig, dataset: BatchDataset) -> LabeledSamples:
    """Return the samples with the lowest input hashes of each class, in equal numbers, so that rare classes remain."""
    input_hashes, class_indices = _scan_dataset(config, dataset)
    sample_bytes = dataset.get_batch(np.arange(1))[0].nbytes
    max_count = min(MAX_SAMPLE_COUNT, max(MAX_SPLIT_BYTES // sample_bytes, _MIN_SAMPLE_LIMIT))
    order = np.lexsort((input_hashes, class_indices))
    ranks_in_class = np.arange(len(order)) - np.searchsorted(class_indices[order], class_indices[order])
    indices = np.sort(order[np.argsort(ranks_in_class, kind="stable")[:max_count]])
    inputs, targets = dataset.get_batch(indices)
    return LabeledSamples(inputs, np.asarray(targets), input_hashes[indices])
