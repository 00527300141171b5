"""Static int8 quantization in QDQ format, with per-channel weights."""

import platform
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from export.conversion.graph_utils import ConstantTable, suppress_logging
from export.metadata import INPUT_NAME
from export.runtime.session import TENSORRT_PROVIDER, summarize_error
from fedbn.errors import FedbnError
from firmware_profiles.profile import Profile

_IS_HOST_X86 = platform.machine().lower() in ("x86_64", "amd64")
_WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")
# These are quantized only between two weighted layers, to avoid a conversion to float32 and back.
_INTERMEDIATE_OPS = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu", "Reshape")


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._feeds = ({INPUT_NAME: batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_model(
    model: onnx.ModelProto, calibration_batches: Iterable[np.ndarray], profile: Profile
) -> onnx.ModelProto:
    """Return an int8 copy of `model` for the providers and the `cpu` of `profile`."""
    uses_tensorrt = TENSORRT_PROVIDER in profile.providers
    is_x86 = _IS_HOST_X86 if profile.cpu == "host" else profile.cpu == "x86_64"
    # On x86, onnxruntime leaves a layer in float32 if its signed input is also read by a skip connection.
    is_signed = uses_tensorrt or not is_x86
    node_names = _select_nodes(model.graph)
    with tempfile.TemporaryDirectory(prefix="fedbn-") as directory, suppress_logging():
        input_path, output_path = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, input_path)
        try:
            quantization.quantize_static(
                input_path,
                output_path,
                _CalibrationReader(calibration_batches),
                quant_format=quantization.QuantFormat.QDQ,
                op_types_to_quantize=[*_WEIGHTED_OPS, *_INTERMEDIATE_OPS],
                nodes_to_quantize=node_names,
                per_channel=True,
                # On x86 without VNNI, sums of 8-bit products overflow int16, so weights are limited to 7 bits.
                reduce_range=is_x86 and not (profile.cpu == "host" and _has_host_vnni()),
                activation_type=quantization.QuantType.QInt8 if is_signed else quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                # TensorRT supports neither a nonzero zero point nor an int32 bias.
                extra_options={"ActivationSymmetric": uses_tensorrt, "QuantizeBias": not uses_tensorrt},
            )
        except Exception as error:  # the quantizer raises many exception types for unsupported graphs
            raise FedbnError(f"onnxruntime cannot quantize this model ({summarize_error(error)})") from error
        return onnx.load(output_path)


def _select_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the weighted layers to quantize and of the intermediate nodes between them.

    Input scaling stays in float32, because raw values can be NaN or unbounded. So does the last layer: it is cheap, and
    256 output levels would cause ties between classes and discretize regression outputs.
    """
    constants = ConstantTable(graph)
    layers = [node for node in graph.node if node.op_type in _WEIGHTED_OPS and node.input[1] in constants]
    if not layers:
        raise FedbnError("this model has no convolution or linear layer to quantize")
    layer_names = {node.name for node in layers[:-1] or layers}
    downstream_values: set[str] = set()
    for node in graph.node:
        if node.name in layer_names or (node.op_type != "Shape" and downstream_values.intersection(node.input)):
            downstream_values.update(node.output)
    upstream_values = {name for node in layers for name in node.input}
    for node in reversed(graph.node):
        if upstream_values.intersection(node.output):
            upstream_values.update(node.input)
    intermediate_values = downstream_values & upstream_values
    return [
        node.name
        for node in graph.node
        if node.name in layer_names or (node.op_type in _INTERMEDIATE_OPS and node.output[0] in intermediate_values)
    ]


def _has_host_vnni() -> bool:
    with suppress(OSError):
        return "vnni" in Path("/proc/cpuinfo").read_text()
    return False
