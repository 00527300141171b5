"""A streaming CSV reader that selects columns by name and accepts common spreadsheet dialects.

The header is the first line that contains all required columns under one of `DELIMITERS`, which also determines the
delimiter.
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice

from fedbn.errors import FedbnError, suggest_choice
from fedbn.formatting import escape_control_characters
from fedbn.readers.csv_records import RecordReader, split_csv_line
from fedbn.readers.limits import MAX_LINES_ABOVE_HEADER
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import normalize_name
from fedbn.readers.numbers import detect_decimal_marks, is_missing, parse_number_candidates
from fedbn.readers.summary_rows import SummaryRowDetector
from fedbn.readers.units import ColumnUnits, split_unit

Row = dict[str, str]

DELIMITERS = ",;\t|"
CSV_SUFFIXES = (".csv", ".tsv")
STANDARD_INPUT = "standard input"
SINGLE_COLUMN_DELIMITER = "\x1f"  # a control character that does not occur in text
_CONTEXT_CELL_COUNT = 20_000  # the cells to examine before and after an ambiguous number
_FLOAT32_MAX = 3.4e38
_STARTS_WITH_NUMBER = re.compile(r"\W*\d(?!/[a-z])").match  # unlike the unit "1/min"


class CsvReader:
    """Yields rows that contain `required_columns` and those `optional_columns` that the file has.

    `source` names the input in messages. `numeric_columns` lists the columns that will be passed to `parse_float`.
    Summary rows are skipped, and malformed rows are passed to `report.reject_sample`.
    """

    def __init__(
        self,
        lines: Iterable[str],
        source: str,
        report: LoadReport,
        required_columns: Sequence[str],
        optional_columns: Sequence[str] = (),
        numeric_columns: Sequence[str] = (),
        units: ColumnUnits | None = None,
    ) -> None:
        self.source, self.line_number, self._report = source, 0, report
        self._units = units or ColumnUnits({}, for_training=True)
        self._records = RecordReader(lines, source)
        self._delimiter, self.header = self._find_header(required_columns)
        self._column_count = max(index for index, name in enumerate(self.header) if name.strip()) + 1
        self._column_indices = self._find_column_indices([*required_columns, *optional_columns])
        self._numeric_columns = [column for column in numeric_columns if column in self._column_indices]
        self._numeric_indices = sorted(self._column_indices[column] for column in self._numeric_columns)
        self._rows = self._read_rows()
        self._context_row_count = 1 + _CONTEXT_CELL_COUNT // max(1, len(self._numeric_columns))
        self._recent_rows: deque[Row] = deque(maxlen=self._context_row_count)
        self._lookahead_rows: deque[tuple[int, Row | FedbnError]] = deque()
        self._decimal_marks: set[str] | None = None
        self._has_decimal_comma = False

    def __iter__(self) -> Iterator[Row]:
        while numbered_row := self._lookahead_rows.popleft() if self._lookahead_rows else next(self._rows, None):
            self.line_number, row = numbered_row
            if isinstance(row, FedbnError):
                self._report.reject_sample(row)
                continue
            if self._numeric_columns:
                self._recent_rows.append(row)
            yield row

    @property
    def location(self) -> str:
        """The source and the line number of the current row."""
        return f"{self.source}, row {self.line_number}"

    def parse_float(self, row: Row, column: str) -> float:
        """Return the number in `row[column]` without its unit, or NaN if the cell is empty or marks a missing value."""
        cell, unit = row[column], ""
        try:
            value = float(cell)
        except ValueError:
            value = math.nan
        is_ambiguous = cell.rstrip()[-4:-3] == "." and (self._delimiter != "," or self._has_decimal_comma)
        if not abs(value) <= _FLOAT32_MAX or is_ambiguous or "_" in cell:
            if is_missing(cell):
                return math.nan
            value, unit = self._parse_formatted_number(column, cell), split_unit(cell)[1]
        if conflict := self._units.find_conflict(column, unit, value):
            raise self.make_cell_error(column, cell, conflict)
        return value

    def check_column_spelling(self, columns: Sequence[str]) -> None:
        """Raise `FedbnError` if one of `columns` is absent but an unused column has a similar name."""
        used_indices = self._column_indices.values()
        unused_names = [normalize_name(name) for index, name in enumerate(self.header) if index not in used_indices]
        for column in columns:
            if column in self._column_indices:
                continue
            if matches := get_close_matches(normalize_name(column), unused_names, n=1, cutoff=0.8):
                raise FedbnError(
                    f"{self.location}: there is no column {column!r}, but there is {matches[0]!r}; rename it"
                )

    def make_cell_error(self, column: str, cell: str, message: str) -> FedbnError:
        """Return an error that prefixes `message` with the current location, `column` and `cell`."""
        return FedbnError(f"{self.location}, column {column!r}: {cell[:60]!r} {message}")

    def _parse_formatted_number(self, column: str, cell: str) -> float:
        candidates = parse_number_candidates(cell)
        if not candidates:
            raise self.make_cell_error(column, cell, "is not a number: correct it, or empty it if it is missing")
        self._has_decimal_comma |= list(candidates) == [","]
        values = set(candidates.values())
        value = values.pop() if len(values) == 1 else candidates[self._resolve_decimal_mark(column, cell)]
        if abs(value) > _FLOAT32_MAX:
            raise self.make_cell_error(column, cell, "is too large for float32: change the column's unit")
        return value

    def _resolve_decimal_mark(self, column: str, cell: str) -> str:
        """Return the file's decimal mark, inferred from the rows around the ambiguous `cell` (such as "1,234")."""
        if self._decimal_marks is None:
            self._decimal_marks = self._detect_decimal_marks()
        marks = self._decimal_marks
        # Without other evidence, these forms have a decimal point: "1.234" between commas, and "$1,234".
        has_default_point = "." in cell and self._delimiter in (",", SINGLE_COLUMN_DELIMITER)
        if not marks and (has_default_point or ("," in cell and cell.lstrip(" -(")[:1] in "$\u00a3\u00a5")):
            return "."
        if len(marks) != 1:
            raise self.make_cell_error(
                column,
                cell,
                "is ambiguous, because its separator can mark decimals or thousands: "
                "save the file with commas between cells, decimal points and no thousands separators",
            )
        return next(iter(marks))

    def _detect_decimal_marks(self) -> set[str]:
        """Return the decimal marks in the recent and the following rows. A stream is read only until one is found."""
        marks = detect_decimal_marks(row[name] for row in self._recent_rows for name in self._numeric_columns)
        rows = islice(self._rows, self._context_row_count)
        while not (marks and self.source == STANDARD_INPUT) and (numbered_row := next(rows, None)):
            self._lookahead_rows.append(numbered_row)
            if isinstance(row := numbered_row[1], dict):
                marks |= detect_decimal_marks(row[name] for name in self._numeric_columns)
        return marks

    def _find_header(self, required_columns: Sequence[str]) -> tuple[str, list[str]]:
        """Consume the records up to and including the header, and return the delimiter and the header's cells."""
        expected_names = {normalize_name(column) for column in required_columns}
        closest_cells: list[str] = []
        skipped_locations: list[str] = []

        def count_matches(cells: list[str]) -> int:
            return len(expected_names.intersection(map(normalize_name, cells)))

        for line in islice(iter(self._records.read_header_candidate, None), MAX_LINES_ABOVE_HEADER + 1):
            self.line_number = self._records.line_number
            delimiter, cells = max(
                ((delimiter, split_csv_line(line, delimiter)) for delimiter in DELIMITERS),
                key=lambda candidate: (count_matches(candidate[1]), len(candidate[1])),
            )
            if count_matches(cells) == len(expected_names):
                for location in skipped_locations:
                    self._report.add_warning("lines above the header were skipped", location)
                return delimiter if len(cells) > 1 else SINGLE_COLUMN_DELIMITER, cells
            if any(cells):
                skipped_locations.append(self.location)
                if count_matches(cells) > count_matches(closest_cells) or len(closest_cells) < min(2, len(cells)):
                    closest_cells = cells
        if not closest_cells:
            raise FedbnError(f"{self.source} is empty: it needs a header line and rows")
        actual_names = [escape_control_characters(normalize_name(cell))[:40] for cell in closest_cells]
        missing_columns = [column for column in required_columns if normalize_name(column) not in actual_names]
        unused_names = [name for name in actual_names if name and name not in expected_names]
        hint = ""
        if unused_names:
            hint = f" (for {missing_columns[0]!r}, {suggest_choice(missing_columns[0], unused_names)})"
        raise FedbnError(
            f"{self.source} has no header line with the column {', '.join(map(repr, missing_columns[:5]))}{hint}: "
            "use the task's column names"
        )

    def _find_column_indices(self, columns: Sequence[str]) -> dict[str, int]:
        """Return the header index of each of `columns` that is present."""
        indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.header):
            indices_by_name.setdefault(normalize_name(name), []).append(index)
        column_indices = {}
        for column in columns:
            indices = indices_by_name.get(normalize_name(column), [])
            if len(indices) > 1:
                raise FedbnError(f"{self.location}: the header has {column!r} more than once; rename or remove one")
            if indices:
                column_indices[column] = indices[0]
        return column_indices

    def _read_rows(self) -> Iterator[tuple[int, Row | FedbnError]]:
        """Yield the line number of each data row, with its selected cells or the reason that it is malformed."""
        selected_indices = sorted(self._column_indices.values())
        summary_detector = SummaryRowDetector(
            self._numeric_indices or selected_indices, set(selected_indices) - set(self._numeric_indices)
        )
        # Content under the header's unnamed trailing cells is valid unless other rows omit those cells. In that case it
        # results from an unquoted delimiter.
        has_unnamed_columns = is_first_row = True
        while True:
            try:
                cells = self._records.read_cells(self._delimiter, self._is_complete_row)
            except FedbnError as error:
                yield self._records.line_number, error
                continue
            if cells is None:
                return
            if not "".join(cells).strip():
                continue
            line_number = self._records.line_number
            location = f"{self.source}, row {line_number}"
            has_surplus = bool("".join(cells[self._column_count :]).strip())
            if cells[1:] == self.header[1:] and normalize_name(cells[0]) == normalize_name(self.header[0]):
                self._report.add_warning("repeated header lines were skipped", location)
            elif summary_detector.is_summary(cells):
                self._report.add_warning("summary rows, such as totals, were skipped", location)
            elif len(cells) < self._column_count or (
                has_surplus and not (has_unnamed_columns and len(cells) == len(self.header))
            ):
                remedy = "quote cells that contain the delimiter" if has_surplus else "complete or remove the row"
                message = f"{location} has {len(cells)} cells but the header has {self._column_count}: {remedy}"
                yield line_number, FedbnError(message)
            elif is_first_row and self._is_units_row(cells):
                yield line_number, FedbnError(f"{location} has no numbers: remove it if it lists units or column names")
            else:
                if has_surplus:
                    self._report.add_warning("cells in columns without a name were ignored", location)
                has_unnamed_columns &= len(cells) >= len(self.header)
                yield line_number, {column: cells[index] for column, index in self._column_indices.items()}
            is_first_row = False

    def _is_units_row(self, cells: list[str]) -> bool:
        """Return whether `cells` have text in a numeric column, and no number, date or time in any column."""
        numeric_cells = [cells[index] for index in self._numeric_indices]
        has_number = any(map(_STARTS_WITH_NUMBER, cells)) or any(map(parse_number_candidates, numeric_cells))
        return not has_number and not all(map(is_missing, numeric_cells))

    def _is_complete_row(self, line: str) -> bool:
        """Return whether `line` is a row of numbers, and therefore does not continue a quoted cell."""
        if '"' in line or not self._numeric_indices:
            return False
        cells = split_csv_line(line, self._delimiter)
        return len(cells) >= self._column_count and all(
            parse_number_candidates(cells[index]) for index in self._numeric_indices
        )
