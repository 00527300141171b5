"""Client datasets of a comparison, loaded into memory so that they can be serialized to worker processes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from edge_client.data.datasets import ArrayDataset, BatchDataset, DatasetSplits, get_window_positions
from edge_client.data.load import load_data
from edge_client.data.validation import select_validation_indices
from fedbn.errors import FedbnError
from fedbn.formatting import format_bytes
from fedbn.task import Task
from fedbn_sim.partition import Partitioner, partition_indices

_MIN_VALIDATION_ROWS = 5
_MAX_VALIDATION_ROWS = 500
_MAX_MEMORY_FRACTION = 0.25

_TrainTestPair = tuple[ArrayDataset, ArrayDataset]


@dataclass(frozen=True)
class ClientSplits:
    """One client's datasets. Metrics are reported on `test`; the recommended method is selected on `validation`."""

    train: ArrayDataset
    validation: ArrayDataset | None
    test: ArrayDataset


@dataclass(frozen=True)
class PartitionConfig:
    """How to partition one dataset into clients. Without `partition_test_split`, each gets the full test split."""

    partitioner: Partitioner
    client_count: int
    partition_test_split: bool = False


def load_clients(
    task: Task,
    paths: Sequence[Path],
    *,
    train_row_count: int | None = None,
    validation_fraction: float = 0,
    partition_config: PartitionConfig | None = None,
) -> dict[str, ClientSplits]:
    """Return the splits by client id: one client for each of `paths`, or the partitions of a single path.

    With `train_row_count`, a client trains on that many leading rows and validates on the following rows. Otherwise a
    `validation_fraction` of its training rows is held out: the last if they are time-ordered, or else random ones.
    Windows of long recordings are held out by recording, and `train_row_count` random ones of the others remain.
    """
    if partition_config is not None and len(paths) != 1:
        raise FedbnError(f"--partition requires exactly 1 DATA path, got {len(paths)}")
    if partition_config is None and len(paths) < 2:
        raise FedbnError(f"a comparison requires at least 2 DATA paths, got {len(paths)}: add one, or add --partition")
    client_ids = _derive_client_ids(paths)
    datasets = {client_id: _load_source(task, path) for client_id, path in zip(client_ids, paths, strict=True)}
    if partition_config is not None:
        datasets = _partition_source(task, *datasets[client_ids[0]], partition_config)
    return {
        client_id: ClientSplits(*_split_validation(task, train, train_row_count, validation_fraction), test)
        for client_id, (train, test) in datasets.items()
    }


def concatenate_clients(clients: dict[str, ClientSplits]) -> DatasetSplits:
    """Return the training rows of all `clients` as one dataset, without a test split."""
    batches = (client.train.get_batch(np.arange(len(client.train))) for client in clients.values())
    inputs, targets = zip(*batches, strict=True)
    return DatasetSplits(ArrayDataset(np.concatenate(inputs), np.concatenate(targets)))


def _copy_rows(dataset: BatchDataset, indices: np.ndarray) -> ArrayDataset:
    positions = get_window_positions(dataset)
    return ArrayDataset(*dataset.get_batch(indices), window_positions=None if positions is None else positions[indices])


def _derive_client_ids(paths: Sequence[Path]) -> list[str]:
    """Return unique ids from the file stems, adding the parent directory's name and then an index if they collide."""
    absolute_paths = [path.absolute() for path in paths]
    for depth in (1, 2):
        path_labels = ("-".join([path.parent.name, path.stem][-depth:]) for path in absolute_paths)
        client_ids = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[-64:] for name in path_labels]
        if len(set(client_ids)) == len(client_ids):
            return client_ids
    return [f"{client_id[-56:]}-{index}" for index, client_id in enumerate(client_ids, 1)]


def _load_source(task: Task, path: Path) -> _TrainTestPair:
    splits = load_data(task.data, path, None)
    train, test = splits.train, splits.test
    if not train.is_labeled:
        raise FedbnError(f"{path} has no labels, so no method can be evaluated on it: remove it from DATA")
    if test is None:
        raise FedbnError(f"{path} has no test samples: add a test split, or enough rows for data.test_fraction")
    required_bytes = train.get_batch(np.arange(1))[0].nbytes * (len(train) + len(test))
    max_bytes = _MAX_MEMORY_FRACTION * psutil.virtual_memory().available
    if required_bytes > max_bytes:
        raise FedbnError(
            f"{path} needs {format_bytes(required_bytes)} of memory when decoded, above the limit of "
            f"{format_bytes(max_bytes)} ({_MAX_MEMORY_FRACTION:.0%} of available memory): use a subset of it"
        )
    return _copy_rows(train, np.arange(len(train))), _copy_rows(test, np.arange(len(test)))


def _partition_source(
    task: Task, train: ArrayDataset, test: ArrayDataset, config: PartitionConfig
) -> dict[str, _TrainTestPair]:
    has_classes = task.data.get_task_type().has_class_labels
    if config.partitioner.has_label_skew and not has_classes:
        raise FedbnError(f"--partition {config.partitioner.scheme} requires data.classes: use quantity or even")
    train_labels, test_labels = (
        np.asarray(dataset.targets) if has_classes else np.zeros(len(dataset), int) for dataset in (train, test)
    )
    rng = np.random.default_rng(task.seed)
    proportions = config.partitioner.sample_proportions(train_labels, config.client_count, rng)
    partitions = zip(
        partition_indices(train_labels, proportions), partition_indices(test_labels, proportions), strict=True
    )
    datasets = {}
    for client_number, (train_indices, test_indices) in enumerate(partitions, 1):
        client_id = f"client-{client_number:0{len(str(config.client_count))}}"
        if config.partition_test_split and not len(test_indices):
            raise FedbnError(f"the test partition of {client_id} is empty: use fewer --clients, or omit --own-test")
        client_test = _copy_rows(test, test_indices) if config.partition_test_split else test
        datasets[client_id] = _copy_rows(train, train_indices), client_test
    return datasets


def _split_validation(
    task: Task, dataset: ArrayDataset, train_row_count: int | None, validation_fraction: float
) -> tuple[ArrayDataset, ArrayDataset | None]:
    """Return the training and validation rows of `dataset`. The latter is None below `_MIN_VALIDATION_ROWS`."""
    indices = np.arange(len(dataset))
    if task.data.get_task_type().detects_anomalies:  # training rows are normal, so they cannot rank detectors
        return _copy_rows(dataset, indices[:train_row_count]), None
    if dataset.window_positions is not None or (task.data.is_time_ordered and train_row_count is None):
        train_indices, validation_indices = select_validation_indices(task.data, dataset, validation_fraction)
        train_indices = np.sort(np.random.default_rng(0).permutation(train_indices)[:train_row_count])
    elif train_row_count is None:
        validation_count = min(round(validation_fraction * len(indices)), _MAX_VALIDATION_ROWS)
        if validation_count < _MIN_VALIDATION_ROWS:
            validation_count = 0
        validation_indices = np.random.default_rng(0).permutation(indices)[:validation_count]
        train_indices = np.setdiff1d(indices, validation_indices)
    else:
        train_indices = indices[:train_row_count]
        validation_indices = indices[train_row_count:][:_MAX_VALIDATION_ROWS]
    has_validation = len(validation_indices) >= _MIN_VALIDATION_ROWS
    return _copy_rows(dataset, train_indices), _copy_rows(dataset, validation_indices) if has_validation else None
