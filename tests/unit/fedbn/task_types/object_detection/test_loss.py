import numpy as np
import pytest
import torch

from fedbn.task_types.object_detection.boxes import compute_iou, make_cell_grid, pad_boxes, select_boxes
from fedbn.task_types.object_detection.loss import DetectionLoss

SHAPE = (3, 96, 128)
CELLS = torch.from_numpy(make_cell_grid(SHAPE))


def decode_parameters(parameters):
    centers, half_sizes = CELLS[:, :2] + parameters[:, :2] * CELLS[:, 2:], parameters[:, 2:4].exp() * CELLS[:, 2:] * 1.5
    return torch.cat([centers - half_sizes, centers + half_sizes, parameters[:, 4:] - 4], 1)[None]


def test_minimizing_loss_recovers_objects_of_any_size():
    # The whole image, a box of 3 pixels that contains no cell's center, and a thin pole.
    objects = np.array([[0, 0, 1, 1, 1, 0], [0.49, 0.49, 0.514, 0.52, 1, 1], [0.8, 0.1, 0.84, 0.9, 1, 1]], np.float32)
    parameters, loss = torch.zeros(len(CELLS), 6, requires_grad=True), DetectionLoss(SHAPE)
    for step_size in np.linspace(0.2, 0, 120):
        loss(decode_parameters(parameters), torch.from_numpy(pad_boxes(objects))[None]).backward()
        parameters.data -= step_size * parameters.grad.sign()
        parameters.grad = None
    boxes = select_boxes(decode_parameters(parameters)[0].detach().numpy(), 0.3)
    ious = compute_iou(objects[:, None], boxes)
    assert len(boxes) == 3 and ious.max(1).min() > 0.9
    assert boxes[ious.argmax(1), 5].tolist() == [0, 1, 1]


@pytest.mark.parametrize("region_width", [0, 0.5])
def test_loss_lowers_every_score_outside_ignored_regions_when_image_has_no_object(region_width):
    outputs = decode_parameters(torch.zeros(len(CELLS), 6)).requires_grad_()
    targets = pad_boxes(np.array([[0, 0, region_width, 1, -1, 1]]))
    DetectionLoss(SHAPE)(outputs, torch.from_numpy(targets)[None]).backward()
    assert (outputs.grad[0, :, 4] > 0).all() and not outputs.grad[..., :4].any()
    assert torch.equal(outputs.grad[0, :, 5] > 0, CELLS[:, 0] > region_width)
