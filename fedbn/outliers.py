"""Finds extreme values, such as a sensor's error code or a total among the rows that it sums."""

import math

import numpy as np

_TAIL_FRACTION = 0.05
_MIN_CENTRAL_COUNT = 4
_FENCE_FACTOR = 5  # puts the fences of a normal distribution 18 standard deviations from its mean
_MAX_EXTREME_FRACTION = 0.2


def compute_fences(values: np.ndarray) -> tuple[float, float]:
    """Return the lower and upper bound of the finite `values` that are not extreme. Both may be infinite.

    The fences are computed for all values and for the distinct values, in which a frequent error code counts once. The
    narrower pair is returned, unless more than `_MAX_EXTREME_FRACTION` of the values are outside it.
    """
    sorted_values = np.sort(values[np.isfinite(values)], axis=None).astype(np.float64)
    fences, (low, high) = _compute_trimmed_fences(sorted_values), _compute_trimmed_fences(np.unique(sorted_values))
    extreme_count = np.count_nonzero((sorted_values < low) | (sorted_values > high))
    is_narrower = high - low < fences[1] - fences[0]
    return (low, high) if is_narrower and extreme_count <= _MAX_EXTREME_FRACTION * len(sorted_values) else fences


def find_extreme_values(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values`, those of one column or channel, that are outside their fences. NaN is False."""
    low, high = compute_fences(values)
    return (values < np.float64(low)) | (values > np.float64(high))


def _compute_trimmed_fences(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the range without `_TAIL_FRACTION` of `sorted_values` at each end, widened by `_FENCE_FACTOR` widths."""
    tail_count = math.ceil(_TAIL_FRACTION * len(sorted_values))
    central_values = sorted_values[tail_count:-tail_count]
    if len(central_values) < _MIN_CENTRAL_COUNT or central_values[0] == central_values[-1]:
        return -math.inf, math.inf
    low, high = float(central_values[0]), float(central_values[-1])
    margin = _FENCE_FACTOR * (high - low)
    return low - margin, high + margin
