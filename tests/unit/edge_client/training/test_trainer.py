import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer
from fedbn.errors import FedbnError
from firmware_profiles.governor import ThermalGovernor
from tests.support.tasks import make_image_task
from tests.support.trainers import (
    PLAIN_SGD,
    get_shared_tensors,
    make_sgd_task,
    make_stripe_dataset,
    make_table_dataset,
    make_trainer,
    read_all_tensors,
)


@pytest.mark.parametrize(("sample_count", "step_count"), [(33, 2), (5, 1), (2, 1)])
def test_trainer_trains_on_few_samples(sample_count, step_count):
    trainer = make_trainer(make_sgd_task(train={"batch_size": 32}), data=make_table_dataset("a", sample_count))
    result = trainer.train_round(1, get_shared_tensors(trainer))
    assert (result.sample_count, result.step_count) == (sample_count, step_count)
    assert 0 <= trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=False)["train_accuracy"] <= 100


@pytest.mark.parametrize(
    ("sample_count", "batch_size", "message"),
    [(1, 32, "has only one"), (0, 32, "no training samples"), (9, 1, "fedwon")],
)
def test_trainer_rejects_batch_too_small_for_batch_norm(sample_count, batch_size, message):
    with pytest.raises(FedbnError, match=message):
        make_trainer(make_sgd_task(train={"batch_size": batch_size}), data=make_table_dataset("a", sample_count))


def test_round_stops_after_at_least_one_step_on_callback_or_budget():
    trainer = make_trainer(make_sgd_task(train={"min_steps": 9}))
    shared_tensors = get_shared_tensors(trainer)
    assert trainer.train_round(1, shared_tensors).step_count == 9
    assert trainer.train_round(1, shared_tensors, budget_s=0).step_count == 1
    assert (
        trainer.train_round(
            1, shared_tensors, on_step=lambda step_count, total_count: (step_count, total_count) != (4, 9)
        ).step_count
        == 4
    )


def test_round_calls_governor_each_step_and_cancellation_ends_pause(monkeypatch):
    callback_results = []
    monkeypatch.setattr(
        ThermalGovernor, "pause_if_hot", lambda self, should_wait: callback_results.append(should_wait())
    )
    trainer = make_trainer(make_sgd_task(train={"min_steps": 9}))
    trainer.train_round(1, get_shared_tensors(trainer), on_step=lambda step_count, total_count: step_count < 3)
    assert callback_results == [True, True, False]


def test_round_preserves_global_rng_state_and_input_data():
    data = make_stripe_dataset("a")
    pixels = ArrayDataset(data.train.inputs.astype(np.float32), data.train.targets)
    trainer = Trainer(make_image_task(), DatasetSplits(pixels), client_id="a")
    state, before = torch.get_rng_state(), copy.deepcopy(pixels.inputs)
    trainer.train_round(1, get_shared_tensors(trainer))
    assert torch.equal(state, torch.get_rng_state()) and np.array_equal(before, pixels.inputs)


def test_trainer_ignores_positional_embedding_in_fan_in():
    def make_model_with_positions():
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        model.positions = nn.Parameter(torch.zeros(1, 197, 768))
        return model

    trainer = make_trainer(
        make_image_task(model={"name": "custom"}), data=make_stripe_dataset("a"), model=make_model_with_positions
    )
    assert trainer.hyperparameters.lr == 0.05


@pytest.mark.parametrize(("train", "lr"), [({}, 0.05 / 4), ({"lr": 0.05}, 0.05)])
def test_trainer_lowers_lr_for_large_fan_in_unless_overridden(train, lr):
    def make_wide_model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 3))

    one_step = {key: value for key, value in PLAIN_SGD.items() if key != "lr"} | train
    trainer = make_trainer(
        make_image_task(model={"name": "custom"}, train=one_step), data=make_stripe_dataset("a"), model=make_wide_model
    )
    reference, (x, y) = copy.deepcopy(trainer.model).train(), read_all_tensors(trainer.data.train)
    functional.cross_entropy(reference(x.float()), y).backward()
    trainer.train_round(1, get_shared_tensors(trainer))
    torch.testing.assert_close(trainer.model[3].weight, reference[3].weight - lr * reference[3].weight.grad)
