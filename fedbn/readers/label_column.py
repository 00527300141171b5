"""Distinguishes an unlabeled CSV file from one whose labels are in a column under another name."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import CsvReader
from fedbn.readers.files import read_lines
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import NameIndex, normalize_name
from fedbn.readers.numbers import is_missing, parse_number_candidates

_HAS_LABEL_NAME = re.compile(r"\b(?:label|class|target|outcome|ground ?truth|diagnosis)(?:e?s)?\b").search
_MAX_EXAMINED_CELLS = 200_000


def check_for_renamed_target(
    file: Path, input_columns: Sequence[str], known_columns: Collection[str], targets: Sequence[str], classes: list[str]
) -> None:
    """Raise `FedbnError` if `file` lacks one of the `targets` columns, and another column appears to replace it.

    `known_columns` have another purpose in the task. `classes` is empty if the targets are real values.
    """
    header = CsvReader(read_lines(file), str(file), LoadReport(), input_columns).header
    name_counts = Counter(map(normalize_name, header))
    missing_targets = [target for target in targets if normalize_name(target) not in name_counts]
    if not missing_targets:
        return
    used_names = {"", *map(normalize_name, [*input_columns, *known_columns, *targets])}
    columns = [name for name in header if (key := normalize_name(name)) not in used_names and name_counts[key] == 1]
    reader = CsvReader(read_lines(file), str(file), LoadReport(), input_columns, columns)
    rows = list(islice(reader, _MAX_EXAMINED_CELLS // len(header) + 1))
    for column in columns:
        cells = [row[column].strip() for row in rows if not is_missing(row[column])]
        has_target_values = _contains_classes(cells, classes) if classes else _contains_measurements(cells)
        if cells and (has_target_values or _HAS_LABEL_NAME(normalize_name(column))):
            raise FedbnError(
                f"{file} has no column {missing_targets[0]!r}, but the column {column[:60]!r} appears to contain its "
                f"values: rename it, or add an empty column {missing_targets[0]!r} if the data is unlabeled"
            )


def _contains_classes(cells: list[str], classes: list[str]) -> bool:
    """Return whether `cells` are mostly class names, or have few enough values to be classes in another notation."""
    class_index, cell_counts = NameIndex(classes), Counter(cells)
    match_count = sum(
        cell_count for cell, cell_count in cell_counts.items() if class_index.find_index(cell) is not None
    )
    return 2 * match_count > len(cells) or 2 <= len(cell_counts) <= min(len(classes), len(cells) // 2)


def _contains_measurements(cells: list[str]) -> bool:
    """Return whether `cells` are numbers other than a clock or a counter, which never decrease."""
    values = [value for cell in cells for value in islice(parse_number_candidates(cell).values(), 1)]
    return 2 * len(values) > len(cells) and values != sorted(values)
