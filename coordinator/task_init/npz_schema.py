"""Infers the [data] table of an .npz file."""

from itertools import chain
from pathlib import Path

import numpy as np

from coordinator.task_init.images import add_image_keys
from coordinator.task_init.options import ANOMALY_REMEDY, InferredDataConfig, InitOptions
from coordinator.task_init.targets import has_too_many_classes, infer_classes, infer_regression_config, is_continuous
from fedbn.errors import FedbnError
from fedbn.readers.npz import read_npz_rows

_MAX_TYPICAL_CHANNEL_COUNT = 64


def infer_npz_config(data_path: Path, options: InitOptions) -> InferredDataConfig:
    rows = read_npz_rows(data_path, for_training=True)
    first_row = next(rows, None)
    if first_row is None or first_row.target is None:
        raise FedbnError(f"{data_path} has no labels: use a sample with x_train and y_train, {ANOMALY_REMEDY}")
    targets = np.array([row.target for row in chain([first_row], rows) if row.target is not None])
    inferred = _infer_target_config(targets.reshape(len(targets), -1), data_path, options)

    add_array_keys(inferred, first_row.input, data_path, options)
    return inferred


def add_array_keys(inferred: InferredDataConfig, array: np.ndarray, data_path: Path, options: InitOptions) -> None:
    """Add `kind` and the keys of that modality to `inferred`, for samples like `array`."""
    modality = options.modality or _infer_modality(array, data_path)
    if modality == "table" and array.ndim == 1:
        inferred.table |= {"kind": modality, "features": [f"x{index}" for index in range(len(array))]}
    elif modality == "series" and array.ndim in (1, 2):
        inferred.table |= {"kind": modality, "shape": list(np.atleast_2d(array).shape)}
    elif modality == "image" and array.ndim in (2, 3):
        is_channels_first = array.ndim == 3 and array.shape[2] > 4
        height, width, channel_count = np.atleast_3d(array.transpose(1, 2, 0) if is_channels_first else array).shape
        add_image_keys(inferred, min(3, channel_count), height, width)
    else:
        raise FedbnError(
            f"samples of shape {list(array.shape)} cannot be {modality} data: check x_train, or pass another --kind"
        )


def _infer_modality(array: np.ndarray, data_path: Path) -> str:
    if array.ndim < 2:
        return "table"
    if array.ndim > 2 or array.dtype == np.uint8:
        return "image"
    channel_count, step_count = array.shape
    if channel_count < min(step_count, _MAX_TYPICAL_CHANNEL_COUNT):
        return "series"
    raise FedbnError(
        f"{data_path}: samples of {array.dtype}{list(array.shape)} can be images, or series with either axis first; "
        "pass --kind image, or save series as [N, channels, steps] and pass --kind series"
    )


def _infer_target_config(targets: np.ndarray, data_path: Path, options: InitOptions) -> InferredDataConfig:
    is_numeric = targets.dtype.kind in "iuf"
    if options.task_type == "regression" or (not options.task_type and _has_continuous_values(targets)):
        if not is_numeric or not np.isfinite(targets).all():
            raise FedbnError(f"{data_path}: y_train must contain finite numbers for regression; correct it")
        return infer_regression_config({f"y{index}": values for index, values in enumerate(targets.T)}, options)
    if targets.shape[1] > 1:
        raise FedbnError(
            f"{data_path}: y_train has {targets.shape[1]} columns; save one class per sample, not one-hot rows, "
            "or pass --task-type regression"
        )
    labels = np.unique(targets.astype(int) if targets.dtype.kind == "b" else targets).astype(str)
    if (options.task_type or not is_numeric) and has_too_many_classes(len(labels), len(targets)):
        raise FedbnError(f"{data_path}: y_train has too many values to be classes; use a sample with several of each")
    return InferredDataConfig(infer_classes(labels.tolist(), data_path))


def _has_continuous_values(targets: np.ndarray) -> bool:
    if targets.dtype.kind not in "iuf":
        return False
    if targets.shape[1] > 1:
        return targets.dtype.kind == "f" and not np.isin(targets, (0, 1)).all()
    return is_continuous(np.unique(targets).astype(float).tolist(), len(targets), has_label_name=True)
