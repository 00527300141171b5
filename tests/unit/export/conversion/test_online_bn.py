"""An online file run directly in onnxruntime, without `Predictor`, as a binding for another language would run it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from edge_client.data.datasets import ArrayDataset
from fedbn.config.data import DataConfig
from fedbn.model_factory import build_model
from fedbn.task import parse_task
from tests.support.exports import export_test_model, randomize_batch_norms, run_pytorch

SERIES_CONFIG = DataConfig(kind="series", shape=[2, 8], classes=["x", "y", "z"])
FRAMES = np.random.default_rng(0).normal(3, 2, (40, 2, 8)).astype(np.float32)
LAYER_FACTORIES = {
    "linear": lambda: (nn.Sequential(nn.Flatten(), nn.Linear(16, 5)), nn.BatchNorm1d(5)),
    "conv1d": lambda: (nn.Conv1d(2, 5, 3), nn.BatchNorm1d(5, affine=False)),
    "conv2d": lambda: (nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Conv2d(2, 5, 1)), nn.BatchNorm2d(5)),
    "conv3d": lambda: (nn.Sequential(nn.Unflatten(2, (2, 2, 2)), nn.Conv3d(2, 5, 1)), nn.BatchNorm3d(5)),
}


def export_online_model(layer_type, directory):
    """Return a model with one BatchNorm layer after a layer of `layer_type`, and a session for its online file."""
    model = nn.Sequential(*LAYER_FACTORIES[layer_type](), nn.Flatten())
    model = randomize_batch_norms(model.append(nn.Linear(run_pytorch(model, FRAMES).shape[1], 3)))
    path = export_test_model(model, SERIES_CONFIG, directory / "a.onnx", bn="online", dataset=ArrayDataset(FRAMES)).path
    return model, onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("layer_type", LAYER_FACTORIES)
def test_online_state_pools_stream_with_trained_statistics_of_weight_16(layer_type, batch_size, tmp_path):
    model, session = export_online_model(layer_type, tmp_path)
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    for frames in np.split(FRAMES, len(FRAMES) // batch_size):
        (state,) = session.run(["bn_state_out"], {"input": frames, "bn_state": state})

    activations = run_pytorch(model[0], FRAMES).swapaxes(0, 1).reshape(5, -1).astype(np.float64)
    mean, variance = model[1].running_mean.numpy().copy(), model[1].running_var.numpy().copy()
    pooled_mean = (16 * mean + 40 * activations.mean(1)) / 56
    pooled_variance = (16 * (variance + mean**2) + 40 * (activations**2).mean(1)) / 56 - pooled_mean**2
    np.testing.assert_allclose(state, np.r_[40, pooled_mean - mean, pooled_variance - variance], atol=1e-4)

    model[1].running_mean[:], model[1].running_var[:] = torch.tensor(pooled_mean), torch.tensor(pooled_variance)
    (logits,) = session.run(["logits"], {"input": FRAMES[:2], "bn_state": state})
    np.testing.assert_allclose(logits, run_pytorch(model, FRAMES[:2]), atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38])
def test_online_state_is_unchanged_when_update_is_non_finite(value, tmp_path):
    _, session = export_online_model("conv1d", tmp_path)
    frame, state = FRAMES[:1].copy(), np.zeros(11, np.float32)
    frame[0, 0, 4] = value
    assert not session.run(["bn_state_out"], {"input": frame, "bn_state": state})[0].any()


def test_online_resnet_is_standard_onnx_and_initially_matches_pytorch(tmp_path):
    data_table = {"kind": "image", "shape": [3, 32, 32], "classes": ["x", "y", "z"]}
    task = parse_task({"data": data_table, "model": {"name": "resnet18"}})
    model = randomize_batch_norms(build_model(task))
    images = np.random.default_rng(0).uniform(0, 255, (16, 3, 32, 32)).astype(np.float32)
    path = export_test_model(model, task.data, tmp_path / "a.onnx", bn="online", dataset=ArrayDataset(images)).path
    onnx.checker.check_model(path, full_check=True)
    assert [opset.domain for opset in onnx.load(path).opset_import] == [""]
    state_size = sum(1 + 2 * layer.num_features for layer in model.modules() if isinstance(layer, nn.BatchNorm2d))
    feed = {"input": images[:1], "bn_state": np.zeros(state_size, np.float32)}
    logits, state = onnxruntime.InferenceSession(path).run(["logits", "bn_state_out"], feed)
    np.testing.assert_allclose(logits, run_pytorch(model, images[:1]), rtol=1e-3, atol=1e-3)
    assert np.mean(state != 0) > 0.99
