"""The validation split: labeled training samples that training never uses."""

import numpy as np
import xxhash

from edge_client.data.calibration_split import select_calibration_indices
from edge_client.data.datasets import BatchDataset, get_window_positions, select_subset
from edge_client.data.recordings import split_recordings
from edge_client.data.split import split_dataset
from fedbn.config.data import DataConfig
from fedbn.task import Task

_DEFAULT_FRACTION = 0.1
_MIN_DEFAULT_SAMPLE_COUNT = 200  # a smaller set loses too much accuracy, so it is split only on request
_MIN_SAMPLE_COUNT = 20
_MAX_VALIDATION_COUNT = 500
_MIN_SAMPLES_PER_CLASS = 5  # a rarer class keeps all of its samples for training
_READ_BATCH_SIZE = 64


def split_validation(task: Task, dataset: BatchDataset) -> tuple[BatchDataset, BatchDataset | None]:
    """Return the samples to train on, and the validation samples or None, from the training split `dataset`."""
    fraction = task.train.validation_fraction
    if task.data.get_task_type().detects_anomalies:
        fit_indices, calibration_indices = select_calibration_indices(task.data, dataset, fraction)
        return select_subset(dataset, fit_indices), select_subset(dataset, calibration_indices)
    if fraction is None:
        is_split = len(dataset) >= _MIN_DEFAULT_SAMPLE_COUNT or task.rounds.early_stopping_rounds is not None
        fraction = _DEFAULT_FRACTION if is_split else 0
    train_indices, validation_indices = select_validation_indices(task.data, dataset, fraction)
    if not len(validation_indices):
        return dataset, None
    return select_subset(dataset, train_indices), select_subset(dataset, validation_indices)


def select_validation_indices(
    config: DataConfig, dataset: BatchDataset, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the samples to train on, and of about `fraction` of `dataset` for validation.

    A sample's split depends on the hash of its input, so it stays the same when samples are added or relabeled.
    Time-ordered data uses its last samples instead, because consecutive samples are correlated.
    """
    sample_count = len(dataset)
    if not fraction or not dataset.is_labeled or sample_count < _MIN_SAMPLE_COUNT:
        return np.arange(sample_count), np.arange(0)
    fraction = min(fraction, _MAX_VALIDATION_COUNT / sample_count)
    task_type = config.get_task_type()
    digests, class_indices = np.zeros(sample_count, np.uint64), np.zeros(sample_count, np.int64)
    for indices in np.split(np.arange(sample_count), range(_READ_BATCH_SIZE, sample_count, _READ_BATCH_SIZE)):
        inputs, targets = dataset.get_batch(indices)
        digests[indices] = np.array([xxhash.xxh3_64_intdigest(sample.tobytes()) for sample in inputs], np.uint64)
        if task_type.has_class_labels:
            class_indices[indices] = np.asarray(targets)
    if (positions := get_window_positions(dataset)) is not None:
        return split_recordings(class_indices, positions, config.input_shape[-1], fraction)
    if config.is_time_ordered or 2 * len(np.unique(digests)) < sample_count:
        return split_dataset(config.model_copy(update={"test_fraction": fraction}), class_indices, digests)
    # The low bits are independent of the test split, which takes the lowest digests.
    is_validation = digests.astype(np.uint32) < fraction * 2**32
    training_counts = np.bincount(class_indices, weights=~is_validation)
    is_validation &= training_counts[class_indices] >= _MIN_SAMPLES_PER_CLASS
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
