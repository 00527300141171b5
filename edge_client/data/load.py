"""Loads the value of `--data` as a client's training and test datasets."""

import logging
import os
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from edge_client.data.cache import lock_cache_entry, refresh_cache
from edge_client.data.datasets import ArrayDataset, BatchDataset, DatasetSplits, select_subset
from edge_client.data.preprocess import (
    DIGESTS_FILE,
    TEST_INDICES_FILE,
    TRAIN_INDICES_FILE,
    WINDOW_POSITIONS_FILE,
    DecodeSummary,
    decode_files,
    open_decoded_arrays,
)
from edge_client.data.recordings import WINDOW_POSITION_DTYPE
from edge_client.data.sample_names import SampleNames
from edge_client.data.torch_adapter import TorchDatasetAdapter
from fedbn.config.data import DataConfig
from fedbn.errors import DataError
from fedbn.readers.image_file import limit_image_memory
from fedbn.readers.load_report import LoadReport
from fedbn.readers.objects import is_data_frame
from firmware_profiles.resources import get_available_bytes

logger = logging.getLogger(__name__)


def load_data(
    config: DataConfig, source: Any, cache_dir: Path | None = None, memory_budget_mib: int | None = None
) -> DatasetSplits:
    """Load `source`: a path, a `DatasetSplits`, a PyTorch `Dataset`, a `DataFrame`, or a (train, test) pair of them.

    Files are decoded once into `cache_dir`, replacing the data of other paths, or into a temporary directory if it is
    None. Large arrays stay on disk. An image file that cannot be decoded in the available memory, or within
    `memory_budget_mib`, raises `InsufficientMemoryError`.
    """
    if isinstance(source, DatasetSplits):
        return source
    if isinstance(source, str | os.PathLike):
        with limit_image_memory(partial(get_available_bytes, memory_budget_mib)):
            return _load_files(config, Path(source), cache_dir)
    is_pair = isinstance(source, tuple) and len(source) == 2
    split_sources = source if is_pair else (source,)
    if all(map(is_data_frame, split_sources)):
        return _load_data_frames(config, split_sources)
    if is_pair and any(
        hasattr(split_source, "shape") and hasattr(split_source, "__array__") for split_source in split_sources
    ):
        raise DataError(
            "a pair is read as (train, test) datasets, not as (inputs, targets) arrays: "
            "pass list(zip(inputs, targets)), or one DataFrame that includes the labels"
        )
    return _load_datasets(config, split_sources)


def _load_datasets(config: DataConfig, datasets: tuple[Any, ...]) -> DatasetSplits:
    raw_inputs = chain.from_iterable(TorchDatasetAdapter(config, dataset).iter_raw_inputs() for dataset in datasets)
    measured_keys = config.create_decoder().measure_object_keys(raw_inputs)
    train, *test = adapters = [TorchDatasetAdapter(config.with_keys(measured_keys), dataset) for dataset in datasets]
    digests = np.concatenate([adapter.validate_and_hash() for adapter in adapters])
    if units := train.decoder.training_units.units:
        measured_keys["units"] = units
    return DatasetSplits(train, test[0] if test else None, measured_keys, digests)


def _load_data_frames(config: DataConfig, frames: tuple[Any, ...]) -> DatasetSplits:
    """Load one frame, or a (train, test) pair, with the rules of a CSV file."""
    with TemporaryDirectory(prefix="fedbn-") as directory:
        for split, frame in zip(("train", "test") if len(frames) > 1 else ("",), frames, strict=True):
            (parent := Path(directory, split)).mkdir(exist_ok=True)
            frame.to_csv(parent / "DataFrame.csv", index=any(frame.index.names))
        return _load_files(config, Path(directory), None)


def _load_files(config: DataConfig, source: Path, cache_dir: Path | None) -> DatasetSplits:
    report = LoadReport()
    files = config.create_decoder().list_training_files(source, report)
    with ExitStack() as stack:
        if cache_dir is None:
            directory = Path(stack.enter_context(TemporaryDirectory(prefix="fedbn-")))
            summary = decode_files(directory, config, source, files)
        else:
            directory = stack.enter_context(lock_cache_entry(cache_dir, source))
            summary = refresh_cache(directory, config, files, lambda: decode_files(directory, config, source, files))
        splits = _open_splits(directory, config, source, summary)
    for warning in report.format_warnings() + summary.warnings:
        logger.warning("Note: %s", warning)
    logger.info(
        "%s: %d %s and %d test samples%s",
        source,
        len(splits.train),
        "training" if splits.train.is_labeled else "unlabeled",
        len(splits.test or ()),
        f"; labels are class indices, and {config.first_class_index or 0} is {config.classes[0]!r}"
        if summary.labels_are_indices
        else "",
    )
    if pixel_range := summary.measured_keys.get("pixel_range"):
        logger.info("pixel values from %g to %g are scaled to 0-255", *pixel_range)
    return splits


def _open_splits(directory: Path, config: DataConfig, source: Path, summary: DecodeSummary) -> DatasetSplits:
    inputs, targets = open_decoded_arrays(directory, config.with_keys(summary.measured_keys))
    sample_names = SampleNames(directory, source)
    positions = np.fromfile(directory / WINDOW_POSITIONS_FILE, WINDOW_POSITION_DTYPE)

    def open_split(indices_file: str, is_labeled: bool) -> BatchDataset:
        dataset = ArrayDataset(
            inputs, targets if is_labeled else None, sample_names, positions if len(positions) else None
        )
        return select_subset(dataset, np.fromfile(directory / indices_file, np.int64))

    train, test = open_split(TRAIN_INDICES_FILE, summary.is_labeled), open_split(TEST_INDICES_FILE, is_labeled=True)
    digests = np.fromfile(directory / DIGESTS_FILE, np.uint64)
    return DatasetSplits(train, test if len(test) else None, summary.measured_keys, digests)
