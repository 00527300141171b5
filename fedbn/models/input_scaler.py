"""The first layer of the built-in series and table models."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedbn.outliers import compute_fences

MAX_Z_SCORE = 8.0
_MAX_FIT_VALUE_COUNT = 1 << 21
_MIN_FIT_ROW_COUNT = 2048


class StandardScaler(nn.Module):
    """Standardizes axis 1 of [N, C] or [N, C, L] with the mean and standard deviation of the client's data.

    The statistics omit extreme values. If the data has any, results beyond a channel's `limit` are compressed to less
    than twice that limit, so that they cannot dominate BatchNorm statistics. Channels that are False in `channel_mask`
    are unchanged, and NaN propagates. The statistics are buffers, so they are never uploaded.
    """

    mean: Tensor
    deviation: Tensor  # the standard deviation; its name is a `state_dict` key
    limit: Tensor | None

    def __init__(self, channel_mask: Sequence[bool]) -> None:
        super().__init__()
        self.channel_mask = list(channel_mask)
        self.register_buffer("mean", torch.zeros(len(channel_mask)))
        self.register_buffer("deviation", torch.ones(len(channel_mask)))
        self.register_buffer("limit", None, persistent=False)

    def fit_local(self, batches: Iterable[Tensor]) -> None:
        rows, extrema = _sample_rows(batches, len(self.channel_mask))
        limit, has_extreme_values = torch.full_like(self.mean, MAX_Z_SCORE), False
        for channel in np.flatnonzero(self.channel_mask).tolist():
            values = rows[:, channel].astype(np.float64)
            low, high = compute_fences(values)
            has_extreme_values |= bool(extrema[0, channel] < low or extrema[1, channel] > high)
            values = values[np.isfinite(values) & (values >= low) & (values <= high)]
            values = values if values.size else np.zeros(1)
            mean, std = float(values.mean()), float(values.std())
            std = std if std > 1e-9 * abs(mean) else 1.0
            self.mean[channel], self.deviation[channel] = mean, std
            limit[channel] = max(MAX_Z_SCORE, np.abs(values - mean).max() / std)
        self.limit = limit if has_extreme_values else None

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.dim() - 2)
        scores = (x - self.mean.reshape(shape)) / self.deviation.reshape(shape)
        if self.limit is None:
            return scores
        limit = self.limit.reshape(shape)
        return scores.minimum(limit).maximum(-limit) * (2 - limit / scores.abs().maximum(limit))


def _sample_rows(batches: Iterable[Tensor], channel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a bounded uniform sample of `batches` as [rows, C], and the extrema of all their values as [2, C]."""
    rng = np.random.default_rng(0)
    max_row_count = max(_MIN_FIT_ROW_COUNT, _MAX_FIT_VALUE_COUNT // channel_count)
    chunks, row_count, sampling_rate = [], 0, 1.0
    minimum, maximum = np.full(channel_count, math.inf), np.full(channel_count, -math.inf)
    for batch in batches:
        rows = batch.movedim(1, -1).reshape(-1, channel_count).numpy(force=True)
        minimum, maximum = np.fmin(minimum, np.fmin.reduce(rows)), np.fmax(maximum, np.fmax.reduce(rows))
        chunks.append(rows[rng.random(len(rows)) < sampling_rate])
        row_count += len(chunks[-1])
        while row_count > max_row_count:
            chunks = [chunk[rng.random(len(chunk)) < 0.5] for chunk in chunks]
            row_count, sampling_rate = sum(map(len, chunks)), sampling_rate / 2
    return np.concatenate(chunks), np.stack([minimum, maximum])
