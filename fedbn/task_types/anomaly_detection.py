"""Anomaly detection: score how far each sample is from the client's normal data, without training on labels.

The model's one output is the anomaly score, scaled so that the client's threshold is `ALARM_THRESHOLD`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedbn.readers.csv_reader import CsvReader, Row
from fedbn.readers.names import NameIndex, parse_array_label, validate_distinct_names
from fedbn.readers.numbers import is_missing
from fedbn.task_types.base import ArraySpec, BatchFunction, Loss, MetricAccumulator, TaskType

if TYPE_CHECKING:
    from torch import Tensor

ALARM_THRESHOLD = 1.0
DEFAULT_FALSE_ALARM_RATE = 0.01
DEFAULT_NORMAL_LABELS = ("normal", "good", "healthy", "ok", "0", "false", "no")
NORMAL, ANOMALY = range(2)
LABELS = ("normal", "anomaly")
_DEFAULTS = {"optimizer": "adam", "lr": 3e-3, "lr_reference_fan_in": math.inf, "min_steps": 10, "max_steps": 50}


class AnomalyDetection(TaskType):
    """A target is `NORMAL` or `ANOMALY`. A sample without a label counts as normal."""

    name = "anomaly_detection"
    output_key = ""
    metric_names = ("auroc", "f1", "detection_rate", "false_alarm_rate")
    minimized_metrics = ("false_alarm_rate",)
    detects_anomalies = True
    ignored_directories = ("ground_truth",)  # the defect masks of the MVTec AD layout
    transfer_defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | {"batch_size": 8, "freezes_statistics": False}

    @property
    def output_names(self) -> list[str]:
        return ["anomaly_score"]

    @property
    def target_columns(self) -> list[str]:
        return [self.table["label"]]

    @cached_property
    def known_labels(self) -> NameIndex:
        """The labels of normal samples."""
        return NameIndex(self.table.get("normal_labels") or DEFAULT_NORMAL_LABELS)

    def get_default_target(self, directory_label: str | None, *, has_known_directory: bool) -> np.ndarray:
        """Directories label samples only if one of them has a normal label. Otherwise they may be days or cameras."""
        return (
            self._encode_label(directory_label)
            if directory_label and has_known_directory
            else np.array(NORMAL, np.int64)
        )

    def validate_config(self) -> None:
        validate_distinct_names("normal_labels", self.table["normal_labels"])

    def adjust_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return dict(_DEFAULTS)

    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        return (), "int64"

    def parse_array_target(self, value: Any, input_shape: tuple[int, ...], location: str) -> np.ndarray:
        return self._encode_label(parse_array_label(value, location))

    def parse_row_target(self, reader: CsvReader, row: Row) -> np.ndarray | None:
        label = row.get(self.table["label"], "").strip()
        return None if is_missing(label) else self._encode_label(label)

    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        """Return the mean of the outputs, compressed so that an anomalous training sample has little influence."""
        return Loss(lambda outputs, targets: outputs.asinh().mean())

    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        return _AlarmAccumulator(custom_metric, is_enabled=not skip_expensive)

    def decode_output(self, logits: np.ndarray) -> tuple[str, None, np.ndarray]:
        return LABELS[int(logits[0] > ALARM_THRESHOLD)], None, logits

    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return self.group_outputs(logits)

    def measure_agreement(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(100 * (predictions == targets).mean())

    def group_outputs(self, logits: np.ndarray) -> np.ndarray:
        return (logits[:, 0] > ALARM_THRESHOLD).astype(np.int64)

    def _encode_label(self, label: str) -> np.ndarray:
        return np.array(NORMAL if self.is_known_label(label) else ANOMALY, np.int64)


class _AlarmAccumulator(MetricAccumulator):
    """Is disabled during training, whose outputs are errors that have no threshold."""

    def __init__(self, custom_metric: BatchFunction | None, *, is_enabled: bool) -> None:
        super().__init__(custom_metric)
        self._is_enabled = is_enabled
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        if self._is_enabled:
            self._batches.append((outputs[:, 0].numpy(force=True), targets.numpy(force=True)))

    def _compute_metrics(self) -> dict[str, float]:
        columns = [np.concatenate(column) for column in zip(*self._batches, strict=True)]
        return compute_alarm_metrics(*columns) if columns else {}


def compute_alarm_metrics(scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Return those metrics, from 0 to 1, that the kinds of samples in `targets` define."""
    normal_scores, anomaly_scores = np.sort(scores[targets == NORMAL]), scores[targets == ANOMALY]
    false_count, true_count = (int((part > ALARM_THRESHOLD).sum()) for part in (normal_scores, anomaly_scores))
    metrics = {}
    if len(normal_scores) and len(anomaly_scores):
        ranks = np.searchsorted(normal_scores, anomaly_scores) + np.searchsorted(normal_scores, anomaly_scores, "right")
        metrics["auroc"] = float(ranks.mean()) / (2 * len(normal_scores))
        metrics["f1"] = 2 * true_count / (true_count + false_count + len(anomaly_scores))
    if len(anomaly_scores):
        metrics["detection_rate"] = true_count / len(anomaly_scores)
    if len(normal_scores):
        metrics["false_alarm_rate"] = false_count / len(normal_scores)
    return metrics
