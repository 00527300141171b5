"""A 1D CNN for windows of sensor readings."""

from torch import nn

from fedbn.config.data import DataConfig
from fedbn.models.input_scaler import StandardScaler
from fedbn.models.layers import make_sequential


def build_cnn_1d(data: DataConfig) -> nn.Sequential:
    """Build a CNN with a wide first kernel as a filter bank, three narrow kernels and global average pooling.

    The scaler removes each channel's offset and gain, so the model is independent of the sensor's units.
    """
    in_channels, length = data.input_shape
    scaler = StandardScaler([True] * in_channels)
    first_stride = min(4, max(1, length // 128))
    blocks = []
    conv_settings = ((32, 8 * first_stride + 1, first_stride), (48, 5, 1), (64, 3, 1), (96, 3, 1))
    for out_channels, kernel_size, stride in conv_settings:
        length = (length - 1) // stride + 1
        pool_size = 4 if length >= 128 else 2 if length >= 8 else 1
        conv = nn.Conv1d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        norm = nn.BatchNorm1d(out_channels)
        blocks.append(make_sequential(conv=conv, norm=norm, relu=nn.ReLU(inplace=True), pool=nn.MaxPool1d(pool_size)))
        in_channels, length = out_channels, length // pool_size
    return make_sequential(
        scaler=scaler,
        features=nn.Sequential(*blocks),
        pool=nn.AdaptiveAvgPool1d(1),
        flatten=nn.Flatten(),
        head=nn.Linear(in_channels, data.output_size),
    )
