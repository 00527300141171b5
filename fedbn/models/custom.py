"""Builds custom models. The model file is always a local argument, never a value from the network."""

import copy
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedbn.config.model import CUSTOM_REFERENCE
from fedbn.errors import FedbnError, ModelError, suggest_choice

# Top-level packages of this project whose names are likely to collide with a user's modules.
_SHADOWABLE_PACKAGES = ("coordinator", "export")


def build_from_file(reference: str, task: object) -> nn.Module:
    """Build the model that `reference`, FILE.py:FUNCTION, names. FUNCTION defaults to `build`."""
    match = CUSTOM_REFERENCE.fullmatch(f"{reference}:build" if reference.endswith(".py") else reference)
    if match is None:
        raise ModelError(f"{reference!r} does not name a model: use FILE.py:FUNCTION, such as net.py:build")
    path = Path(match["file"]).expanduser().resolve()
    if not path.is_file():
        raise ModelError(f"the model file {path} does not exist: check the path")
    try:
        with _prepend_import_path(path.parent):
            namespace = _execute_module(path)
            if not callable(function := namespace.get(match["function"])):
                function_names = [name for name, value in namespace.items() if callable(value)] or ["build"]
                hint = suggest_choice(match["function"], function_names)
                raise ModelError(f"{path} has no function '{match['function']}', {hint}")
            return _call_build_function(function, task)
    except (FedbnError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f"{path}, line {frames[-1].lineno}" if frames else path
        raise ModelError(f"{location}: {type(error).__name__}: {error}; fix the model file") from error


def build_from_function(function: Callable[..., Any], task: object) -> nn.Module:
    """Return the model that `function` builds, passing `task` if it has a parameter with that name."""
    try:
        return _call_build_function(function, task)
    except (FedbnError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"the model function raised {type(error).__name__}: {error}; fix the function") from error


def copy_module(model: nn.Module) -> nn.Module:
    """Return a deep copy of `model`, or raise `ModelError`."""
    # `deepcopy` rejects the uninitialized buffers of lazy layers, and computed tensors such as weight_norm's weight.
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                memo[id(value)] = nn.UninitializedBuffer(device=value.data.device, dtype=value.data.dtype)  # type: ignore[call-arg]
            elif isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # an attribute's own copy method can raise any exception type
        raise ModelError(
            f"the model cannot be copied ({type(error).__name__}: {error}): pass a function that builds it instead"
        ) from error


def _call_build_function(function: Callable[..., Any], task: object) -> nn.Module:
    model = function(task=task) if "task" in inspect.signature(function).parameters else function()
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model function returned {type(model).__name__}: it must return a torch.nn.Module")
    return model


def _execute_module(path: Path) -> dict[str, Any]:
    # A unique module name, because the file name may collide with an imported module, as export.py would.
    name = f"fedbn_user_model_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


@contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    """Inside the context, modules in `directory` are importable and shadow `_SHADOWABLE_PACKAGES`."""
    shadowed_names = [
        name for name in _SHADOWABLE_PACKAGES if (directory / f"{name}.py").exists() or (directory / name).is_dir()
    ]

    def pop_shadowed_modules() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed_names}

    original_modules = pop_shadowed_modules()
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        pop_shadowed_modules()
        sys.modules.update(original_modules)
