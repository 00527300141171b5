"""Describes and ranks a model's wrong predictions."""

import math
import sys
from typing import NamedTuple

import numpy as np

from fedbn.task_types.anomaly_detection import LABELS
from fedbn.task_types.base import TaskType
from fedbn.task_types.object_detection.boxes import CLASS_INDEX, DEFAULT_MIN_SCORE, SCORE
from fedbn.task_types.object_detection.task_type import match_confident_boxes
from fedbn.token_ids import NO_TARGET


class Mistake(NamedTuple):
    severity: float
    """Higher is worse. Comparable only within one task."""
    expected: str
    predicted: str
    input_length: int | None = None
    """For a sequence output, the number of input tokens that precede the wrong prediction."""
    boxes: tuple[tuple[list[float], str, str], ...] = ()
    """For a detector, the corners in pixels, the caption and the color of each box to draw on the input."""


def find_mistake(task_type: TaskType, inputs: np.ndarray, logits: np.ndarray, targets: np.ndarray) -> Mistake | None:
    """Return the mistake in a batch of one sample, or None if its prediction is right."""
    predictions, output_names = task_type.get_predictions(inputs, logits), task_type.output_names
    if task_type.has_class_labels:
        return None if predictions[0] == targets[0] else _describe_wrong_class(task_type, logits[0], targets[0])
    if task_type.detects_anomalies:
        score = max(float(logits[0, 0]), sys.float_info.min)
        mistake = Mistake(abs(math.log(score)), LABELS[targets[0]], f"{LABELS[predictions[0]]} (score {score:.3g})")
        return None if predictions[0] == targets[0] else mistake
    if task_type.has_box_targets:
        return _describe_wrong_boxes(output_names, inputs.shape, predictions[0], targets[0])
    if task_type.has_sequence_output:
        mistakes = (
            _describe_wrong_class(task_type, logits[0, index], targets[0, index])._replace(input_length=int(index) + 1)
            for index in np.flatnonzero((predictions[0] != targets[0]) & (targets[0] != NO_TARGET))
        )
        return max(mistakes, default=None)
    if task_type.has_continuous_targets:
        severity = float(np.abs(predictions - targets).mean())
        expected, predicted = (
            ", ".join(f"{name} {value:.5g}" for name, value in zip(output_names, values[0], strict=True))
            for values in (targets, predictions)
        )
    else:
        severity = 100 - task_type.measure_agreement(predictions, targets)
        expected, predicted = (
            np.array2string(values[0], precision=2, threshold=24) for values in (targets, predictions)
        )
    return Mistake(severity, expected, predicted) if severity > 0 else None


def _describe_wrong_boxes(
    class_names: list[str], input_shape: tuple[int, ...], predictions: np.ndarray, targets: np.ndarray
) -> Mistake | None:
    """Rank by the number of missed objects and false detections, at the default score threshold."""
    predictions, objects = predictions[predictions[:, SCORE] >= DEFAULT_MIN_SCORE], targets[targets[:, SCORE] > 0]
    outcomes = match_confident_boxes(predictions, targets).outcomes
    missed_count, false_count = len(objects) - int((outcomes > 0).sum()), int((outcomes < 0).sum())
    scale = input_shape[:-3:-1] * 2
    boxes = tuple(
        ((box[:4] * scale).tolist(), class_names[int(box[CLASS_INDEX])] if len(class_names) > 1 else "", color)
        for rows, color in ((objects, "deepskyblue"), (predictions, "orange"))
        for box in rows
    )
    predicted = f"{len(predictions)} in orange: {missed_count} missed, {false_count} false"
    mistake = Mistake(missed_count + false_count, f"{len(objects)} in blue", predicted, boxes=boxes)
    return mistake if mistake.severity else None


def _describe_wrong_class(task_type: TaskType, logits: np.ndarray, target: int) -> Mistake:
    """Rank by the log odds of the predicted class against the expected one, which do not saturate."""
    label, probability, _ = task_type.decode_output(logits)
    predicted = str(label) if probability is None else f"{label} ({100 * probability:.0f}\N{NO-BREAK SPACE}%)"
    return Mistake(float(logits.max() - logits[target]), task_type.output_names[target], predicted)
