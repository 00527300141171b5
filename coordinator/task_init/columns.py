"""Collects statistics of the columns of CSV files for which no task exists yet.

Counts and distinct values cover every row. Costlier statistics use blocks of consecutive rows from all parts of the
data, so that their cost does not grow with it.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from coordinator.task_init.header import Header, detect_header
from fedbn.errors import FedbnError
from fedbn.modalities.text.tokenizer import tokenize
from fedbn.readers.csv_reader import CsvReader
from fedbn.readers.files import read_lines
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import normalize_name
from fedbn.readers.numbers import detect_decimal_marks, is_missing, parse_number_candidates
from fedbn.readers.units import split_unit

MAX_DISTINCT_VALUES = 2000
_MAX_CATEGORIES = 30
_MIN_ROWS_PER_CATEGORY = 5
_ROWS_PER_BLOCK = 256
_MAX_RETAINED_ROWS = 2048
_MAX_EXAMINED_HEADERS = 20
_MAX_MEASURED_TEXTS = 200
_DECORATION = re.compile(r"""^[*'"]+|[.,;:!*'"]+$|</?[a-z]{1,6}>|&nbsp;|\x1b\[\d+m""")
_NUMBER_WITH_WORD = re.compile(r"[^\w\s]{0,2}\d[\d.,]{0,20} ?[^\d\s]{1,12}")


@dataclass(eq=False)
class ColumnStats:
    """`value_counts` and `run_count` (runs of equal cells) stop growing at `MAX_DISTINCT_VALUES` distinct values."""

    name: str
    row_count: int = 0
    numeric_count: int = 0
    text_count: int = 0
    run_count: int = 0
    value_counts: Counter[str] = field(default_factory=Counter)
    first_text_cell: str = ""
    first_cell_by_unit: dict[str, str] = field(default_factory=dict)
    blocks: list[Sequence[str]] = field(default_factory=list)
    decimal_mark: str = "."
    _last_key: str | None = None

    def add_cells(self, cells: Sequence[str], file: Path, line_numbers: Sequence[int]) -> None:
        """Count `cells`, which are consecutive in `file`."""
        self.row_count += len(cells)
        if len(self.value_counts) < MAX_DISTINCT_VALUES:
            self.value_counts.update(map(str.strip, cells))
            keys = [cell.strip().casefold() for cell in cells]
            self.run_count += sum(map(operator.ne, keys, chain([self._last_key], keys)))
            self._last_key = keys[-1]
        with suppress(ValueError):
            if "_" not in "".join(cells) and math.isfinite(sum(map(float, cells))):
                self.numeric_count += len(cells)
                return

        def describe_cell(cell: str) -> str:
            return f"{file}, row {line_numbers[cells.index(cell)]}, column {self.name!r}: {cell[:60]!r}"

        for cell, cell_count in Counter(cells).items():
            if is_missing(cell):
                continue
            if parse_number_candidates(cell):
                self.numeric_count += cell_count
                if (unit := split_unit(cell)[1]) and unit not in self.first_cell_by_unit:
                    self.first_cell_by_unit[unit] = describe_cell(cell)
            else:
                self.first_text_cell = self.first_text_cell or describe_cell(cell)
                self.text_count += cell_count

    def get_unit(self) -> str:
        """Return the unit in the cells, or an empty string. Raises `FedbnError` if they have several."""
        unit, *other_units = self.first_cell_by_unit or [""]
        if other_units:
            raise FedbnError(
                f"{self.first_cell_by_unit[other_units[0]]} is not in {unit!r}, unlike the preceding cells: "
                "use one unit, or pass the column to --exclude or --categorical"
            )
        return unit

    @property
    def non_missing_count(self) -> int:
        return self.numeric_count + self.text_count

    @property
    def is_numeric(self) -> bool:
        return self.numeric_count > 0 and not self.text_count

    @property
    def is_mostly_numeric(self) -> bool:
        return self.numeric_count > self.text_count

    @cached_property
    def name_words(self) -> list[str]:
        """The words of the name, so that "PatientID" and "patient_id" both give ["patient", "id"]."""
        return re.findall(r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)))

    @cached_property
    def non_missing_values(self) -> list[str]:
        """The distinct values, from the most to the least frequent."""
        return [value for value, _ in self.value_counts.most_common() if not is_missing(value)]

    @cached_property
    def distinct_count(self) -> int:
        return len(set(map(normalize_name, self.non_missing_values)))

    @cached_property
    def number_blocks(self) -> list[np.ndarray]:
        """The numbers in each of `blocks`."""
        return [np.array(self._parse_numbers(block)) for block in self.blocks]

    @cached_property
    def numbers(self) -> np.ndarray:
        """The numbers in `blocks`, or the distinct ones if the column is so sparse that `blocks` has none."""
        numbers = np.concatenate(self.number_blocks)
        return numbers if len(numbers) else np.array(self._parse_numbers(self.non_missing_values))

    @property
    def has_only_integers(self) -> bool:
        return self.is_numeric and bool((self.numbers % 1 == 0).all())

    @property
    def is_categorical(self) -> bool:
        return self.distinct_count <= min(_MAX_CATEGORIES, self.non_missing_count / _MIN_ROWS_PER_CATEGORY)

    @cached_property
    def mean_word_count(self) -> float:
        """The mean over distinct values. In scripts without spaces, a word is taken to have two tokens."""
        texts = self.non_missing_values[:_MAX_MEASURED_TEXTS]
        return sum(max(len(text.split()), len(tokenize(text)) / 2) for text in texts) / max(1, len(texts))

    @property
    def is_free_text(self) -> bool:
        """Whether the cells are sentences or, if they seldom repeat, phrases."""
        is_quantity = self.is_mostly_numeric or self.has_unknown_unit
        return not is_quantity and self.mean_word_count >= (5 if self.is_categorical else 2)

    @property
    def has_unknown_unit(self) -> bool:
        """Whether the cells are many different numbers, with a word or a symbol that the readers do not accept."""
        values = self.non_missing_values[:_MAX_MEASURED_TEXTS]
        match_count = sum(bool(_NUMBER_WITH_WORD.fullmatch(value)) for value in values)
        return not self.is_mostly_numeric and not self.is_categorical and 2 * match_count > len(values)

    def check_spelling(self) -> None:
        """Raise `FedbnError` if two values differ only in the punctuation or markup around them."""
        values_by_key: dict[str, str] = {}
        for value in map(normalize_name, self.non_missing_values):
            key = _DECORATION.sub("", value)
            if key and not parse_number_candidates(value) and values_by_key.setdefault(key, value) != value:
                raise FedbnError(
                    f"the column {self.name!r} has both {values_by_key[key]!r} and {value!r}: correct one, "
                    f"or pass --categorical {self.name!r} if they differ"
                )

    def _parse_numbers(self, cells: Sequence[str]) -> list[float]:
        if self.decimal_mark == ".":
            with suppress(ValueError):
                return list(filter(math.isfinite, map(float, cells)))
        candidates = filter(None, map(parse_number_candidates, cells))
        return [values.get(self.decimal_mark, min(values.values())) for values in candidates]


def collect_column_stats(files: list[Path], header_line: int | None) -> list[ColumnStats]:
    """Return the statistics, over all `files`, of each column of their most common header."""
    examined_files = files[:: 1 + len(files) // _MAX_EXAMINED_HEADERS]
    header = Counter(detect_header(file, header_line) for file in examined_files).most_common(1)[0][0]
    columns = [ColumnStats(name) for name in header.names]
    block_stride = 1
    for block_index, (file, line_numbers, block) in enumerate(_read_blocks(files, header)):
        for column, cells in zip(columns, block, strict=True):
            column.add_cells(cells, file, line_numbers)
            if block_index % block_stride == 0:
                column.blocks.append(cells)
        if block_index % block_stride == 0 and sum(map(len, columns[0].blocks)) > _MAX_RETAINED_ROWS:
            block_stride *= 2
            for column in columns:
                del column.blocks[1::2]
    if not any(column.non_missing_count for column in columns):
        raise FedbnError(f"{files[0]} has no rows below its header: use a sample with data")
    if detect_decimal_marks(cell for column in columns if column.is_numeric for cell in column.blocks[0]) == {","}:
        for column in columns:
            column.decimal_mark = ","
    return columns


def read_column(files: list[Path], name: str) -> Iterator[str]:
    for file in files:
        yield from (row[name] for row in CsvReader(read_lines(file), str(file), LoadReport(), [name]))


def _read_blocks(files: list[Path], header: Header) -> Iterator[tuple[Path, Sequence[int], list[Sequence[str]]]]:
    """Yield the file, the line numbers and each column's cells, for each block of consecutive rows."""
    for file in files:
        # The reader needs the numeric columns to recognize rows of totals.
        reader = CsvReader(read_lines(file), str(file), LoadReport(), header.names, (), header.numeric_names)
        rows = ((reader.line_number, *row.values()) for row in reader)
        while block := list(islice(rows, _ROWS_PER_BLOCK)):
            line_numbers, *cells = zip(*block, strict=True)
            yield file, line_numbers, list(cells)
