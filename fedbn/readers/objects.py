"""Reads in-memory values by their own metadata. It recognizes torch and pandas objects without importing either."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.names import normalize_name


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "iloc")


def convert_to_array(value: Any) -> np.ndarray:
    """Return `value` as an array. Masked entries become NaN, and a tensor can be on any device or require gradients."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.asarray(np.ma.filled(value.astype(np.float64), np.nan))
    try:
        array = np.asarray(value)
        # The values of a DataFrame with mixed types have dtype object, even where they are all numbers.
        return np.asarray(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise FedbnError(f"the sample is not a rectangular array ({error}): check its shape") from error


def convert_to_scalar(value: Any) -> Any:
    """Return the Python value in a cell, which can also be a tensor or a column with one entry."""
    array = convert_to_array(value)
    if array.size != 1:
        raise FedbnError(f"the sample has {array.size} values in one column: pass one row at a time")
    return array.item()


def get_named_columns(value: Any) -> dict[str, Any] | None:
    """Return the columns of a mapping, a named tuple, a structured array or a pandas object, or None without names."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        items = [(name, value[name]) for name in value.dtype.names]
    elif isinstance(value, Mapping) or (hasattr(value, "iloc") and any(isinstance(key, str) for key in value.axes[-1])):
        items = list(value.items())
    else:
        return None
    columns = {normalize_name(str(name)): column for name, column in items}
    if len(columns) < len(items):
        raise FedbnError("the sample has two columns with the same name: rename or remove one")
    return columns


def select_columns(columns: Mapping[str, Any], column_names: Sequence[str]) -> list[Any]:
    """Return the entries of `columns`, a result of `get_named_columns`, in the order of `column_names`."""
    if missing_names := [name for name in column_names if normalize_name(name) not in columns]:
        raise FedbnError(
            f"the sample lacks {', '.join(map(repr, missing_names[:5]))}: use the task's column names, "
            "with None for a missing value"
        )
    return [columns[normalize_name(name)] for name in column_names]
