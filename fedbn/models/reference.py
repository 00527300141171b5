"""The reference that a client saves with its final model, to verify any later copy of that model against.

A reference has a few inputs, the outputs that the client computed for them, and the model's tensor and array attributes
that are not in its `state_dict`. Its keys are part of the store format.
"""

import math

import numpy as np
import torch
from torch import nn

from fedbn.errors import ModelError
from fedbn.tensors import Tensors

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 2, 7
# The pixels or time steps in the batch. It runs through the whole model, even if training runs only the tail.
_MAX_POSITION_COUNT = 400_000
INPUTS_KEY, OUTPUTS_KEY = "inputs", "outputs"
# Fractions of the outputs' range and magnitude. They allow for a GPU's TF32 arithmetic.
_RANGE_TOLERANCE, _MAGNITUDE_TOLERANCE = 1e-2, 1e-3


def get_reference_sample_count(input_shape: tuple[int, ...]) -> int:
    return min(max(_MAX_POSITION_COUNT // math.prod(input_shape[1:]), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)


def record_reference(model: nn.Module, inputs: np.ndarray) -> Tensors:
    """Put `model` in evaluation mode, and return its reference for the batch `inputs`."""
    model.eval()
    reference = {INPUTS_KEY: np.ascontiguousarray(inputs), OUTPUTS_KEY: compute_outputs(model, inputs)}
    for prefix, module in model.named_modules():
        unsaved_buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | unsaved_buffers).items():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype != torch.bfloat16:
                kind, array = "tensor", value.numpy(force=True)
            else:
                kind, array = "array", value
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                reference[f"{kind}/{prefix}.{name}"] = np.array(array, order="C")
    return reference


def restore_attributes(model: nn.Module, reference: Tensors) -> None:
    """Set the attributes of `model`, which is on the CPU, to the values in `reference`. Adds no attribute."""
    modules = dict(model.named_modules())
    for key, array in reference.items():
        kind, _, path = key.partition("/")
        prefix, _, name = path.rpartition(".")
        module = modules.get(prefix)
        if name and module is not None and (name in vars(module) or name in module._buffers):
            setattr(module, name, torch.tensor(array) if kind == "tensor" else array.copy())


def verify_reference_outputs(actual: np.ndarray, reference: Tensors) -> None:
    """Raise `ModelError` unless `actual`, the outputs for the inputs of `reference`, match its outputs."""
    expected = reference[OUTPUTS_KEY]
    finite_values = np.nan_to_num(expected, posinf=0, neginf=0)
    tolerance = _RANGE_TOLERANCE * np.ptp(finite_values) + _MAGNITUDE_TOLERANCE * np.abs(finite_values).max()
    if not np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
        raise ModelError(
            f"the model's outputs differ by up to {np.abs(actual - expected).max():.2g} from those that the device "
            "saved for the same weights and inputs: pass the --model that the run used, with its code unchanged"
        )


@torch.no_grad()
def compute_outputs(model: nn.Module, inputs: np.ndarray) -> np.ndarray:
    """Return the float32 outputs of `model` for a copy of `inputs`, which it may modify in place."""
    device = next((parameter.device for parameter in model.parameters()), None)
    outputs: np.ndarray = model(torch.tensor(inputs, device=device)).float().numpy(force=True)
    return np.array(outputs, order="C")
