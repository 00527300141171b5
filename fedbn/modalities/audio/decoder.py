"""Decodes sound of any rate, depth, channel count and length to windows of mono float32 samples."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from fedbn.errors import FedbnError
from fedbn.modalities.audio.windows import Window, iter_windows, resample_blocks
from fedbn.modalities.decoder import ChannelOrder, Decoder, Sample, WindowOrigin
from fedbn.readers.audio_file import (
    AUDIO_SUFFIXES,
    Recording,
    mix_to_mono,
    open_recording,
    open_stream,
    validate_sample_rate,
)
from fedbn.readers.csv_reader import STANDARD_INPUT
from fedbn.readers.load_report import ErrorHandler, LoadReport
from fedbn.readers.objects import convert_to_array
from fedbn.readers.raw_audio import RawFormat

_INTEGER_OFFSETS_AND_SCALES = {"uint8": (128, 2**7), "int8": (0, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}


class AudioDecoder(Decoder):
    """Mixes the channels, resamples to `data.sample_rate`, and cuts a window every `data.stride` samples."""

    suffixes = AUDIO_SUFFIXES

    @property
    def _sample_rate(self) -> int:
        return int(self.table["sample_rate"])

    def read_stream(
        self, stream: io.BufferedIOBase, raw_format: RawFormat | None, on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Like `read_path`, as the bytes of `stream` arrive. `raw_format` applies unless it has a WAV header."""

        def read_samples(report: LoadReport) -> Iterator[Sample]:
            try:
                for window in self._iter_windows(open_stream(stream, raw_format), STANDARD_INPUT, report):
                    yield Sample(self._format_location(STANDARD_INPUT, window), window.samples)
            except FedbnError as error:
                report.reject_sample(FedbnError(f"{STANDARD_INPUT}: {error}"))

        return self._iter_inputs(read_samples, STANDARD_INPUT, on_error)

    def _decode_file(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        with open_recording(file) as recording:
            windows = self._iter_windows(recording, str(file), report)
            first_windows = list(islice(windows, 2))
            windows = chain(first_windows, windows)
            for window in _skip_digital_silence(windows) if for_training else windows:
                location = self._format_location(str(file), window) if len(first_windows) > 1 else str(file)
                yield Sample(location, window.samples, origin=WindowOrigin(file, window.start))

    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        raise FedbnError("a model of audio takes no lines of text: use predict_audio for a stream of samples")

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        """`sample` is an array at `data.sample_rate`, or an (array, sample rate) pair as soundfile returns."""
        if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], int | float | np.number):
            return self._decode_clip(convert_to_array(sample[0]), float(sample[1]), "the sample")
        return super()._decode_object(sample, channel_order, for_training)

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        return self._decode_clip(array, self._sample_rate, location)

    def _decode_clip(self, array: np.ndarray, sample_rate: float, location: str) -> np.ndarray:
        try:
            validate_sample_rate(sample_rate)
            recording = Recording(sample_rate, None, iter([mix_to_mono(_convert_to_frames(array))]))
            windows = list(islice(self._iter_windows(recording, location, LoadReport()), 2))
            if len(windows) != 1:
                raise FedbnError(
                    f"it has {max(array.shape):,} samples at {sample_rate:g} Hz, expected one window of up to "
                    f"{self.input_shape[0] / self._sample_rate:g} s: cut it, or pass it as a file or a stream"
                )
        except FedbnError as error:
            raise FedbnError(f"{location}: {error}") from error
        return windows[0].samples

    def _iter_windows(self, recording: Recording, source: str, report: LoadReport) -> Iterator[Window]:
        if recording.sample_rate < self._sample_rate:
            message = f"recordings at less than {self._sample_rate:,} Hz lack the model's highest frequencies"
            report.add_warning(message, source)
        blocks = resample_blocks(recording.blocks, recording.sample_rate, self._sample_rate)
        return iter_windows(blocks, self.input_shape[0], self.table["stride"] or self.input_shape[0])

    def _format_location(self, source: str, window: Window) -> str:
        start_s, end_s = window.start / self._sample_rate, (window.start + len(window.samples)) / self._sample_rate
        return f"{source}, {start_s:.2f}-{end_s:.2f} s"


def _skip_digital_silence(windows: Iterable[Window]) -> Iterator[Window]:
    """Omit the windows of zeros, which are padding and do not have the recording's class, unless all of them are."""
    has_sound, window = False, None
    for window in windows:
        if window.samples.any():
            has_sound = True
            yield window
    if window is not None and not has_sound:
        yield window


def _convert_to_frames(array: np.ndarray) -> np.ndarray:
    """Return `array` as floats of shape [frames, channels]. The shorter of two axes is taken as the channels."""
    is_pcm = array.dtype.name in _INTEGER_OFFSETS_AND_SCALES
    if array.ndim not in (1, 2) or not array.size or not (is_pcm or array.dtype.kind == "f"):
        raise FedbnError(
            f"it is {array.dtype}{list(array.shape)}, expected [samples] or [samples, channels] of floats or of "
            f"{', '.join(_INTEGER_OFFSETS_AND_SCALES)}"
        )
    offset, scale = _INTEGER_OFFSETS_AND_SCALES.get(array.dtype.name, (0, 1))
    frames = (array.reshape(len(array), -1).astype(np.float64) - offset) / scale
    return frames if len(frames) >= frames.shape[1] else frames.T
