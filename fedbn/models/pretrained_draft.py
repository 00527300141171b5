"""Chooses the pretrained model and the input size that `init` drafts for photos. Does not import torch."""

import math
from typing import Any

_MODEL_TABLE = {"name": "mobilenet-v2", "pretrained": "timm/mobilenetv2_100.ra_in1k", "trainable": "tail"}
_ROUND_COUNT = 8
_MIN_PHOTO_SIDE = 64
_PIXEL_COUNT = 224 * 224  # the size that the checkpoint was trained at
_MAX_UPSCALE_FACTOR = 2
_MODEL_STRIDE = 32


def draft_pretrained_tables(height: int, width: int, channel_count: int) -> dict[str, dict[str, Any]] | None:
    """Return the task tables for images of the given size, or None if they are too small for a pretrained model."""
    if min(height, width) < _MIN_PHOTO_SIDE:
        return None
    scale = min(math.sqrt(_PIXEL_COUNT / (height * width)), _MAX_UPSCALE_FACTOR)
    sides = [max(1, round(side * scale / _MODEL_STRIDE)) * _MODEL_STRIDE for side in (height, width)]
    return {"data": {"shape": [channel_count, *sides]}, "model": dict(_MODEL_TABLE), "rounds": {"count": _ROUND_COUNT}}
