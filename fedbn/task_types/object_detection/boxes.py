"""The array formats of boxes, their overlap, and non-maximum suppression.

Coordinates are x1, y1, x2, y2, as fractions of the width and the height of the model's input.

- The model's *output* for an image is [cells, 4 + classes]: the coordinates of each cell's box, then its class logits.
- A *box array* is [MAX_BOXES, 6]: coordinates, score and class index. It holds an image's targets or predictions. The
  score is 1 for a labeled object, `IGNORED_SCORE` for a region that is not scored, and 0 for padding.
"""

import numpy as np

from fedbn.readers.limits import MAX_BOXES

STRIDES = (8, 16, 32)
"""The cell size of each level of the output, in pixels. Levels are concatenated, each in row-major order."""
SCORE, CLASS_INDEX = 4, 5
BOX_ARRAY_SHAPE = (MAX_BOXES, 6)
IGNORED_SCORE = -1
DEFAULT_MIN_SCORE = 0.3
NMS_IOU_THRESHOLD = 0.5
_MAX_CANDIDATE_COUNT = 2 * MAX_BOXES


def get_level_sizes(input_shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the number of rows and columns of cells for each of `STRIDES`."""
    return [(input_shape[-2] // stride, input_shape[-1] // stride) for stride in STRIDES]


def make_cell_grid(input_shape: tuple[int, ...]) -> np.ndarray:
    """Return the center x, center y, width and height of each cell, as [cells, 4]."""
    cells = [
        ((column + 0.5) / column_count, (row + 0.5) / row_count, 1 / column_count, 1 / row_count)
        for row_count, column_count in get_level_sizes(input_shape)
        for row, column in np.ndindex(row_count, column_count)
    ]
    return np.array(cells, np.float32)


def pad_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the box array that starts with the rows of `boxes`."""
    padded = np.zeros(BOX_ARRAY_SHAPE, np.float32)
    padded[: len(boxes)] = boxes
    return padded


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def compute_iou(boxes: np.ndarray, others: np.ndarray, is_region: np.ndarray | bool = False) -> np.ndarray:
    """Return the intersection over union of the broadcast rows of `boxes` and `others`.

    Where `is_region` is true, the result is the fraction of the box that is inside the other one.
    """
    (left, top, right, bottom), (x1, y1, x2, y2) = (np.moveaxis(array[..., :4], -1, 0) for array in (boxes, others))
    width, height = np.minimum(right, x2) - np.maximum(left, x1), np.minimum(bottom, y2) - np.maximum(top, y1)
    intersection, area = np.maximum(width, 0) * np.maximum(height, 0), (right - left) * (bottom - top)
    union = np.where(is_region, area, area + (x2 - x1) * (y2 - y1) - intersection)
    return intersection / np.maximum(union, 1e-12)


def select_boxes(output: np.ndarray, min_score: float) -> np.ndarray:
    """Return the boxes in one image's `output` that reach `min_score` and survive per-class non-maximum suppression.

    The result has at most `MAX_BOXES` rows of a box array, in descending order of score.
    """
    with np.errstate(divide="ignore"):
        min_logit = np.log(min_score) - np.log1p(-min_score)
    cell_indices, class_indices = np.nonzero(output[:, 4:] >= min_logit)
    logits = output[cell_indices, 4 + class_indices]
    order = np.argsort(-logits, kind="stable")[:_MAX_CANDIDATE_COUNT]
    coordinates, class_indices = output[cell_indices[order], :4].clip(0, 1), class_indices[order]
    overlaps = (compute_iou(coordinates[:, None], coordinates) > NMS_IOU_THRESHOLD) & (
        class_indices[:, None] == class_indices
    )
    is_suppressed, kept_indices = np.zeros(len(order), bool), []
    for index in range(len(order)):
        if not is_suppressed[index]:
            kept_indices.append(index)
            is_suppressed |= overlaps[index]
    boxes = np.column_stack([coordinates, compute_sigmoid(logits[order]), class_indices])
    return boxes[kept_indices[:MAX_BOXES]].astype(np.float32)
