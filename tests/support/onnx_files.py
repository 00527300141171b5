"""Exported files with hand-written graphs, whose predictions a test can compute without PyTorch."""

import onnx.parser

from export.metadata import ModelMetadata
from fedbn.config.data import DataConfig

COLORS = ["red", "green", "blue"]


def write_onnx_file(path, graph, data, **properties):
    """Save `graph`, in ONNX's text syntax, with the [data] table `data`. `properties` override the metadata."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> model {graph}')
    metadata = ModelMetadata("pi-1", "default", "0", 1, data=data, profile="generic", providers=[], max_threads=1)
    onnx.helper.set_model_props(model, metadata.to_properties([]) | properties)
    onnx.save(model, path)
    return path


def write_color_classifier(path, data_overrides=None, **properties):
    """The logit of each of `COLORS` is the mean of that channel, divided by 50."""
    graph = """(float[N, 3, 8, 8] input) => (float[N, 3] logits) <float scale = {50}> {
        means = ReduceMean<axes = [2, 3], keepdims = 0>(input)
        logits = Div(means, scale)
    }"""
    data = DataConfig(kind="image", shape=[3, 8, 8], classes=COLORS).model_dump(mode="json")
    return write_onnx_file(path, graph, data | (data_overrides or {}), **properties)


def write_sum_regressor(path, target_name="total"):
    """Predicts the sum of the columns a and b."""
    graph = "(float[N, 2] input) => (float[N, 1] logits) <int64[1] axes = {1}> { logits = ReduceSum(input, axes) }"
    data = DataConfig(kind="table", features=["a", "b"], targets=[target_name]).model_dump(mode="json")
    return write_onnx_file(path, graph, data)
