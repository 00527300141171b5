"""A model for `make_sgd_task` whose forward pass a test defines, and a run that ends in an export."""

from torch import nn

from export import Predictor, export_model
from fedbn_sim.simulator import run_simulation
from tests.support.trainers import make_client_datasets, make_mlp, make_sgd_task


class CallbackModel(nn.Module):
    """Returns `compute_result(self, inputs)`. `self.mlp` maps the inputs to logits, and `attributes` are set on it."""

    def __init__(self, compute_result, **attributes):
        super().__init__()
        self.compute_result = compute_result
        for name, value in attributes.items():
            setattr(self, name, value)
        self.mlp = make_mlp()

    def forward(self, inputs):
        return self.compute_result(self, inputs)


def train_client(source, state_dir):
    """Run three rounds with the client "a", and return its trainer."""
    task = make_sgd_task(rounds={"count": 3}, train={"min_steps": 20})
    return run_simulation(task, make_client_datasets(a=60), model=source, state_dir=state_dir).trainers["a"]


def export_client(source, state_dir):
    return Predictor(export_model("a", state_dir / "a.onnx", model=source, state_dir=state_dir).path)
