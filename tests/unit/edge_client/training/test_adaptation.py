import numpy as np
import pytest
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.task import parse_task
from tests.support.trainers import get_shared_tensors, make_trainer

FEATURE_COUNT = 12
DATA_TABLE = {"kind": "table", "features": [f"f{index}" for index in range(FEATURE_COUNT)], "classes": list("xyz")}


def make_model():
    return nn.Sequential(nn.BatchNorm1d(FEATURE_COUNT), nn.Linear(FEATURE_COUNT, 3))


def make_rows(class_indices, signal_scale, seed):
    noise = np.random.default_rng(seed).normal(size=(len(class_indices), FEATURE_COUNT))
    return ArrayDataset((noise + signal_scale * np.eye(FEATURE_COUNT)[class_indices]).astype(np.float32), class_indices)


def finalize_head(train, shared_weight, **train_table):
    """Return the trainer, with a final model whose head starts from `shared_weight` and a zero bias."""
    model_table = {"name": "custom", "pretrained": "unused.safetensors", "trainable": "head"}
    task = parse_task({"data": DATA_TABLE, "model": model_table, "train": train_table})
    trainer = make_trainer(task, data=DatasetSplits(train), model=make_model)
    head = {"1.weight": shared_weight.astype(np.float32), "1.bias": np.zeros(3, np.float32)}
    trainer.finalize_model(get_shared_tensors(trainer) | head, is_late_joiner=False)
    return trainer


def test_client_without_validation_split_improves_head_that_does_not_suit_its_domain():
    class_indices, shared_weight = np.arange(60) % 3, 0.3 * np.eye(3, FEATURE_COUNT, 3)
    trainer = finalize_head(make_rows(class_indices, 5, seed=0), shared_weight)
    assert trainer.validation is None
    assert trainer.evaluate(make_rows(class_indices, 5, seed=1))["accuracy"] > 90


def test_local_head_counts_less_when_cross_validation_finds_no_signal():
    shared_weight = 1000 * np.eye(3, FEATURE_COUNT)
    trainers = (finalize_head(make_rows(np.arange(90) % 3, scale, seed=0), shared_weight) for scale in (8, 0))
    with_signal, without_signal = (1 - trainer.get_tensors()["1.weight"][0, 0] / 1000 for trainer in trainers)
    assert 0 < without_signal < with_signal / 2


def test_validation_split_rejects_blend_that_lowers_its_accuracy(monkeypatch):
    def invert_head(model, tail_inputs, rng):
        model.load_tensors({"1.weight": -model.get_tensors()["1.weight"]})

    monkeypatch.setattr("edge_client.training.adaptation.blend_local_head", invert_head)
    rows = make_rows(np.arange(90) % 3, 5, seed=0)
    trainer = finalize_head(rows, np.eye(3, FEATURE_COUNT), validation_fraction=0.3)
    assert trainer.evaluate(rows)["accuracy"] > 90


@pytest.mark.parametrize("logit_scale", [0.1, 10])
def test_missing_class_with_low_logits_is_recognized_at_any_logit_scale(logit_scale):
    shared_weight = logit_scale * np.eye(3, FEATURE_COUNT)
    trainer = finalize_head(make_rows(np.arange(60) % 2, 8, seed=0), shared_weight)
    np.testing.assert_allclose(trainer.get_tensors()["1.weight"], shared_weight, rtol=1e-6)
    faint_rows = make_rows(np.full(200, 2), 0.5, seed=1)
    assert np.mean(faint_rows.inputs[:, :3].argmax(1) == 2) < 0.6
    assert trainer.evaluate(faint_rows)["accuracy"] > 85
    assert trainer.evaluate(make_rows(np.arange(200) % 2, 8, seed=2))["accuracy"] > 98
