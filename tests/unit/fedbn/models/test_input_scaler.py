import numpy as np
import pytest
import torch

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from export import Predictor, export_model
from fedbn.models.input_scaler import StandardScaler
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation

TABLE = {"kind": "table", "features": ["temperature", "load"], "classes": ["ok", "fault"]}
SERIES = {"kind": "series", "shape": [2, 32], "classes": ["ok", "fault"]}


def make_samples(data_table, sample_count, seed):
    """Return inputs whose first channel determines the class: by its level in a table, by its frequency in a series."""
    rng, labels = np.random.default_rng(seed), np.arange(sample_count) % 2
    inputs = rng.normal(size=(sample_count, *data_table.get("shape", [2]))).astype(np.float32)
    if data_table is TABLE:
        inputs[:, 0] += 60 + 10 * labels
    else:
        inputs[:, 0] += 5 * np.sin(np.arange(32) * (0.3 + labels[:, None]) + rng.uniform(0, 6, (sample_count, 1)))
    return inputs, labels


@pytest.mark.parametrize(
    ("data_table", "model_name", "index", "value"),
    [
        (TABLE, "mlp", np.s_[7, 0], -9999),
        (TABLE, "mlp", np.s_[::9, 0], 65535),
        (TABLE, "mlp", np.s_[3:6], 3e38),
        (SERIES, "cnn-1d", np.s_[7, 0, 5], 1e9),
        (SERIES, "cnn-1d", np.s_[4:7], -32768),
    ],
)
def test_exported_model_is_accurate_despite_sensor_glitch(data_table, model_name, index, value, tmp_path):
    inputs, labels = make_samples(data_table, 160, seed=0)
    inputs[index] = value
    task = parse_task({"data": data_table, "model": {"name": model_name}, "rounds": {"count": 4}})
    result = run_simulation(task, {"a": DatasetSplits(ArrayDataset(inputs, labels))}, state_dir=tmp_path)
    predictor = Predictor(export_model("a", tmp_path / "a.onnx", state_dir=tmp_path).path)
    test_inputs, test_labels = make_samples(data_table, 200, seed=1)
    assert (predictor.logits(test_inputs).argmax(1) == test_labels).mean() >= 0.99
    expected_logits = result.trainers["a"].model(torch.from_numpy(inputs)).detach()
    np.testing.assert_allclose(predictor.logits(inputs), expected_logits, atol=1e-3)


def test_scaler_matches_numpy_without_extreme_values():
    rows = np.random.default_rng(0).normal(1000, 3, (100, 4)).astype(np.float32)
    rows[::3, 0], rows[:, 1], rows[:, 2] = np.nan, 5, np.nan
    scaler = StandardScaler([True, True, True, False])
    scaler.fit_local(torch.from_numpy(rows).split(32))
    assert scaler.mean.tolist() == pytest.approx([np.nanmean(rows[:, 0]), 5, 0, 0])
    assert scaler.deviation.tolist() == pytest.approx([np.nanstd(rows[:, 0]), 1, 1, 1], rel=1e-4)
    assert scaler.limit is None


def test_scaler_bounds_glitch_in_data_larger_than_its_sample():
    windows = torch.randn(300, 1, 10_000, generator=torch.Generator().manual_seed(0))
    windows[150:] += 2
    windows[0, 0, 0] = 1e12
    scaler = StandardScaler([True])
    scaler.fit_local(windows.split(32))
    assert (scaler.mean.item(), scaler.deviation.item()) == pytest.approx((1, 2**0.5), abs=0.01)
    assert scaler(windows[:1]).max() == pytest.approx(16)
