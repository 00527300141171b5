"""Recognizes units in numeric cells, such as "$2,785.77", "20%" and "3.5 kg". Values are never converted."""

import re
import unicodedata
from collections.abc import Mapping

_CURRENCY = (
    r"(?:[A-Z]{0,2}[$\u00a2-\u00a5\u0e3f\u20a0-\u20c0]|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|INR|BRL|SEK|NOK|DKK|PLN|CZK"
    r"|kr\.?|z\u0142|K\u010d|\u5143|\u5186)"
)
# A fixed list, so that an identifier ("12B"), an ordinal ("1st") or a multiplier ("5k") is not read as a number.
_SI_UNIT = r"[n\u00b5\u03bcmcdhkMG]?(?:m|g|s|l|L|Pa|bar|Hz|V|A|W|Wh|Ah|VA|J|N|Nm|mol|\u03a9)"
_OTHER_UNIT = (
    r"[kKMGT]i?B|[kKMG]bps|(?<=\s)K|(?i:kg|km|cm|mm|h|hrs?|hours?|min|sec|days?|years?|yrs?|lbs?|oz|in|ft|mi|mph|kph"
    r"|psi|rpm|bpm|ppm|ppb|dB[Am]?|lux|lx|kcal|mmHg|deg|rad|pcs|sq ?ft)"
)
_PHYSICAL_UNIT = rf"(?:{_SI_UNIT}|{_OTHER_UNIT})[23\u00b2\u00b3]?"
_SUFFIX = (
    rf"{_CURRENCY}|[%\uff05\u2030\u2103\u2109]|%\s?RH|[\u00b0\u00ba]\s?[CF]?|{_PHYSICAL_UNIT}(?:/{_PHYSICAL_UNIT})?"
)
_SIGN = r"[-+\u2212]?"
_DIGITS = r"[.,]?\d(?:[\d.,'\u2019\s]*\d)?"
_PREFIXED = re.compile(rf"({_SIGN})\s?({_CURRENCY})\s*({_SIGN}{_DIGITS}|\({_DIGITS}\))")
_SUFFIXED = re.compile(rf"({_SIGN}{_DIGITS})\s?({_SUFFIX})")
_IS_CURRENCY = re.compile(_CURRENCY).fullmatch
_MAX_CELL_CHARACTERS = 60


def split_unit(cell: str) -> tuple[str, str]:
    """Return the number in `cell` as text, and its unit, which is "" if it has no known unit.

    Parentheses around an amount become a minus sign, as in accounting notation: "($5.00)" gives ("-5.00", "$").
    """
    text = cell.strip()
    if len(text) > _MAX_CELL_CHARACTERS:
        return text, ""
    if text.startswith("(") and text.endswith(")"):
        number, unit = split_unit(text[1:-1])
        return (f"-{number}", unit) if _IS_CURRENCY(unit) or "." in number or "," in number else (text, "")
    if match := _PREFIXED.fullmatch(text):
        return match[1] + match[3].replace("(", "-").removesuffix(")"), match[2]
    if match := _SUFFIXED.fullmatch(text):
        return match[1], _normalize_unit(match[2])
    return text, ""


def is_unit(cell: str) -> bool:
    """Return whether `cell` is only a unit, such as "kg" or "[m/s2]"."""
    text = cell.strip("[]() ")
    return not text[:1].isdigit() and bool(split_unit(f"1 {text}")[1])


def _normalize_unit(unit: str) -> str:
    return "".join(unicodedata.normalize("NFKC", unit.replace("\u00ba", "\u00b0")).split())


class ColumnUnits:
    """Checks that each column has one unit, starting from `declared_units`, the value of `data.units`.

    If `for_training`, an undeclared column takes the unit of its first cell. Otherwise it has no unit.
    """

    def __init__(self, declared_units: Mapping[str, str], *, for_training: bool) -> None:
        self.units = {column: _normalize_unit(unit) for column, unit in declared_units.items()}
        self._declared_columns = set(declared_units)
        self._unitless_columns: set[str] = set()
        self._for_training = for_training

    def find_conflict(self, column: str, unit: str, value: float) -> str | None:
        """Return why a cell with `unit` and `value` does not belong in `column`, or None if it does."""
        expected_unit = self.units.get(column)
        if unit == expected_unit or (value == 0 and not unit):
            return None
        if not unit:
            if expected_unit == "%" and abs(value) < 1:
                return "can be a fraction or a percentage, and the column is in %: write it as a percentage, with %"
            if expected_unit and column not in self._declared_columns and not _IS_CURRENCY(expected_unit):
                return f"has no unit, but the column is in {expected_unit}: use one unit throughout"
            self._unitless_columns.add(column)
            return None
        if expected_unit:
            return f"is in {unit}, but the column is in {expected_unit}: convert it"
        if not _IS_CURRENCY(unit) and (column in self._unitless_columns or not self._for_training):
            return f"is in {unit}, but the column has no unit: convert it to a plain number"
        if self._for_training:
            self.units[column] = unit
        return None
