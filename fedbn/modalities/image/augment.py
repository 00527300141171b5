"""Random augmentations of a float batch of images [N, channels, height, width]."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# The maximum change to each entry (scale, shear, translation) of an affine matrix over coordinates from -1 to 1.
_MAX_AFFINE_DELTAS = ((0.15, 0.2, 0.15), (0.2, 0.15, 0.15))
_MAX_CONTRAST_DELTA = 0.3
_MAX_BRIGHTNESS_DELTA = 0.2
_MAX_COLOR_MIX = 0.5


def apply_random_affine(images: Tensor) -> Tensor:
    """Scale, shear and translate each image, repeating its border pixels."""
    import torch
    from torch.nn import functional

    deltas = torch.tensor(_MAX_AFFINE_DELTAS) * torch.empty(len(images), 2, 3).uniform_(-1, 1)
    matrices = (torch.eye(2, 3) + deltas).to(images.device)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def apply_color_jitter(images: Tensor) -> Tensor:
    """Scale each image's contrast and mean brightness."""
    mean = images.mean((1, 2, 3), keepdim=True)
    contrast = 1 + _MAX_CONTRAST_DELTA * _draw_uniform(images, 1, 1, 1)
    brightness = 1 + _MAX_BRIGHTNESS_DELTA * _draw_uniform(images, 1, 1, 1)
    return (mean * (brightness - contrast)).addcmul(images, contrast)


def apply_rand_conv(images: Tensor) -> Tensor:
    """Apply a random 3x3 convolution to each image in the first half of the batch (RandConv, Xu et al. 2021).

    The filter changes color, polarity and sharpness, and is normalized to preserve mean color and contrast. This makes
    one client's updates useful to clients with different cameras. The second half is unchanged, so that the model can
    still learn from the true colors.
    """
    import torch
    from torch.nn import functional

    image_count, channel_count = (len(images) + int(torch.randint(2, ()))) // 2, images.shape[1]
    if not image_count:
        return images
    selected = images[:image_count]
    mean = selected.mean((2, 3), keepdim=True)
    centered = selected - mean
    strength = _draw_uniform(selected, 1, 1).abs()
    identity = torch.eye(channel_count, device=images.device)
    color_matrices = identity + _MAX_COLOR_MIX * _draw_uniform(selected, channel_count, channel_count)
    filters = torch.randn(image_count, channel_count, channel_count, 3, 3, device=images.device)
    filters /= 3 * channel_count**0.5
    filters *= strength[..., None, None]
    filters[..., 1, 1] += (1 - strength) * color_matrices * _draw_uniform(selected, 1, 1).sign()
    padded = functional.pad(centered, (1, 1, 1, 1), mode="replicate").flatten(0, 1)[None]
    filtered = functional.conv2d(padded, filters.flatten(0, 1), groups=image_count).reshape(selected.shape)
    input_norm = torch.linalg.vector_norm(centered, dim=(1, 2, 3), keepdim=True)
    output_norm = torch.linalg.vector_norm(filtered, dim=(1, 2, 3), keepdim=True)
    return torch.cat([mean.addcmul(filtered, input_norm / output_norm.clamp(min=1e-6)), images[image_count:]])


def apply_random_flip(images: Tensor) -> Tensor:
    """Mirror each image horizontally with probability 0.5."""
    return images.flip(3).where(_draw_uniform(images, 1, 1, 1) > 0, images)


def _draw_uniform(images: Tensor, *shape: int) -> Tensor:
    """Return uniform random values from -1 to 1, of shape [len(images), *shape]."""
    return images.new_empty(len(images), *shape).uniform_(-1, 1)
