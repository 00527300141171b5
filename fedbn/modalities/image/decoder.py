"""Decodes images of any size, bit depth and orientation to RGB or grayscale [channels, height, width], 0 to 255."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from fedbn.errors import FedbnError
from fedbn.modalities.decoder import ChannelOrder, Decoder, Sample
from fedbn.modalities.image.pixel_range import (
    RANGE_8_BIT,
    UNIT_RANGE,
    PixelRange,
    PixelRangeEstimator,
    has_8_bit_equivalent,
    infer_pixel_range,
    is_within_range,
)
from fedbn.modalities.image.resize import resize_8_bit, resize_deep
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.image_file import (
    IMAGE_SUFFIXES,
    STRIP_PIXELS,
    is_deep,
    is_transposed,
    iter_deep_strips,
    iter_strips,
    open_image,
)
from fedbn.readers.load_report import LoadReport
from fedbn.readers.npz import read_npz_rows
from fedbn.readers.objects import convert_to_array

# JPEG can be decoded at 1/2 to 1/8 scale. At this multiple of the input size, the resized result is nearly the same.
_MIN_DRAFT_SCALE = 1.5
_VERSION_1_DRAFT_SCALE = 4  # of the input's longer side


class ImageDecoder(Decoder):
    """Maps `data.pixel_range` to 0-255 in every image that is not 8-bit."""

    suffixes = IMAGE_SUFFIXES

    @property
    def _pixel_range(self) -> PixelRange | None:
        bounds = self.table.get("pixel_range")
        return (bounds[0], bounds[1]) if bounds else None

    def measure_keys(self, files: Sequence[Path]) -> dict[str, Any]:
        return self._measure_pixel_range(strip for file in files for strip in _iter_deep_file_strips(file))

    def measure_object_keys(self, samples: Iterable[Any]) -> dict[str, Any]:
        return self._measure_pixel_range(strip for sample in samples for strip in _iter_deep_object_strips(sample))

    def _measure_pixel_range(self, strips: Iterable[tuple[np.ndarray, bool]]) -> dict[str, Any]:
        if self._pixel_range or self.version == 1:
            return {}
        estimator = PixelRangeEstimator()
        for pixels, is_file in strips:
            estimator.add_pixels(_remove_alpha(pixels), is_file=is_file)
        pixel_range = estimator.compute_range()
        return {"pixel_range": list(pixel_range)} if pixel_range else {}

    def _decode_file(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        with open_image(file) as image:
            if isinstance(image, JpegImageFile):
                image.draft(None, self._get_draft_size(image))
            pixels = self._decode_image(image, file, for_training)
        yield Sample(str(file), pixels)

    def _get_draft_size(self, image: JpegImageFile) -> tuple[int, int]:
        """Return the smallest width and height at which to decode `image`, before its EXIF orientation is applied."""
        if self.version == 1:
            side = _VERSION_1_DRAFT_SCALE * max(self.input_shape[1:])
            return side, side
        height, width = (math.ceil(_MIN_DRAFT_SCALE * side) for side in self.input_shape[1:])
        return (height, width) if is_transposed(image) else (width, height)

    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        return self._read_for_prediction((Path(line.rstrip("\r\n")) for line in lines if line.strip()), report)

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        if isinstance(sample, Image.Image):
            return self._decode_image(sample, _get_source_file(sample), for_training)
        array = convert_to_array(sample)
        if self.version == 1 and array.shape == self.input_shape and array.dtype.kind == "f":
            pixels = self._convert_to_float32(array, "the image")
            return pixels[::-1] if channel_order == "bgr" else pixels
        return self._decode_pixels(array, "the image", channel_order, for_training)

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        return self._decode_pixels(array, location, "rgb", for_training=False)

    def _decode_training_array(self, array: np.ndarray, location: str) -> np.ndarray:
        return self._decode_pixels(array, location, "rgb", for_training=True)

    def _decode_pixels(
        self, array: np.ndarray, location: str, channel_order: ChannelOrder, for_training: bool
    ) -> np.ndarray:
        pixels = self._move_channels_last(array, location)
        if channel_order == "bgr" and pixels.ndim == 3:
            pixels = pixels[:, :, [2, 1, 0, 3][: pixels.shape[2]]]
        if pixels.dtype == np.bool_:
            pixels = pixels * np.uint8(255)
        elif pixels.dtype == np.uint16 and self.version == 1:
            pixels = _keep_high_byte(pixels)
        try:
            if pixels.dtype == np.uint8:
                return self._decode_image(Image.fromarray(pixels), None, for_training)
            if not np.isfinite(pixels).all():
                raise FedbnError("it contains NaN or infinite values: correct or remove it")
            return self._decode_deep(lambda: _split_rows(pixels), for_training)
        except FedbnError as error:
            raise FedbnError(f"{location}: {error}") from error

    def _move_channels_last(self, array: np.ndarray, location: str) -> np.ndarray:
        """Return `array` as [height, width] or [height, width, 3 or 4]."""
        is_image = array.size > 0 and array.dtype.kind in "biuf"
        if array.shape == self.input_shape or (array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4):
            array = array.transpose(1, 2, 0)
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[:, :, 0]
        if not is_image or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
            raise FedbnError(
                f"{location} has shape {list(array.shape)} and dtype {array.dtype}: "
                "expected numbers of shape [height, width] or [height, width, 3]"
            )
        return array

    def _decode_image(self, image: Image.Image, file: Path | None, for_training: bool) -> np.ndarray:
        if self.version == 1 and image.mode == "F":
            raise UnreadableFileError("floating-point pixels have no defined range; save the image with 8 or 16 bits")
        if self.version == 1 and image.mode[0] == "I":
            strips = map(_keep_high_byte, iter_deep_strips(image, file))
            return resize_8_bit(map(Image.fromarray, strips), self.input_shape)
        if self.version > 1 and _has_deep_pixels(image, file):
            return self._decode_deep(lambda: iter_deep_strips(image, file), for_training)
        if self._pixel_range and not has_8_bit_equivalent(self._pixel_range):
            raise FedbnError(
                f"the image is 8-bit, but the model takes raw values from {self._pixel_range[0]:.6g} to "
                f"{self._pixel_range[1]:.6g} (pixel_range): use images of one bit depth"
            )
        return resize_8_bit(iter_strips(image), self.input_shape)

    def _decode_deep(self, get_strips: Callable[[], Iterable[np.ndarray]], for_training: bool) -> np.ndarray:
        pixel_range = self._pixel_range
        if pixel_range is None or not for_training:
            pixel_range = self._select_pixel_range(get_strips())
        pixels = resize_deep(get_strips(), self.input_shape, pixel_range)
        return pixels if self._pixel_range or not for_training else pixels.round()

    def _select_pixel_range(self, strips: Iterable[np.ndarray]) -> PixelRange:
        """Return the range of one image that was not measured, or raise `FedbnError` if the model cannot take it."""
        low, high, is_float = np.inf, -np.inf, False
        for strip in map(_remove_alpha, strips):
            low, high = np.fmin(low, np.fmin.reduce(strip, None)), np.fmax(high, np.fmax.reduce(strip, None))
            is_float = strip.dtype.kind == "f"
        pixel_range = self._pixel_range
        if pixel_range is None or pixel_range in (UNIT_RANGE, RANGE_8_BIT):
            return infer_pixel_range(low, high, is_float=is_float)
        black, white = pixel_range
        if is_float and black == 0 and has_8_bit_equivalent(pixel_range) and is_within_range(low, high, UNIT_RANGE):
            return UNIT_RANGE
        if low > 2 * white - black or high < 2 * black - white:
            raise FedbnError(
                f"pixel values from {low:.6g} to {high:.6g} are far outside those of the training images, "
                f"{black:.6g} to {white:.6g} (pixel_range): use the same sensor settings and unit"
            )
        return pixel_range


def _get_source_file(image: Image.Image) -> Path | None:
    filename = getattr(image, "filename", "")
    return Path(filename) if filename and isinstance(filename, str) else None


def _has_deep_pixels(image: Image.Image, file: Path | None) -> bool:
    return is_deep(image) and (image.mode[0] in "IF" or file is not None)


def _remove_alpha(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, :3] if pixels.ndim == 3 and pixels.shape[2] == 4 else pixels


def _split_rows(pixels: np.ndarray) -> list[np.ndarray]:
    return np.array_split(pixels, min(len(pixels), 1 + pixels.size // STRIP_PIXELS))


def _keep_high_byte(pixels: np.ndarray) -> np.ndarray:
    return (pixels.clip(0, 0xFFFF) >> 8).astype(np.uint8)


def _is_deep_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuf" and array.dtype != np.uint8 and array.ndim > 1 and array.size > 0


def _iter_deep_file_strips(file: Path) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield the strips of the deep images in `file`, and whether it is an image file rather than an array."""
    if file.suffix.lower() == ".npz":
        for array in takewhile(_is_deep_array, (row.input for row in read_npz_rows(file, for_training=True))):
            yield from _iter_deep_object_strips(array)
        return
    with suppress(UnreadableFileError), open_image(file) as image:
        if is_deep(image):
            yield from ((strip, True) for strip in iter_deep_strips(image, file))


def _iter_deep_object_strips(sample: Any) -> Iterator[tuple[np.ndarray, bool]]:
    if isinstance(sample, Image.Image):
        if _has_deep_pixels(sample, file := _get_source_file(sample)):
            yield from ((strip, True) for strip in iter_deep_strips(sample, file))
    elif _is_deep_array(array := convert_to_array(sample)):
        yield from ((strip, False) for strip in _split_rows(array))
