"""Fixed, inexpensive descriptions of raw inputs, for each modality."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbn.config.data import DataConfig
from fedbn.modalities.table.modality import get_numeric_mask
from fedbn.models.input_scaler import StandardScaler
from fedbn.models.log_mel import LogMelSpectrogram
from fedbn.token_ids import FIRST_WORD

MAX_Z_SCORE = 1e4  # keeps squared distances finite
_MAX_FRAME_LENGTH = 64
_MIN_FRAMES_PER_WINDOW = 4
_MIN_SERIES_POWER = 1e-3  # relative to the channel's variance in the training data
_MAX_IMAGE_SIDE = 64
_IMAGE_LAGS = (1, 2, 4)


class FeatureExtractor(nn.Module):
    """Maps a batch of raw inputs to [N, `position_count`, `feature_count`]."""

    feature_count: int
    position_count = 1
    max_centroid_count = 64
    is_whitened = False
    """Whether to decorrelate the features, which needs many more rows than features."""
    has_dependent_features = False
    """Whether an anomaly can consist of values that are each typical."""
    min_std = 0.05
    """The lower bound of each feature's standard deviation, which gives a constant feature a finite scale."""
    level_count = 0
    """The number of leading features that are a sensor's level, which can drift. Their log variances follow them."""


class SeriesFeatures(FeatureExtractor):
    """For each channel: the mean, and the logarithms of the variance, of the kurtosis and of a Welch spectrum."""

    basis: Tensor

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        channel_count, step_count = data.input_shape
        self.scaler = StandardScaler([True] * channel_count)
        self.frame_length = max(1, min(_MAX_FRAME_LENGTH, step_count // _MIN_FRAMES_PER_WINDOW))
        self.frame_count, self.band_count = step_count // self.frame_length, self.frame_length // 2
        times = (torch.arange(self.frame_length) + 0.5) / self.frame_length
        phases = 2 * math.pi * times[:, None] * torch.arange(1, self.band_count + 1)
        window = (math.pi * times[:, None]).sin()
        self.register_buffer("basis", torch.cat([phases.cos(), phases.sin()], 1) * window / window.norm(), False)
        self.feature_count, self.level_count = channel_count * (3 + self.band_count), channel_count

    def forward(self, windows: Tensor) -> Tensor:
        windows = self.scaler(windows).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        mean = windows.mean(2, keepdim=True)
        centered = windows - mean
        squares = centered * centered
        variance = squares.mean(2, keepdim=True) + _MIN_SERIES_POWER
        powers = [1 + ((squares / variance) ** 2).mean(2, keepdim=True)]
        if self.band_count:
            frames = centered[:, :, : self.frame_count * self.frame_length]
            coefficients = frames.reshape(-1, self.level_count, self.frame_count, self.frame_length) @ self.basis
            parts = (coefficients * coefficients).mean(2)
            powers.append(parts[:, :, : self.band_count] + parts[:, :, self.band_count :] + _MIN_SERIES_POWER)
        return torch.cat([part.flatten(1) for part in (mean, variance.log(), torch.cat(powers, 2).log())], 1)[:, None]


class TableFeatures(FeatureExtractor):
    """The standardized values, a mask of the missing ones, and a count of fractions in the columns of integers."""

    integer_mask: Tensor
    has_dependent_features = True
    min_std = 0.25  # a new category or a first missing value is then 4 standard deviations from the mean

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        self.scaler = StandardScaler(get_numeric_mask(vars(data)))
        self.feature_count = 2 * data.input_shape[0] + 1
        self.register_buffer("integer_mask", torch.zeros(data.input_shape[0]))

    def fit_local(self, batches: Iterable[Tensor]) -> None:
        self.integer_mask.fill_(1)
        for rows in batches:
            self.integer_mask *= (rows.nan_to_num() % 1 == 0).all(0)

    def forward(self, rows: Tensor) -> Tensor:
        is_missing = rows.isnan()
        fraction_count = ((rows > rows.floor()).float() * self.integer_mask).sum(1, keepdim=True)
        return torch.cat([self.scaler(rows).masked_fill(is_missing, 0.0), is_missing.float(), fraction_count], 1)[
            :, None
        ]


class ImageStatistics(FeatureExtractor):
    """For the mean of the channels: the level, the contrast, and the correlation of pixels at several distances."""

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        _, height, width = data.input_shape
        self.step = math.ceil(max(height, width) / _MAX_IMAGE_SIDE)
        sides = [math.ceil(side / self.step) for side in (height, width)]
        self.lags = [(axis, lag) for axis, side in enumerate(sides) for lag in _IMAGE_LAGS if lag < side]
        self.feature_count = 3 + len(self.lags)

    def forward(self, pixels: Tensor) -> Tensor:
        gray = pixels[:, :, :: self.step, :: self.step].mean(1)
        mean = gray.mean((1, 2), keepdim=True)
        variance = ((gray - mean) ** 2).mean((1, 2)) + 1
        features = [mean.flatten() / 64, variance.log(), 1 / variance]  # the last is near 0 unless the image is blank
        for axis, lag in self.lags:
            differences = gray[:, :, lag:] - gray[:, :, :-lag] if axis else gray[:, lag:] - gray[:, :-lag]
            features.append((differences**2).mean((1, 2)) / variance)
        return torch.stack(features, 1)[:, None]


class TextFeatures(FeatureExtractor):
    """The log-likelihood ratio of the client's word frequencies to random words, and the fraction of repeated words."""

    feature_count = 3
    log_ratios: Tensor

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        self.register_buffer("log_ratios", torch.zeros(data.buckets, 1))

    def fit_local(self, batches: Iterable[Tensor]) -> None:
        counts = np.zeros(len(self.log_ratios))
        for batch in batches:
            for token_ids in batch.numpy(force=True):
                counts[np.unique(token_ids[token_ids >= FIRST_WORD])] += 1
        other_counts = (counts - 1).clip(min=0)  # a text does not make its own words familiar
        new_word_mass = np.count_nonzero(counts) + 1
        ratios = (len(counts) * other_counts + new_word_mass) / (other_counts.sum() + new_word_mass)
        self.log_ratios.copy_(torch.from_numpy(np.log(ratios)[:, None]))

    def forward(self, token_ids: Tensor) -> Tensor:
        is_word = (token_ids >= FIRST_WORD).float()
        word_count = is_word.sum(1) + 1
        log_ratio = (functional.embedding(token_ids, self.log_ratios)[:, :, 0] * is_word).sum(1)
        repetitions = ((token_ids[:, 1:] == token_ids[:, :-1]).float() * is_word[:, 1:]).sum(1)
        return torch.stack([log_ratio.clamp(max=0), log_ratio / word_count, repetitions / word_count], 1)[:, None]


class AudioFeatures(FeatureExtractor):
    """The mean, the standard deviation and the maximum over time of each log-mel band."""

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        assert data.sample_rate is not None
        self.log_mel = LogMelSpectrogram(data.sample_rate)
        self.feature_count = 3 * self.log_mel.band_count

    def forward(self, samples: Tensor) -> Tensor:
        bands = self.log_mel(samples)
        mean = bands.mean(2, keepdim=True)
        return torch.cat([mean[:, :, 0], ((bands - mean) ** 2).mean(2).sqrt(), bands.amax(2)], 1)[:, None]


_ExtractorFactory = Callable[[DataConfig], FeatureExtractor]
DETECTOR_FEATURES: dict[str, _ExtractorFactory] = {
    "audio": AudioFeatures,
    "series": SeriesFeatures,
    "table": TableFeatures,
}
MONITOR_FEATURES = DETECTOR_FEATURES | {"image": ImageStatistics, "text": TextFeatures}
