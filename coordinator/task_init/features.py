"""Selects the input columns of a table or a recording."""

from typing import Any

from coordinator.task_init.columns import MAX_DISTINCT_VALUES, ColumnStats
from coordinator.task_init.identifiers import describe_identifier_values, has_identifier_name, is_strictly_increasing
from coordinator.task_init.options import InitOptions
from coordinator.task_init.targets import deduplicate_names
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.readers.numbers import parse_number_candidates

_MAX_MARKERS = 5


def find_exclusion_reason(column: ColumnStats, options: InitOptions, *, is_time_ordered: bool) -> str | None:
    """Return why `column` is not an input of any kind, and how to override that, or None."""
    if column.name in options.excluded_columns:
        return "--exclude names it"
    if column.name in options.included_columns + options.categorical_columns:
        return None
    if not column.non_missing_count:
        return "it has no values (--include keeps it)"
    if description := describe_identifier_values(column, is_time_ordered=is_time_ordered):
        return f"its values are {description} (--include keeps it)"
    if has_identifier_name(column):
        return "its name suggests an identifier, a date or personal data (--include keeps it)"
    return None


def select_features(
    columns: list[ColumnStats], label_column: ColumnStats | None, options: InitOptions, *, is_series: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the `features` and `categories` keys for `columns`, and a note for each column that is excluded."""
    features, categories, notes = [], {}, []
    for column in columns:
        if column is label_column:
            continue
        reason = find_exclusion_reason(column, options, is_time_ordered=is_series)
        is_requested = column.name in options.included_columns + options.categorical_columns
        if not reason and not is_requested and label_column:
            reason = _describe_annotation(column, label_column, columns, is_series)
        if not reason and column.name not in options.categorical_columns:
            _check_unambiguous(column, is_requested)
        if not reason and (column.text_count or column.name in options.categorical_columns):
            if is_series or not (is_requested or (column.is_categorical and not column.is_free_text)):
                reason = "it contains text" + ("" if is_series else " that is not a few categories (see --categorical)")
            elif not is_requested and column.distinct_count == 1 and column.text_count == column.row_count:
                reason = "it has the same text in every row (--include keeps it)"
            else:
                categories[column.name] = _list_categories(column)
        if reason and is_requested:
            raise FedbnError(f"the column {column.name!r} cannot be an input: {reason}")
        if reason:
            notes.append(f"Excluded {column.name!r}: {reason}.")
        else:
            features.append(column.name)
    if not features:
        raise FedbnError(
            f"the sample has no input column. {format_truncated_list(notes, 5, ' ')} For a text column, pass --text"
        )
    return {"features": features} | ({"categories": categories} if categories else {}), notes


def _describe_annotation(
    column: ColumnStats, label_column: ColumnStats, columns: list[ColumnStats], is_series: bool
) -> str | None:
    """Return why `column` is a second label, which new data would lack, or None."""
    has_similar_name = {"label", "class", "target"} & set(column.name_words) or (
        set(label_column.name_words) < set(column.name_words)
    )
    if has_similar_name and _is_one_to_one(column, label_column):
        return f"it repeats {label_column.name!r} (--include keeps it)"
    follows_label = 0 < columns.index(label_column) < columns.index(column)
    if is_series and follows_label and column.is_numeric and set(column.numbers) <= {0, 1}:
        return "it is a flag after the label column, so it is taken to be an annotation (--include keeps it)"
    return None


def _is_one_to_one(column: ColumnStats, label_column: ColumnStats) -> bool:
    pairs = {
        pair for cells in zip(column.blocks, label_column.blocks, strict=True) for pair in zip(*cells, strict=True)
    }
    return all(len(set(values)) == len(pairs) for values in zip(*pairs, strict=True))


def _check_unambiguous(column: ColumnStats, is_requested: bool) -> None:
    """Raise `FedbnError` if `column` has measurements that cannot be read, or can be either an input or a clock."""
    if column.is_numeric:
        if not is_requested and is_strictly_increasing(column):
            raise FedbnError(
                f"the column {column.name!r} increases in every row, like a clock or a row id: pass --exclude "
                f"{column.name!r} if it is one, or --include {column.name!r} if the rows are sorted by this input"
            )
        return
    values = column.non_missing_values
    texts = [value for value in values if not parse_number_candidates(value)]
    # Many different codes among integers, such as "A/5 2117" among ticket numbers, do not indicate measurements.
    has_codes = len(texts) > _MAX_MARKERS and all(any(map(str.isalpha, text)) for text in texts)
    has_many_numbers = len(values) - len(texts) > 2 * _MAX_MARKERS
    has_measurements = has_many_numbers and (not has_codes or (column.numbers % 1).any())
    if has_measurements or column.numeric_count > 9 * column.text_count or column.has_unknown_unit:
        raise FedbnError(
            f"{column.first_text_cell} is not a number, but its column contains measurements: correct or empty the "
            "cell, or pass the column to --exclude or --categorical"
        )
    if column.is_categorical and not column.is_free_text:
        column.check_spelling()


def _list_categories(column: ColumnStats) -> list[str]:
    if len(column.value_counts) >= MAX_DISTINCT_VALUES:
        raise FedbnError(f"the column {column.name!r} has {MAX_DISTINCT_VALUES:,} or more categories: exclude it")
    return deduplicate_names(column.non_missing_values)
