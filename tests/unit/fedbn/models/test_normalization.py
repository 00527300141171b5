import pytest
import torch
from torch import nn

from fedbn.model_factory import build_model
from fedbn.models.introspection import find_batch_norms
from tests.support.trainers import make_sgd_task


@pytest.mark.parametrize(
    ("norm", "reference"),
    [
        ("layer", nn.LayerNorm([8, 4])),
        ("group", nn.GroupNorm(4, 8)),
        ("instance", nn.InstanceNorm1d(8)),
        ("none", nn.Identity()),
    ],
)
def test_build_model_replaces_nested_batch_norm(norm, reference):
    def make_nested_model():
        inner = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 8, 1), nn.BatchNorm1d(8))
        return nn.Sequential(inner, nn.Flatten(), nn.Linear(32, 3))

    model, x = build_model(make_sgd_task("fedavg", model={"norm": norm}), make_nested_model), torch.randn(5, 8, 4)
    assert not find_batch_norms(model)
    torch.testing.assert_close(model[0][2](x), reference(x))
