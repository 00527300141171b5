"""Opens image files with Pillow, and reads their pixels in strips, so that no full-size copy is made."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fedbn.errors import FedbnError, InsufficientMemoryError
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from fedbn.readers.png_strips import can_stream_png, iter_png_strips

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm", ".pbm"),
    *(".heic", ".heif"),  # listed so that `open_image` rejects them by name
)
STRIP_PIXELS = 1 << 19
_MAX_UNSPLIT_STRIPS = 4  # a 1080p frame is one strip, which saves a copy
# Pillow selects a plug-in by file content, and some of its other plug-ins run external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_HEIC_SIGNATURE = re.compile(rb".{4}ftyp(?:he[iv][cxms]|m[is]f1(?!.*avi[fs]))", re.DOTALL)
# The number of full-size buffers that each decoder allocates. It divides `MAX_IMAGE_PIXELS`.
_BUFFER_COUNTS = {"TIFF": 2, "AVIF": 4, "WEBP": 5}
# Its decoder holds the coefficients of the full image, even when it decodes at a reduced scale.
_MAX_PROGRESSIVE_JPEG_PIXELS = MAX_IMAGE_PIXELS // 2
_MAX_COEFFICIENT_BYTES_PER_PIXEL = 6
_BYTES_PER_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2}  # other modes take 4
# For each EXIF orientation: its transposition, whether rows come from columns, and whether their order is reversed.
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, False),
    3: (Image.Transpose.ROTATE_180, False, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, True, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, True, True),
}
# For each 16-bit raw mode of which Pillow keeps the high bytes: one that yields the low bytes, and their channel order.
_LOW_BYTE_MODES = {
    f"{mode};16{byte_order}": (f"{mode};16{opposite_order}", list(range(len(mode))))
    for mode in ("RGB", "RGBA")
    for byte_order, opposite_order in {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}.items()
} | {"LA;16B": ("RGBA", [1, 1, 1, 3])}
_available_bytes_getter: ContextVar[Callable[[], int] | None] = ContextVar("available_bytes_getter", default=None)


@contextmanager
def limit_image_memory(get_available_bytes: Callable[[], int]) -> Iterator[None]:
    """In this context, an image whose decoding exceeds `get_available_bytes()` raises `InsufficientMemoryError`."""
    token = _available_bytes_getter.set(get_available_bytes)
    try:
        yield
    finally:
        _available_bytes_getter.reset(token)


@contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    """Yield the image in `file`. Errors, including those in the `with` block, are prefixed with `file`.

    Raises:
        UnreadableFileError: The file is corrupt or too large.
        FedbnError: The file is a HEIC image, or the block raised this type.
    """
    try:
        with warnings.catch_warnings(), file.open("rb") as stream:
            warnings.simplefilter("ignore")  # corrupt metadata, and large sizes, which `MAX_IMAGE_PIXELS` limits
            if _HEIC_SIGNATURE.match(stream.read(48)):
                raise FedbnError("HEIC images are not supported: convert it to JPEG or PNG")
            # Given a path instead of a stream, Pillow would import all its plug-ins, which takes 2 MiB.
            with Image.open(stream, formats=_ALLOWED_FORMATS) as image:
                if image.info.get("progressive"):
                    _check_progressive_jpeg(image)
                yield image
    except FedbnError as error:
        raise type(error)(f"{file}: {error}") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableFileError(f"{file}: not a JPEG, PNG, BMP, GIF, PNM, TIFF, WebP or AVIF image") from error
    except Exception as error:  # Pillow raises many exception types for corrupt files
        raise UnreadableFileError(f"{file}: {getattr(error, 'strerror', None) or error}") from error


def is_deep(image: Image.Image) -> bool:
    """Return whether `image` has more than 8 bits per channel. A color image loses them once it is loaded."""
    return image.mode[0] in "IF" or _get_raw_mode(image) in _LOW_BYTE_MODES


def is_transposed(image: Image.Image) -> bool:
    """Return whether the EXIF orientation of `image` swaps its width and height."""
    return _get_orientation(image)[1]


def iter_strips(image: Image.Image) -> Iterator[Image.Image]:
    """Yield horizontal strips of `image`, from top to bottom, after applying its EXIF orientation."""
    _check_size(image)
    is_small = _is_small(image)
    if is_small and not image.info and not isinstance(image, ImageFile.ImageFile):  # a frame, which has no EXIF data
        yield image
        return
    if not is_small and can_stream_png(image):
        yield from iter_png_strips(image, STRIP_PIXELS // image.width)
        return
    _load_pixels(image)
    method, swaps_axes, is_reversed = _get_orientation(image)
    row_length, row_count = image.size[::-1] if swaps_axes else image.size
    starts = range(0, row_count, row_count if is_small else STRIP_PIXELS // row_length)
    for start in reversed(starts) if is_reversed else starts:
        end = min(start + starts.step, row_count)
        box = (start, 0, end, row_length) if swaps_axes else (0, start, row_length, end)
        strip = image if len(starts) == 1 else image.crop(box)
        yield strip if method is None else strip.transpose(method)


def iter_deep_strips(image: Image.Image, file: Path | None) -> Iterator[np.ndarray]:
    """Yield the strips of an `image` that `is_deep` as arrays. `file` is its source, and is required for color."""
    if image.mode[0] in "IF":
        yield from map(np.asarray, iter_strips(image))
        return
    assert file is not None
    # Pillow keeps only the high byte of each color value. Decoding with the opposite byte order yields the low one.
    with open_image(file) as high_bytes, open_image(file) as low_bytes:
        assert isinstance(low_bytes, ImageFile.ImageFile)
        raw_mode, channel_indices = _LOW_BYTE_MODES[_get_raw_mode(low_bytes)]
        low_bytes.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in low_bytes.tile
        ]
        for high_strip, low_strip in zip(iter_strips(high_bytes), iter_strips(low_bytes), strict=True):
            yield np.asarray(high_strip, np.uint16) << 8 | np.asarray(low_strip)[:, :, channel_indices]


def _get_orientation(image: Image.Image) -> tuple[Image.Transpose | None, bool, bool]:
    return _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), (None, False, False))


def _get_raw_mode(image: Image.Image) -> str:
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _check_size(image: Image.Image) -> None:
    buffer_count = _BUFFER_COUNTS.get(image.format or "", 1) * (2 if _get_raw_mode(image) in _LOW_BYTE_MODES else 1)
    max_pixels = MAX_IMAGE_PIXELS // buffer_count
    if image.width * image.height > max_pixels or max(image.size) > MAX_IMAGE_SIDE:
        raise UnreadableFileError(
            f"{image.width} x {image.height} exceeds the limit of {max_pixels:,} pixels, or of {MAX_IMAGE_SIDE:,} "
            "on one side: resize the image"
        )


def _check_progressive_jpeg(image: Image.Image) -> None:
    if image.width * image.height > _MAX_PROGRESSIVE_JPEG_PIXELS:
        raise UnreadableFileError(
            f"{image.width} x {image.height} exceeds the limit of {_MAX_PROGRESSIVE_JPEG_PIXELS:,} pixels "
            "for a progressive JPEG: resize the image"
        )
    _check_memory(image, _MAX_COEFFICIENT_BYTES_PER_PIXEL)


def _is_small(image: Image.Image) -> bool:
    return image.width * image.height <= _MAX_UNSPLIT_STRIPS * STRIP_PIXELS


def _check_memory(image: Image.Image, bytes_per_pixel: int) -> None:
    if _is_small(image) or (get_available_bytes := _available_bytes_getter.get()) is None:
        return
    required_bytes, available_bytes = image.width * image.height * bytes_per_pixel, get_available_bytes()
    if required_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"decoding {image.width} x {image.height} pixels of {image.format} takes {required_bytes >> 20} MiB, and "
            f"{available_bytes >> 20} MiB are available: resize the image, or convert it to a baseline JPEG"
        )


def _load_pixels(image: Image.Image) -> None:
    if isinstance(image, ImageFile.ImageFile):
        _check_memory(image, _BUFFER_COUNTS.get(image.format or "", 1) * _BYTES_PER_PIXEL.get(image.mode, 4))
        # With `filename` set, Pillow memory-maps an uncompressed TIFF, and misreads it if it has an orientation tag.
        filename, image.filename = image.filename, ""
        try:
            image.load()
        finally:
            image.filename = filename
