"""Scores predictions, and tests whether a difference between two scores exceeds sampling noise."""

import numpy as np
import xxhash

from fedbn.task_types.base import TaskType
from fedbn.task_types.object_detection.average_precision import Matches
from fedbn.task_types.object_detection.task_type import compute_ap50, match_confident_boxes

MIN_SCORE_GAP = 1.0  # in points: a smaller difference does not count, however many samples support it
SIGNIFICANCE_LEVEL = 0.05
# For the tests that excuse a model for being worse on the deployed model's samples.
STRICT_SIGNIFICANCE_LEVEL = 0.01
_RESAMPLE_COUNT = 1000


class Scorer:
    """Scores any task type by its `measure_agreement`. Every test is one-sided and deterministic."""

    def __init__(self, task_type: TaskType) -> None:
        self._task_type = task_type

    def compute_score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return a score in percent, where 100 is perfect."""
        return self._task_type.measure_agreement(predictions, targets)

    def format_score(self, predictions: np.ndarray, targets: np.ndarray) -> str:
        return f"{self.compute_score(predictions, targets):.1f} % {self._task_type.primary_metric}"

    def remap_predictions(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return `predictions` after the systematic relabeling, such as a swap of classes, that best fits `targets`."""
        return predictions

    def is_clearly_better(self, predictions: np.ndarray, baseline_predictions: np.ndarray, targets: np.ndarray) -> bool:
        """Return whether `predictions` score higher than `baseline_predictions`, by a paired permutation test."""
        gap = self.compute_score(predictions, targets) - self.compute_score(baseline_predictions, targets)
        if gap < MIN_SCORE_GAP:
            return False
        swap_masks = (
            np.random.default_rng(0).random((_RESAMPLE_COUNT, len(predictions), *[1] * (predictions.ndim - 1))) < 0.5
        )
        null_gaps = [
            self.compute_score(np.where(mask, baseline_predictions, predictions), targets)
            - self.compute_score(np.where(mask, predictions, baseline_predictions), targets)
            for mask in swap_masks
        ]
        return _compute_p_value(gap, null_gaps) < SIGNIFICANCE_LEVEL

    def is_better_than_chance(self, predictions: np.ndarray, targets: np.ndarray) -> bool:
        """Return whether `predictions` score higher than the same predictions in random order."""
        rng = np.random.default_rng(0)
        null_scores = [self.compute_score(rng.permutation(predictions), targets) for _ in range(_RESAMPLE_COUNT)]
        return _compute_p_value(self.compute_score(predictions, targets), null_scores) < SIGNIFICANCE_LEVEL

    def is_clearly_higher(
        self, scored_set: tuple[np.ndarray, np.ndarray], baseline_set: tuple[np.ndarray, np.ndarray]
    ) -> bool:
        """Compare two (predictions, targets) pairs from different samples, by a bootstrap test."""
        rng = np.random.default_rng(0)

        def resample_scores(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
            resamples = rng.integers(len(targets), size=(_RESAMPLE_COUNT, len(targets)))
            return np.array([self.compute_score(predictions[indices], targets[indices]) for indices in resamples])

        gaps = resample_scores(*scored_set) - resample_scores(*baseline_set)
        return bool(np.quantile(gaps, STRICT_SIGNIFICANCE_LEVEL) >= MIN_SCORE_GAP)


class ClassScorer(Scorer):
    """Scores by balanced accuracy, because plain accuracy barely changes when a model loses a rare class."""

    def compute_score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(100 * np.average(predictions == targets, weights=_get_class_weights(targets)))

    def format_score(self, predictions: np.ndarray, targets: np.ndarray) -> str:
        return f"{self.compute_score(predictions, targets):.1f} % balanced accuracy"

    def remap_predictions(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        weights, remapped = _get_class_weights(targets), predictions.copy()
        for class_index in np.unique(predictions):
            mask = predictions == class_index
            remapped[mask] = np.bincount(targets[mask], weights[mask]).argmax()
        return remapped


class ValueScorer(Scorer):
    def format_score(self, predictions: np.ndarray, targets: np.ndarray) -> str:
        return f"a mean absolute error of {np.abs(predictions - targets).mean():.4g}"

    def remap_predictions(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the least-squares affine map, which covers a changed unit, offset or sign, and swapped columns."""
        design_matrix = np.column_stack([predictions, np.ones(len(predictions))])
        return design_matrix @ np.linalg.lstsq(design_matrix, targets, rcond=None)[0]


class BoxScorer(Scorer):
    """Caches the matches of each image, because a test scores thousands of combinations of the same images."""

    def __init__(self, task_type: TaskType) -> None:
        super().__init__(task_type)
        self._matches: dict[tuple[int, int], Matches] = {}

    def compute_score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return compute_ap50(list(map(self._match_image, predictions, targets)))

    def _match_image(self, predictions: np.ndarray, targets: np.ndarray) -> Matches:
        key = xxhash.xxh3_64_intdigest(predictions.tobytes()), xxhash.xxh3_64_intdigest(targets.tobytes())
        if key not in self._matches:
            self._matches[key] = match_confident_boxes(predictions, targets)
        return self._matches[key]


def create_scorer(task_type: TaskType) -> Scorer:
    if task_type.has_box_targets:
        return BoxScorer(task_type)
    if task_type.has_class_labels:
        return ClassScorer(task_type)
    return ValueScorer(task_type) if task_type.has_continuous_targets else Scorer(task_type)


def has_shifted(earlier_values: np.ndarray, current_values: np.ndarray) -> bool:
    """Return whether any column differs in distribution, by Kolmogorov-Smirnov tests with a Bonferroni correction."""
    significance_level = STRICT_SIGNIFICANCE_LEVEL / earlier_values.shape[1]
    critical_distance = np.sqrt(
        -np.log(significance_level / 2) / 2 * (1 / len(earlier_values) + 1 / len(current_values))
    )
    for columns in zip(np.sort(earlier_values.T), np.sort(current_values.T), strict=True):
        pooled_values = np.concatenate(columns)
        first_cdf, second_cdf = (np.searchsorted(column, pooled_values, "right") / len(column) for column in columns)
        if np.abs(first_cdf - second_cdf).max() > critical_distance:
            return True
    return False


def _get_class_weights(targets: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(targets)[targets]


def _compute_p_value(observed: float, null_values: list[float]) -> float:
    return (1 + np.count_nonzero(np.array(null_values) >= observed - 1e-9)) / (1 + len(null_values))
