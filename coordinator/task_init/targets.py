"""Infers the classes, target ranges or vocabulary of a task.

Every client receives the task, so these values disclose as little of the sample as possible: names are sorted
alphabetically instead of by frequency, ranges are rounded, and rare words are omitted.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from coordinator.task_init.options import ANOMALY_REMEDY, InferredDataConfig, InitOptions
from fedbn.errors import FedbnError
from fedbn.modalities.text.tokenizer import tokenize
from fedbn.outliers import find_extreme_values
from fedbn.readers.files import read_lines
from fedbn.readers.names import normalize_name
from fedbn.readers.numbers import parse_number

MAX_TYPICAL_CLASS_COUNT = 20
_MAX_CLASS_INDEX = 1000
_MAX_VOCABULARY_SIZE = 2000
_MIN_LINES_PER_WORD = 3


def deduplicate_names(values: Iterable[str]) -> list[str]:
    """Return the first spelling of each distinct name in `values`, sorted by numeric value and then alphabetically."""
    names_by_normalized: dict[str, str] = {}
    for value in values:
        number = parse_number(value)
        is_formatted_integer = number is not None and number.is_integer() and ("." in value or "," in value)
        name = f"{number:.0f}" if is_formatted_integer else value.strip()
        names_by_normalized.setdefault(normalize_name(name), name)
    return sorted(names_by_normalized.values(), key=lambda name: (parse_number(name) or 0, normalize_name(name)))


def is_continuous(distinct_values: Collection[float], row_count: int, *, has_label_name: bool) -> bool:
    """Return whether the `distinct_values` of `row_count` targets are measurements rather than class labels."""
    if not all(value.is_integer() for value in distinct_values):
        return True
    value_count = len(distinct_values)
    is_mostly_unique = value_count > max(2, row_count * 2 / 3)
    if is_mostly_unique and max(distinct_values) - min(distinct_values) > max(MAX_TYPICAL_CLASS_COUNT, 2 * value_count):
        return True
    return value_count > MAX_TYPICAL_CLASS_COUNT and not (
        has_label_name and min(distinct_values) in (0, 1) and max(distinct_values) <= _MAX_CLASS_INDEX
    )


def has_too_many_classes(class_count: int, row_count: int) -> bool:
    return class_count > max(MAX_TYPICAL_CLASS_COUNT, row_count / 2)


def infer_classes(labels: Iterable[str], data_path: Path) -> dict[str, Any]:
    """Return the [data] keys for `labels`. If these are indices, a classes.txt next to `data_path` names them."""
    distinct_labels = deduplicate_names(labels)
    if (classes_file := data_path.parent / "classes.txt").is_file():
        class_names = [line.strip() for line in read_lines(classes_file) if line.strip()]
        first_indices = [
            first_index
            for first_index in (0, 1)
            if set(distinct_labels) <= set(map(str, range(first_index, first_index + len(class_names))))
        ]
        if len(first_indices) > 1:
            raise FedbnError(
                f"the labels of {data_path} can count the names in {classes_file} from 0 or from 1: "
                "use a sample with labels of every class"
            )
        if first_indices:
            return {"classes": class_names, "first_class_index": first_indices[0]}
    if len(distinct_labels) < 2:
        raise FedbnError(
            f"{data_path} contains fewer than two classes: use a sample with labels of every class, {ANOMALY_REMEDY}"
        )
    return {"classes": distinct_labels}


def infer_regression_config(values_by_target: dict[str, np.ndarray], options: InitOptions) -> InferredDataConfig:
    """Infer `targets` and `ranges`. A range omits extreme values, and is rounded outward to disclose no row's value."""
    ranges, notes = {}, []
    for target, values in values_by_target.items():
        inliers = values[~find_extreme_values(values)]
        if len(inliers) < len(values):
            notes.append(f"The range of {target!r} omits extreme values: check whether they are errors in the data.")
        minimum, maximum = float(inliers.min()), float(inliers.max())
        step = 10.0 ** math.floor(math.log10(maximum - minimum or abs(maximum) or 1))
        multiples = (math.floor(minimum / step), math.floor(maximum / step) + 1)
        ranges[target] = [float(f"{step * multiple:.12g}") for multiple in multiples]
    if not options.task_type:
        notes.append("The target was interpreted as a number to predict. If it is a class, select it with --label.")
    return InferredDataConfig({"targets": list(ranges), "ranges": ranges}, notes)


def infer_next_word_config(texts: Iterable[str]) -> InferredDataConfig:
    """Build a vocabulary from `texts`. Rare words and words with digits are omitted: they can identify a person."""
    line_counts = Counter(word for text in texts for word in set(tokenize(text)) if not any(map(str.isdigit, word)))
    ranked_words = sorted(
        (-line_count, word) for word, line_count in line_counts.items() if line_count >= _MIN_LINES_PER_WORD
    )
    if not ranked_words:
        raise FedbnError(f"no word occurs in {_MIN_LINES_PER_WORD} lines of the sample: use a longer text")
    vocabulary = sorted(word for _, word in ranked_words[:_MAX_VOCABULARY_SIZE])
    note = f"The vocabulary contains words that occur in {_MIN_LINES_PER_WORD} or more lines. Every device receives it."
    return InferredDataConfig({"kind": "text", "vocabulary": vocabulary}, [note])
