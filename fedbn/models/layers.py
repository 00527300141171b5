"""Layers that several built-in architectures use."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def make_sequential(**layers: nn.Module) -> nn.Sequential:
    """Return a Sequential whose submodules are named after the keyword arguments."""
    return nn.Sequential(OrderedDict(layers))


def make_dense_block(in_features: int, out_features: int, *, bias: bool = False) -> nn.Sequential:
    return make_sequential(
        linear=nn.Linear(in_features, out_features, bias=bias), norm=nn.BatchNorm1d(out_features), relu=nn.ReLU()
    )


def make_kaiming_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Return a padded convolution without bias, with Kaiming normal initialization."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class TaskHead(nn.Module):
    """The base class of a head of several layers, which is never frozen and is in no pretrained checkpoint."""


class ImageNormalize(nn.Module):
    """Computes `(pixels / 255 - mean) / std`. The constants are not in the `state_dict`."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.5,)) -> None:
        super().__init__()
        channel_means, channel_stds = (torch.tensor(values).reshape(1, -1, 1, 1) for values in (mean, std))
        self.register_buffer("gain", 1 / (255 * channel_stds), persistent=False)
        self.register_buffer("offset", -channel_means / channel_stds, persistent=False)

    @classmethod
    def for_imagenet(cls) -> "ImageNormalize":
        """Use the ImageNet constants. Broadcasting expands a grayscale image to the three channels of RGB weights."""
        return cls(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels * self.gain + self.offset
