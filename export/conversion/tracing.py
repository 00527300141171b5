"""Traces a PyTorch module to an ONNX graph with either of torch's two exporters."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx
import torch
from torch import nn

from export.conversion.graph_utils import suppress_logging
from export.metadata import INPUT_NAME, LOGITS_NAME

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2
_BUILTIN_LEN = len


def trace_with_torchscript(
    model: nn.Module, example_inputs: torch.Tensor, opset: int, *, fold_constants: bool
) -> onnx.ModelProto:
    """Trace with the TorchScript exporter. It is deprecated, but fast, and the only one for an `opset` below 18."""
    buffer = io.BytesIO()
    with _suppress_output(), mock.patch("builtins.len", _get_traced_length):
        torch.onnx.export(
            model,
            (example_inputs,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            do_constant_folding=fold_constants,
            input_names=[INPUT_NAME],
            output_names=[LOGITS_NAME],
            dynamic_axes={INPUT_NAME: {0: "batch"}, LOGITS_NAME: {0: "batch"}},
        )
    return onnx.load_from_string(buffer.getvalue())


def _get_traced_length(value: Any) -> Any:
    """Replace `len`, whose int result would make the batch size in `x.view(len(x), -1)` a constant of the graph."""
    return value.shape[0] if isinstance(value, torch.Tensor) and torch.jit.is_tracing() else _BUILTIN_LEN(value)


def trace_with_dynamo(
    model: nn.Module, example_inputs: torch.Tensor, opset: int, *, fold_constants: bool
) -> onnx.ModelProto:
    """Trace with the Dynamo exporter. It is slower and supports more operators, but may silently ignore `opset`."""
    with _suppress_output():
        program = torch.onnx.export(
            model,
            (example_inputs,),
            dynamo=True,
            opset_version=opset,
            optimize=fold_constants,
            input_names=[INPUT_NAME],
            output_names=[LOGITS_NAME],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    # `metadata_props` contains the model's source code and paths, and needs an IR version that older runtimes lack.
    graph = onnx_model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
    return onnx_model


TRACERS = (trace_with_torchscript, trace_with_dynamo)


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard the graph dumps and developer notices that both exporters print."""
    discarded_output = io.StringIO()
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(discarded_output),
        contextlib.redirect_stderr(discarded_output),
        _discard_native_output(_STDOUT_DESCRIPTOR),
        _discard_native_output(_STDERR_DESCRIPTOR),
        suppress_logging(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _discard_native_output(descriptor: int) -> Iterator[None]:
    """Redirect the file `descriptor` to the null device, because torch's C++ code bypasses `sys.stdout`."""
    original_descriptor, null_descriptor = os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null_descriptor, descriptor)
        yield
    finally:
        os.dup2(original_descriptor, descriptor)
        os.close(original_descriptor)
        os.close(null_descriptor)
