"""Finds the header of a CSV file for which no task names the columns yet."""

import csv
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import DELIMITERS, SINGLE_COLUMN_DELIMITER
from fedbn.readers.files import read_lines
from fedbn.readers.limits import MAX_LINES_ABOVE_HEADER
from fedbn.readers.names import normalize_name
from fedbn.readers.numbers import is_missing, parse_number_candidates
from fedbn.readers.units import is_unit

_MAX_EXAMINED_LINES = 400
_MAX_WORDS_PER_NAME = 3
_MIN_NUMBERED_COLUMNS = 8
_CONVENTIONAL_NAMES = {"label", "class", "target", "text"}


class Record(NamedTuple):
    """One CSV record, which can span several lines. `line_number` is that of its first line."""

    line_number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""


class Header(NamedTuple):
    names: tuple[str, ...]
    numeric_names: tuple[str, ...]


def detect_header(file: Path, header_line: int | None) -> Header:
    """Return the header of `file`, which is at `header_line` or else is inferred.

    Raises:
        FedbnError: No line or more than one line can be the header, or a column with values has no name.
    """
    records = _read_first_records(file)
    if not records:
        raise FedbnError(f"{file} is empty: it needs a header line and rows")
    body = records[len(records) // 2 :]
    columns = {
        index: cells
        for index in range(max(len(record.cells) for record in body))
        if 2 * len(cells := [cell for record in body if (cell := record.get_cell(index))]) > len(body)
    }
    records_by_line = {record.line_number: record for record in records}
    if header_line and header_line not in records_by_line:
        raise FedbnError(f"{file}, line {header_line} is empty or absent: pass another --header-line")
    header = records_by_line[header_line] if header_line else _select_header(file, records, columns)
    for index, cells in columns.items():
        is_row_index = index == 0 and len(set(cells)) == len(cells) and " " not in "".join(cells)  # as pandas writes
        if not header.get_cell(index) and not is_row_index:
            raise FedbnError(
                f"{file}, line {header.line_number}: column {index + 1} has values but no name; "
                "name it, or quote cells that contain the delimiter"
            )
    column_names = (name.strip() for name in header.cells)
    numeric_names = map(header.get_cell, _find_numeric_indices(columns))
    return Header(tuple(filter(None, column_names)), tuple(filter(None, numeric_names)))


def _read_first_records(file: Path) -> list[Record]:
    """Return the first non-empty records of `file`, under the delimiter that gives the most consistent cell count."""
    lines = list(islice(read_lines(file), _MAX_EXAMINED_LINES))
    best_consistency, best_records = 0.5, _parse_records(lines, SINGLE_COLUMN_DELIMITER)
    for delimiter in DELIMITERS:
        if records := _parse_records(lines, delimiter):
            cell_count, record_count = Counter(len(record.cells) for record in records).most_common(1)[0]
            if cell_count > 1 and record_count / len(records) >= best_consistency:
                best_consistency, best_records = record_count / len(records), records
    return best_records


def _parse_records(lines: list[str], delimiter: str) -> list[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line_number = [], 1
    with suppress(csv.Error):  # `CsvReader` reports malformed quoting, with its location
        for cells in reader:
            if "".join(cells).strip():
                records.append(Record(line_number, cells))
            line_number = reader.line_num + 1
    return records


def _select_header(file: Path, records: list[Record], columns: dict[int, list[str]]) -> Record:
    """Return the record that names most of `columns`, precedes the data and does not resemble it."""
    numeric_indices = _find_numeric_indices(columns)
    repeated_values = {
        index: set(cells)
        for index, cells in columns.items()
        if index not in numeric_indices and 2 * len(set(cells)) <= len(cells)
    }
    # A title occupies the first column only, and a row index has no name.
    named_indices = [index for index in columns if index] or list(columns)
    candidates: dict[tuple[int, bool], list[Record]] = {}
    for record in records[: MAX_LINES_ABOVE_HEADER + 1]:
        name_count = sum(bool(record.get_cell(index)) for index in named_indices)
        if 2 * name_count < len(named_indices) or (candidates and _lists_units(record, numeric_indices)):
            continue
        numbers = [cell for index in numeric_indices if parse_number_candidates(cell := record.get_cell(index))]
        value_count = len(numbers) + sum(record.get_cell(index) in cells for index, cells in repeated_values.items())
        has_conventional_name = not _CONVENTIONAL_NAMES.isdisjoint(map(normalize_name, record.cells))
        if has_conventional_name and not value_count:
            return record
        is_data = value_count and value_count == len(numeric_indices) + len(repeated_values)
        if is_data or (value_count and candidates):
            break
        # Columns can be named by number, as in "0,1,2,label" or "400,410,420,species".
        if not value_count or (value_count == len(numbers) and (has_conventional_name or _is_ascending(numbers))):
            has_numbers = any(map(parse_number_candidates, record.cells))
            candidates.setdefault((name_count, not has_numbers), []).append(record)
    if not candidates:
        raise FedbnError(f"{file} has no header line: add one that names the columns, or select it with --header-line")
    header, *alternatives = candidates[max(candidates)]
    if alternatives and (numeric_indices or repeated_values) and _has_short_cells(alternatives[0]):
        raise FedbnError(
            f"{file}: line {header.line_number} or line {alternatives[0].line_number} can be the header; "
            "remove the one that is not data, or select the header with --header-line"
        )
    return header


def _lists_units(record: Record, numeric_indices: list[int]) -> bool:
    return 2 * sum(is_unit(record.get_cell(index)) for index in numeric_indices) > len(numeric_indices)


def _find_numeric_indices(columns: dict[int, list[str]]) -> list[int]:
    return [index for index, cells in columns.items() if 2 * sum(map(_is_number_or_missing, cells)) > len(cells)]


def _is_number_or_missing(cell: str) -> bool:
    return is_missing(cell) or bool(parse_number_candidates(cell))


def _is_ascending(numbers: list[str]) -> bool:
    values = [min(parse_number_candidates(number).values()) for number in numbers]
    return len(values) >= _MIN_NUMBERED_COLUMNS and values == sorted(set(values))


def _has_short_cells(record: Record) -> bool:
    return all(len(cell.split()) <= _MAX_WORDS_PER_NAME for cell in record.cells)
