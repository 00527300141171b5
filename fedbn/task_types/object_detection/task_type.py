"""The `object_detection` task type. `boxes` describes its outputs and targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_DETECTED_CLASSES
from fedbn.readers.names import validate_distinct_names
from fedbn.task_types.base import ArraySpec, BatchFunction, Loss, MetricAccumulator, Target, TaskType
from fedbn.task_types.object_detection.average_precision import (
    IOU_THRESHOLDS,
    Matches,
    compute_average_precisions,
    match_boxes,
)
from fedbn.task_types.object_detection.boxes import (
    BOX_ARRAY_SHAPE,
    DEFAULT_MIN_SCORE,
    SCORE,
    STRIDES,
    compute_sigmoid,
    get_level_sizes,
    pad_boxes,
    select_boxes,
)

if TYPE_CHECKING:
    from torch import Tensor

_MIN_EVALUATED_SCORE = 0.01


class ObjectDetection(TaskType):
    name = "object_detection"
    output_key = "classes"
    metric_names = ("ap50", "ap50_95")
    has_box_targets = True
    # The head starts from random weights even on a pretrained backbone, so it needs statistics and a full-size step.
    transfer_defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "adam",
        "lr": 0.005,
        "lr_reference_fan_in": math.inf,
        "norm_lr_scale": 0.1,  # the shared weights must also work for a client that cannot train its scale and shift
        "min_steps": 30,
        "batch_size": 4,
        "weight_decay": 0.05,
        "server_momentum": 0.3,
        "server_whitening": 0.5,
        "augment": ("flip", "warp", "light"),
        "freezes_statistics": False,
    }

    def validate_config(self) -> None:
        validate_distinct_names("classes", self.output_names)
        if len(self.output_names) > MAX_DETECTED_CLASSES:
            raise FedbnError(f"classes exceeds the limit of {MAX_DETECTED_CLASSES:,} names for {self.name}")
        if self.table["kind"] != "image":
            raise FedbnError(f"task_type {self.name} requires kind image, not {self.table['kind']}")
        if any(side % STRIDES[-1] for side in self.table["shape"][1:]):
            raise FedbnError(
                f"shape: {self.name} needs a height and a width that are multiples of {STRIDES[-1]}, "
                f"not {self.table['shape'][1:]}"
            )

    def adjust_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.transfer_defaults, "precision": defaults["precision"]}

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return sum(map(math.prod, get_level_sizes(input_shape))), 4 + len(self.output_names)

    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        return BOX_ARRAY_SHAPE, "float32"

    def parse_array_target(self, value: Any, input_shape: tuple[int, ...], location: str) -> Target:
        raise FedbnError(f"{location}: {self.name} reads its boxes from YOLO, COCO or VOC files: pass their directory")

    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        from fedbn.task_types.object_detection.loss import DetectionLoss

        return Loss(DetectionLoss(tuple(self.table["shape"])))

    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        return AveragePrecisionAccumulator(custom_metric, is_enabled=not skip_expensive)

    def decode_output(self, logits: np.ndarray) -> tuple[str, float, np.ndarray]:
        """Return the label and the score of the best box, and the best score of each class."""
        scores = compute_sigmoid(logits[:, 4:].max(0))
        return self.output_names[scores.argmax()], float(scores.max()), scores

    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return _select_batch_boxes(logits)

    def measure_agreement(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return the AP at IoU 0.5. If `targets` are predictions too, only the confident ones count as objects."""
        return compute_ap50(list(map(match_confident_boxes, predictions, targets)))

    def group_outputs(self, logits: np.ndarray) -> np.ndarray:
        return logits[..., 4:].max(1).argmax(1)


def match_confident_boxes(predictions: np.ndarray, targets: np.ndarray) -> Matches:
    """Match one image's box arrays at IoU 0.5, omitting the `targets` whose score is below `DEFAULT_MIN_SCORE`."""
    return match_boxes(predictions, targets[np.abs(targets[:, SCORE]) >= DEFAULT_MIN_SCORE], IOU_THRESHOLDS[:1])


def compute_ap50(image_matches: Sequence[Matches]) -> float:
    """Return the mean AP at IoU 0.5. Without any object, return the percentage of images that have no detection."""
    if precisions := compute_average_precisions(image_matches):
        return float(np.mean([values[0] for values in precisions.values()]))
    return float(100 * np.mean([(matches.scores < DEFAULT_MIN_SCORE).all() for matches in image_matches]))


def _select_batch_boxes(outputs: np.ndarray) -> np.ndarray:
    return np.stack([pad_boxes(select_boxes(output, _MIN_EVALUATED_SCORE)) for output in outputs])


class AveragePrecisionAccumulator(MetricAccumulator):
    """Reports the means over the classes that have an object."""

    def __init__(self, custom_metric: BatchFunction | None, *, is_enabled: bool) -> None:
        super().__init__(custom_metric)
        self._image_matches: list[Matches] = []
        self._is_enabled = is_enabled

    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        if self._is_enabled:
            predictions = _select_batch_boxes(outputs.numpy(force=True))
            self._image_matches += map(match_boxes, predictions, targets.numpy(force=True))

    def compute_class_metrics(self) -> dict[int, dict[str, float]]:
        if not self._image_matches:
            return {}
        object_classes = np.concatenate([matches.object_class_indices for matches in self._image_matches])
        return {
            index: {
                "ap50": float(values[0]),
                "ap50_95": float(values.mean()),
                "objects": int((object_classes == index).sum()),
            }
            for index, values in compute_average_precisions(self._image_matches).items()
        }

    def _compute_metrics(self) -> dict[str, float]:
        rows = self.compute_class_metrics().values()
        return {name: sum(row[name] for row in rows) / len(rows) for name in ObjectDetection.metric_names if rows}
