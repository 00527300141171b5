"""The layout of the `bn_state` tensor.

For each BatchNorm layer in graph order, it holds one weight, the means and the variances. The weight is the number of
frames that the statistics represent. Every value is an offset from the trained value, which is a constant in the graph,
so the initial state is all zeros.
"""

from collections.abc import Sequence

import numpy as np

TRAINED_WEIGHT = 16
MAX_WEIGHT = 512
# Drift is measured in these leading layers: the first responds to brightness and gain, and the second to noise.
PROBE_LAYER_COUNT = 2
_FROZEN_WEIGHT = -1  # the graph skips the update of a layer whose weight is negative


class BatchNormStateLayout:
    def __init__(self, channel_counts: Sequence[int]) -> None:
        self.layer_sizes = [1 + 2 * channel_count for channel_count in channel_counts]
        self.size = sum(self.layer_sizes)
        self.weight_indices = np.cumsum([0, *self.layer_sizes[:-1]], dtype=np.int64)

    def create_initial_state(self) -> np.ndarray:
        return np.zeros(self.size, np.float32)

    def get_layer_statistics(self, state: np.ndarray, layer_index: int) -> np.ndarray:
        """Return the mean and variance offsets of one layer, with shape [2, channels]."""
        start = self.weight_indices[layer_index]
        return state[start + 1 : start + self.layer_sizes[layer_index]].reshape(2, -1)

    def freeze_state(self, state: np.ndarray) -> np.ndarray:
        """Return a copy of `state` in which the graph updates no layer."""
        return self.prepare_fit(state, 0)

    def prepare_fit(self, state: np.ndarray, depth: int) -> np.ndarray:
        """Return a copy of `state` in which the next batch overwrites the first `depth` layers and no others."""
        state = state.copy()
        state[self.weight_indices[:depth]] = -TRAINED_WEIGHT
        state[self.weight_indices[depth:]] = _FROZEN_WEIGHT - TRAINED_WEIGHT
        return state
