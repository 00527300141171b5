from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.torch_version import TorchVersion

from fedbn.errors import FedbnError
from fedbn.models.pretrained import load_pretrained_weights
from fedbn_sim.simulator import run_simulation
from tests.support.exports import randomize_batch_norms
from tests.support.trainers import make_client_datasets, make_mlp, make_sgd_task


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.safetensors", save_file),
        ("w.pt", torch.save),
        ("w.ckpt", lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path)),
        ("w.pth", lambda state, path: torch.save({f"module.{key}": value for key, value in state.items()}, path)),
    ],
)
def test_checkpoint_formats_load_except_mismatched_head(tmp_path, caplog, name, save):
    pretrained, model = randomize_batch_norms(make_mlp()), make_mlp()
    pretrained[3] = nn.Linear(6, 1000)
    save(pretrained.state_dict(), tmp_path / name)
    load_pretrained_weights(tmp_path / name, model)
    torch.testing.assert_close(model[:3].state_dict(), pretrained[:3].state_dict())
    assert not caplog.text  # a new head is expected


def test_clients_start_from_pretrained_batch_norm_parameters(tmp_path):
    pretrained = randomize_batch_norms(make_mlp())
    save_file(pretrained.state_dict(), tmp_path / "w.safetensors")
    task = make_sgd_task(train={"lr": 1e-9}, rounds={"count": 1})
    result = run_simulation(task, make_client_datasets(a=8, b=8), model=make_mlp, init=tmp_path / "w.safetensors")
    for trainer in result.trainers.values():
        torch.testing.assert_close(dict(trainer.model.named_parameters()), dict(pretrained.named_parameters()))


def test_checkpoint_error_names_cause(tmp_path):
    torch.save(make_mlp(), tmp_path / "pickled.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    torch.save(make_mlp().state_dict() | {"0.bias": torch.full((6,), torch.nan)}, tmp_path / "nan.pt")
    for name, message in {
        "pickled": "never loaded",
        "other": "another architecture",
        "nan": "0.bias",
        "no": "not a file",
    }.items():
        with pytest.raises(FedbnError, match=message):
            load_pretrained_weights(tmp_path / f"{name}.pt", make_mlp())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensors: {"state_dict": {f"_orig_mod.module.{name}": value for name, value in tensors.items()}},
        lambda tensors: {"loss.weight": torch.ones(3)} | {f"model.{name}": value for name, value in tensors.items()},
        lambda tensors: {name.replace("0.", "0._orig_mod."): value for name, value in tensors.items()},
        lambda tensors: {"args": Namespace(lr=1), "state": {"net": tensors, "ema": make_mlp().state_dict()}},
    ],
)
def test_checkpoint_loads_under_any_wrapper(tmp_path, wrap):
    source, model = make_mlp(), make_mlp()
    torch.save(wrap(source.state_dict()), tmp_path / "wrapped.pt")
    load_pretrained_weights(tmp_path / "wrapped.pt", model)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_pickled_checkpoint_is_refused_with_vulnerable_torch(tmp_path, monkeypatch):
    torch.save(make_mlp().state_dict(), tmp_path / "weights.pt")
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1"))
    with pytest.raises(FedbnError, match=r"convert it to \.safetensors"):
        load_pretrained_weights(tmp_path / "weights.pt", make_mlp())
