import numpy as np
import onnx
import onnxruntime
import pytest

from edge_client.data.datasets import ArrayDataset
from export import Predictor
from fedbn.model_factory import build_model
from tests.support.exports import (
    export_digit_classifier,
    export_test_model,
    get_digit_classifier,
    load_digit_splits,
    randomize_batch_norms,
    run_pytorch,
)
from tests.support.tasks import make_image_task


def test_int8_file_is_smaller_and_agrees_with_pytorch(frozen_file, tmp_path):
    result, images = export_digit_classifier(tmp_path / "a.onnx", precision="int8"), load_digit_splits()[1]
    assert result.metadata.precision == "int8"
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(result.path).graph.node}
    assert result.path.stat().st_size < 0.4 * frozen_file.stat().st_size
    expected_labels = run_pytorch(get_digit_classifier(), images).argmax(1)
    assert np.mean(Predictor(result.path).logits(images).argmax(1) == expected_labels) > 0.99


def test_int8_zero_points_are_zero_when_profile_uses_tensorrt(tmp_path):
    path = export_digit_classifier(tmp_path / "a.onnx", precision="int8", profile="jetson-orin-nano").path
    graph = onnx.load(path).graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [initializers[node.input[2]] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert zero_points
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)


def test_int8_resnet_runs_every_convolution_quantized(tmp_path):
    task = make_image_task(model={"name": "resnet18"})
    dataset = ArrayDataset(np.random.default_rng(0).uniform(0, 255, (16, 1, 8, 8)).astype(np.float32))
    model = randomize_batch_norms(build_model(task))
    path = export_test_model(model, task.data, tmp_path / "a.onnx", precision="int8", dataset=dataset).path
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert (operators.count("QLinearConv"), operators.count("Conv")) == (20, 0)


@pytest.mark.parametrize(
    ("cpu", "activation_dtype", "max_weight"), [("aarch64", np.int8, 127), ("x86_64", np.uint8, 64)]
)
def test_int8_format_follows_profile_cpu(tmp_path, cpu, activation_dtype, max_weight):
    (tmp_path / "board.toml").write_text(f'cpu = "{cpu}"')
    path = export_digit_classifier(tmp_path / "a.onnx", precision="int8", profile=tmp_path / "board.toml").path
    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_point_dtypes = {arrays[node.input[2]].dtype for node in graph.node if node.op_type == "QuantizeLinear"}
    assert zero_point_dtypes == {np.dtype(activation_dtype)}
    weights = [array for array in arrays.values() if array.dtype == np.int8 and array.ndim > 1]
    assert max(np.abs(array.astype(int)).max() for array in weights) == max_weight
