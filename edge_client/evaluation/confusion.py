"""The confusion matrix of a classifier, and the per-class metrics that follow from it."""

from collections import Counter
from typing import NamedTuple

import numpy as np


class ClassMetrics(NamedTuple):
    """In percent. `precision` is None for a class that is never predicted, and `recall` for one with no sample."""

    precision: float | None
    recall: float | None
    support: int


class ConfusionMatrix:
    """Stored sparsely, because a task can have tens of thousands of classes."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self.counts: Counter[tuple[int, int]] = Counter()  # by expected and predicted class index

    def update(self, targets: np.ndarray, predictions: np.ndarray) -> None:
        self.counts.update(zip(targets.tolist(), predictions.tolist(), strict=True))

    def get_rows(self) -> list[list[int]]:
        """Return one row for each expected class, with one column for each predicted class."""
        indices = range(len(self.classes))
        return [[self.counts[expected, predicted] for predicted in indices] for expected in indices]

    def get_top_misclassifications(self, max_count: int) -> list[tuple[str, str, int]]:
        """Return (expected class, predicted class, sample count) for the `max_count` most frequent errors."""
        return [
            (self.classes[expected], self.classes[predicted], sample_count)
            for (expected, predicted), sample_count in self.counts.most_common()
            if expected != predicted
        ][:max_count]

    def compute_class_metrics(self) -> dict[str, ClassMetrics]:
        supports, prediction_counts = [0] * len(self.classes), [0] * len(self.classes)
        for (expected, predicted), sample_count in self.counts.items():
            supports[expected] += sample_count
            prediction_counts[predicted] += sample_count
        return {
            name: ClassMetrics(
                precision=_compute_percentage(self.counts[index, index], prediction_counts[index]),
                recall=_compute_percentage(self.counts[index, index], supports[index]),
                support=supports[index],
            )
            for index, name in enumerate(self.classes)
        }


def _compute_percentage(sample_count: int, total_count: int) -> float | None:
    return 100 * sample_count / total_count if total_count else None
