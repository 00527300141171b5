"""Infers an object detection task from a directory of images with YOLO, COCO or Pascal VOC labels."""

import math
import statistics
from pathlib import Path

from coordinator.task_init.images import measure_image_shape
from coordinator.task_init.options import InferredDataConfig
from fedbn.errors import FedbnError
from fedbn.models.pretrained_draft import draft_pretrained_tables
from fedbn.readers.annotations.dataset import AnnotatedImages
from fedbn.readers.load_report import LoadReport
from fedbn.task_types.object_detection.boxes import STRIDES
from fedbn.task_types.object_detection.task_type import ObjectDetection

_LONGER_SIDE, _SMALL_OBJECT_LONGER_SIDE = 320, 480
_SMALL_OBJECT_SIZE = 32  # the side of a square of the same area, in pixels at `_LONGER_SIDE`
_MAX_UPSCALE_FACTOR = 2
_ROUND_COUNT = 20


def infer_detection_config(root: Path, *, is_requested: bool) -> InferredDataConfig | None:
    """Return the task for the boxes at `root`. If there are none, return None, or raise if it `is_requested`."""
    report = LoadReport()
    try:
        dataset = AnnotatedImages(root, report)
    except FedbnError as error:
        hint = "" if is_requested else "; if the images have no boxes, pass --task-type classification"
        raise FedbnError(f"{error}{hint}") from error
    if not any(annotation.boxes for annotation in dataset.iter_annotations()):
        if not is_requested:
            return None
        message = f"{root} has no image with boxes in the YOLO, COCO or Pascal VOC format"
        raise FedbnError("; ".join([message, *report.format_warnings(), "pass the directory that has both"]))
    classes = dataset.find_class_names()
    channel_count, height, width = measure_image_shape(dataset.images)
    has_small_objects = _measure_object_size(dataset, height, width) * _LONGER_SIDE < _SMALL_OBJECT_SIZE
    longer_side = _SMALL_OBJECT_LONGER_SIDE if has_small_objects else _LONGER_SIDE
    scale, stride = min(longer_side / max(height, width), _MAX_UPSCALE_FACTOR), STRIDES[-1]
    shape = [channel_count, *(math.ceil(round(side * scale, 3) / stride) * stride for side in (height, width))]
    tables = draft_pretrained_tables(_LONGER_SIDE, _LONGER_SIDE, channel_count)
    assert tables is not None
    inferred = InferredDataConfig(
        {"kind": "image", "task_type": ObjectDetection.name, "shape": shape, "classes": classes},
        ["Raise data.shape, in multiples of 32, if objects are under 16 pixels wide at that size."],
        {"model": tables["model"] | {"trainable": "head"}, "rounds": {"count": _ROUND_COUNT}},
    )
    if classes[0] == "0":
        inferred.notes.append("The sample has no class names: replace the numbers in data.classes, in their order.")
    return inferred


def _measure_object_size(dataset: AnnotatedImages, height: int, width: int) -> float:
    """Return the square root of the median box area, as a fraction of the longer side of a typical image."""
    areas = []
    for annotation in dataset.iter_annotations():
        frame_area = 1 if annotation.is_normalized else math.prod(annotation.stated_size) or height * width
        for x1, y1, x2, y2 in (box.corners for box in annotation.boxes):
            areas.append(abs((x2 - x1) * (y2 - y1) / frame_area))
    return math.sqrt(statistics.median(areas or [1]) * min(height, width) / max(height, width))
