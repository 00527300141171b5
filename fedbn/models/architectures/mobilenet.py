"""MobileNetV2, Sandler et al. 2018."""

from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.layers import ImageNormalize, make_kaiming_conv, make_sequential


class _InvertedResidual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        hidden_channels = 6 * in_channels
        self.conv_pw = make_kaiming_conv(in_channels, hidden_channels, 1)
        self.bn1 = nn.BatchNorm2d(hidden_channels)
        self.conv_dw = make_kaiming_conv(hidden_channels, hidden_channels, 3, stride, groups=hidden_channels)
        self.bn2 = nn.BatchNorm2d(hidden_channels)
        self.conv_pwl = make_kaiming_conv(hidden_channels, out_channels, 1)
        self.bn3 = nn.BatchNorm2d(out_channels)
        self.relu = nn.ReLU6()
        self.has_skip = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        expanded = self.relu(self.bn1(self.conv_pw(x)))
        projected = self.bn3(self.conv_pwl(self.relu(self.bn2(self.conv_dw(expanded)))))
        return x + projected if self.has_skip else projected


def build_mobilenet_v2(data: DataConfig) -> nn.Sequential:
    """Build MobileNetV2 with the tensor names of timm's `mobilenetv2_100`."""
    separable_block = make_sequential(
        conv_dw=make_kaiming_conv(32, 32, 3, groups=32),
        bn1=nn.BatchNorm2d(32),
        relu=nn.ReLU6(),
        conv_pw=make_kaiming_conv(32, 16, 1),
        bn2=nn.BatchNorm2d(16),
    )
    stages, in_channels = [nn.Sequential(separable_block)], 16
    for out_channels, block_count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        first_block = _InvertedResidual(in_channels, out_channels, stride)
        stages.append(
            nn.Sequential(
                first_block, *(_InvertedResidual(out_channels, out_channels, 1) for _ in range(block_count - 1))
            )
        )
        in_channels = out_channels
    return make_sequential(
        scaler=ImageNormalize.for_imagenet(),
        conv_stem=make_kaiming_conv(3, 32, 3, 2),
        bn1=nn.BatchNorm2d(32),
        relu1=nn.ReLU6(),
        blocks=nn.Sequential(*stages),
        conv_head=make_kaiming_conv(in_channels, 1280, 1),
        bn2=nn.BatchNorm2d(1280),
        relu2=nn.ReLU6(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(1280, data.output_size),
    )
