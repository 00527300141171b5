"""Collects warnings about input that a reader skipped or modified, and handles invalid samples."""

from collections import Counter, defaultdict
from collections.abc import Callable

from fedbn.errors import FedbnError
from fedbn.formatting import escape_control_characters

ErrorHandler = Callable[[FedbnError], None]

_MAX_LISTED_LOCATIONS = 5


class LoadReport:
    """Counts the occurrences of each warning and records its first locations."""

    def __init__(self, on_error: ErrorHandler | None = None) -> None:
        self.rejected_count = 0
        self._on_error = on_error
        self._counts: Counter[str] = Counter()
        self._locations: defaultdict[str, list[str]] = defaultdict(list)
        self._previous_file: dict[str, str] = {}

    def reject_sample(self, error: FedbnError) -> None:
        """Pass the `error` of one sample to `on_error`, so that reading can continue. Without a handler, raise it."""
        if self._on_error is None:
            raise error
        self.rejected_count += 1
        self._on_error(error)

    def add_warning(self, message: str, location: str) -> None:
        """Record one occurrence of `message` at `location`, which has the form "FILE" or "FILE, row N"."""
        self._counts[message] += 1
        if self._counts[message] <= _MAX_LISTED_LOCATIONS:
            file, _, row = location.rpartition(", ")
            is_same_file = file and self._previous_file.get(message) == file
            self._locations[message].append(escape_control_characters(row if is_same_file else location))
            self._previous_file[message] = file

    def format_warnings(self) -> list[str]:
        """Return one line for each distinct message, with its count and its first locations."""
        return [
            f"{message} ({warning_count:,}): {'; '.join(self._locations[message])}"
            + ("; ..." if warning_count > _MAX_LISTED_LOCATIONS else "")
            for message, warning_count in self._counts.items()
        ]
