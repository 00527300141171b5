"""Code common to the task types whose outputs are logits over a fixed list of names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedbn.task_types.base import BatchFunction, MetricAccumulator, TaskType
from fedbn.token_ids import NO_TARGET

if TYPE_CHECKING:
    from torch import Tensor


class CategoricalTaskType(TaskType):
    def decode_output(self, logits: np.ndarray) -> tuple[str, float, np.ndarray]:
        best_index = int(logits.argmax())
        exponentials = np.exp(logits - logits[best_index])
        probabilities = exponentials / exponentials.sum()
        return self.table[self.output_key][best_index], float(probabilities[best_index]), probabilities

    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1)

    def measure_agreement(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(100 * (predictions == targets)[targets != NO_TARGET].mean())

    def group_outputs(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)


class AccuracyAccumulator(MetricAccumulator):
    """Counts the targets and the correct predictions of each class. Takes logits of shape [N, class_count]."""

    def __init__(self, custom_metric: BatchFunction | None, class_count: int) -> None:
        super().__init__(custom_metric)
        self._target_counts = np.zeros(class_count)
        self._correct_counts = np.zeros(class_count)

    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        expected, predicted = targets.cpu().numpy(), outputs.argmax(1).cpu().numpy()
        class_count = len(self._target_counts)
        self._target_counts += np.bincount(expected, minlength=class_count)
        self._correct_counts += np.bincount(expected[expected == predicted], minlength=class_count)

    def _compute_metrics(self) -> dict[str, float]:
        target_count = self._target_counts.sum()
        return {"accuracy": 100 * self._correct_counts.sum() / target_count} if target_count else {}


def compute_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    """Return the mean cross-entropy over `targets`, or 0 if there are none."""
    from torch.nn import functional

    total = functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=label_smoothing)
    return total / max(len(targets), 1)
