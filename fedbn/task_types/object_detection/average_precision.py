"""Average precision as the COCO evaluation defines it. Ignored regions are its crowd annotations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedbn.task_types.object_detection.boxes import CLASS_INDEX, IGNORED_SCORE, SCORE, compute_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_DETECTIONS_PER_CLASS = 100  # in each image


class Matches(NamedTuple):
    """The result of matching detections with objects. The first three arrays have one row for each detection."""

    scores: np.ndarray
    class_indices: np.ndarray
    outcomes: np.ndarray
    """For each IoU threshold: 1 for a true positive, -1 for a false positive, and 0 inside an ignored region."""
    object_class_indices: np.ndarray


def match_boxes(predictions: np.ndarray, targets: np.ndarray, iou_thresholds: np.ndarray = IOU_THRESHOLDS) -> Matches:
    """Match one image's `predictions`, in descending order of score, each with the best unmatched of `targets`."""
    predictions, targets = predictions[predictions[:, SCORE] > 0], targets[targets[:, SCORE] != 0]
    predictions = predictions[np.argsort(-predictions[:, SCORE], kind="stable")]
    class_indices = predictions[:, CLASS_INDEX]
    is_scored = np.tril(class_indices[:, None] == class_indices).sum(1) <= _MAX_DETECTIONS_PER_CLASS
    predictions, class_indices = predictions[is_scored], class_indices[is_scored]

    is_ignored = targets[:, SCORE] == IGNORED_SCORE
    ious = compute_iou(predictions[:, None].astype(np.float64), targets.astype(np.float64), is_ignored)
    ious *= class_indices[:, None] == targets[:, CLASS_INDEX]
    outcomes = np.where(ious[:, is_ignored].max(1, initial=0)[:, None] >= iou_thresholds, 0, -1).astype(np.int8)
    object_ious = ious[:, ~is_ignored][:, ::-1]  # reversed, so that the last object wins a tie
    is_unmatched = np.ones((len(iou_thresholds), object_ious.shape[1]), bool)
    for index in np.flatnonzero(object_ious.max(1, initial=0) >= iou_thresholds.min()):
        available_ious = object_ious[index] * is_unmatched
        is_match = available_ious.max(1) >= iou_thresholds
        is_unmatched[is_match, available_ious.argmax(1)[is_match]] = False
        outcomes[index, is_match] = 1
    return Matches(predictions[:, SCORE], class_indices, outcomes, targets[~is_ignored, CLASS_INDEX])


def compute_average_precisions(image_matches: Sequence[Matches]) -> dict[int, np.ndarray]:
    """Return the average precision in percent at each IoU threshold, for each class index that has an object."""
    matches = Matches(*map(np.concatenate, zip(*image_matches, strict=True)))
    order = np.argsort(-matches.scores, kind="stable")
    class_indices, outcomes = matches.class_indices[order], matches.outcomes[order]
    return {
        int(class_index): np.array(
            [_integrate_precision(column, int(object_count)) for column in outcomes[class_indices == class_index].T]
        )
        for class_index, object_count in zip(*np.unique(matches.object_class_indices, return_counts=True), strict=True)
    }


def _integrate_precision(outcomes: np.ndarray, object_count: int) -> float:
    """Return the mean interpolated precision at `_RECALL_THRESHOLDS`, given `outcomes` in descending order of score."""
    true_counts = np.cumsum(outcomes[outcomes != 0] > 0)
    precisions = np.append(true_counts / np.arange(1, len(true_counts) + 1), 0)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(100 * envelope[np.searchsorted(true_counts / object_count, _RECALL_THRESHOLDS)].mean())
