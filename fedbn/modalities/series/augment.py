"""Random augmentations of a batch of windows [N, channels, steps]."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_SHIFT_FRACTION = 0.125
_LOG_GAIN_STD = 0.3
_LOG_BAND_GAIN_STD = 0.4
_BAND_COUNT = 12


def apply_random_shift(windows: Tensor) -> Tensor:
    """Shift each window circularly along the time axis, by up to `_MAX_SHIFT_FRACTION` of its length."""
    import torch

    step_count = windows.shape[2]
    fractions = torch.empty(len(windows), 1, 1, device=windows.device).uniform_(-1, 1) * _MAX_SHIFT_FRACTION
    offsets = (fractions * step_count).round().long()
    indices = (torch.arange(step_count, device=windows.device) + offsets) % step_count
    return windows.gather(2, indices.expand_as(windows))


def apply_random_equalizer(windows: Tensor) -> Tensor:
    """Give each window the gain and frequency response of another sensor, about each channel's mean over the batch."""
    import torch
    from torch.nn import functional

    mean = windows.nanmean((0, 2), keepdim=True)
    spectra = torch.fft.rfft((windows - mean).nan_to_num())
    log_gains = _LOG_BAND_GAIN_STD * torch.randn(len(windows), 1, _BAND_COUNT, device=windows.device)
    log_gains += _LOG_GAIN_STD * torch.randn(len(windows), 1, 1, device=windows.device)
    response = functional.interpolate(log_gains, spectra.shape[2], mode="linear").exp()
    return (mean + torch.fft.irfft(spectra * response, windows.shape[2])).where(~windows.isnan(), windows)
