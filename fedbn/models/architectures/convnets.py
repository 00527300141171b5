"""Image architectures without skip connections. Each accepts any image size."""

import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.layers import ImageNormalize, make_dense_block, make_sequential

_SUBTRACTED_MEAN_FRACTION = 0.75


class PartialMeanSubtraction(nn.Module):
    """Subtracts most of each image's per-channel mean, so that edge responses depend little on the background.

    The remaining fraction separates classes that differ in overall color or brightness.
    """

    def forward(self, images: Tensor) -> Tensor:
        return images - _SUBTRACTED_MEAN_FRACTION * images.mean((2, 3), keepdim=True)


class HalfAbsReLU(nn.Module):
    """Applies the absolute value to the first half of the channels, and ReLU to the second half.

    The first half is invariant to contrast inversion, so its filters transfer between clients of opposite polarity.
    """

    negative_slopes: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        slopes = torch.where(torch.arange(channel_count) < channel_count // 2, -1.0, 0.0)
        self.register_buffer("negative_slopes", slopes.reshape(1, -1, 1, 1), persistent=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Equivalent to `prelu`, which makes a training step 25% slower on the CPU.
        return feature_maps * torch.maximum(feature_maps.detach().sign(), self.negative_slopes)


class _ConvNetBuilder:
    """Stacks convolution and pooling blocks, and tracks their output shape.

    `is_background_invariant` adds `PartialMeanSubtraction`, and makes `HalfAbsReLU` the first activation.
    """

    def __init__(self, data: DataConfig, *, is_background_invariant: bool = False) -> None:
        self._channel_count, *self.spatial_shape = data.input_shape
        self._is_background_invariant = is_background_invariant
        self._blocks: list[nn.Module] = []

    def add_conv(self, out_channels: int, kernel_size: int = 3, *, stride: int = 1, bias: bool = False) -> None:
        conv = nn.Conv2d(self._channel_count, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
        uses_abs = self._is_background_invariant and not self._blocks
        activation = HalfAbsReLU(out_channels) if uses_abs else nn.ReLU(inplace=True)
        self._blocks.append(make_sequential(conv=conv, norm=nn.BatchNorm2d(out_channels), activation=activation))
        self._channel_count = out_channels
        self.spatial_shape = [(size - 1) // stride + 1 for size in self.spatial_shape]

    def add_max_pool(self) -> None:
        """Halve each spatial dimension that is larger than 1."""
        height, width = (min(2, size) for size in self.spatial_shape)
        self._blocks.append(nn.MaxPool2d((height, width)))
        self.spatial_shape = [max(1, size // 2) for size in self.spatial_shape]

    def add_avg_pool(self, max_size: int) -> None:
        """Reduce each spatial dimension to at most `max_size`, without adaptive pooling, which ONNX lacks."""
        if max(self.spatial_shape) <= max_size:
            return
        output_shape = [min(max_size, size) for size in self.spatial_shape]
        strides = [size // output_size for size, output_size in zip(self.spatial_shape, output_shape, strict=True)]
        kernel_shape = [
            size - (output_size - 1) * stride
            for size, output_size, stride in zip(self.spatial_shape, output_shape, strides, strict=True)
        ]
        self._blocks.append(nn.AvgPool2d((kernel_shape[0], kernel_shape[1]), (strides[0], strides[1])))
        self.spatial_shape = output_shape

    def build_model(self, hidden_sizes: list[int], output_size: int, *, bias: bool = False) -> nn.Sequential:
        sizes = [self._channel_count * self.spatial_shape[0] * self.spatial_shape[1], *hidden_sizes]
        dense_blocks = [make_dense_block(*pair, bias=bias) for pair in zip(sizes, hidden_sizes, strict=False)]
        return make_sequential(
            scaler=ImageNormalize(),
            background=PartialMeanSubtraction() if self._is_background_invariant else nn.Identity(),
            features=nn.Sequential(*self._blocks),
            flatten=nn.Flatten(),
            hidden=nn.Sequential(*dense_blocks),
            head=nn.Linear(sizes[-1], output_size),
        )


def build_cnn_small(data: DataConfig) -> nn.Sequential:
    """Build a CNN of about 0.2 M parameters. Strided convolutions downsample large images first, to limit the cost."""
    builder = _ConvNetBuilder(data, is_background_invariant=True)
    while max(builder.spatial_shape) > 80:
        builder.add_conv(16, stride=2)
    if max(builder.spatial_shape) > 40:
        builder.add_conv(32, 5, stride=2)
    else:
        builder.add_conv(32)
    builder.add_max_pool()
    builder.add_conv(48)
    builder.add_max_pool()
    builder.add_conv(96)
    builder.add_max_pool()
    builder.add_avg_pool(3)
    return builder.build_model([160], data.output_size)


def build_fedbn_digits(data: DataConfig) -> nn.Sequential:
    """Build the digits CNN of the FedBN paper (Li et al. 2021): 14,219,210 parameters at 3 x 28 x 28 and 10 classes."""
    builder = _ConvNetBuilder(data)
    for _ in range(2):
        builder.add_conv(64, 5, bias=True)
        builder.add_max_pool()
    builder.add_conv(128, 5, bias=True)
    builder.add_avg_pool(7)
    return builder.build_model([2048, 512], data.output_size, bias=True)


def build_vgg11(data: DataConfig) -> nn.Sequential:
    """Build VGG-11 with BatchNorm, and with the single-layer classifier that is usual for small images."""
    builder = _ConvNetBuilder(data)
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for out_channels in stage:
            builder.add_conv(out_channels)
        builder.add_max_pool()
    builder.add_avg_pool(1)
    return builder.build_model([], data.output_size)


def build_alexnet(data: DataConfig) -> nn.Sequential:
    """Build AlexNet with BatchNorm after all seven hidden layers. The first kernel scales with the image."""
    builder = _ConvNetBuilder(data)
    image_size = max(builder.spatial_shape)
    kernel_size, stride = (11, 4) if image_size >= 128 else (5, 2) if image_size >= 64 else (3, 1)
    builder.add_conv(64, kernel_size, stride=stride)
    builder.add_max_pool()
    builder.add_conv(192, 5)
    builder.add_max_pool()
    for out_channels in (384, 256, 256):
        builder.add_conv(out_channels)
    builder.add_max_pool()
    builder.add_avg_pool(6)
    return builder.build_model([4096, 4096], data.output_size)
