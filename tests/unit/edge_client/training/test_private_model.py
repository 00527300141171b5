import os

import numpy as np
import pytest
import torch
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.errors import ModelError
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.pretrained import make_backbone, make_pretrained_task
from tests.support.trainers import (
    copy_tensors,
    get_changed_names,
    get_shared_tensors,
    make_mlp,
    make_stripe_dataset,
    make_trainer,
    read_all_tensors,
)

CLASSES = {"classes": list("xyz")}
TABLE = {"kind": "table", "features": list("abcd")}
TABLE_RANGES = dict.fromkeys("abcd", (-2, 2))
IMAGE = {"kind": "image", "shape": [1, 8, 8]} | CLASSES
CASES = {
    "image": (IMAGE, {"name": "cnn-small"}, {}),
    "image with BatchNorm": (IMAGE, {"name": "cnn-small", "norm": "batch"}, {}),
    "series": ({"kind": "series", "shape": [1, 32]} | CLASSES, {"name": "cnn-1d"}, {"channel 0": (-2, 2)}),
    "table": (TABLE | CLASSES, {"name": "mlp"}, TABLE_RANGES),
    "regression": (TABLE | {"targets": ["y"], "ranges": {"y": [-2, 2]}}, {"name": "mlp"}, TABLE_RANGES),
    "text": ({"kind": "text", "shape": [6], "buckets": 16} | CLASSES, {"name": "transformer"}, {}),
    "next word": ({"kind": "text", "shape": [6], "vocabulary": list("abcdefgh")}, {"name": "lstm"}, {}),
}


class NoiselessMechanism:
    """Uses every sample, and records the sum."""

    def compute_noisy_sum(self, *arguments):
        self.total = SampledGaussian(1, 0).compute_noisy_sum(*arguments)
        return self.total


def make_private_task(data_table, model_table, ranges):
    tables = {"data": data_table, "model": model_table, "train": {"min_steps": 1, "clip_norm": 0.01}}
    return parse_task(tables | {"privacy": {"epsilon": 8, "ranges": ranges}})


def make_arrays(task, sample_count):
    """Return random samples, of which the last is an outlier and the only one of its class."""
    rng, data = np.random.default_rng(0), task.data
    shape = (sample_count, *data.input_shape)
    inputs = rng.integers(3, 8, shape) if data.kind == "text" else rng.normal(size=shape).astype(np.float32)
    inputs[-1] = 2 if data.kind == "text" else 200
    target_shape, dtype = data.get_task_type().get_target_spec(data.input_shape)
    targets = rng.integers(2, size=(sample_count, *target_shape)).astype(dtype)
    targets[-1] = 2
    return inputs, targets


def train_without_noise(task, inputs, targets, model=None):
    trainer = make_trainer(task, data=DatasetSplits(ArrayDataset(inputs, targets)), model=model)
    mechanism = NoiselessMechanism()
    result = trainer.train_private_round(get_shared_tensors(trainer), mechanism, lambda *_: True)
    return mechanism.total, result, trainer


@pytest.mark.parametrize("case", CASES)
def test_added_sample_changes_only_its_own_clipped_gradient(case):
    task = make_private_task(*CASES[case])
    inputs, targets = make_arrays(task, 9)
    total, result, trainer = train_without_noise(task, inputs, targets)
    smaller_total, smaller_result, smaller_trainer = train_without_noise(task, inputs[:-1], targets[:-1])
    assert np.linalg.norm(total - smaller_total) == pytest.approx(1, abs=1e-9)
    assert result == smaller_result
    trained_names = {tensor.name for tensor in trainer.signature if tensor.role == "weight"}
    changed_names = get_changed_names(trainer.get_tensors(), smaller_trainer.get_tensors())
    assert changed_names and changed_names <= trained_names - {"units.fleet_statistics"}


def test_step_follows_the_sum_of_clipped_sample_gradients():
    task = make_private_task(TABLE | CLASSES, {"name": "custom"}, {})
    task = task.with_overrides(train={"clip_norm": 1.5, "lr": 0.01})
    inputs, targets = make_arrays(task, 9)
    model = make_mlp().eval()
    parameters = [*model[0].parameters(), *model[3].parameters()]
    expected = 0
    for row, target in zip(*read_all_tensors(ArrayDataset(inputs, targets)), strict=True):
        model.zero_grad()
        nn.functional.cross_entropy(model(row[None]), target[None]).backward()
        nn.utils.clip_grad_norm_(parameters, 1.5)
        expected += torch.cat([parameter.grad.flatten() for parameter in parameters]).numpy()
    tensors = train_without_noise(task, inputs, targets, model)[2].get_tensors()
    tensor_names = "0.weight", "0.bias", "3.weight", "3.bias"
    step = np.concatenate([(model.state_dict()[name].numpy() - tensors[name]).ravel() for name in tensor_names])
    assert step == pytest.approx(0.01 * expected / np.sqrt(np.mean(expected**2)), abs=1e-6)


@pytest.mark.parametrize("mechanism", [SampledGaussian(1, 1), SampledGaussian(0.5, 0)], ids=["noise", "sampling"])
def test_randomness_does_not_follow_from_any_seed(mechanism):
    task = make_private_task(TABLE | CLASSES, {"name": "custom"}, {})
    data, results = DatasetSplits(ArrayDataset(*make_arrays(task, 60))), []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        trainer = make_trainer(task, data=data)
        trainer.train_private_round(get_shared_tensors(trainer), mechanism, lambda *_: True)
        results.append(copy_tensors(trainer.get_tensors()))
    assert "3.weight" in get_changed_names(*results)


class FittedLayer(nn.Identity):
    def fit_local(self, batches):
        pass


class RunningMaximum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("maximum", torch.ones(()))

    def forward(self, x):
        self.maximum = self.maximum.maximum(x.abs().max())
        return x / self.maximum


@pytest.mark.parametrize(("layer_class", "message"), [(FittedLayer, "fit_local hook"), (RunningMaximum, "'0.maximum'")])
@pytest.mark.parametrize("outlier_shift", [0, 4], ids=["in the first forward pass", "in a step"])
def test_custom_model_that_couples_samples_is_refused(layer_class, message, outlier_shift):
    task = make_private_task(TABLE | CLASSES, {"name": "custom"}, {})
    inputs, targets = make_arrays(task, 9)
    inputs[:-1], inputs[-1] = 0, 1e9
    inputs = np.roll(inputs, outlier_shift, axis=0)
    with pytest.raises(ModelError, match=message):
        train_without_noise(task, inputs, targets, lambda: nn.Sequential(layer_class(), nn.Linear(4, 3)))


def test_private_fleet_learns_from_inputs_that_need_scaling(monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
    privacy = {"epsilon": 8, "ranges": dict.fromkeys("abcd", (980, 1020))}
    task = parse_task({"data": TABLE | CLASSES, "model": {"name": "mlp"}, "rounds": {"count": 3}, "privacy": privacy})
    rows = np.random.default_rng(0).normal(1000, 10, (3, 200, 4)).astype(np.float32)
    test, *trains = (ArrayDataset(inputs, inputs[:, :3].argmax(1)) for inputs in rows)
    result = run_simulation(task, {name: DatasetSplits(train, test) for name, train in zip("ab", trains, strict=True)})
    assert result.metrics["a"]["accuracy"] > 70


def test_pretrained_model_uploads_only_its_head_and_no_moments(tmp_path):
    task = make_pretrained_task(tmp_path, privacy={"epsilon": 8}, rounds={"count": 1})
    result = run_simulation(task, {name: make_stripe_dataset(name, 20) for name in "ab"}, model=make_backbone)
    trainer = result.trainers["a"]
    assert [tensor.name for tensor in trainer.method.get_update_layout(trainer.signature, 1)] == ["6.weight", "6.bias"]
