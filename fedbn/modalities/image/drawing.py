"""Draws labeled boxes on an image."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_MIN_FONT_SIZE = 10
_FONT_SIZE_FRACTION = 0.02  # of the image's longer side


def draw_boxes(pixels: np.ndarray, boxes: Iterable[tuple[Sequence[float], str, str]]) -> Image.Image:
    """Return `pixels`, [channels, height, width], with each of `boxes`: corners in pixels, a caption and a color."""
    rgb_pixels = np.broadcast_to(pixels.clip(0, 255).astype(np.uint8), (3, *pixels.shape[1:]))
    image = Image.fromarray(rgb_pixels.transpose(1, 2, 0))
    font_size = max(_MIN_FONT_SIZE, round(_FONT_SIZE_FRACTION * max(image.size)))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(font_size)
    for (x1, y1, x2, y2), caption, color in boxes:
        draw.rectangle((x1, y1, x2, y2), outline=color, width=max(1, font_size // 7))
        if caption:
            _, _, width, height = draw.textbbox((0, 0), caption, font)
            left, top = max(0, min(x1, image.width - width)), max(0, y1 - height)
            draw.rectangle((left, top, left + width, top + height), color)
            draw.text((left, top), caption, "black", font)
    return image
