"""Rewrites a graph to read its BatchNorm statistics from `bn_state` and write the updated ones to `bn_state_out`."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from export.adaptation.bn_state import MAX_WEIGHT, PROBE_LAYER_COUNT, TRAINED_WEIGHT, BatchNormStateLayout
from export.conversion.graph_utils import ConstantTable, get_epsilon, get_opset, replace_nodes
from export.metadata import STATE_INPUT_NAME, STATE_OUTPUT_NAME, StateShape
from fedbn.errors import FedbnError

_MIN_OPSET_WITH_AXES_INPUT = 18


class _GraphBuilder:
    """Builds a node list. `builder.Add(a, b)` appends an `Add` node and returns the name of its output."""

    def __init__(self, prefix: str, opset: int) -> None:
        self._prefix, self._opset = prefix, opset
        self.nodes: list[onnx.NodeProto] = []

    def __getattr__(self, operator: str) -> Any:
        return lambda *inputs, **attributes: self.add_node(1, operator, *inputs, **attributes)[0]

    def add_node(self, output_count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{self._prefix}/{len(self.nodes)}"
        outputs = [f"{name}:{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def add_floats(self, values: Any) -> str:
        return self.Constant(value=numpy_helper.from_array(np.asarray(values, np.float32)))

    def add_integers(self, values: Any) -> str:
        return self.Constant(value=numpy_helper.from_array(np.asarray(values, np.int64)))

    def add_split(self, vector: str, sizes: list[int]) -> list[str]:
        return self.add_node(len(sizes), "Split", vector, self.add_integers(sizes))

    def add_reduction(self, operator: str, values: str, axes: list[int]) -> str:
        if self._opset >= _MIN_OPSET_WITH_AXES_INPUT:
            return self.add_node(1, operator, values, self.add_integers(axes), keepdims=0)[0]
        return self.add_node(1, operator, values, axes=axes, keepdims=0)[0]

    def build_subgraph(self, *output_names: str) -> onnx.GraphProto:
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in output_names]
        return helper.make_graph(self.nodes, self._prefix, [], outputs)


def convert_to_online(model: onnx.ModelProto) -> StateShape:
    """Rewrite `model`, whose BatchNorm nodes must not be folded, in place. See `export.adaptation.bn_state`.

    Only the statistics update of each layer is in an `If` subgraph. Convolutions stay in the main graph, where
    onnxruntime optimizes them.
    """
    graph, opset = model.graph, get_opset(model)
    constants = ConstantTable(graph)
    layers = [node for node in graph.node if _has_running_statistics(node, constants)]
    if not layers:
        raise FedbnError("the graph has no BatchNormalization node")
    channel_counts = [constants[layer.input[3]].size for layer in layers]
    probe_variances = [
        (constants[layer.input[4]] + get_epsilon(layer)).tolist() for layer in layers[:PROBE_LAYER_COUNT]
    ]
    layout = BatchNormStateLayout(channel_counts)
    trained_values = [np.r_[TRAINED_WEIGHT, constants[layer.input[3]], constants[layer.input[4]]] for layer in layers]

    builder = _GraphBuilder(STATE_INPUT_NAME, opset)
    trained_statistics = builder.add_floats(np.concatenate(trained_values))
    statistics = builder.Add(STATE_INPUT_NAME, trained_statistics)
    layer_states = builder.add_split(statistics, layout.layer_sizes)
    weights = builder.Gather(statistics, builder.add_integers(layout.weight_indices))
    frozen_flags = builder.add_split(builder.Less(weights, builder.add_floats(0)), [1] * len(layers))
    updated_states: list[str] = []
    for node in graph.node:
        if _has_running_statistics(node, constants):
            index = len(updated_states)
            state, channel_count = layer_states[index], channel_counts[index]
            frozen_branch = _build_frozen_branch(_GraphBuilder(f"frozen_{index}", opset), state, channel_count)
            update_branch = _build_update_branch(
                _GraphBuilder(f"update_{index}", opset), state, channel_count, node.input[0]
            )
            node.input[3], node.input[4], updated_state = builder.add_node(
                3, "If", frozen_flags[index], then_branch=frozen_branch, else_branch=update_branch
            )
            updated_states.append(updated_state)
        builder.nodes.append(node)
    builder.Sub(builder.Concat(*updated_states, axis=0), trained_statistics)
    builder.nodes[-1].output[0] = STATE_OUTPUT_NAME
    graph.input.append(helper.make_tensor_value_info(STATE_INPUT_NAME, TensorProto.FLOAT, [layout.size]))
    graph.output.append(helper.make_tensor_value_info(STATE_OUTPUT_NAME, TensorProto.FLOAT, [layout.size]))
    replace_nodes(graph, builder.nodes)
    return StateShape(channel_counts, probe_variances)


def _has_running_statistics(node: onnx.NodeProto, constants: ConstantTable) -> bool:
    return node.op_type == "BatchNormalization" and all(name in constants for name in node.input[3:])


def _build_frozen_branch(builder: _GraphBuilder, state: str, channel_count: int) -> onnx.GraphProto:
    """Return a subgraph that outputs the mean and variance in `state`, and `state` unchanged."""
    _, mean, variance = builder.add_split(state, [1, channel_count, channel_count])
    return builder.build_subgraph(mean, variance, builder.Identity(state))


def _build_update_branch(builder: _GraphBuilder, state: str, channel_count: int, activations: str) -> onnx.GraphProto:
    """Return a subgraph that outputs the mean and variance to normalize with, and `state` updated with `activations`.

    With m and v from `state`, the batch's mean b, biased variance s and fraction a of the total weight, and d = b - m:

        m' = m + a d
        v' = (1 - a)(v + a d²) + a s

    The d² term is the between-batch variance. At batch size 1 after a linear layer, s is 0 and only that term remains.
    """
    weight, mean, variance = builder.add_split(state, [1, channel_count, channel_count])
    values = builder.Reshape(activations, builder.add_integers([0, 0, -1]))
    batch_mean = builder.add_reduction("ReduceMean", values, [0, 2])
    centered = builder.Sub(values, builder.Reshape(batch_mean, builder.add_integers([-1, 1])))
    value_count = builder.Cast(
        builder.Div(builder.Size(values), builder.add_integers(channel_count)), to=TensorProto.FLOAT
    )
    batch_variance = builder.Div(builder.add_reduction("ReduceSumSquare", centered, [0, 2]), value_count)

    batch_size = builder.Cast(builder.Gather(builder.Shape(values), builder.add_integers([0])), to=TensorProto.FLOAT)
    total_weight = builder.Add(weight, batch_size)
    batch_fraction, state_fraction = builder.Div(batch_size, total_weight), builder.Div(weight, total_weight)
    mean_delta = builder.Sub(batch_mean, mean)
    mean_step = builder.Mul(batch_fraction, mean_delta)
    new_mean = builder.Add(mean, mean_step)
    new_variance = builder.Add(
        builder.Mul(state_fraction, builder.Add(variance, builder.Mul(mean_step, mean_delta))),
        builder.Mul(batch_fraction, batch_variance),
    )
    new_weight = builder.Min(total_weight, builder.add_floats(MAX_WEIGHT))
    new_state = builder.Concat(new_weight, new_mean, new_variance, axis=0)
    # Discard a non-finite update, which would otherwise corrupt the state permanently.
    is_non_finite = builder.IsNaN(builder.add_reduction("ReduceMean", builder.Sub(new_state, new_state), [0]))

    # Normalize with the input statistics, so that a sample's output does not depend on the rest of its batch. A layer
    # with weight 0 has no statistics and uses those of the batch, so one pass fits all such layers in sequence.
    has_statistics = builder.Greater(weight, builder.add_floats(0))
    return builder.build_subgraph(
        builder.Where(has_statistics, mean, new_mean),
        builder.Where(has_statistics, variance, new_variance),
        builder.Where(is_non_finite, state, new_state),
    )
