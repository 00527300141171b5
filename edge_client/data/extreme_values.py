"""Counts the extreme values in a client's data, such as a sensor's error code, for the log."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from edge_client.data.datasets import IndexableArray
from fedbn.outliers import compute_fences
from fedbn.readers.load_report import LoadReport

_MAX_VALUES_IN_MEMORY = 1 << 18


def report_extreme_values(
    rows: IndexableArray,
    indices: np.ndarray,
    column_names: Sequence[str | None],
    get_name: Callable[[int], str],
    report: LoadReport,
) -> None:
    """Add a warning for each of `rows[indices]` that has an extreme value. Axis 1 of `rows` is `column_names`.

    A column whose name is None is not examined.
    """
    if not len(indices) or not any(column_names):
        return
    batch_size = max(1, _MAX_VALUES_IN_MEMORY // rows[indices[:1]].size)

    def read_columns(batch_indices: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        batch = rows[batch_indices].reshape(len(batch_indices), len(column_names), -1)
        return ((name, batch[:, column]) for column, name in enumerate(column_names) if name)

    sampled_indices = indices[:: 1 + (len(indices) - 1) // batch_size]
    fences = {name: compute_fences(values.ravel()) for name, values in read_columns(sampled_indices)}
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        for name, values in read_columns(batch_indices):
            low, high = fences[name]
            for index in batch_indices[((values < low) | (values > high)).any(axis=1)].tolist():
                report.add_warning(f"samples have extreme values in {name!r}", get_name(index))
