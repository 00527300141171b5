"""Resamples blocks of mono samples and cuts them into windows, in memory that is independent of their total length."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

# A shorter remainder, such as the rounding error of a resampler, gets no window of its own.
_MIN_REMAINDER_FRACTION = 0.05


class Window(NamedTuple):
    """`start` is the index of the window's first sample in its recording."""

    samples: np.ndarray
    start: int


def resample_blocks(blocks: Iterable[np.ndarray], input_rate: float, output_rate: int) -> Iterator[np.ndarray]:
    """Yield the float32 `blocks` at `output_rate`, with libsoxr's anti-aliasing filter."""
    if input_rate == output_rate:
        yield from blocks
        return
    import soxr

    resampler = soxr.ResampleStream(input_rate, output_rate, num_channels=1, dtype="float32")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def iter_windows(blocks: Iterable[np.ndarray], length: int, stride: int) -> Iterator[Window]:
    """Yield a window of `length` samples every `stride` samples, as soon as `blocks` has supplied it.

    A last window is aligned with the end of the recording, so that the remainder is not lost. A recording shorter than
    `length` is centered in one window.
    """
    buffer, end, next_start = np.empty(0, np.float32), 0, 0
    for block in blocks:
        buffer, end = np.concatenate([buffer[-length:], block]), end + len(block)
        while next_start + length <= end:
            offset = next_start - (end - len(buffer))
            yield Window(buffer[offset : offset + length], next_start)
            next_start += stride
    if 0 < end < length:
        yield Window(pad_to_length(buffer, length), 0)
    elif end and end - (next_start - stride + length) > _MIN_REMAINDER_FRACTION * length:
        yield Window(buffer[-length:], end - length)


def pad_to_length(samples: np.ndarray, length: int) -> np.ndarray:
    """Return `samples` centered in `length` samples of silence, at their mean so that a DC offset causes no click."""
    padding = length - len(samples)
    return np.pad(samples, (padding // 2, padding - padding // 2), "mean")
