"""The log-mel front end of audio models."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from fedbn.models.export_mode import is_exporting

_FRAME_S = 0.032
_RADIX = 16
_VALUES_PER_PART = 1 << 16
_MIN_FREQUENCY_HZ = 20
_MAX_NYQUIST_FRACTION = 0.9  # resamplers and converters differ in how they attenuate higher frequencies
_MELS_PER_BAND = 48
_ABSOLUTE_FLOOR = 1e-9  # the power of white noise at -90 dBFS, which hides 16-bit rounding and dither
_RELATIVE_FLOOR = 1e-6


class LogMelSpectrogram(nn.Module):
    """Maps samples [N, length] to the natural logarithm of the power in each mel band, [N, `band_count`, frames].

    Frames are Hann windows of about 32 ms that overlap by half. White noise of variance v has power v in each band.
    The floor lies 60 dB below each input's maximum, so padding with zeros resembles a quiet background at any gain.
    The constants are not in the `state_dict`.
    """

    window: Tensor
    filter_bank: Tensor
    inner_transform: Tensor
    outer_transforms: Tensor
    permuted_filter_bank: Tensor

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.hop_length = _RADIX * round(_FRAME_S / 2 * sample_rate / _RADIX)
        frame_length = 2 * self.hop_length
        window = np.hanning(frame_length + 1)[:-1]
        filter_bank = _build_filter_bank(np.fft.rfftfreq(frame_length, 1 / sample_rate), sample_rate)
        self.band_count = len(filter_bank)
        # `outer_transforms[row]` yields the real parts of `bins[row]`, and then their imaginary parts.
        bins = np.arange(self.hop_length).reshape(-1, _RADIX).T
        inner = np.exp(-2j * np.pi * np.outer(range(_RADIX), range(_RADIX)) / _RADIX)
        outer = np.exp(-2j * np.pi * bins[..., None] * np.arange(frame_length // _RADIX) / frame_length)
        constants = {
            "window": window / np.linalg.norm(window),
            # Each weight occurs twice, so that the product also adds the squares of a real and an imaginary part.
            "filter_bank": filter_bank.repeat(2, axis=1),
            "permuted_filter_bank": filter_bank[:, np.tile(bins, 2).ravel()],
            "inner_transform": np.stack([inner.real, inner.imag], 1).reshape(2 * _RADIX, _RADIX),
            "outer_transforms": np.block([[outer.real, -outer.imag], [outer.imag, outer.real]]),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        if is_exporting():
            power = self._compute_power_by_matrices(samples)
        else:
            with torch.autocast(samples.device.type, enabled=False):  # the power would underflow in half precision
                power = torch.cat([self._compute_power_by_fft(part) for part in _split_batch(samples)])
        return (power + (_RELATIVE_FLOOR * power.amax((1, 2), keepdim=True) + _ABSOLUTE_FLOOR)).log()

    def _compute_power_by_fft(self, samples: Tensor) -> Tensor:
        spectra = torch.fft.rfft(samples.unfold(1, 2 * self.hop_length, self.hop_length) * self.window)
        return (torch.view_as_real(spectra).square().flatten(2) @ self.filter_bank.T).transpose(1, 2)

    def _compute_power_by_matrices(self, samples: Tensor) -> Tensor:
        """Compute the transform as one Cooley-Tukey step, because ONNX has no STFT before opset 17.

        A single DFT matrix would take 9 MB at 48 kHz. Each constant is a left operand, so int8 export skips it.
        """
        frame_length, frame_count = 2 * self.hop_length, int(samples.shape[1]) // self.hop_length - 1
        hops = samples[:, : (frame_count + 1) * self.hop_length].reshape(-1, frame_count + 1, self.hop_length)
        hops = hops.transpose(1, 2)
        frames = torch.cat([hops[:, :, :-1], hops[:, :, 1:]], 1) * self.window[:, None]
        partial_sums = self.inner_transform @ frames.reshape(-1, _RADIX, frame_length // _RADIX * frame_count)
        spectra = self.outer_transforms @ partial_sums.reshape(-1, _RADIX, 2 * frame_length // _RADIX, frame_count)
        return self.permuted_filter_bank @ (spectra * spectra).reshape(-1, frame_length, frame_count)


def _split_batch(samples: Tensor) -> tuple[Tensor, ...]:
    """Return parts of the batch whose frames and spectra fit in a CPU's cache."""
    return samples.split(math.ceil(_VALUES_PER_PART / samples.shape[1]))


def _build_filter_bank(frequencies_hz: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return triangular filters on the HTK mel scale, [bands, frequencies]. Each sums to 1."""
    min_mel, max_mel = _convert_to_mels(np.array([_MIN_FREQUENCY_HZ, _MAX_NYQUIST_FRACTION * sample_rate / 2]))
    edges, spacing = np.linspace(min_mel, max_mel, math.ceil((max_mel - min_mel) / _MELS_PER_BAND), retstep=True)
    weights = (1 - np.abs(_convert_to_mels(frequencies_hz) - edges[1:-1, None]) / spacing).clip(min=0)
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _convert_to_mels(frequencies_hz: np.ndarray) -> np.ndarray:
    return np.asarray(2595 * np.log10(1 + frequencies_hz / 700))
