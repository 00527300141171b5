"""The operations of an online graph: inference with a given state, and fitting a state to a window of frames."""

from collections.abc import Callable

import numpy as np
from onnxruntime import InferenceSession

from export.adaptation.bn_state import BatchNormStateLayout
from export.metadata import INPUT_NAME, LOGITS_NAME, STATE_INPUT_NAME, STATE_OUTPUT_NAME, StateShape

WINDOW_SIZE = 16
"""The number of frames that are scored or fitted together."""
FOLD_AFTER_FRAME_COUNT = 80
"""A state is constant-folded once it has been used for this many frames. States during warm-up are replaced sooner."""

FoldStateFunction = Callable[[np.ndarray], InferenceSession | None]


class OnlineGraph:
    """Wraps the `session` of an online file.

    `fold_state` returns a faster session in which a given state is constant, or None if it cannot create one.
    """

    def __init__(
        self, session: InferenceSession, state_shape: StateShape, fold_state: FoldStateFunction = lambda state: None
    ) -> None:
        self._session, self._fold_state = session, fold_state
        self._trained_variances = [np.array(variances) for variances in state_shape.probe_variances]
        self.layout = BatchNormStateLayout(state_shape.channel_counts)
        self.layer_count = len(state_shape.channel_counts)
        self.probe_layer_count = len(self._trained_variances)
        self.trained_state = self.layout.freeze_state(self.layout.create_initial_state())
        self._active_state, self._frame_count = self.trained_state, 0
        self._folded_session: InferenceSession | None = None

    def run_inference(self, frames: np.ndarray, frozen_state: np.ndarray) -> np.ndarray:
        """Return the logits of `frames` with the statistics in `frozen_state`."""
        if frozen_state is not self._active_state:
            self._active_state, self._frame_count, self._folded_session = frozen_state, 0, None
        if self._folded_session:
            logits: np.ndarray = self._folded_session.run([LOGITS_NAME], {INPUT_NAME: frames})[0]
            return logits
        logits = self._session.run([LOGITS_NAME], {INPUT_NAME: frames, STATE_INPUT_NAME: frozen_state})[0]
        if self._frame_count < FOLD_AFTER_FRAME_COUNT <= self._frame_count + len(frames):
            self._folded_session = self._fold_state(frozen_state)
        self._frame_count += len(frames)
        return logits

    def fit_state(self, frames: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a frozen state whose first `depth` layers have the statistics of `frames`, and the resulting logits.

        The other layers keep their trained statistics.
        """
        feed = {INPUT_NAME: frames, STATE_INPUT_NAME: self.layout.prepare_fit(self.trained_state, depth)}
        logits, updated_state = self._session.run([LOGITS_NAME, STATE_OUTPUT_NAME], feed)
        return self.layout.freeze_state(updated_state), logits

    def measure_drift(self, state: np.ndarray, reference_state: np.ndarray) -> np.ndarray:
        """Return the distance between `state` and `reference_state` for each probe layer.

        It is the root mean square, over channels, of the change in mean (in standard deviations) and in log standard
        deviation.
        """
        drifts = []
        for layer_index, trained_variance in enumerate(self._trained_variances):
            means, variance_offsets = np.stack(
                [self.layout.get_layer_statistics(operand, layer_index) for operand in (state, reference_state)], axis=1
            )
            variances = np.maximum(variance_offsets + trained_variance, 1e-12)
            mean_term = (means[0] - means[1]) ** 2 / variances.mean(0)
            std_term = (np.log(variances[0] / variances[1]) / 2) ** 2
            drifts.append(np.sqrt((mean_term + std_term).mean()))
        return np.array(drifts)
