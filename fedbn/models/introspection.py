"""Inspects and copies a model's tensors. A tensor's role depends on the type of its module, never on its name."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedbn.config.model import Trainable
from fedbn.errors import FedbnError
from fedbn.models.layers import TaskHead
from fedbn.tensors import Role, TensorInfo, Tensors

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TAIL_FRACTION = 0.25  # of the Linear and Conv layers before the head
_MAX_TAIL_LAYER_COUNT = 4  # one block and what follows it; more cost time and traffic without improving accuracy
ModelHook = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def find_batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


def find_tracking_batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """Return the BatchNorm layers of `model` that track running statistics, by name."""
    return {name: layer for name, layer in find_batch_norms(model).items() if layer.track_running_stats}


def find_frozen_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that must stay in evaluation mode during training. Leaves `model` in evaluation mode.

    These are the layers that are in evaluation mode while `model` is in training mode, either on entry or after
    `model.train()`, and the normalization layers with zero momentum or inside a module with only frozen parameters.
    """
    frozen_layers = [layer for layer in model.modules() if model.training and not layer.training]
    model.train()
    for module in model.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            frozen_layers += [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
        if not module.training or (isinstance(module, _BatchNorm) and module.momentum == 0):
            frozen_layers.append(module)
    model.eval()
    return frozen_layers


def flatten_sequential(model: nn.Module) -> list[nn.Module]:
    """Return modules that compute `model` when applied in order. A subclass of Sequential is not expanded."""
    if type(model) is nn.Sequential:
        return [stage for child in model for stage in flatten_sequential(child)]
    return [model]


def find_head(model: nn.Module) -> nn.Module | None:
    """Return the last Linear or Conv layer that `model` defines, or None if it has none."""
    layers = _find_linear_and_conv_layers(model)
    return layers[-1] if layers else None


def find_task_head(model: nn.Module) -> nn.Module | None:
    """Return the part of `model` that is new for each task: its `TaskHead`, or else the result of `find_head`."""
    return next((module for module in model.modules() if isinstance(module, TaskHead)), find_head(model))


def get_max_fan_in(model: nn.Module) -> int:
    """Return the maximum number of inputs per output unit over the Linear and Conv layers of `model`."""
    return max((math.prod(layer.weight.shape[1:]) or 1 for layer in _find_linear_and_conv_layers(model)), default=1)


def get_custom_loss(model: nn.Module) -> ModelHook | None:
    """Return the optional hook `model.loss(outputs, targets)`, which computes the mean loss of a batch."""
    return _get_hook(model, "loss")


def get_custom_metric(model: nn.Module) -> ModelHook | None:
    """Return the optional hook `model.metric(outputs, targets)`, which computes the mean metric of a batch."""
    return _get_hook(model, "metric")


def find_fit_local_hooks(model: nn.Module) -> list[Callable[[Iterable[torch.Tensor]], None]]:
    """Return the optional hook `fit_local(input_batches)` of each module of `model` that has one."""
    return [hook for module in model.modules() if callable(hook := getattr(module, "fit_local", None))]


def get_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of `model` without copying them. A tied tensor appears once, under its first name."""
    entries: dict[Hashable, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        _validate_storable(name, tensor)
        entries.setdefault((_get_storage_key(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()), (name, tensor))
    return dict(entries.values())


def get_signature(model: nn.Module, trainable: Trainable = "all") -> list[TensorInfo]:
    """Return the name, shape, dtype and role of each tensor in `get_state_dict(model)`.

    Parameters and running statistics that `model` defines before the `trainable` part are marked as frozen.
    """
    state_dict = get_state_dict(model)
    # Later entries overwrite earlier ones, so any tensor that shares storage with BatchNorm state gets its role.
    roles: dict[Hashable, Role] = {_get_storage_key(parameter): "weight" for parameter in model.parameters()}
    for layer in find_batch_norms(model).values():
        roles |= {_get_storage_key(parameter): "norm_affine" for parameter in layer.parameters()}
        if layer.running_mean is not None and layer.running_var is not None:
            roles[_get_storage_key(layer.running_mean)] = "norm_mean"
            roles[_get_storage_key(layer.running_var)] = "norm_variance"
    head = find_head(model)
    head_keys = set() if head is None else {_get_storage_key(parameter) for parameter in head.parameters()}
    frozen_keys = _find_frozen_storage_keys(model, trainable) & roles.keys() - head_keys
    return [
        TensorInfo(
            name,
            tuple(tensor.shape),
            _get_dtype_name(tensor),
            roles.get(_get_storage_key(tensor), "private") if tensor.is_floating_point() else "private",
            _get_storage_key(tensor) in head_keys,
            _get_storage_key(tensor) in frozen_keys,
        )
        for name, tensor in state_dict.items()
    ]


def get_arrays(model: nn.Module) -> Tensors:
    """Return the tensors of `model` as NumPy arrays. On the CPU these are views, which training modifies."""
    return convert_to_arrays(get_state_dict(model))


def load_tensors(model: nn.Module, tensors: Tensors) -> None:
    copy_into_state_dict(get_state_dict(model), tensors)


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Move `model` to `device`. Unlike `Module.to`, this keeps buffers and views tied, preserving the signature."""
    moved_storages: dict[Hashable, torch.UntypedStorage] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device != device and tensor.layout == torch.strided:
            if (key := _get_storage_key(tensor)) not in moved_storages:
                storage_bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                moved_storages[key] = storage_bytes.to(device).untyped_storage()
            view = (tensor.storage_offset(), tensor.shape, tensor.stride())
            tensor.data = tensor.new_empty(0, device=device).set_(moved_storages[key], *view)
    return model.to(device)  # makes recurrent layers flatten their weights for cuDNN


def convert_to_arrays(state_dict: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: tensor.detach().cpu().numpy() for name, tensor in state_dict.items()}


def copy_into_state_dict(state_dict: Mapping[str, torch.Tensor], tensors: Tensors) -> None:
    """Copy `tensors` into `state_dict`. If any name, dtype or shape differs, raise `FedbnError` and copy nothing."""
    for name, array in tensors.items():
        if name not in state_dict:
            raise FedbnError(f"the model has no tensor {name}: use the model that these weights were trained for")
        expected = f"{_get_dtype_name(state_dict[name])}{list(state_dict[name].shape)}"
        if (actual := f"{array.dtype.name}{list(array.shape)}") != expected:
            raise FedbnError(f"{name} is {expected} in the model, not {actual}: use the model that it was trained for")
    for name, array in tensors.items():
        target = state_dict[name].detach()
        if target.is_cpu:
            np.copyto(target.numpy(), array)
        else:
            # torch cannot write to an expanded tensor, so write only the first index of each zero-stride dimension.
            index = tuple(slice(None if stride else 1) for stride in target.stride())
            target[index].copy_(torch.tensor(array)[index])


def _get_hook(model: nn.Module, name: str) -> ModelHook | None:
    hook = getattr(model, name, None)
    return hook if callable(hook) else None


def _find_linear_and_conv_layers(model: nn.Module) -> list[nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d]:
    return [layer for layer in model.modules() if isinstance(layer, (nn.Linear, *CONVOLUTIONS))]


def _find_frozen_storage_keys(model: nn.Module, trainable: Trainable) -> set[Hashable]:
    head = find_task_head(model)
    if trainable == "all" or head is None:
        return set()
    modules = list(model.modules())
    layers = [*(layer for layer in _find_linear_and_conv_layers(model) if layer not in set(head.modules())), head]
    # A `TaskHead` reads feature maps from the whole backbone, which can be cached only if all of it is frozen.
    max_layer_count = _MAX_TAIL_LAYER_COUNT if trainable == "tail" and not isinstance(head, TaskHead) else 0
    tail_layer_count = min(math.ceil(_TAIL_FRACTION * (len(layers) - 1)), max_layer_count)
    return {
        _get_storage_key(tensor)
        for module in modules[: modules.index(layers[-1 - tail_layer_count])]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }


def _get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _get_storage_key(tensor: torch.Tensor) -> Hashable:
    return ("storage", tensor.untyped_storage().data_ptr()) if tensor.numel() else ("empty", id(tensor))


def _validate_storable(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise FedbnError(f"the model's {name} is not a dense tensor, so it cannot be stored: keep it in a buffer")
    if nn.parameter.is_lazy(tensor):
        raise FedbnError(f"the model's {name} has no shape yet: run one batch through the model in its build function")
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if tensor.is_complex() or tensor.dtype == torch.bfloat16 or (is_weight and tensor.dtype != torch.float32):
        raise FedbnError(f"the model's {name} is {tensor.dtype}: convert it to float32, for example with model.float()")
