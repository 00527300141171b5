"""Selects the column to predict, and infers its classes or its range."""

from pathlib import Path

from coordinator.task_init.columns import MAX_DISTINCT_VALUES, ColumnStats
from coordinator.task_init.features import find_exclusion_reason
from coordinator.task_init.options import ANOMALY_REMEDY, InferredDataConfig, InitOptions
from coordinator.task_init.targets import (
    has_too_many_classes,
    infer_classes,
    infer_regression_config,
    is_continuous,
)
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.readers.names import normalize_name
from fedbn.readers.numbers import is_missing

_TARGET_NAMES = (("label", "labels"), ("class", "target", "y", "outcome"))
_CLASS_NAME_WORDS = {"label", "target", "anomaly", "fault", "fraud", "churn", "diagnosis", "sentiment"}


def find_named_target(columns: list[ColumnStats], options: InitOptions, data_path: Path) -> ColumnStats | None:
    """Return the column that `options` names, or else the one with a conventional name for a target, or None."""
    if name := options.label or options.target:
        return next(column for column in columns if column.name == name)
    if options.task_type == "next_word":
        return None
    columns_by_name = {
        normalize_name(column.name): column for column in columns if column.name not in options.excluded_columns
    }
    if "x" in columns_by_name:  # "y" is then a coordinate
        columns_by_name.pop("y", None)
    groups = [[columns_by_name[name] for name in name_group if name in columns_by_name] for name_group in _TARGET_NAMES]
    groups.append(
        [
            column
            for column in columns_by_name.values()
            if _CLASS_NAME_WORDS.intersection(column.name_words[-1:]) and _can_be_classes(column)
        ]
    )
    matches = next(filter(None, groups), [])
    if len(matches) > 1:
        raise _make_ambiguity_error(matches, data_path)
    return matches[0] if matches else None


def select_unnamed_target(
    columns: list[ColumnStats], text_column: ColumnStats | None, options: InitOptions, data_path: Path
) -> ColumnStats | None:
    """Return the only column beside `text_column`, or for a table the last one if no other has classes of its type.

    Returns None if `text_column` has only identifiers beside it.

    Raises:
        FedbnError: The columns do not show which one is the target.
    """
    remaining_columns = [
        column for column in columns if column is not text_column and column.name not in options.excluded_columns
    ]
    inputs = [
        column
        for column in remaining_columns
        if not find_exclusion_reason(column, options, is_time_ordered=text_column is not None)
    ]
    # A column with few values can be the label even if it resembles an identifier, so it prevents a decision.
    candidates = [
        column
        for column in remaining_columns
        if column in inputs or (column.is_categorical and _can_be_classes(column))
    ]
    if text_column and not candidates:
        return None
    if len(columns) < 2 or not candidates:
        raise FedbnError(
            f"{data_path} needs a column to predict and an input column: add the one that it lacks, {ANOMALY_REMEDY}"
        )
    plausible = [column for column in candidates if column.is_mostly_numeric or _can_be_classes(column)]
    if text_column:
        plausible = [column for column in plausible if column in inputs]
    else:
        plausible = [
            column
            for column in plausible
            if column is plausible[-1]
            or (column in inputs and _can_be_classes(column) and (plausible[-1].is_numeric or not column.is_numeric))
        ]
    if len(plausible) == 1 and plausible[0] in inputs and (options.task_type or _can_be_classes(plausible[0])):
        return plausible[0]
    raise _make_ambiguity_error(candidates[::-1], data_path)


def infer_target_config(column: ColumnStats, data_path: Path, options: InitOptions) -> InferredDataConfig:
    if options.task_type == "regression" or (not options.task_type and _has_continuous_values(column)):
        if not column.is_numeric:
            subject = column.first_text_cell or f"{data_path}: the column {column.name!r}"
            raise FedbnError(f"{subject} is not a number: correct or empty it, or pass --label for classes")
        inferred = infer_regression_config({column.name: column.numbers}, options)
    else:
        labels = [label for label, _ in column.value_counts.most_common() if label]
        if len(labels) >= MAX_DISTINCT_VALUES - 1 or has_too_many_classes(len(labels), column.non_missing_count):
            raise FedbnError(
                f"{data_path}: {column.name!r} has too many values to be classes; select the label column with --label"
            )
        _check_labels(column, labels, data_path, options)
        inferred = InferredDataConfig({"label": column.name} | infer_classes(labels, data_path))
    if not options.label and not options.target:
        inferred.notes.append(f"Selected {column.name!r} as the column to predict (see --label, --target).")
    return inferred


def _check_labels(column: ColumnStats, labels: list[str], data_path: Path, options: InitOptions) -> None:
    """Raise `FedbnError` if one of `labels` may not be a class, unless `options` declares the column categorical."""
    if column.name in options.categorical_columns:
        return
    column.check_spelling()
    remedy = f"or pass --categorical {column.name!r} if it is a class"
    for label in labels:
        if is_missing(label) and label.casefold() != "none" and not (label == "-" and "+" in labels):
            raise FedbnError(
                f"{data_path}, column {column.name!r}: {label!r} can mark a missing label; empty those cells, {remedy}"
            )
    if column.text_count and column.numeric_count > 9 * column.text_count:
        raise FedbnError(f"{column.first_text_cell} is not a number, unlike the other labels: correct it, {remedy}")


def _make_ambiguity_error(candidates: list[ColumnStats], data_path: Path) -> FedbnError:
    column_list = format_truncated_list([repr(column.name) for column in candidates], 8)
    return FedbnError(
        f"{data_path} does not show which column to predict ({column_list}): pass --label COLUMN for a class, "
        f"--target COLUMN for a number, or --task-type next_word for text without labels, {ANOMALY_REMEDY}"
    )


def _can_be_classes(column: ColumnStats) -> bool:
    is_repeated = 1 < column.distinct_count <= max(2, column.non_missing_count / 2)
    return is_repeated and len(column.value_counts) < MAX_DISTINCT_VALUES and not _has_continuous_values(column)


def _has_continuous_values(column: ColumnStats) -> bool:
    return column.is_mostly_numeric and is_continuous(
        set(column.numbers.tolist()),
        len(column.numbers),
        has_label_name=normalize_name(column.name) in ("label", "labels", "class"),
    )
