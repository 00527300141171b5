"""Infers the task for `--task-type anomaly_detection`, whose sample needs no labels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from coordinator.task_init.audio import add_audio_keys
from coordinator.task_init.columns import ColumnStats
from coordinator.task_init.csv_schema import add_feature_keys, read_columns, resolve_column_names
from coordinator.task_init.identifiers import is_sampling_clock
from coordinator.task_init.images import add_image_keys, measure_image_shape
from coordinator.task_init.npz_schema import add_array_keys
from coordinator.task_init.options import InferredDataConfig, InitOptions
from coordinator.task_init.targets import deduplicate_names
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.readers.audio_file import AUDIO_SUFFIXES
from fedbn.readers.csv_reader import CSV_SUFFIXES
from fedbn.readers.files import assign_splits_and_labels
from fedbn.readers.image_file import IMAGE_SUFFIXES
from fedbn.readers.names import parse_array_label
from fedbn.readers.npz import read_npz_rows
from fedbn.task_types.anomaly_detection import DEFAULT_FALSE_ALARM_RATE, AnomalyDetection

_ROUND_COUNT = 10
_ENLARGED_SIDE = 64
_LABEL_NAME_WORDS = {"label", "labels", "class", "anomaly", "fault", "failure", "fraud", "outlier"}
_MIN_WINDOW_COUNT = 12
_MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH = 8, 256
_MAX_OVERLAPPED_WINDOW_COUNT = 200
_OVERLAP_FACTOR = 4

_SplitLabel = tuple[str | None, str]


def infer_anomaly_config(root: Path, files: list[Path], options: InitOptions) -> InferredDataConfig:
    """Infer the task of `files`, which were found at `root` and have one format."""
    inferred = InferredDataConfig({"task_type": AnomalyDetection.name})
    files = [file for file in files if not AnomalyDetection.is_ignored_file(file.relative_to(root))] or files
    suffix, labels = files[0].suffix.lower(), set()
    if suffix in CSV_SUFFIXES:
        labels = _add_csv_keys(inferred, root, files, options)
    elif suffix == ".npz":
        labels = _add_npz_keys(inferred, files[0], options)
    elif suffix in IMAGE_SUFFIXES:
        add_image_keys(inferred, *measure_image_shape(files))
    elif suffix in AUDIO_SUFFIXES:
        add_audio_keys(inferred, files)
    else:
        raise FedbnError(f"anomaly detection cannot read {root}: pass images, WAV or FLAC files, or .csv or .npz data")
    if inferred.table["kind"] == "image":
        _select_backbone(inferred)
    inferred.other_tables["rounds"] = {"count": _ROUND_COUNT}
    inferred.table["false_alarm_rate"] = DEFAULT_FALSE_ALARM_RATE
    _add_label_keys(inferred, root, files, labels, options)
    return inferred


def _select_backbone(inferred: InferredDataConfig) -> None:
    """Select the frozen pretrained model. Images too small for it are enlarged, because nothing trains its layers."""
    if "model" not in inferred.other_tables:
        channel_count, *sides = inferred.table["shape"]
        add_image_keys(inferred, channel_count, *(math.ceil(side * _ENLARGED_SIDE / min(sides)) for side in sides))
    inferred.other_tables["model"]["trainable"] = "head"


def _add_npz_keys(inferred: InferredDataConfig, file: Path, options: InitOptions) -> set[_SplitLabel]:
    labels, array = set(), np.empty(0)
    for location, split, array, value in read_npz_rows(file, for_training=True):  # noqa: B007 (the last one is used)
        if value is not None:
            labels.add((split, parse_array_label(value, location)))
    if not array.size:
        raise FedbnError(f"{file} contains no samples: check x_train")
    add_array_keys(inferred, array, file, options)
    return labels


def _add_csv_keys(
    inferred: InferredDataConfig, root: Path, files: list[Path], options: InitOptions
) -> set[_SplitLabel]:
    columns = read_columns(files, options)
    options = resolve_column_names(options, columns, root)
    label_column = _find_label_column(columns, options)
    if label_column:
        inferred.table["label"] = label_column.name
        inferred.notes.append(f"{label_column.name!r} is the label, which is used only for reporting (see --label).")
    is_recording = len(columns) == 1 or any(map(is_sampling_clock, columns))
    modality = options.modality or ("series" if is_recording else "table")
    if modality not in ("series", "table"):
        raise FedbnError(f"anomaly detection reads CSV data as --kind series or table, not {modality}")
    row_count = columns[0].row_count
    max_length = np.clip(row_count // max(_MIN_WINDOW_COUNT, len(files)), _MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH)
    window_length = options.window or 2 ** int(math.log2(max_length))
    add_feature_keys(
        inferred, columns, label_column, len(files), replace(options, modality=modality, window=window_length)
    )
    if modality == "series" and row_count < _MAX_OVERLAPPED_WINDOW_COUNT * window_length:
        inferred.table["stride"] = math.ceil(window_length / _OVERLAP_FACTOR)
    if not options.window:
        layout = f"recordings, in windows of {window_length} rows" if modality == "series" else "independent rows"
        inferred.notes.append(f"Read as {layout} (see --window, --kind).")
    return {(None, label) for label in label_column.non_missing_values} if label_column else set()


def _find_label_column(columns: list[ColumnStats], options: InitOptions) -> ColumnStats | None:
    """Return the column of `--label`, or else the first one that is named like a label. It can be constant."""
    candidates = (
        column
        for column in columns
        if column.name not in (*options.included_columns, *options.excluded_columns, *options.categorical_columns)
        and _LABEL_NAME_WORDS.intersection(column.name_words[-1:])
    )
    return next((column for column in columns if column.name == options.label) if options.label else candidates, None)


def _add_label_keys(
    inferred: InferredDataConfig, root: Path, files: list[Path], sample_labels: set[_SplitLabel], options: InitOptions
) -> None:
    """Add `normal_labels` unless the default fits. Without `sample_labels`, directories can be the labels."""
    task_type = AnomalyDetection({"normal_labels": options.normal_labels})
    labels = sample_labels or {
        (split, label) for _, split, label in assign_splits_and_labels(root, files, task_type.is_known_label) if label
    }
    names = deduplicate_names(sorted(label for _, label in labels))
    training_names = deduplicate_names(sorted(label for split, label in labels if split != "test"))
    normal_names = list(filter(task_type.is_known_label, names))
    if options.normal_labels:
        inferred.table["normal_labels"] = list(options.normal_labels)
    elif not normal_names and len(training_names) == 1:
        inferred.table["normal_labels"] = normal_names = training_names
    if names and not normal_names and (sample_labels or options.normal_labels):
        raise FedbnError(
            f"{root} does not show which of its labels is normal ({_format_names(names)}): pass one to --normal"
        )
    if other_names := [name for name in names if normal_names and name not in normal_names]:
        inferred.notes.append(
            f"{_format_names(normal_names)} is normal, and {_format_names(other_names)} anomalous (see --normal). "
            "Training ignores labels, so keep anomalies in the test split."
        )
    else:
        inferred.table["test_fraction"] = 0
        inferred.notes.append("Every sample is taken to be normal.")


def _format_names(names: Iterable[str]) -> str:
    return format_truncated_list(list(map(repr, names)), 8)
