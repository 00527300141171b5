"""Groups lines into CSV records. A malformed record affects only its own line."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable

from fedbn.errors import FedbnError
from fedbn.readers.files import check_line
from fedbn.readers.limits import MAX_LINE_CHARACTERS

_ENDS_IN_QUOTED_CELL = re.compile(r'(?:^\ufeff?|[,;\t|]) *"[^"]*$').search
_MAX_HEADER_LINES = 200


def split_csv_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, or an empty list if it is malformed."""
    try:
        return next(csv.reader([line.removeprefix("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


class RecordReader:
    """Reads records from `lines`. `line_number` is that of the first line of the last record."""

    def __init__(self, lines: Iterable[str], source: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        self.line_number, self._source = 0, source
        self._numbered_lines = enumerate(lines, 1)
        self._unread_lines: deque[tuple[int, str]] = deque()

    def read_header_candidate(self) -> str | None:
        """Return the text of the next record, before the delimiter is known, or None at the end of the input."""
        text = self._start_record()
        if text is None or text.count('"') % 2 == 0 or not _ENDS_IN_QUOTED_CELL(text):
            return text
        continuation: list[tuple[int, str]] = []
        while len(continuation) < _MAX_HEADER_LINES and (numbered_line := self._read_line()):
            continuation.append(numbered_line)
            if numbered_line[1].count('"') % 2:
                return text + "".join(line for _, line in continuation)
        self._unread_lines.extendleft(reversed(continuation))
        return text

    def read_cells(self, delimiter: str, is_complete_row: Callable[[str], bool]) -> list[str] | None:
        """Return the cells of the next record, or None at the end of the input.

        A quoted cell continues on the following lines, but not on one that satisfies `is_complete_row`.

        Raises:
            FedbnError: The record is malformed. The next call continues with its second line.
        """
        if (first_line := self._start_record()) is None:
            return None
        if '"' not in first_line and " " not in first_line:  # most numeric rows, which need no parser
            return first_line.rstrip("\r\n").split(delimiter)
        continuation: list[tuple[int, str]] = []

        def iter_record_lines() -> Iterable[str]:
            yield first_line
            while numbered_line := self._read_line():
                continuation.append(numbered_line)
                check_line(numbered_line[1], self._source, numbered_line[0])
                if is_complete_row(numbered_line[1]):
                    return
                yield numbered_line[1]

        try:
            return next(csv.reader(iter_record_lines(), delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            self._unread_lines.extendleft(reversed(continuation))
            raise FedbnError(
                f"{self._source}, row {self.line_number}: malformed quoting ({error}); "
                'put the whole cell in quotes, and double each quote inside it ("")'
            ) from error

    def _start_record(self) -> str | None:
        if (numbered_line := self._read_line()) is None:
            return None
        self.line_number, line = numbered_line
        check_line(line, self._source, self.line_number)
        return line

    def _read_line(self) -> tuple[int, str] | None:
        return self._unread_lines.popleft() if self._unread_lines else next(self._numbered_lines, None)
