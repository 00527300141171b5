"""Parses numbers in locale-specific notation, such as 1.5, 1,5, 1.234,5 and 1 234.5."""

import re
from collections.abc import Iterable

from fedbn.readers.units import split_unit

_MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\u2013", "\u2014", "\\n"]
)
# Maps typographic and full-width punctuation to ASCII. NFKC covers most of it, but also converts 10² to 102.
_ASCII_PUNCTUATION = str.maketrans("\u2212\uff0d\uff0e\uff0c\u00a0\u202f\u2009\u2019", "--.,   '")


def _compile_number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{thousands_mark} '])\d{{3}}(?:(?P=mark)\d{{3}})*"
    if thousands_mark == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Indian grouping, as in 12,34,567
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE][+-]?\d+)?")


# For each decimal mark: the pattern of a number, and its translation to Python's float syntax.
_NOTATIONS = {
    ".": (_compile_number_pattern(".", ","), str.maketrans("", "", ", '")),
    ",": (_compile_number_pattern(",", "."), str.maketrans(",", ".", ". '")),
}


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as "NA"."""
    return cell.strip().casefold() in _MISSING_MARKERS


def parse_number_candidates(cell: str) -> dict[str, float]:
    """Return the value of `cell` for each decimal mark under which it parses. "1,234" has two; "many" has none.

    A unit is ignored, so "20%" is 20.
    """
    return _parse_notations(cell) or _parse_notations(split_unit(cell)[0])


def _parse_notations(cell: str) -> dict[str, float]:
    text = cell.translate(_ASCII_PUNCTUATION).strip()
    return {
        decimal_mark: float(text.translate(translation))
        for decimal_mark, (pattern, translation) in _NOTATIONS.items()
        if pattern.fullmatch(text)
    }


def parse_number(cell: str) -> float | None:
    """Return the value of `cell`, or None if it is ambiguous, has a unit or is not a number."""
    values = set(_parse_notations(cell).values())
    return values.pop() if len(values) == 1 else None


def detect_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of those `cells` that parse under exactly one mark."""
    return {next(iter(candidates)) for cell in cells if len(candidates := parse_number_candidates(cell)) == 1}
