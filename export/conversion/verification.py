"""Verifies that a graph is compatible with its profile and that its outputs match PyTorch's."""

from collections.abc import Callable

import numpy as np
import onnx
from onnxruntime import InferenceSession
from torch import nn

from export.adaptation.online_graph import OnlineGraph
from export.conversion.graph_utils import get_opset
from export.metadata import INPUT_NAME, LOGITS_NAME
from fedbn.errors import FedbnError, ModelError
from fedbn.modalities.base import Modality
from fedbn.models.custom import copy_module
from fedbn.models.introspection import find_tracking_batch_norms
from fedbn.models.reference import INPUTS_KEY, compute_outputs, verify_reference_outputs
from fedbn.tensors import Tensors
from firmware_profiles.profile import Profile

BATCH_SIZES = (1, 2, 7)
MAX_RELATIVE_ERROR = 1e-3
_MAX_RELATIVE_FIT_ERROR = 5e-2  # dividing by the standard deviation of a small batch amplifies rounding errors


def serialize_model(model: onnx.ModelProto, profile: Profile) -> bytes:
    """Set the IR version and opset imports of `model` from `profile`, validate it, and return its bytes.

    The exporters and the quantizer do not always produce the requested versions.
    """
    if get_opset(model) != profile.opset:
        raise FedbnError(f"the graph has opset {get_opset(model)}, but profile {profile.name} needs {profile.opset}")
    model.ir_version = profile.ir_version
    custom_domains = {node.domain for node in model.graph.node} - {"", "ai.onnx"}
    if custom_domains or model.functions:
        raise FedbnError(f"the graph needs operators from outside the ONNX standard ({', '.join(custom_domains)})")
    del model.opset_import[:]
    model.opset_import.add(domain="", version=profile.opset)
    content: bytes = model.SerializeToString()
    onnx.checker.check_model(content)
    return content


def verify_frozen_graph(session: InferenceSession, model: nn.Module, modality: Modality, reference: Tensors) -> float:
    """Return the maximum relative error of `session` against `model`. Raise `FedbnError` if it is too large."""
    return _verify_inference(
        lambda inputs: session.run([LOGITS_NAME], {INPUT_NAME: inputs})[0], model, modality, reference
    )


def verify_online_graph(graph: OnlineGraph, model: nn.Module, modality: Modality, reference: Tensors) -> float:
    """Return the maximum relative error of `graph` with its initial state. Raise `FedbnError` if it is too large.

    Also verify that fitting every layer is equivalent to BatchNorm in training mode.
    """
    initial_state = graph.layout.create_initial_state()
    max_relative_error = _verify_inference(
        lambda inputs: graph.run_inference(inputs, initial_state), model, modality, reference
    )
    training_model = copy_module(model)
    for layer in find_tracking_batch_norms(training_model).values():
        layer.training = True
    inputs = modality.make_dummy_inputs(max(BATCH_SIZES))
    _, actual = graph.fit_state(inputs, graph.layer_count)
    _verify_outputs(actual, compute_outputs(training_model, inputs), _MAX_RELATIVE_FIT_ERROR)
    return max_relative_error


def _verify_inference(
    run_graph: Callable[[np.ndarray], np.ndarray], model: nn.Module, modality: Modality, reference: Tensors
) -> float:
    """Compare `run_graph` with `model`, with `reference`, and with its own outputs for one sample at a time."""
    batches = [modality.make_dummy_inputs(batch_size) for batch_size in BATCH_SIZES]
    max_relative_error = max(_verify_outputs(run_graph(inputs), compute_outputs(model, inputs)) for inputs in batches)
    inputs = reference.get(INPUTS_KEY, batches[-1])
    outputs = run_graph(inputs)
    if reference:
        verify_reference_outputs(outputs, reference)
    single_outputs = np.concatenate([run_graph(sample[None]) for sample in inputs])
    if not _measure_relative_error(single_outputs, outputs) <= MAX_RELATIVE_ERROR:
        raise ModelError("a sample's output depends on the other samples in its batch")
    return max_relative_error


def _measure_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def _verify_outputs(actual: np.ndarray, expected: np.ndarray, tolerance: float = MAX_RELATIVE_ERROR) -> float:
    """Return the relative error of `actual`, or raise `FedbnError` if it exceeds `tolerance`."""
    if actual.shape != expected.shape:
        raise FedbnError(f"onnxruntime returns shape {list(actual.shape)}, but PyTorch returns {list(expected.shape)}")
    if not np.isfinite(expected).all():
        raise FedbnError("the model's outputs are not finite in PyTorch")
    relative_error = _measure_relative_error(actual, expected)
    if not relative_error <= tolerance:
        raise FedbnError(
            f"at batch size {len(actual)}, onnxruntime differs from PyTorch by a relative error of "
            f"{relative_error:.2g}, above the tolerance of {tolerance:g}"
        )
    return relative_error
