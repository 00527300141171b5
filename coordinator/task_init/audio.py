"""Infers the sample rate and the window length of an audio task."""

import math
from pathlib import Path

import numpy as np

from coordinator.task_init.options import InferredDataConfig
from fedbn.errors import FedbnError
from fedbn.readers.audio_file import open_recording
from fedbn.readers.files import UnreadableFileError

_MAX_MEASURED_FILES = 1000
_MAX_SAMPLE_RATE = 48_000
_SAMPLE_RATE_QUANTILE = 0.05
_DURATION_QUANTILE = 0.99
_MAX_CLIP_S = 6
_LONG_RECORDING_WINDOW_S = 2
_WINDOW_STEP_S = 0.25
_DURATION_TOLERANCE_S = 0.005


def add_audio_keys(inferred: InferredDataConfig, files: list[Path]) -> None:
    """Add `kind`, a `sample_rate` that nearly all `files` reach, and a `shape` that fits their clips whole."""
    sample_rates, durations_s, errors = [], [], []
    for file in files[:: 1 + len(files) // _MAX_MEASURED_FILES]:
        try:
            with open_recording(file) as recording:
                sample_rates.append(recording.sample_rate)
                durations_s.append(recording.duration_s or 0)
        except UnreadableFileError as error:
            errors.append(error)
    if not sample_rates:
        raise FedbnError(f"no recording of the sample can be read, starting with {errors[0]}")
    sample_rate = min(int(np.quantile(sample_rates, _SAMPLE_RATE_QUANTILE, method="lower")), _MAX_SAMPLE_RATE)
    clip_durations_s = [duration_s for duration_s in durations_s if duration_s <= _MAX_CLIP_S]
    window_s: float = _LONG_RECORDING_WINDOW_S
    if 2 * len(clip_durations_s) > len(durations_s):
        clip_s = np.quantile(clip_durations_s, _DURATION_QUANTILE, method="higher") - _DURATION_TOLERANCE_S
        window_s = _WINDOW_STEP_S * max(1, math.ceil(clip_s / _WINDOW_STEP_S))
    inferred.table |= {"kind": "audio", "sample_rate": sample_rate, "shape": [round(window_s * sample_rate)]}
    inferred.notes.append(
        f"A window is {window_s:g} s at {sample_rate:,} Hz. Shorter recordings are padded, and longer ones are cut."
    )
