"""The detection loss: quality focal loss (Li et al. 2020) and generalized IoU loss (Rezatofighi et al. 2019).

Each object is assigned the nearby cells that already predict it best, as in SimOTA (Ge et al. 2021). That also selects
the level for its size, so the loss has no setting that depends on the data.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedbn.task_types.object_detection.boxes import (
    CLASS_INDEX,
    IGNORED_SCORE,
    SCORE,
    compute_iou,
    compute_sigmoid,
    get_level_sizes,
    make_cell_grid,
)

_NEIGHBOR_OFFSETS = np.array(list(np.ndindex(5, 5))) - 2  # the candidate cells of an object, around its center
_MAX_CELLS_PER_OBJECT = 10
_IOU_EXPONENT, _SCORE_EXPONENT = 3, 0.5
_BOX_LOSS_WEIGHT = 2


class DetectionLoss:
    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self._level_sizes = get_level_sizes(input_shape)
        self._cell_centers = make_cell_grid(input_shape)[:, :2]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a batch, divided by the total quality of its assigned cells."""
        box_arrays = targets.numpy(force=True)
        image_indices, row_indices = np.nonzero(box_arrays[..., SCORE] > 0)
        objects = box_arrays[image_indices, row_indices]
        object_indices, cell_indices, ious = self._assign_cells(outputs.numpy(force=True), image_indices, objects)
        image_indices, objects = image_indices[object_indices], objects[object_indices]

        logits = outputs[..., 4:]
        qualities = np.zeros(logits.shape, np.float32)
        qualities[image_indices, cell_indices, objects[:, CLASS_INDEX].astype(int)] = ious
        is_scored = ~self._find_ignored_logits(box_arrays, logits.shape) | (qualities > 0)
        soft_labels = outputs.new_tensor(qualities)
        focal_weights = (logits.sigmoid() - soft_labels).square() * outputs.new_tensor(is_scored)
        class_loss = focal_weights * functional.binary_cross_entropy_with_logits(logits, soft_labels, reduction="none")
        giou = _compute_giou(outputs[image_indices, cell_indices, :4], outputs.new_tensor(objects[:, :4]))
        box_loss = (1 - giou) * outputs.new_tensor(ious)
        return (class_loss.sum() + _BOX_LOSS_WEIGHT * box_loss.sum()) / max(float(ious.sum()), 1)

    def _assign_cells(
        self, outputs: np.ndarray, image_indices: np.ndarray, objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the object index, the cell index and the IoU of each assignment. A cell has at most one object."""
        candidates, is_valid = self._find_candidate_cells(objects)
        ious = compute_iou(outputs[image_indices[:, None], candidates, :4], objects[:, None]) * is_valid
        logits = outputs[image_indices[:, None], candidates, 4 + objects[:, [CLASS_INDEX]].astype(int)]
        alignments = np.where(is_valid, ious**_IOU_EXPONENT * compute_sigmoid(logits) ** _SCORE_EXPONENT, -1)
        cell_counts = np.sort(ious)[:, -_MAX_CELLS_PER_OBJECT:].sum(1, keepdims=True).round().clip(min=1)
        object_indices, columns = np.nonzero(np.argsort(np.argsort(-alignments, kind="stable")) < cell_counts)
        cell_indices, ious = candidates[object_indices, columns], ious[object_indices, columns]
        order = np.argsort(-ious, kind="stable")
        batch_cell_indices = image_indices[object_indices] * outputs.shape[1] + cell_indices
        best = order[np.unique(batch_cell_indices[order], return_index=True)[1]]
        return object_indices[best], cell_indices[best], ious[best]

    def _find_candidate_cells(self, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the cells near each object, and whether each is inside it or contains its center."""
        top_left, bottom_right = objects[:, None, :2], objects[:, None, 2:4]
        indices, is_valid, first_index = [], [], 0
        for row_count, column_count in self._level_sizes:
            grid_size = np.array([column_count, row_count])
            center_cells = ((top_left + bottom_right) / 2 * grid_size).astype(int).clip(0, grid_size - 1)
            cells = center_cells + _NEIGHBOR_OFFSETS
            centers = (cells + 0.5) / grid_size
            is_inside = ((centers > top_left) & (centers < bottom_right)).all(2)
            is_valid.append(is_inside | ~_NEIGHBOR_OFFSETS.any(1))
            indices.append(first_index + cells.clip(0, grid_size - 1) @ [1, column_count])
            first_index += row_count * column_count
        return np.hstack(indices), np.hstack(is_valid)

    def _find_ignored_logits(self, box_arrays: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the mask of the logits whose cell is in an ignored region of their class."""
        is_ignored = np.zeros(shape, bool)
        for image_index, row_index in np.argwhere(box_arrays[..., SCORE] == IGNORED_SCORE):
            region = box_arrays[image_index, row_index]
            is_inside = ((self._cell_centers >= region[:2]) & (self._cell_centers <= region[2:4])).all(1)
            is_ignored[image_index, is_inside, int(region[CLASS_INDEX])] = True
        return is_ignored


def _compute_giou(boxes: Tensor, others: Tensor) -> Tensor:
    lower, upper = torch.minimum(boxes, others), torch.maximum(boxes, others)
    intersection = (lower[:, 2:] - upper[:, :2]).clamp(min=0).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (others[:, 2:] - others[:, :2]).prod(1) - intersection
    return intersection / union + union / (upper[:, 2:] - lower[:, :2]).prod(1) - 1
