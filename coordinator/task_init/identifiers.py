"""Recognizes columns that identify a row, a moment or a person, by their values and by their names.

A model that is trained on such a column memorizes the sample, and its values would disclose personal data if a task
listed them as categories.
"""

import re

import numpy as np

from coordinator.task_init.columns import ColumnStats
from coordinator.task_init.personal_names import has_capitalized_names, has_given_names

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_OR_TIME = re.compile(
    r"(\w+,? )?(\d{4}([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4\d{2,4}|\d\d?:\d\d"
    rf"|(\d\d?(st|nd|rd|th|\.)?[-/ ]?)?{_MONTH}[-/ ]?\d\d?|\d{{4}}年\d\d?月|\d{{8}}T\d)[\w\s:.,+/-]{{0,28}}"
    r"|(19|20)\d\d[-/ ]?[WQ]\d\d?|(19|20)\d\d[-/]\d\d|(Q\d |\d\d/)(19|20)\d\d",
    re.IGNORECASE,
)
_TEXT_PATTERNS = {
    "dates or times": _DATE_OR_TIME,
    "email addresses": re.compile(r"(.*<)?\S+@\S+\.\S+"),
    "network addresses": re.compile(r"\d+(\.\d+){3}(:\d+)?|([0-9a-f]{0,4}[:-]){5,7}[0-9a-f]+|\w+://\S+", re.IGNORECASE),
    "phone or account numbers": re.compile(r"\+?(?:[\s()./-]*\d){7,}"),
    "postal addresses": re.compile(
        r"(.{1,20}, )?\d+\w?,? .{1,30} (st|street|rd|road|ave|avenue|lane|ln|drive|dr|way|blvd|boulevard|close|court"
        r"|place|crescent|terrace|square|gardens|parade)\b.{0,40}"
        r"|.{0,30}(stra(ß|ss)e|str\.|weg|gasse|platz|straat|gatan) \d.{0,40}|\d+,? (rue|avenue) .{1,50}"
        r"|.*\d.*, (\d{4,5} \D+|\D+ \d{5}|.*[a-z]\d\w? \d[a-z]{2})",  # ends with a postal code
        re.IGNORECASE,
    ),
    "file names": re.compile(r"\S+\.(jpe?g|png|bmp|tiff?|wav|csv|txt|pdf)", re.IGNORECASE),
    "identifiers": re.compile(r"[A-Z#][\w-]*(\d{4}|(?<!\d)0\d\d)[\w-]*|[0-9a-f-]{16,}", re.IGNORECASE),
}
_NUMBER_PATTERNS = {
    "dates": re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"),
    "timestamps or long identifiers": re.compile(r"1\d{9}(\d{3}){0,3}(\.\d+)?|[+0]\d{7,}"),
}
_MIN_MATCHING_FRACTION = 0.8
_MAX_MATCHED_VALUES = 200
_MAX_MATCHED_CHARACTERS = 100
_MIN_IDENTIFIER_DIGITS = 9
_MIN_EXPECTED_COLLISIONS = 8
_MIN_STEPS = 8
_MIN_SEGMENTS = 4

_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uuid|guid|ssn|mrn|iban|passport|(tele)?phone|tel|e ?mail|address"
    r"|(sur|first|last|user|file|vor|nach)?name|adresse|anschrift|telefon|datum|nom|nombre|fecha"
    r"|zip|post(al|code)|timestamp|datetime|date|dob|birthday)( (number|no|nr|code|utc|s|ms|\d))?"
    r"|(.* )?(account|order|serial|invoice|ticket|card|record|row|mobile|customer|patient) (number|no|nr)"
    r"|(id|date|unnamed) .*"
)
_POSITION_NAME = re.compile(r"index|row|time")
_ENTITY_NAME = re.compile(
    r"patient|person|customer|client|employee|user|subject|participant|student|author|contact|doctor|physician|nurse"
    r"|operator|technician|inspector|driver|manager|session|\w+ed by"
)
_CATEGORY_NAME = re.compile(
    r"city|state|country|region|type|category|class|status|department|model|product|brand|method|payment|plan|contract"
    r"|education|occupation|job|role|industry|sector|channel|segment|reason|mode|material|colou?r|weather|species"
)
_TIME_NAME_WORDS = {"t", "ts", "time", "timestamp", "datetime", "clock", "elapsed", "seconds", "millis", "ms"}
_BOOLEAN_VALUES = {"0", "1", "yes", "no", "y", "n", "true", "false"}


def describe_identifier_values(column: ColumnStats, *, is_time_ordered: bool) -> str | None:
    """Return the kind of identifier that the values of `column` are, or None if they can be measurements.

    If `is_time_ordered`, a value that only increases is a clock. Otherwise the rows can be sorted by a measurement, so
    the steps must be regular too.
    """
    patterns = _NUMBER_PATTERNS if column.is_mostly_numeric else _TEXT_PATTERNS
    if description := next((name for name, pattern in patterns.items() if _matches_values(pattern, column)), None):
        return description
    if not column.is_mostly_numeric:
        return "probably names of people" if _has_personal_names(column) else None
    if _is_counter(column, is_time_ordered) or (is_time_ordered and _is_segment_number(column)):
        return "a clock or a counter"
    return "identifiers" if column.has_only_integers and _has_identifier_numbers(column.numbers) else None


def has_identifier_name(column: ColumnStats) -> bool:
    name = " ".join(column.name_words)
    if {value.casefold() for value in column.non_missing_values} <= _BOOLEAN_VALUES:  # such as "has_phone"
        return False
    if _POSITION_NAME.fullmatch(name):
        return column.is_numeric
    if _ENTITY_NAME.fullmatch(name):
        return not column.is_numeric or column.has_only_integers
    return _IDENTIFIER_NAME.fullmatch(name) is not None


def is_strictly_increasing(column: ColumnStats) -> bool:
    steps = _compute_steps(column)
    return len(steps) > _MIN_STEPS and bool((steps > 0).all())


def is_sampling_clock(column: ColumnStats) -> bool:
    """Return whether `column` has the times of consecutive readings, as opposed to row numbers or calendar dates."""
    if column.is_numeric:
        is_time = not column.has_only_integers or not _TIME_NAME_WORDS.isdisjoint(column.name_words)
        return is_time and _is_counter(column, is_time_ordered=False)
    cells = list(column.blocks[0])
    return _matches_values(_DATE_OR_TIME, column) and ":" in cells[0] and cells == sorted(cells)


def _matches_values(pattern: re.Pattern[str], column: ColumnStats) -> bool:
    values = column.non_missing_values[:_MAX_MATCHED_VALUES]
    match_count = sum(len(value) <= _MAX_MATCHED_CHARACTERS and bool(pattern.fullmatch(value)) for value in values)
    return match_count >= max(1, _MIN_MATCHING_FRACTION * len(values))


def _has_personal_names(column: ColumnStats) -> bool:
    values = column.non_missing_values[:_MAX_MATCHED_VALUES]
    has_category_name = any(map(_CATEGORY_NAME.fullmatch, column.name_words))
    return has_given_names(values) or (not has_category_name and has_capitalized_names(values))


def _compute_steps(column: ColumnStats) -> np.ndarray:
    return np.concatenate([np.diff(block) for block in column.number_blocks])


def _is_counter(column: ColumnStats, is_time_ordered: bool) -> bool:
    all_steps = _compute_steps(column)
    steps = all_steps[all_steps != 0]
    if len(steps) < _MIN_STEPS:
        return False
    is_regular = np.isclose(steps, np.median(steps), rtol=0.5, atol=0).mean() >= 0.9
    if is_time_ordered:
        return bool(is_regular or (steps > 0).mean() >= 0.97)
    # A table that is sorted by age has regular steps too, but mostly ties. A row number restarts seldom, at 0 or 1.
    restart_fraction = (steps * np.median(steps) < 0).mean()
    has_plausible_restarts = restart_fraction == 0 or (restart_fraction < 0.02 and 0 <= column.numbers.min() <= 1)
    return bool(is_regular and len(steps) >= 0.9 * len(all_steps) and has_plausible_restarts)


def _is_segment_number(column: ColumnStats) -> bool:
    """Return whether the values count runs of rows, as in 1, 1, 2, 2, 3, 3, 4, 4."""
    values = [int(value) for value in column.value_counts if value.isdecimal()]
    return len(values) == column.run_count >= _MIN_SEGMENTS and set(np.diff(values)) == {1}


def _has_identifier_numbers(numbers: np.ndarray) -> bool:
    """Return whether the integers are all long and equally long, or never repeat where chance would repeat them."""
    low, high = numbers.min(), numbers.max()
    if low > 0 and len(f"{low:.0f}") == len(f"{high:.0f}") >= _MIN_IDENTIFIER_DIGITS:
        return True
    expected_collision_count = len(numbers) ** 2 / (2 * (high - low + 1))
    return expected_collision_count >= _MIN_EXPECTED_COLLISIONS and len(np.unique(numbers)) == len(numbers)
