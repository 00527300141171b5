"""Properties of the built-in models, on synthetic data that their defaults were not tuned on."""

import numpy as np
import pytest
import torch

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.model_factory import build_model
from fedbn.models.registry import BUILT_IN_MODELS, list_models
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.models import get_data_table, make_random_inputs
from tests.support.tasks import make_image_task


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_model_supports_its_modality_and_returns_task_output_shape(name):
    task = parse_task({"data": get_data_table(name), "model": {"name": name}})
    assert name in list_models(task.data)
    with torch.no_grad():
        outputs = build_model(task).eval()(torch.from_numpy(make_random_inputs(task.data, 2)))
    assert outputs.shape == (2, *task.data.output_shape)
    assert outputs.isfinite().all()


def compute_mean_accuracy(task, samples, train_count):
    data = {
        client_id: DatasetSplits(
            ArrayDataset(x[:train_count], y[:train_count]), ArrayDataset(x[train_count:], y[train_count:])
        )
        for client_id, (x, y) in samples.items()
    }
    return np.mean([metrics["accuracy"] for metrics in run_simulation(task, data).metrics.values()])


def test_mlp_learns_feature_interaction_with_default_hyperparameters():
    table = {"kind": "table", "features": list("abcdef"), "classes": ["unlike", "alike"]}
    rows = np.random.default_rng(7).standard_normal((2, 600, 6), np.float32)
    samples = {name: (x, (x[:, 2] * x[:, 4] > 0).astype(np.int64)) for name, x in zip("ab", rows, strict=True)}
    assert compute_mean_accuracy(parse_task({"data": table, "model": {"name": "mlp"}}), samples, 200) > 88


def test_cnn_small_learns_classes_that_differ_only_in_color():
    images = {"kind": "image", "shape": [3, 12, 12], "classes": ["red", "green", "blue"]}
    task = parse_task({"data": images, "model": {"name": "cnn-small"}, "rounds": {"count": 4}})
    labels = np.arange(120) % 3
    tinted = np.random.default_rng(0).integers(60, 140, (2, 120, 3, 12, 12)) + 60 * np.eye(3)[labels][..., None, None]
    samples = {name: (x.astype(np.uint8), labels) for name, x in zip("ab", tinted, strict=True)}
    assert compute_mean_accuracy(task, samples, 60) > 95


@pytest.mark.parametrize(
    ("name", "image_size", "classes", "expected_count"),
    [("resnet18", 224, 1000, 11_689_512), ("mobilenet-v2", 224, 1000, 3_504_872), ("fedbn-digits", 28, 10, 14_219_210)],
)
def test_model_has_published_parameter_count(name, image_size, classes, expected_count):
    task = make_image_task(
        data={"shape": [3, image_size, image_size], "classes": list(range(classes))}, model={"name": name}
    )
    assert sum(parameter.numel() for parameter in build_model(task).parameters()) == expected_count
