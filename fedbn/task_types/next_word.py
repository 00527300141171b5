"""Next-word prediction: predict the following word of `data.vocabulary` at each index of a token sequence."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedbn.task_types.base import ArraySpec, BatchFunction, Loss, MetricAccumulator
from fedbn.task_types.categorical import AccuracyAccumulator, CategoricalTaskType, compute_cross_entropy
from fedbn.token_ids import NO_TARGET, PADDING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_MEAN_NLL = 50  # prevents an overflow in the perplexity of a diverged model


class NextWord(CategoricalTaskType):
    name = "next_word"
    output_key = "vocabulary"
    metric_names = ("accuracy", "perplexity")
    minimized_metrics = ("perplexity",)
    has_sequence_output = True
    is_time_ordered = True

    def adjust_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {"lr": 0.1, "server_momentum": 0.5}

    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        return input_shape, "int64"

    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        return Loss(lambda outputs, targets: compute_cross_entropy(*_remove_padding(outputs, targets), label_smoothing))

    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        return _NextWordAccumulator(custom_metric, len(self.output_names), skip_perplexity=skip_expensive)

    def select_output(self, input_array: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the logits at the last token of `input_array` that is not padding."""
        return logits[np.count_nonzero(input_array) - 1]

    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return np.where(inputs == PADDING, NO_TARGET, super().get_predictions(inputs, logits))


class _NextWordAccumulator(AccuracyAccumulator):
    def __init__(self, custom_metric: BatchFunction | None, word_count: int, *, skip_perplexity: bool) -> None:
        super().__init__(custom_metric, word_count)
        self._skip_perplexity = skip_perplexity
        self._nll_sum = 0.0

    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        from torch.nn import functional

        outputs, targets = _remove_padding(outputs, targets)
        super()._accumulate_batch(outputs, targets)
        if not self._skip_perplexity:
            self._nll_sum += functional.cross_entropy(outputs, targets, reduction="sum").item()

    def _compute_metrics(self) -> dict[str, float]:
        metrics = super()._compute_metrics()
        target_count = self._target_counts.sum()
        if target_count and not self._skip_perplexity:
            metrics["perplexity"] = math.exp(min(self._nll_sum / target_count, _MAX_MEAN_NLL))
        return metrics


def _remove_padding(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten `outputs` [N, L, words] and `targets` [N, L], dropping the indices whose target is `NO_TARGET`."""
    indices = (targets.flatten() != NO_TARGET).nonzero().flatten()
    return outputs.flatten(0, 1).index_select(0, indices), targets.flatten()[indices]
