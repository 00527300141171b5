"""A regularizer for spectrograms, after SpecAugment (Park et al. 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_LOG_TEMPO = 0.2
_TILT_STD, _TILT_KNOT_COUNT = 0.2, 5
_MAX_MASKED_BAND_FRACTION, _MAX_MASKED_FRAME_FRACTION = 0.16, 0.1


class SpecAugment(nn.Module):
    """Changes the tempo and the spectral tilt of standardized [N, bands, frames], and zeroes a range of each axis.

    Like dropout, it is the identity in evaluation mode.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        batch_size, band_count, frame_count = x.shape
        tempos = x.new_empty(batch_size, 1, 1).uniform_(-_MAX_LOG_TEMPO, _MAX_LOG_TEMPO).exp()
        frame_indices = (torch.arange(frame_count, device=x.device) - frame_count / 2) * tempos + frame_count / 2
        x = x.gather(2, frame_indices.round().long().clamp(0, frame_count - 1).expand_as(x))
        knots = x.new_empty(batch_size, 1, _TILT_KNOT_COUNT).normal_(std=_TILT_STD)
        x = x + functional.interpolate(knots, band_count, mode="linear").transpose(1, 2)
        band_mask = _draw_mask(x, band_count, _MAX_MASKED_BAND_FRACTION)
        return x * (band_mask[:, :, None] & _draw_mask(x, frame_count, _MAX_MASKED_FRAME_FRACTION)[:, None])


def _draw_mask(batch: Tensor, length: int, max_fraction: float) -> Tensor:
    """Return [N, `length`] booleans that are False in one random range of up to `max_fraction` of each row."""
    centers, widths = length * torch.rand(2, len(batch), 1, device=batch.device)
    return (torch.arange(length, device=batch.device) - centers).abs() > widths * max_fraction / 2
