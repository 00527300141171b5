"""Finds Python code that reads the values of a model's input. An exported graph would record one outcome of it."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy")


def find_value_branch(model: nn.Module, inputs: Tensor) -> str | None:
    """Return the first location at which `model` converts a tensor computed from `inputs` to a Python value.

    Ignores assertions, which are conditions whose other branch raises.
    """
    conversions: dict[str, str] = {}
    _run_with_tracking(model, inputs, conversions, None)
    for location, conversion in conversions.items():
        try:
            _run_with_tracking(model, inputs, {}, location if conversion == "__bool__" else None)
        except Exception:  # an assertion can raise any exception type
            continue
        return location
    return None


@torch.no_grad()
def _run_with_tracking(
    model: nn.Module, inputs: Tensor, conversions: dict[str, str], negated_location: str | None
) -> None:
    """Run `model`, add each conversion to `conversions` by location, and negate the first at `negated_location`."""

    class TrackedTensor(Tensor):
        """torch propagates a subclass to the result of every operation."""

        @classmethod
        def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = super().__torch_function__(func, types, args, kwargs)
            name = getattr(func, "__name__", "")  # a TorchScript method has none
            if name in _CONVERSIONS and (location := _get_caller_location()) and location not in conversions:
                conversions[location] = name
                return not result if location == negated_location else result
            return result

    model(inputs.clone().as_subclass(TrackedTensor))


def _get_caller_location() -> str | None:
    """Return the file and line that called the tensor method, or None if they are in torch."""
    dispatch_files = (__file__, torch._tensor.__file__, torch.overrides.__file__)
    frame = next(frame for frame in reversed(traceback.extract_stack()) if frame.filename not in dispatch_files)
    return None if frame.filename.startswith(torch.__path__[0]) else f"{frame.filename}, line {frame.lineno}"
