"""ResNet-18, He et al. 2016.

It is implemented here because timm and torchvision need torchvision's compiled extension, which must match the torch
build exactly. The published wheel does not match a CPU-only or a Jetson build.
"""

from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.layers import ImageNormalize, make_kaiming_conv, make_sequential


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = make_kaiming_conv(in_channels, out_channels, 3, stride)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = make_kaiming_conv(out_channels, out_channels, 3)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = (
            nn.Identity()
            if stride == 1
            else nn.Sequential(make_kaiming_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def _make_stage(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(_BasicBlock(in_channels, out_channels, stride), _BasicBlock(out_channels, out_channels, 1))


def build_resnet18(data: DataConfig) -> nn.Sequential:
    """Build ResNet-18 with the tensor names of the timm and torchvision checkpoints."""
    return make_sequential(
        scaler=ImageNormalize.for_imagenet(),
        conv1=make_kaiming_conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=_make_stage(64, 64, 1),
        layer2=_make_stage(64, 128, 2),
        layer3=_make_stage(128, 256, 2),
        layer4=_make_stage(256, 512, 2),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, data.output_size),
    )
