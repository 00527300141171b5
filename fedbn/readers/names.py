"""Matches column names, labels and categories in a file against the names in a task."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fedbn.errors import FedbnError, suggest_choice
from fedbn.readers.numbers import parse_number

_SEPARATORS = re.compile(r"[\s_\ufeff\u200b]+|(?<=[^\W\d])-(?=[^\W\d])")
_MAX_CACHED_SPELLINGS = 10_000


def normalize_name(name: str) -> str:
    """Return the canonical form in which names are compared, so that "Inner Race " equals "inner_race"."""
    return _SEPARATORS.sub(" ", unicodedata.normalize("NFKC", name).casefold()).strip()


def validate_distinct_names(key: str, names: Iterable[str], normalize: Callable[[str], str] = normalize_name) -> None:
    """Raise `FedbnError`, naming `key`, if one of `names` is empty or a duplicate after `normalize`."""
    names_by_normalized: dict[str, str] = {}
    for name in names:
        normalized = normalize(name)
        if not normalized:
            raise FedbnError(f"{key}: a name is empty")
        if normalized in names_by_normalized:
            raise FedbnError(f"{key}: {names_by_normalized[normalized]!r} and {name!r} are the same name; remove one")
        names_by_normalized[normalized] = name


def parse_array_label(value: Any, location: str) -> str:
    """Return `value`, an element of a target array, as a label. `location` names the sample in errors."""
    array = np.asarray(value)
    if array.size != 1:
        raise FedbnError(
            f"{location}: the label has {array.size} values, expected 1; use one class per sample, not one-hot rows"
        )
    label = array.item()
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(int(label) if isinstance(label, bool) else label)


class NameIndex:
    """Looks up `names`, ignoring case and separators. Numeric names match by value, so "1.0" matches "1"."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._index_by_spelling = {name: index for index, name in enumerate(names)}
        self._index_by_normalized = {normalize_name(name): index for index, name in enumerate(names)}
        self._index_by_value: dict[float | None, int | None] = {}
        for index, name in enumerate(names):
            if (value := parse_number(name)) is not None:
                self._index_by_value[value] = None if value in self._index_by_value else index

    @property
    def has_numeric_names(self) -> bool:
        return bool(self._index_by_value)

    def find_index(self, text: str) -> int | None:
        """Return the index of the name that matches `text`, or None."""
        index = self._index_by_spelling.get(text)
        if index is None:
            index = self._index_by_normalized.get(normalize_name(text))
            if index is None and self._index_by_value:
                index = self._index_by_value.get(parse_number(text))
            if index is not None and len(self._index_by_spelling) < len(self.names) + _MAX_CACHED_SPELLINGS:
                self._index_by_spelling[text] = index
        return index


class LabelEncoder:
    """Maps the labels of one data source to indices into `classes`.

    A label is a class name or, if no class has a numeric name, a class index that starts at `first_index` (by
    default 0). One source cannot mix the two forms. `uses_indices` records the form, and is None initially.
    """

    def __init__(self, classes: Sequence[str], first_index: int | None = None) -> None:
        self._classes = NameIndex(classes)
        self._first_index = first_index or 0
        self._is_first_index_known = first_index is not None
        indices = () if self._classes.has_numeric_names else range(len(classes))
        self._index_labels = {str(self._first_index + index): index for index in indices}
        self.uses_indices: bool | None = None

    def encode_label(self, label: str, location: str) -> int:
        """Return the class index of `label`, or raise `FedbnError` naming `location`."""
        index_by_name = None if label in self._index_labels else self._classes.find_index(label)
        class_index = self._parse_class_index(label, location) if index_by_name is None else index_by_name
        is_index = index_by_name is None
        if self.uses_indices is None:
            self.uses_indices = is_index
        elif self.uses_indices != is_index:
            raise FedbnError(
                f"{location}: the label {label!r} is a class {'index' if is_index else 'name'}, "
                "unlike the preceding labels: use class names throughout"
            )
        self._is_first_index_known |= class_index == 0
        return class_index

    def check_first_index(self, source: str) -> None:
        """Raise `FedbnError` if the labels of `source` so far are indices that can start at either 0 or 1."""
        if self.uses_indices and not self._is_first_index_known:
            first_class, second_class = self._classes.names[:2]
            raise FedbnError(
                f"{source}: the labels are class indices and none is 0, so 1 can mean {second_class!r} or, if they are "
                f"counted from 1, {first_class!r}: use class names, or set first_class_index to 0 or 1 in [data]"
            )

    def _parse_class_index(self, label: str, location: str) -> int:
        if label in self._index_labels:
            return self._index_labels[label]
        value = parse_number(label)
        if value is None or not self._index_labels:
            hint = suggest_choice(label, self._classes.names)
        elif value.is_integer() and (class_index := self._index_labels.get(f"{value:g}")) is not None:
            return class_index
        else:
            hint = f"nor a class index from {self._first_index} to {self._first_index + len(self._index_labels) - 1}"
            if value == len(self._index_labels):
                hint += ": if labels are counted from 1, set first_class_index = 1 in [data]"
        raise FedbnError(f"{location}: the label {label[:60]!r} is not one of the task's classes, {hint}")
