"""Trains each task type with a real `Trainer` and compares its loss and metrics with independent results."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer
from fedbn.task import parse_task
from tests.support.trainers import (
    PLAIN_SGD,
    get_shared_tensors,
    make_sgd_task,
    make_table_dataset,
    make_trainer,
    read_all_tensors,
)

TABLE = {"kind": "table", "features": ["a", "b"]}


def train_local_model(data_table, model, x, y, round_count=10, **train):
    task = {"data": data_table, "model": {"name": model}, "method": {"name": "local"}, "train": train}
    train_count = len(x) // 2
    data = DatasetSplits(ArrayDataset(x[:train_count], y[:train_count]), ArrayDataset(x[train_count:], y[train_count:]))
    trainer = Trainer(parse_task(task | {"rounds": {"count": round_count}}), data, client_id="a")
    for round_number in range(1, round_count + 1):
        trainer.train_round(round_number, {})
    return trainer, trainer.finalize_model({}, is_late_joiner=False)


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_classification_metrics_match_scikit_learn_when_class_is_absent():
    trainer = make_trainer(make_sgd_task(train={"batch_size": 7}))
    x, y = read_all_tensors(make_table_dataset("b", 90).train)
    x, y = x[y != 1], y[y != 1]
    predicted = trainer.model.eval()(x).argmax(1)
    assert trainer.evaluate(ArrayDataset(x.numpy(), y.numpy())) == {
        "accuracy": pytest.approx(100 * metrics.accuracy_score(y, predicted)),
        "balanced_accuracy": pytest.approx(100 * metrics.balanced_accuracy_score(y, predicted)),
    }


def test_logit_adjustment_improves_balanced_accuracy():
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.03).astype(np.int64)
    x = (rng.normal(size=(3000, 2)) + 1.3 * y[:, None]).astype(np.float32)
    table = TABLE | {"classes": ["fine", "fraud"]}
    unbalanced, balanced = (train_local_model(table, "mlp", x, y, 4, **keys)[1] for keys in ({"balance": 0}, {}))
    assert balanced["balanced_accuracy"] > unbalanced["balanced_accuracy"] + 5
    assert balanced["accuracy"] > 85


def test_regression_learns_targets_in_original_units():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(300, 2)) * [1000, 0.01] + [50_000, 0]).astype(np.float32)
    y = (10 * x[:, :1] + 500_000 * x[:, 1:]).astype(np.float32)
    trainer, actual = train_local_model(
        TABLE | {"targets": ["price"], "ranges": {"price": [4.7e5, 5.3e5]}}, "mlp", x, y
    )
    predicted = trainer.model(torch.from_numpy(x[150:])).detach()
    assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(y[150:], predicted), 1e-3)
    assert actual["rmse"] == pytest.approx(metrics.root_mean_squared_error(y[150:], predicted), 1e-3)
    assert actual["rmse"] < 0.25 * y.std()


def test_restore_local_state_refits_scaler_to_current_data():
    task = parse_task({"data": TABLE | {"classes": ["no", "yes"]}, "model": {"name": "mlp"}})
    x, y = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32), np.arange(50) % 2
    original, shifted = (Trainer(task, DatasetSplits(ArrayDataset(rows, y)), client_id="a") for rows in (x, x + 1000))
    shifted.restore_local_state(original.get_local_state())
    logits = [
        trainer.model.eval()(torch.from_numpy(trainer.data.train.inputs)).detach() for trainer in (original, shifted)
    ]
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_next_word_loss_and_metrics_ignore_padding():
    class Bigram(nn.Embedding):
        def __init__(self):
            super().__init__(8, 3)

    tables = {"data": {"kind": "text", "shape": [4], "vocabulary": list("abc")}, "model": {"name": "custom"}}
    task = parse_task(tables | {"method": {"name": "local"}, "train": PLAIN_SGD})
    x, y = np.array([[2, 3, 0, 0], [4, 2, 3, 0]]), np.array([[1, -100, -100, -100], [0, 1, -100, -100]])
    trainer = Trainer(task, DatasetSplits(ArrayDataset(x, y)), client_id="a", model=Bigram)
    logits, words = trainer.model.weight[[2, 4, 2]].detach(), torch.tensor([1, 0, 1])
    nll = functional.cross_entropy(logits, words)
    assert trainer.evaluate(trainer.data.train) == {
        "accuracy": pytest.approx(100 * (logits.argmax(1) == words).float().mean().item()),
        "perplexity": pytest.approx(nll.exp().item(), 1e-5),
    }
    assert trainer.train_round(1, {}).loss == pytest.approx(nll.item(), 1e-5)


def test_custom_loss_is_minimized_and_custom_metric_is_reported():
    class CustomLossModel(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)

        def loss(self, outputs, targets):
            return (outputs - 7).square().mean()

        def metric(self, outputs, targets):
            return outputs.mean()

    trainer = make_trainer(make_sgd_task("fedavg", train={"min_steps": 300}), model=CustomLossModel)
    trainer.train_round(1, get_shared_tensors(trainer))
    assert trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=False)["train_metric"] == pytest.approx(
        7, abs=0.3
    )
