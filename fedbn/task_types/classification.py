"""Classification: predict one of `data.classes` for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import CsvReader, Row
from fedbn.readers.names import parse_array_label, validate_distinct_names
from fedbn.task_types.base import ArraySpec, BatchFunction, Loss, MetricAccumulator
from fedbn.task_types.categorical import AccuracyAccumulator, CategoricalTaskType, compute_cross_entropy

if TYPE_CHECKING:
    from torch import Tensor


class Classification(CategoricalTaskType):
    name = "classification"
    output_key = "classes"
    metric_names = ("accuracy", "balanced_accuracy")
    has_class_labels = True
    # The head starts from its closed-form solution, so it needs smaller steps than the layers before it.
    transfer_defaults: ClassVar[Mapping[str, Any]] = {
        "lr": 6e-4,
        "head_lr_scale": 0.3,
        "norm_lr_scale": 3,
        "missing_class_margin_fraction": 0.25,
    }

    @property
    def target_columns(self) -> list[str]:
        return [self.table["label"]]

    def validate_config(self) -> None:
        if len(self.output_names) == 1:
            raise FedbnError(f"classes needs at least two names, not {self.output_names}")
        validate_distinct_names("classes", self.output_names)

    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        return (), "int64"

    def parse_array_target(self, value: Any, input_shape: tuple[int, ...], location: str) -> str:
        return parse_array_label(value, location)

    def parse_row_target(self, reader: CsvReader, row: Row) -> str | None:
        return row.get(self.table["label"], "").strip() or None

    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        """Return cross-entropy with logit adjustment (Menon et al. 2021).

        Offsets added to the logits during training absorb the class imbalance, so the prior that the model learns
        for each class is at least `balance` times that of the most frequent class.

        With `corrects_bias` the offsets absorb the whole log prior, so clients with different majority classes do not
        apply opposing updates to a shared head. The clipped log prior is then returned as `bias_correction`. A class
        without samples gets no correction, because the client relies on the fleet to recognize it.
        """
        import torch

        logit_offsets, bias_correction = torch.zeros(()), None
        if balance and get_class_counts is not None:
            counts = get_class_counts() + 1
            log_prior = np.log(counts / counts.max()).astype(np.float32)
            clipped_log_prior = log_prior.clip(min=math.log(balance))
            logit_offsets = torch.from_numpy(log_prior if corrects_bias else log_prior - clipped_log_prior)
            bias_correction = np.where(counts > 1, clipped_log_prior, np.float32(0)) if corrects_bias else None

        def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
            return compute_cross_entropy(outputs + logit_offsets.to(outputs.device), targets, label_smoothing)

        return Loss(compute_loss, bias_correction)

    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        return _ClassificationAccumulator(custom_metric, len(self.output_names))


class _ClassificationAccumulator(AccuracyAccumulator):
    def _compute_metrics(self) -> dict[str, float]:
        metrics = super()._compute_metrics()
        is_present = self._target_counts > 0
        if is_present.any():
            recalls = self._correct_counts[is_present] / self._target_counts[is_present]
            metrics["balanced_accuracy"] = 100 * recalls.mean()
        return metrics
