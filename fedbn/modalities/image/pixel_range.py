"""Chooses the pixel values that map to 0 and 255, for images that are not 8-bit."""

from array import array

import numpy as np

from fedbn.errors import FedbnError

PixelRange = tuple[float, float]

UNIT_RANGE: PixelRange = (0, 1)
RANGE_8_BIT: PixelRange = (0, 255)
RANGE_16_BIT: PixelRange = (0, 65535)
_INTEGER_RANGES = (RANGE_8_BIT, (0, 1023), (0, 4095), (0, 16383), RANGE_16_BIT)
# Sensors write these values for dead, saturated and missing pixels.
_SENTINELS = (-32768, -9999, 0, 255, 1023, 4095, 16383, 32767, 65535)
_QUANTILES = np.linspace(0.02, 0.98, 9)
_MAX_QUANTILE_PIXELS = 4096
_OVERSHOOT = 0.25  # interpolation and added noise move float values past their range by up to this fraction
_MAX_STANDARDIZED_VALUE = 16


def is_within_range(low: float, high: float, pixel_range: PixelRange) -> bool:
    """Return whether float values from `low` to `high` belong to `pixel_range`, which starts at 0."""
    return low >= -_OVERSHOOT * pixel_range[1] and high <= (1 + _OVERSHOOT) * pixel_range[1]


def has_8_bit_equivalent(pixel_range: PixelRange) -> bool:
    """Return whether `pixel_range` spans black to white, as opposed to an interval of a physical quantity."""
    return pixel_range in (UNIT_RANGE, (-1, 1), *_INTEGER_RANGES)


def infer_pixel_range(low: float, high: float, *, is_float: bool) -> PixelRange:
    """Return the conventional range of one image with values from `low` to `high`, or raise `FedbnError`."""
    if is_float and is_within_range(low, high, UNIT_RANGE):
        return UNIT_RANGE
    is_standardized = low < 0 and high < _MAX_STANDARDIZED_VALUE
    if is_within_range(low, high, RANGE_8_BIT) and not is_standardized:
        return RANGE_8_BIT
    if not is_float and low >= 0 and high <= RANGE_16_BIT[1] and high - low > RANGE_16_BIT[1] / 4:
        return RANGE_16_BIT
    raise make_range_error(low, high)


def make_range_error(low: float, high: float) -> FedbnError:
    return FedbnError(
        f"pixel values from {low:.6g} to {high:.6g} are neither 0-255 nor 0-1: pass pixels without normalization, "
        "or train with pixel_range = [BLACK, WHITE] in [data]"
    )


class PixelRangeEstimator:
    """Accumulates a few statistics of each image, and returns one range for all of them."""

    def __init__(self) -> None:
        self._quantiles, self._extremes = array("d"), array("d")
        self._has_floats = self._has_sensor_values = False

    def add_pixels(self, pixels: np.ndarray, *, is_file: bool) -> None:
        """Record the `pixels` of an image or a strip. `is_file` is False for an array."""
        values = pixels[np.isfinite(pixels)]
        if not values.size:
            return
        self._has_floats |= pixels.dtype.kind == "f"
        self._has_sensor_values |= is_file or pixels.dtype == np.uint16
        self._quantiles.extend(np.quantile(values[:: 1 + values.size // _MAX_QUANTILE_PIXELS], _QUANTILES))
        low, high = values.min(), values.max()
        # The second lowest and the second highest value replace the extremes if those are sentinels.
        self._extremes.extend(
            [low, high, values[values > low].min(initial=high), values[values < high].max(initial=low)]
        )

    def compute_range(self) -> PixelRange | None:
        """Return the range, or None if no pixels were added. Raise `FedbnError` for standardized arrays.

        A conventional range is preferred, because it is equal on all clients and remains so as the data grows.
        """
        if not self._quantiles:
            return None
        low, high = self._compute_extent()
        if self._has_floats and is_within_range(low, high, UNIT_RANGE):
            return UNIT_RANGE
        if not self._has_sensor_values:
            if self._has_floats and high < _MAX_STANDARDIZED_VALUE:
                raise make_range_error(low, high)
            if is_within_range(low, high, RANGE_8_BIT):
                return RANGE_8_BIT
        for pixel_range in _INTEGER_RANGES:
            if low >= 0 and high <= pixel_range[1] and (high - low >= pixel_range[1] / 4 or low == high):
                return pixel_range
        return low, high if high > low else low + 1

    def _compute_extent(self) -> tuple[float, float]:
        """Return the lowest and the highest value, ignoring sentinels. A small hot spot is signal, and is included."""
        typical_low, typical_high = np.quantile(self._quantiles, [0.02, 0.98])
        values = np.concatenate([self._quantiles, self._extremes])
        if spread := typical_high - typical_low:
            distances = np.maximum(typical_low - values, values - typical_high) / spread
            values = values[distances < np.where(np.isin(values, _SENTINELS), 2, 1000)]
        return float(values.min()), float(values.max())
