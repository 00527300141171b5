"""Scores how unlike the client's training inputs an input of a classifier is.

The monitor reads only the input, so it suits any classifier, precision and BatchNorm state.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.anomaly.features import MONITOR_FEATURES
from fedbn.models.anomaly.reference_set import MAX_FIT_VALUE_COUNT, ReferenceSet
from fedbn.models.anomaly.score_scaler import ScoreScaler
from fedbn.models.anomaly.threshold import compute_threshold
from fedbn.models.introspection import find_fit_local_hooks, get_arrays, load_tensors
from fedbn.tensors import Tensors

_KEY_PREFIX = "input_monitor."  # part of the store format
_MIN_SAMPLE_COUNT = 12
_MAX_SAMPLE_COUNT = 1024
_BATCH_SIZE = 8
_CALIBRATION_PERIOD = 3


class InputMonitor(nn.Module):
    """Maps raw inputs to anomaly scores [N, 1]."""

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        self.extractor = MONITOR_FEATURES[data.kind](data)
        self.references = ReferenceSet(self.extractor)
        self.scaler = ScoreScaler()
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.scaler(self.references(self.references.standardize(self.extractor(inputs))).sqrt())
        return scores


@torch.no_grad()
def fit_input_monitor(data: DataConfig, sample_count: int, get_inputs: Callable[[np.ndarray], np.ndarray]) -> Tensors:
    """Return the state of a monitor for the `sample_count` inputs that `get_inputs` reads by index.

    The state is empty if the task is not classification, or if the samples are too few.
    """
    if (
        not data.get_task_type().has_class_labels
        or data.kind not in MONITOR_FEATURES
        or sample_count < _MIN_SAMPLE_COUNT
    ):
        return {}
    monitor = InputMonitor(data)
    max_count = np.clip(MAX_FIT_VALUE_COUNT // monitor.extractor.feature_count, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
    indices = np.random.default_rng(0).permutation(sample_count)[:max_count]
    calibration_indices, fit_indices = np.split(indices, [len(indices) // _CALIBRATION_PERIOD])

    def iter_batches(selected_indices: np.ndarray) -> Iterator[Tensor]:
        for batch_indices in np.split(selected_indices, range(_BATCH_SIZE, len(selected_indices), _BATCH_SIZE)):
            yield torch.from_numpy(np.array(get_inputs(batch_indices), data.input_dtype))

    for fit_local in find_fit_local_hooks(monitor):
        fit_local(iter_batches(fit_indices))
    monitor.references.fit(torch.cat(list(map(monitor.extractor, iter_batches(fit_indices)))).numpy())
    scores = torch.cat(list(map(monitor, iter_batches(calibration_indices)))).numpy().ravel()
    monitor.scaler.threshold.fill_(compute_threshold(scores, data.false_alarm_rate))
    return {_KEY_PREFIX + name: array for name, array in get_arrays(monitor).items()}


def restore_input_monitor(data: DataConfig, tensors: Tensors) -> InputMonitor | None:
    """Return the monitor whose state from `fit_input_monitor` is among `tensors`, or None if there is none."""
    state = {name.removeprefix(_KEY_PREFIX): array for name, array in tensors.items() if name.startswith(_KEY_PREFIX)}
    if not state:
        return None
    monitor = InputMonitor(data)
    load_tensors(monitor, state)
    return monitor
