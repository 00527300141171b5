"""Random augmentations that move the pixels of a float batch of images together with their box arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedbn.modalities.image.letterbox import PADDING_VALUE
from fedbn.task_types.object_detection.boxes import IGNORED_SCORE, SCORE

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_SCALE = 0.4
_MAX_LOG_ASPECT_CHANGE = 0.1
_MAX_SHIFT = 0.1  # of the image's size, beyond the range in which the scaled image covers or fits the frame
_MIN_VISIBLE_FRACTION = 0.4  # of an object's area; a smaller remainder becomes an ignored region


def flip_with_boxes(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Mirror each image horizontally with probability 0.5."""
    is_flipped = images.new_empty(len(images), 1, 1).uniform_() < 0.5
    mirrored = boxes.clone()
    mirrored[..., 0], mirrored[..., 2] = 1 - boxes[..., 2], 1 - boxes[..., 0]
    return images.flip(3).where(is_flipped[..., None], images), mirrored.where(is_flipped, boxes)


def warp_with_boxes(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Scale and translate each image. There is no rotation or shear, after which a box would no longer be tight."""
    import torch
    from torch.nn import functional

    random_values = images.new_empty(3, len(images), 2).uniform_(-1, 1)
    scales = (_MAX_LOG_SCALE * random_values[0, :, :1] + _MAX_LOG_ASPECT_CHANGE * random_values[1]).exp()
    shifts = random_values[2] * ((scales - 1).abs() / 2 + _MAX_SHIFT)
    # `affine_grid` takes the inverse transform, over coordinates from -1 to 1.
    matrices = torch.cat([torch.diag_embed(1 / scales), (-2 * shifts / scales)[..., None]], 2)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    warped_images = functional.grid_sample(images - PADDING_VALUE, grid, align_corners=False) + PADDING_VALUE

    corners = (boxes[..., :4] - 0.5) * scales.repeat(1, 2)[:, None] + shifts.repeat(1, 2)[:, None] + 0.5
    clipped = corners.clamp(0, 1)
    area, visible_area = ((values[..., 2:] - values[..., :2]).prod(2) for values in (corners, clipped))
    warped_boxes = torch.cat([clipped, boxes[..., 4:]], 2)
    warped_boxes[..., SCORE].masked_fill_(visible_area < _MIN_VISIBLE_FRACTION * area, IGNORED_SCORE)
    return warped_images, warped_boxes * (visible_area > 0)[..., None]
