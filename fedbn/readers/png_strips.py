"""Decodes a PNG file in strips. Pillow decodes only whole images, at four bytes for each color pixel."""

import struct
import zlib
from collections.abc import Iterator
from typing import IO

from PIL import ExifTags, Image, ImageFile

_SIGNATURE_BYTES = 8
_READ_BYTES = 1 << 16


def can_stream_png(image: Image.Image) -> bool:
    """Return whether `image` is an unloaded, upright, non-interlaced PNG file with several 8-bit channels."""
    if not isinstance(image, ImageFile.ImageFile) or image.format != "PNG" or not image.tile or image.fp is None:
        return False
    return (
        image.mode in ("RGB", "RGBA", "LA")
        and image.tile[0].args == image.mode
        and not image.info.get("interlace")
        and image.tell() == 0
        # `PngImageFile.getexif` would decode the image, to find an EXIF chunk that follows the pixels.
        and ("exif" in image.info or all(kind != b"eXIf" for kind, _ in _iter_chunks(image.fp)))
        and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1
    )


def iter_png_strips(image: Image.Image, strip_height: int) -> Iterator[Image.Image]:
    """Yield strips of `strip_height` rows of an `image` that satisfies `can_stream_png`."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    blocks, decompressor = _iter_compressed_blocks(image.fp), zlib.decompressobj()
    previous_row = bytes(image.width * len(image.mode))
    for start in range(0, image.height, strip_height):
        row_count = min(strip_height, image.height - start)
        # Each scanline is a filter type and a difference from the row above, so prepend that row with filter type 0.
        scanlines = bytearray(b"\0" + previous_row)
        byte_count = len(scanlines) * (1 + row_count)
        while len(scanlines) < byte_count:
            block = decompressor.unconsumed_tail or next(blocks, b"")
            if not (output := decompressor.decompress(block, byte_count - len(scanlines))) and not block:
                raise OSError("image file is truncated")
            scanlines += output
        rows = Image.frombytes(image.mode, (image.width, 1 + row_count), zlib.compress(scanlines, 0), "zip", image.mode)
        rows.info = image.info  # includes the transparent color
        previous_row = rows.crop((0, row_count, image.width, 1 + row_count)).tobytes()
        yield rows.crop((0, 1, image.width, 1 + row_count))


def _iter_chunks(stream: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the type and the length of each chunk, with `stream` at the start of its content."""
    offset = _SIGNATURE_BYTES
    while stream.seek(offset) and len(header := stream.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        yield kind, length
        offset += len(header) + length + 4  # and the CRC


def _iter_compressed_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    for kind, length in _iter_chunks(stream):
        if kind == b"IDAT":
            yield from (stream.read(min(_READ_BYTES, length - start)) for start in range(0, length, _READ_BYTES))
