"""Makes a custom model that returns probabilities, a tuple or a dictionary return one tensor of logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.errors import ModelError
from fedbn.models.introspection import ModelHook, get_custom_loss, get_custom_metric

_SOFTMAX_EPSILON = 1e-20
_SIGMOID_EPSILON = 1e-3  # onnxruntime's sigmoid has an absolute error, which the logarithm amplifies near 0


@dataclass(frozen=True)
class OutputFormat:
    key: int | str | None = None
    """The index or key of the prediction in the model's result. None if the result is the prediction."""
    log_epsilon: float = 0.0
    """If positive, the prediction contains probabilities `p`, and the logits are `log(p + log_epsilon)`."""


def detect_output_format(model: nn.Module, result: Any, sample_count: int, data: DataConfig) -> OutputFormat:
    """Return the format of `result`, which `model` has returned with gradients enabled, or raise `ModelError`."""
    entries = _get_entries(result)
    expected_shape = [sample_count, *data.output_shape]
    keys = [key for key, value in entries.items() if _describe_value(value) == expected_shape]
    mode = "training" if model.training else "evaluation"
    if not keys:
        raise ModelError(
            f"for {sample_count} samples in {mode} mode the model returns "
            f"{', '.join(str(_describe_value(value)) for value in entries.values())}, "
            f"but this task needs a tensor of shape {expected_shape}"
        )
    if len(keys) > 1 and model.training and get_custom_loss(model) is None:
        raise ModelError(
            f"in training mode the model returns {len(keys)} tensors of shape {expected_shape}: "
            "return one tensor, or add a method loss(outputs, targets) that combines them"
        )
    if len(keys) > 1 and not model.training and "logits" not in keys:
        raise ModelError(
            f"in evaluation mode the model returns {len(keys)} tensors of shape {expected_shape}: "
            "return one tensor, or a dictionary with the prediction under the key 'logits'"
        )
    key = "logits" if "logits" in keys else keys[0]
    task_type = data.get_task_type()
    is_categorical = task_type.has_class_labels or task_type.has_sequence_output
    return OutputFormat(key, _get_log_epsilon(entries[key]) if is_categorical else 0.0)


def attach_output_adapter(model: nn.Module, formats: Mapping[bool, OutputFormat]) -> None:
    """Make `model` return logits. Its `loss` and `metric` hooks still receive its original result.

    `formats` has the format for each value of `model.training`. The `state_dict` keys do not change.
    """
    if set(formats.values()) == {OutputFormat()}:
        return
    model.register_forward_hook(partial(_convert_to_logits, formats))
    for name, hook in (("loss", get_custom_loss(model)), ("metric", get_custom_metric(model))):
        if hook is not None:
            vars(model)[name] = partial(_call_with_original_result, hook)  # `setattr` cannot replace a submodule


def _convert_to_logits(formats: Mapping[bool, OutputFormat], model: nn.Module, arguments: Any, result: Any) -> Tensor:
    output_format = formats[model.training]
    prediction = _get_entries(result)[output_format.key].float()
    # Always a new tensor, because an attribute that refers to its own tensor would be a reference cycle.
    logits = (prediction + output_format.log_epsilon).log() if output_format.log_epsilon else prediction.clone()
    logits.original_result = result
    return logits


def _call_with_original_result(hook: ModelHook, logits: Any, targets: Tensor) -> Tensor:
    return hook(logits.original_result, targets)


def _get_entries(result: Any) -> dict[Any, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    if hasattr(result, "_asdict"):
        return dict(result._asdict())
    return dict(enumerate(result)) if isinstance(result, tuple | list) else {None: result}


def _describe_value(value: Any) -> list[int] | str:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__


def _get_log_epsilon(prediction: Tensor) -> float:
    if type(prediction.grad_fn).__name__.startswith("SigmoidBackward"):
        return _SIGMOID_EPSILON
    is_distribution = (prediction >= 0).all() and ((prediction.sum(-1) - 1).abs() < 1e-3).all()
    return _SOFTMAX_EPSILON if is_distribution else 0.0
