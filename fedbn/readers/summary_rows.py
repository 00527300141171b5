"""Detects the rows that a spreadsheet adds to summarize the others, such as totals, subtotals and averages."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedbn.readers.numbers import parse_number_candidates

_TOTAL = (
    r"(?:grand |sub[ -]?)?(?:total[es]?|sum)|(?:zwischen|gesamt)?summe|(?:ins)?gesamt|total g\u00e9n\u00e9ral"
    r"|somme|suma|totaal|summa|razem|toplam"
    r"|\u0438\u0442\u043e\u0433\u043e|[\u5408\u603b\u7e3d\u7dcf\u5c0f][\u8a08\u8ba1]|\ud569\uacc4"
)
_STATISTIC = (
    r"average|avg|mean|median|min(?:imum)?|max(?:imum)?|count|std(?:ev| dev)?|overall|all"
    r"|mittelwert|durchschnitt|moyenne|promedio|\u5e73\u5747"
)
_IS_TOTAL = re.compile(rf"\W*(?:{_TOTAL})\W*", re.IGNORECASE).fullmatch
_HAS_KEYWORD = re.compile(rf"\b(?:{_TOTAL}|{_STATISTIC})\b", re.IGNORECASE).search
_IS_KEY = re.compile(r"[^\s\d]*\d\S*(?: [\d:.]+)?").fullmatch  # a row number, an identifier, a date or a timestamp
_MAX_CAPTION_CHARACTERS = 40
_MAX_TRACKED_COLUMNS = 6
_MIN_ROW_COUNT = 3
# A value counts as a sum only if it is this multiple of the largest term, which makes a coincidence improbable.
_MIN_SUM_RATIO = 2.5
_SUM_TOLERANCE = 2e-4
_MEAN_TOLERANCE = 2e-3


@dataclass(slots=True)
class _ColumnSums:
    total: float = 0.0
    subtotal: float = 0.0
    max_magnitude: float = 0.0
    value_count: int = 0

    def matches_sum(self, value: float) -> bool:
        return math.inf > abs(value) > _MIN_SUM_RATIO * self.max_magnitude > 0 and min(
            abs(value - self.total), abs(value - self.subtotal)
        ) <= _SUM_TOLERANCE * abs(value)

    def matches_mean(self, value: float) -> bool:
        """Return whether `value` is the mean. An integer is not evidence, because discrete values often equal it."""
        return not value.is_integer() and abs(value * self.value_count - self.total) < _MEAN_TOLERANCE * abs(self.total)


class SummaryRowDetector:
    """Classifies the rows of one table, in order. A summary row needs two independent pieces of evidence.

    The evidence is a caption such as "Total", a first cell that lacks the key that every preceding row has, and each
    column whose value is the sum of the preceding ones. A caption that is exactly a word for "total" suffices, unless
    it is in one of `text_indices`, the columns in which it can be a text, a category or a label.
    """

    def __init__(self, numeric_indices: Sequence[int], text_indices: Collection[int]) -> None:
        self._sums = {index: _ColumnSums() for index in numeric_indices[-_MAX_TRACKED_COLUMNS:]}
        self._text_indices = text_indices
        self._row_count = 0
        self._is_first_cell_key = self._is_first_cell_filled = True

    def is_summary(self, cells: Sequence[str]) -> bool:
        """Return whether `cells`, which are not all blank, summarize the preceding rows. Otherwise record them."""
        try:
            values = [float(cells[index]) for index in self._sums]
        except (ValueError, IndexError):
            values = [_parse_value(cells[index]) if index < len(cells) else math.nan for index in self._sums]
        first_cell = cells[0].strip()
        has_key = self._is_first_cell_key and bool(_IS_KEY(first_cell))
        # Most rows have a key and cannot be sums, and skipping the search for evidence halves their cost.
        can_be_summary = not has_key or any(map(_ColumnSums.matches_sum, self._sums.values(), values))
        if can_be_summary and self._count_evidence(cells, values, has_key) >= 2:
            for sums in self._sums.values():
                sums.subtotal = 0.0
            return True
        self._row_count += 1
        self._is_first_cell_key = has_key
        self._is_first_cell_filled &= bool(first_cell)
        for sums, value in zip(self._sums.values(), values, strict=True):
            if (magnitude := abs(value)) < math.inf:
                sums.total += value
                sums.subtotal += value
                sums.value_count += 1
                sums.max_magnitude = magnitude if magnitude > sums.max_magnitude else sums.max_magnitude
        return False

    def _count_evidence(self, cells: Sequence[str], values: list[float], has_key: bool) -> int:
        caption_index, caption = next((index, cell) for index, cell in enumerate(cells) if cell.strip())
        has_keyword = len(caption) <= _MAX_CAPTION_CHARACTERS and bool(_HAS_KEYWORD(caption))
        is_total = has_keyword and caption_index not in self._text_indices and bool(_IS_TOTAL(caption))
        evidence = [has_keyword, is_total]
        if self._row_count >= _MIN_ROW_COUNT:
            evidence.append(
                (self._is_first_cell_key and not has_key) or (self._is_first_cell_filled and caption_index > 0)
            )
            evidence += [
                sums.matches_sum(value) or (has_keyword and sums.matches_mean(value))
                for sums, value in zip(self._sums.values(), values, strict=True)
            ]
        return sum(evidence)


def _parse_value(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return next(iter(parse_number_candidates(cell).values()), math.nan)
