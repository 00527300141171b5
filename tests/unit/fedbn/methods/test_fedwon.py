import torch
from torch import nn

from edge_client.data.datasets import DatasetSplits, select_subset
from fedbn.model_factory import assemble_model, convert_for_inference
from fedbn.models.introspection import find_batch_norms
from fedbn_sim.simulator import run_simulation
from tests.support.tasks import make_image_task
from tests.support.trainers import make_stripe_dataset

TASK = make_image_task(method={"name": "fedwon"})


def test_fedwon_export_has_standard_convolutions_and_equal_outputs():
    model, x = assemble_model(TASK).eval(), 255 * torch.rand(3, 1, 8, 8)
    before = model(x)
    folded_model = convert_for_inference(TASK, model)
    assert {type(layer) for layer in folded_model.modules() if isinstance(layer, nn.Conv2d)} == {nn.Conv2d}
    assert not find_batch_norms(model)
    torch.testing.assert_close(folded_model(x), before)
    assert torch.equal(model(x), before)


def test_fedwon_learns_at_batch_size_one_when_client_has_one_sample():
    source_splits = make_stripe_dataset("b")
    data = {
        "a": make_stripe_dataset("a"),
        "b": DatasetSplits(select_subset(source_splits.train, [0]), source_splits.test),
    }
    result = run_simulation(TASK.with_overrides(train={"batch_size": 1, "lr": 0.005, "augment": []}), data)
    assert result.metrics["a"]["accuracy"] > 90 and result.metrics["b"]["accuracy"] > 90
