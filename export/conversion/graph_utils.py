"""Helpers for inspecting an ONNX graph and rewriting it in place."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper

_DEFAULT_EPSILON = 1e-5


class ConstantTable:
    """The initializers and `Constant` outputs of `graph`, by name."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in self._tensors:  # torch deduplicates with Identity
                self._tensors[node.output[0]] = self._tensors[node.input[0]]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._tensors[name])

    def add_initializer(self, name: str, values: np.ndarray) -> str:
        """Add `values` to the graph as the initializer `name`, and return `name`."""
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        self._tensors[name] = self._graph.initializer[-1]
        return name


def get_attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    values = (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name)
    return next(values, default)


def get_epsilon(batch_norm: onnx.NodeProto) -> float:
    return get_attribute(batch_norm, "epsilon", _DEFAULT_EPSILON)


def get_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def iter_input_names(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """Yield the name of a value once for each use by `nodes`, including uses in their subgraphs."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from iter_input_names(attribute.g.node)
            yield from (output.name for output in attribute.g.output)


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph` with `nodes`, and remove the nodes and values that no output depends on."""
    live_names = {output.name for output in graph.output}
    live_nodes = []
    for node in reversed(nodes):
        if live_names.intersection(node.output):
            live_names.update(iter_input_names([node]))
            live_nodes.append(node)
    del graph.node[:]
    graph.node.extend(reversed(live_nodes))
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in live_names:
                del values[index]


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Disable log records up to `ERROR`, which the exporters and the quantizer emit even when they succeed."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous_level)
