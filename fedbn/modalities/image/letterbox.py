"""Letterboxing: an image is scaled to fit the model's input without distortion, and padded on the right or below."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

PADDING_VALUE = 114


class SourceImage(NamedTuple):
    size: tuple[int, int]
    """The width and the height, after the EXIF orientation."""
    decode: Callable[[tuple[int, ...]], np.ndarray]
    """Returns the pixels, resized to the given [channels, height, width]."""

    def get_content_shape(self, input_shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Return the largest shape with this image's aspect ratio that fits in `input_shape`."""
        (width, height), (channel_count, max_height, max_width) = self.size, input_shape
        scale = min(max_width / width, max_height / height)
        return channel_count, max(1, round(height * scale)), max(1, round(width * scale))

    def get_content_fractions(self, input_shape: tuple[int, ...]) -> np.ndarray:
        """Return the factors that convert x1, y1, x2, y2 from fractions of this image to fractions of the input."""
        return np.tile(np.divide(self.get_content_shape(input_shape)[:0:-1], input_shape[:0:-1]), 2)


class LetterboxedImage(np.ndarray):
    """A model input with the image that it was made from. Its copies and views have no `source`."""

    source: SourceImage


def letterbox_image(source: SourceImage, input_shape: tuple[int, ...]) -> LetterboxedImage:
    content = source.decode(source.get_content_shape(input_shape))
    image = np.full(input_shape, PADDING_VALUE, np.float32).view(LetterboxedImage)
    image[:, : content.shape[1], : content.shape[2]] = content
    image.source = source
    return image
