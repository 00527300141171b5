"""Builds the model of a task, and converts it for training and for inference."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedbn.errors import ModelError
from fedbn.models.anomaly.score_scaler import append_score_scaler
from fedbn.models.custom import build_from_file, build_from_function, copy_module
from fedbn.models.factory import build_built_in_model
from fedbn.models.introspection import get_state_dict, load_tensors, move_model
from fedbn.models.normalization import replace_batch_norms
from fedbn.models.probing import initialize_lazy_layers, prepare_custom_model
from fedbn.models.reference import INPUTS_KEY, compute_outputs, restore_attributes, verify_reference_outputs
from fedbn.task import Task
from fedbn.tensors import Tensors

ModelSource = str | Path | nn.Module | Callable[..., nn.Module] | None

_GLOBAL_GENERATORS_LOCK = threading.RLock()  # `serve` and `join` may run in threads of one process


def build_model(task: Task, source: ModelSource = None, *, is_trained: bool = False) -> nn.Module:
    """Build a model that takes raw inputs, initialized from `task.seed`. Raise `ModelError` if it is unusable.

    `source` is FILE.py:FUNCTION, a build function, a module to copy, or None for the built-in `task.model.name`.
    `is_trained` means that stored tensors will be loaded into the model; see `prepare_custom_model`.
    """
    if source is None and task.model.is_custom:
        raise ModelError(
            f"the task uses a custom model ({task.model.name!r}), and code is never loaded from the network: "
            "copy the model file to this machine and pass --model FILE.py:FUNCTION"
        )
    with _seed_global_generators(task.seed):
        model = _instantiate_model(task, source)
    if source is not None:
        with _seed_global_generators(task.seed):
            prepare_custom_model(model, _instantiate_model(task, source), task.data, is_trained=is_trained)
    return model


def assemble_model(task: Task, source: ModelSource = None, *, is_trained: bool = False) -> nn.Module:
    """Return the result of `build_model`, converted into the model that the task's method trains."""
    return task.create_method().convert_model(build_model(task, source, is_trained=is_trained))


def restore_model(task: Task, source: ModelSource, tensors: Tensors, reference: Tensors) -> nn.Module:
    """Return the assembled model with a client's stored `tensors`, on the CPU and in evaluation mode.

    Raises `ModelError` unless it reproduces the outputs in `reference`, which is empty if the client saved none.
    """
    model = move_model(assemble_model(task, source, is_trained=True), torch.device("cpu"))
    model.eval()
    if missing_names := sorted(get_state_dict(model).keys() - tensors.keys()):
        raise ModelError(
            f"the model's tensor {missing_names[0]!r} is not in the checkpoint: pass the --model that the run used"
        )
    load_tensors(model, tensors)
    if reference:
        restore_attributes(model, reference)
        verify_reference_outputs(compute_outputs(model, reference[INPUTS_KEY]), reference)
    return model


def convert_for_inference(task: Task, model: nn.Module) -> nn.Module:
    """Return the assembled `model` with standard layers and in evaluation mode, for export."""
    converted_model = task.create_method().convert_for_export(model)
    converted_model.eval()  # returns None if the model overrides `train` without returning itself
    return converted_model


def _instantiate_model(task: Task, source: ModelSource) -> nn.Module:
    if source is None:
        model = build_built_in_model(task.model.name, task.data, is_pretrained=bool(task.model.pretrained))
    else:
        model = _build_custom_model(task, source)
    replace_batch_norms(model, task.model.norm)
    return model


def _build_custom_model(task: Task, source: ModelSource) -> nn.Module:
    if isinstance(source, nn.Module):
        model = copy_module(source)
    else:
        model = build_from_function(source, task) if callable(source) else build_from_file(str(source), task)
    initialize_lazy_layers(model, task.data)
    return append_score_scaler(model) if task.data.get_task_type().detects_anomalies else model


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Inside the context, the global generators of torch, NumPy and `random` start from `seed`."""
    with _GLOBAL_GENERATORS_LOCK, torch.random.fork_rng(devices=[]):
        numpy_state, python_state = np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
