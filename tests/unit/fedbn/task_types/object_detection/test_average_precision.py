import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fedbn.task_types.object_detection.average_precision import compute_average_precisions, match_boxes


def make_scene(rng):
    """Return targets and predictions with crowds, duplicates, wrong classes, tied scores and over 100 of one class."""
    object_count, prediction_count = rng.choice([0, 1, 6, 25]), rng.choice([0, 5, 40, 400])
    corners = rng.integers(0, 40, (object_count + 3, 2))
    boxes = np.hstack([corners, corners + rng.integers(4, 24, corners.shape)]) / 64
    targets = np.column_stack([boxes, rng.choice([1, 1, 1, 1, -1], len(boxes)), rng.integers(3, size=len(boxes))])
    predictions = targets[rng.integers(len(targets), size=prediction_count)]
    predictions[:, :4] += rng.integers(-1, 2, (prediction_count, 4)) / 64
    predictions[:, 4] = rng.integers(1, 33, prediction_count) / 32
    predictions[rng.random(prediction_count) < 0.2, 5] = rng.integers(4)
    return targets[:object_count].astype(np.float32), predictions.astype(np.float32)


def create_coco_dataset(box_arrays):
    rows = [(image_id, *row) for image_id, boxes in enumerate(box_arrays) for row in boxes.tolist()]
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image_id} for image_id in range(len(box_arrays))],
        "categories": [{"id": class_index} for class_index in range(4)],
        "annotations": [
            {"id": number, "image_id": image_id, "category_id": int(class_index), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"area": (x2 - x1) * (y2 - y1), "score": score, "iscrowd": int(score < 0)}
            for number, (image_id, x1, y1, x2, y2, score, class_index) in enumerate(rows, 1)
        ],
    }
    dataset.createIndex()
    return dataset


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    targets, predictions = zip(*(make_scene(rng) for _ in range(10)), strict=True)
    evaluation = COCOeval(create_coco_dataset(targets), create_coco_dataset(predictions), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()

    precisions = compute_average_precisions(list(map(match_boxes, predictions, targets)))

    assert list(precisions) == [0, 1, 2]
    actual = np.array(list(precisions.values())) / 100
    np.testing.assert_allclose(actual.T, evaluation.eval["precision"][:, :, :3, 0, -1].mean(1), atol=1e-12)
    assert [actual.mean(), actual[:, 0].mean()] == pytest.approx(evaluation.stats[:2], abs=1e-12)
    assert 0 < actual.mean() < actual[:, 0].mean() < 1
