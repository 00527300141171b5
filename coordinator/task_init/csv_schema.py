"""Infers the modality and the [data] table of CSV files."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from coordinator.task_init.columns import ColumnStats, collect_column_stats, read_column
from coordinator.task_init.features import find_exclusion_reason, select_features
from coordinator.task_init.identifiers import is_sampling_clock
from coordinator.task_init.options import InferredDataConfig, InitOptions
from coordinator.task_init.target_column import find_named_target, infer_target_config, select_unnamed_target
from coordinator.task_init.targets import (
    infer_next_word_config,
)
from coordinator.task_init.text_length import infer_text_shape
from fedbn.errors import FedbnError, suggest_choice
from fedbn.readers.names import normalize_name

_TEXT_NAME_WORDS = {"text", "review", "message", "sentence", "tweet", "body", "content"}
_REMARK_NAME_WORDS = {"note", "notes", "remark", "remarks", "comment", "comments"}
_RESERVED_NAMES = ("split", "recording")
_MIN_FEATURES_BESIDE_TEXT = 3
_MIN_PHRASE_WORDS = 3
_MAX_WINDOW_LENGTH = 256
_MIN_WINDOW_LENGTH = 16
_WINDOWS_PER_LABEL_RUN = 4

ClassFinder = Callable[[], dict[str, Any]]
"""Returns the [data] keys for the classes that the sample's directories name, or nothing if they name none."""


def infer_csv_config(
    data_path: Path, files: list[Path], find_directory_classes: ClassFinder, options: InitOptions
) -> InferredDataConfig:
    """Infer the [data] table of the CSV `files` at `data_path`."""
    columns = read_columns(files, options)
    options = resolve_column_names(options, columns, data_path)
    target = find_named_target(columns, options, data_path)
    class_keys = {} if target or options.task_type == "next_word" else find_directory_classes()
    is_labeled = bool(target or class_keys)
    text_column = _find_text_column([column for column in columns if column is not target], is_labeled, options)
    if not is_labeled and options.task_type != "next_word":
        target = select_unnamed_target(columns, text_column, options, data_path)

    if target:
        inferred = infer_target_config(target, data_path, options)
    elif text_column and not class_keys:
        inferred = infer_next_word_config(read_column(files, text_column.name))
    else:
        inferred = InferredDataConfig(class_keys)
    if text_column:
        inferred.table |= {"kind": "text", "text": text_column.name}
        if "vocabulary" not in inferred.table:
            inferred.table |= infer_text_shape(read_column(files, text_column.name))
        inferred.notes += [
            f"Excluded {column.name!r}: the only input is {text_column.name!r} (see --text, --label)."
            for column in columns
            if column not in (text_column, target)
        ]
    else:
        add_feature_keys(inferred, columns, target, len(files), options)
    return inferred


def read_columns(files: list[Path], options: InitOptions) -> list[ColumnStats]:
    """Return the statistics of the columns of `files` that can be inputs or targets."""
    columns = collect_column_stats(files, options.header_line)
    return [column for column in columns if normalize_name(column.name) not in _RESERVED_NAMES]


def add_feature_keys(
    inferred: InferredDataConfig,
    columns: list[ColumnStats],
    target: ColumnStats | None,
    file_count: int,
    options: InitOptions,
) -> None:
    """Add the keys of a table or a series. `target` is None if directories name the classes."""
    label_column = target if "label" in inferred.table else None
    inputs = [column for column in columns if column is not target or label_column]
    if label_column:
        max_window_length = label_column.row_count // (label_column.run_count * _WINDOWS_PER_LABEL_RUN)
        is_recording = max_window_length >= _MIN_WINDOW_LENGTH and any(map(is_sampling_clock, inputs))
    else:
        max_window_length, is_recording = columns[0].row_count // file_count, target is None
    is_series = options.modality == "series" if options.modality else is_recording
    keys, notes = select_features(inputs, label_column, options, is_series=is_series)
    inferred.table |= {"kind": "series" if is_series else "table"} | keys
    inferred.notes += notes

    numeric_names = {*keys["features"], *inferred.table.get("targets", ())}.difference(keys.get("categories", ()))
    numeric_columns = [column for column in columns if column.name in numeric_names]
    if units := {column.name: unit for column in numeric_columns if (unit := column.get_unit())}:
        inferred.table["units"] = units
    if is_series:
        power_of_two = 2 ** (max(max_window_length, _MIN_WINDOW_LENGTH).bit_length() - 1)
        window_length = options.window or min(power_of_two, _MAX_WINDOW_LENGTH)
        inferred.table["shape"] = [len(keys["features"]), window_length]
        if not options.window:
            inferred.notes.append(f"Read as recordings, in windows of {window_length} rows (see --window, --kind).")


def resolve_column_names(options: InitOptions, columns: list[ColumnStats], data_path: Path) -> InitOptions:
    """Return `options` with each column name spelled as in the header."""
    header_names = {normalize_name(column.name): column.name for column in columns}

    def resolve_name(name: str) -> str:
        if normalize_name(name) not in header_names:
            raise FedbnError(f"{data_path} has no column {name!r}, {suggest_choice(name, header_names)}")
        return header_names[normalize_name(name)]

    return replace(
        options,
        label=options.label and resolve_name(options.label),
        target=options.target and resolve_name(options.target),
        text=options.text and resolve_name(options.text),
        included_columns=tuple(map(resolve_name, options.included_columns)),
        excluded_columns=tuple(map(resolve_name, options.excluded_columns)),
        categorical_columns=tuple(map(resolve_name, options.categorical_columns)),
    )


def _find_text_column(columns: list[ColumnStats], is_labeled: bool, options: InitOptions) -> ColumnStats | None:
    """Return the input column of a text task, or None if `columns` are a table or a recording."""
    if options.modality not in (None, "text"):
        return None
    for column in columns:
        is_named_text = column.name_words == ["text"] and column.name not in options.excluded_columns
        if column.name == options.text if options.text else is_named_text:
            return column
    inputs = [column for column in columns if not find_exclusion_reason(column, options, is_time_ordered=False)]
    max_label_count = 0 if is_labeled else 1  # the label can be among `inputs`
    is_single_input = len(inputs) <= 1 + max_label_count
    min_word_count = 0 if options.modality else _MIN_PHRASE_WORDS if is_single_input else math.inf
    texts = [
        column
        for column in inputs
        if column.is_free_text or (not column.is_mostly_numeric and column.mean_word_count >= min_word_count)
    ]
    if not texts:
        if options.modality:
            raise FedbnError("the sample has no column of text: select one with --text, or pass another --kind")
        return None
    text_column = max(texts, key=lambda column: column.mean_word_count)
    features = [column for column in inputs if column not in texts]
    if options.modality or len(features) <= max_label_count:
        return text_column
    has_text_name = not _TEXT_NAME_WORDS.isdisjoint(text_column.name_words)
    suggests_table = len(features) >= _MIN_FEATURES_BESIDE_TEXT or not _REMARK_NAME_WORDS.isdisjoint(
        text_column.name_words
    )
    if has_text_name != suggests_table:
        return text_column if has_text_name else None
    raise FedbnError(
        f"the sample has text in {text_column.name!r} and values in {features[0].name!r}, and a task takes one kind of "
        "input: pass --kind text or --kind table"
    )
