import json
import stat

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from edge_client.data.datasets import ArrayDataset
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from fedbn.models.registry import BUILT_IN_MODELS
from fedbn.task import parse_task
from tests.support.exports import export_test_model, randomize_batch_norms, run_pytorch
from tests.support.models import DATA_TABLES, get_data_table, make_random_inputs

TABLE_CONFIG = DataConfig(**DATA_TABLES["table"])


class SkipConnectionModel(nn.Module):
    """The output of `linear` has two consumers, so `norm` cannot be folded into it."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, inputs):
        return (hidden := self.linear(inputs)) + self.norm(hidden)


class LinearWithActivation(nn.Linear):
    def __init__(self, activation):
        super().__init__(4, 3)
        self.activation = activation

    def forward(self, inputs):
        return self.activation(super().forward(inputs))


def assert_matches_pytorch(path, model, data_config):
    session = onnxruntime.InferenceSession(path.read_bytes())
    for batch_size in (1, 2, 7):
        inputs = make_random_inputs(data_config, batch_size)
        expected = run_pytorch(model, inputs)
        (actual,) = session.run(["logits"], {"input": inputs})
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_export_matches_pytorch_for_built_in_model(name, tmp_path):
    task = parse_task({"data": get_data_table(name), "model": {"name": name}})
    model = randomize_batch_norms(build_model(task))
    path = export_test_model(model, task.data, tmp_path / "a.onnx").path
    assert_matches_pytorch(path, model, task.data)
    if task.data.kind != "text":
        expected_count = 1 if name == "audio-cnn" else 0  # its `band_norm` follows no linear layer
        assert [node.op_type for node in onnx.load(path).graph.node].count("BatchNormalization") == expected_count


@pytest.mark.parametrize(
    "make_model",
    [
        SkipConnectionModel,
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, affine=False)),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 2)), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Flatten(), SkipConnectionModel()
        ),
        lambda: LinearWithActivation(torch.asinh),  # only the Dynamo exporter supports this operator
        lambda: LinearWithActivation(lambda outputs: outputs.view(len(outputs), -1)),
    ],
)
def test_export_matches_pytorch_for_custom_model(make_model, tmp_path):
    model = randomize_batch_norms(make_model())
    assert_matches_pytorch(export_test_model(model, TABLE_CONFIG, tmp_path / "a.onnx").path, model, TABLE_CONFIG)


def test_export_writes_documented_tensors_and_metadata(tmp_path):
    path = export_test_model(nn.Linear(4, 3), TABLE_CONFIG, tmp_path / "a.onnx", round_number=7).path
    session = onnxruntime.InferenceSession(path)
    assert [(tensor.name, tensor.shape) for tensor in session.get_inputs()] == [("input", ["batch", 4])]
    assert [(tensor.name, tensor.shape) for tensor in session.get_outputs()] == [("logits", ["batch", 3])]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["x", "y", "z"]
    assert [metadata[key] for key in ("client_id", "run", "round", "fedbn_format")] == ["a", "default", "7", "2"]
    assert list(tmp_path.iterdir()) == [path]


def test_export_creates_private_file_and_preserves_existing_mode(tmp_path):
    path = export_test_model(nn.Linear(4, 3), TABLE_CONFIG, tmp_path / "a.onnx").path
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    export_test_model(nn.Linear(4, 3), TABLE_CONFIG, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_export_preserves_existing_file_when_verification_fails(tmp_path):
    path = export_test_model(nn.Linear(4, 3), TABLE_CONFIG, tmp_path / "a.onnx").path
    original_content = path.read_bytes()
    random_model = LinearWithActivation(lambda outputs: outputs + torch.rand_like(outputs))
    nan_model = nn.Linear(4, 3)
    nan_model.bias.data[0] = np.nan
    for model, expected_message in ((random_model, "differs from PyTorch"), (nan_model, "diverged")):
        with pytest.raises(FedbnError, match=expected_message):
            export_test_model(model, TABLE_CONFIG, path)
    assert path.read_bytes() == original_content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("relative_path", "options", "expected_message"),
    [
        ("a.onnx", {"bn": "online", "precision": "int8"}, "cannot be combined"),
        ("a.onnx", {"bn": "onlin"}, "did you mean 'online'"),
        ("a.onnx", {"bn": "online"}, "no BatchNorm statistics"),
        ("a.onnx", {"precision": "int8", "dataset": ArrayDataset(make_random_inputs(TABLE_CONFIG, 3))}, "at least 16"),
        ("missing/a.onnx", {}, "does not exist"),
        ("", {}, "not a regular file"),
    ],
)
def test_export_error_names_invalid_option(tmp_path, relative_path, options, expected_message):
    options = {"dataset": ArrayDataset(make_random_inputs(TABLE_CONFIG, 20))} | options
    with pytest.raises(FedbnError, match=expected_message):
        export_test_model(nn.Linear(4, 3), TABLE_CONFIG, tmp_path / relative_path, **options)


def test_export_rejects_online_bn_for_text(tmp_path):
    data_config = DataConfig(kind="text", classes=["x", "y"])
    with pytest.raises(FedbnError, match=r"does not support data\.kind = 'text'"):
        export_test_model(nn.Linear(4, 2), data_config, tmp_path / "a.onnx", bn="online")


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: nn.functional.adaptive_avg_pool1d(x.repeat(1, 3)[:, None, :7], 3)[:, 0],
        torch.asinh,
        torch.sinh,
        torch.expm1,
    ],
)
def test_export_prints_nothing_when_first_exporter_fails(activation, tmp_path, capfd):
    model = LinearWithActivation(activation)
    assert_matches_pytorch(export_test_model(model, TABLE_CONFIG, tmp_path / "a.onnx").path, model, TABLE_CONFIG)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("activation", [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x / x.abs().max()])
def test_export_rejects_dependence_on_batch(activation, tmp_path):
    with pytest.raises(FedbnError, match="depends on the other samples"):
        export_test_model(LinearWithActivation(activation), TABLE_CONFIG, tmp_path / "a.onnx")
