"""Splits a client's data for anomaly detection: samples to fit, and samples that set the threshold. Reads no label."""

import math

import numpy as np

from edge_client.data.datasets import BatchDataset, get_window_positions
from edge_client.data.recordings import split_recordings
from fedbn.config.data import DataConfig
from fedbn.errors import DataError

_DEFAULT_FRACTION = 0.25
_MIN_FIT_COUNT, _MIN_CALIBRATION_COUNT = 5, 3
_MIN_CALIBRATION_LIMIT = 500
_ALARMS_AT_LIMIT = 10  # the number of expected false alarms beyond which more calibration samples add little
_MIN_WINDOWS_PER_BLOCK = 16
_MAX_BLOCK_COUNT = 16


def _get_overlap_factor(config: DataConfig) -> float:
    """Return the number of windows that contain each reading."""
    return max(1, config.input_shape[-1] / config.stride) if config.stride else 1


def select_calibration_indices(
    config: DataConfig, dataset: BatchDataset, fraction: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices to fit, and about `fraction` of the indices for calibration. The two share no reading.

    Raises:
        DataError: Either part is too small.
    """
    sample_count = len(dataset)
    max_count = max(_MIN_CALIBRATION_LIMIT, _ALARMS_AT_LIMIT / config.false_alarm_rate) * _get_overlap_factor(config)
    fraction = min(max(fraction or _DEFAULT_FRACTION, _MIN_CALIBRATION_COUNT / sample_count), max_count / sample_count)
    if (positions := get_window_positions(dataset)) is not None:
        fit, calibration = split_recordings(np.zeros(sample_count, int), positions, config.input_shape[-1], fraction)
    elif config.get_modality().is_time_ordered:
        fit, calibration = _split_blocks(sample_count, fraction, _get_overlap_factor(config))
    else:
        indices = np.random.default_rng(0).permutation(sample_count)
        calibration, fit = map(np.sort, np.split(indices, [round(fraction * sample_count)]))
    if len(fit) < _MIN_FIT_COUNT or len(calibration) < _MIN_CALIBRATION_COUNT:
        raise DataError(
            f"anomaly detection needs at least {_MIN_FIT_COUNT} samples to fit and {_MIN_CALIBRATION_COUNT} others to "
            f"set the threshold, but this device has {len(fit)} and {len(calibration)}: add data or shorten the window"
        )
    return fit, calibration


def _split_blocks(sample_count: int, fraction: float, overlap_factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the end of each of several blocks, so that both parts cover every long operating state."""
    block_count = np.clip(sample_count // (overlap_factor * _MIN_WINDOWS_PER_BLOCK), 1, _MAX_BLOCK_COUNT)
    gap = math.ceil(overlap_factor) - 1
    is_fit, is_calibration = np.ones(sample_count, bool), np.zeros(sample_count, bool)
    for block in np.array_split(np.arange(sample_count), int(block_count)):
        end = block[-1] + 1
        start = end - min(len(block), round(fraction * len(block)))
        is_calibration[start:end], is_fit[max(0, start - gap) : end + gap] = True, False
    return np.flatnonzero(is_fit), np.flatnonzero(is_calibration)
