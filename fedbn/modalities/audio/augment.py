"""Random augmentations of a batch of windows [N, samples]. None changes the pitch, which can define a class."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_SHIFT_FRACTION = 0.25
_MAX_GAIN_DB = 3
_NOISE_RANGE_DB = (-60, -20)


def apply_random_shift(windows: Tensor) -> Tensor:
    """Shift each window circularly, by up to `_MAX_SHIFT_FRACTION` of its length."""
    import torch

    offsets = torch.empty(len(windows)).uniform_(-1, 1) * _MAX_SHIFT_FRACTION * windows.shape[1]
    return torch.stack([window.roll(int(offset)) for window, offset in zip(windows, offsets.tolist(), strict=True)])


def apply_random_gain(windows: Tensor) -> Tensor:
    """Amplify or attenuate each window by up to `_MAX_GAIN_DB`."""
    return windows * _draw_gains(windows, -_MAX_GAIN_DB, _MAX_GAIN_DB)


def add_random_noise(windows: Tensor) -> Tensor:
    """Add white noise to each window, at a level in `_NOISE_RANGE_DB` relative to the window's."""
    import torch

    levels = windows.std(1, keepdim=True) * _draw_gains(windows, *_NOISE_RANGE_DB)
    return windows.addcmul(levels, torch.randn(windows.shape[1], device=windows.device))


def _draw_gains(windows: Tensor, min_db: float, max_db: float) -> Tensor:
    return 10 ** (windows.new_empty(len(windows), 1).uniform_(min_db, max_db) / 20)
