"""A CNN on the log-mel spectrogram: two convolutions over frequency and time, and then three over time."""

import math

import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.layers import make_sequential
from fedbn.models.log_mel import LogMelSpectrogram
from fedbn.models.spec_augment import SpecAugment

_STEM_WIDTH = 16


class _MeanMaxPool(nn.Module):
    """Concatenates the mean over time, which suits steady sounds, and the maximum, which suits short events."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x.mean(2), x.amax(2)], 1)


def build_audio_cnn(data: DataConfig) -> nn.Sequential:
    """Build the CNN. `band_norm` removes the gain and the frequency response of the client's microphone.

    The stem's frequency axis becomes channels, because the absolute pitch of a sound often defines its class.
    """
    assert data.sample_rate is not None
    log_mel = LogMelSpectrogram(data.sample_rate)
    stem = nn.Sequential(
        nn.Unflatten(1, (1, log_mel.band_count)),
        _make_block(nn.Conv2d(1, _STEM_WIDTH, 5, stride=2, padding=2, bias=False)),
        _make_block(nn.Conv2d(_STEM_WIDTH, _STEM_WIDTH, 3, stride=(2, 1), padding=1, bias=False)),
        nn.Flatten(1, 2),
    )
    in_channels, blocks = _STEM_WIDTH * math.ceil(log_mel.band_count / 4), []
    for out_channels, kernel_size, stride in ((64, 3, 1), (64, 5, 2), (96, 5, 1)):
        conv = nn.Conv1d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        blocks.append(_make_block(conv))
        in_channels = out_channels
    return make_sequential(
        log_mel=log_mel,
        band_norm=nn.BatchNorm1d(log_mel.band_count, affine=False),
        augment=SpecAugment(),
        stem=stem,
        features=nn.Sequential(*blocks),
        pool=_MeanMaxPool(),
        head=nn.Linear(2 * in_channels, data.output_size),
    )


def _make_block(conv: nn.Conv1d | nn.Conv2d) -> nn.Sequential:
    norm_class = nn.BatchNorm1d if isinstance(conv, nn.Conv1d) else nn.BatchNorm2d
    return make_sequential(conv=conv, norm=norm_class(conv.out_channels), relu=nn.ReLU(inplace=True))
