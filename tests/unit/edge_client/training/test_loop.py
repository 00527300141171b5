import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedbn.errors import FedbnError
from fedbn.models.introspection import get_arrays
from tests.support.trainers import (
    copy_tensors,
    get_changed_names,
    get_shared_tensors,
    make_mlp,
    make_sgd_task,
    make_trainer,
    read_all_tensors,
)


@pytest.mark.parametrize(
    ("train", "reference"),
    [
        ({"momentum": 0.9}, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        ({"momentum": 0}, torch.optim.SGD),
        ({"momentum": 0.9, "optimizer": "adam"}, torch.optim.AdamW),
    ],
)
def test_steps_match_torch_optimizer_schedule_and_clipping(train, reference):
    settings = {"min_steps": 5, "weight_decay": 0.1, "clip_norm": 0.3, "schedule": "cosine", "norm_lr_scale": 3}
    # The gradient of a bias before BatchNorm is only rounding error, which Adam would amplify.
    model = nn.Sequential(nn.Linear(4, 6, bias=False), *make_mlp()[1:])
    trainer = make_trainer(make_sgd_task(train=train | settings, rounds={"count": 1}), model=model)
    groups = [
        {"params": [model[0].weight, model[3].weight], "lr": 0.1, "weight_decay": 0.1},
        {"params": [model[3].bias], "lr": 0.1, "weight_decay": 0},
        {"params": model[1].parameters(), "lr": 0.3, "weight_decay": 0},
    ]
    optimizer = reference(groups)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    x, y = read_all_tensors(trainer.data.train)
    for _ in range(5):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        cosine.step()
    trainer.train_round(1, get_shared_tensors(trainer))
    for name, expected in get_arrays(model).items():
        np.testing.assert_allclose(trainer.get_tensors()[name], expected, atol=2e-4)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_divergence_error_names_remedy():
    trainer = make_trainer(make_sgd_task("fedavg", train={"lr": 1e30, "min_steps": 9}))
    with pytest.raises(FedbnError, match=r"diverged.*lower train\.lr"):
        trainer.train_round(1, get_shared_tensors(trainer))


def test_loop_skips_frozen_parameters_and_applies_sparse_gradients():
    class SparseEmbeddingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rest = nn.Embedding(2, 4, sparse=True), make_mlp()
            self.rest[0].requires_grad_(False)

        def forward(self, x):
            return self.rest(x + self.table((x[:, 0] > x[:, 1]).long()))

    trainer = make_trainer(
        make_sgd_task(train={"momentum": 0.9, "weight_decay": 0.1, "min_steps": 2}), model=SparseEmbeddingModel
    )
    before = copy_tensors(trainer.get_tensors())
    trainer.train_round(1, get_shared_tensors(trainer))
    changed_names = get_changed_names(before, trainer.get_tensors())
    assert "table.weight" in changed_names and "rest.0.weight" not in changed_names
