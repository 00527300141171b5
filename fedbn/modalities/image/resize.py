"""Converts the strips of an image to a model input. The result equals that of resizing the whole image at once."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from PIL import Image

from fedbn.modalities.image.pixel_range import PixelRange

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow


def resize_8_bit(strips: Iterable[Image.Image], input_shape: tuple[int, ...]) -> np.ndarray:
    """Return uint8 pixels of `input_shape`. Transparent pixels are composited on white."""
    channel_count, height, width = input_shape
    images = (_convert_strip(strip, "L" if channel_count == 1 else "RGB") for strip in strips)
    image = next(images)
    if (second_image := next(images, None)) is not None:
        rows = [_resize(strip, width, strip.height) for strip in chain([image, second_image], images)]
        pixels = np.concatenate(rows)
        image = Image.frombytes(image.mode, (width, len(pixels)), pixels.tobytes())
    return np.atleast_3d(_resize(image, width, height))[:, :, :3].transpose(2, 0, 1)


def _convert_strip(strip: Image.Image, mode: str) -> Image.Image:
    """Return `strip` opaque and in `mode`. RGBX counts as RGB, because removing its padding would copy it."""
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip if strip.mode.removesuffix("X") == mode else strip.convert(mode)


def resize_deep(strips: Iterable[np.ndarray], input_shape: tuple[int, ...], pixel_range: PixelRange) -> np.ndarray:
    """Return float32 pixels of `input_shape`, with `pixel_range` mapped to 0-255. NaN becomes 0.

    Transparent pixels are composited on white. Alpha spans `pixel_range` too, except that in uint16 it spans 16 bits.
    """
    channel_count, height, width = input_shape
    (low, high), rows = pixel_range, []
    for strip in strips:
        values = (np.atleast_3d(strip).astype(np.float32) - low) * np.float32(255 / (high - low))
        values = np.nan_to_num(values.clip(0, 255))
        if values.shape[2] == 4:
            opacity = strip[:, :, 3:] / np.float32(0xFFFF) if strip.dtype == np.uint16 else values[:, :, 3:] / 255
            values = values[:, :, :3] * opacity + 255 * (1 - opacity)
        if values.shape[2] > channel_count:
            values = (values @ _LUMA_WEIGHTS)[:, :, None]
        rows.append([_resize(Image.fromarray(plane), width, len(plane)) for plane in values.transpose(2, 0, 1)])
    planes = [_resize(Image.fromarray(plane), width, height) for plane in np.concatenate(rows, axis=1)]
    return np.broadcast_to(np.stack(planes), input_shape)


def _resize(image: Image.Image, width: int, height: int) -> np.ndarray:
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
