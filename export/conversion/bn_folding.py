"""Folds BatchNorm into the preceding linear layer. torch's exporters fold it only into convolutions."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper

from export.conversion.graph_utils import ConstantTable, get_attribute, get_epsilon, iter_input_names, replace_nodes


def fold_batch_norms(model: onnx.ModelProto) -> None:
    """Fold, in place, each BatchNorm node that is the only consumer of a linear layer. Other nodes are unchanged."""
    graph = model.graph
    if not any(node.op_type == "BatchNormalization" for node in graph.node):
        return
    constants = ConstantTable(graph)
    producers = {name: node for node in graph.node for name in node.output}
    use_counts = Counter(iter_input_names(graph.node))
    matrix_names = _find_matrix_names(model)
    nodes = []
    for node in graph.node:
        linear = producers.get(node.input[0]) if node.op_type == "BatchNormalization" else None
        can_fold = (
            linear is not None
            and linear.op_type in ("Gemm", "MatMul")
            and linear.output[0] in matrix_names
            and use_counts[linear.output[0]] == 1
            and all(name in constants for name in (*linear.input[1:], *node.input[1:]))
        )
        nodes.append(_make_folded_node(linear, node, constants) if linear is not None and can_fold else node)
    replace_nodes(graph, nodes)


def _find_matrix_names(model: onnx.ModelProto) -> set[str]:
    """Return the names of rank-2 values. At higher ranks, BatchNorm's channel axis is not the linear output axis."""
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {value.name for value in values if len(value.type.tensor_type.shape.dim) == 2}


def _make_folded_node(linear: onnx.NodeProto, batch_norm: onnx.NodeProto, constants: ConstantTable) -> onnx.NodeProto:
    scale, shift, mean, variance = (constants[name].astype(np.float64) for name in batch_norm.input[1:])
    gain = scale / np.sqrt(variance + get_epsilon(batch_norm))
    weight = constants[linear.input[1]]
    weight = weight if get_attribute(linear, "transB", 0) else weight.T
    bias = get_attribute(linear, "beta", 1) * constants[linear.input[2]] if len(linear.input) > 2 else 0
    row_gain = (get_attribute(linear, "alpha", 1) * gain).astype(weight.dtype)[:, None]
    output_name = batch_norm.output[0]
    input_names = [
        linear.input[0],
        constants.add_initializer(f"{output_name}/weight", weight * row_gain),
        constants.add_initializer(f"{output_name}/bias", ((bias - mean) * gain + shift).astype(weight.dtype)),
    ]
    return helper.make_node(
        "Gemm", input_names, [output_name], f"{output_name}/folded", transA=get_attribute(linear, "transA", 0), transB=1
    )
