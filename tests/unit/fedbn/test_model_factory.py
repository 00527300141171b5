import pytest
import torch

from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from tests.support.trainers import (
    make_mlp,
    make_sgd_task,
)


def test_build_model_never_executes_file_named_only_by_task(tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(FedbnError, match="never loaded from the network"):
        build_model(make_sgd_task(model={"name": f"{tmp_path / 'net.py'}:build"}))
    assert not (tmp_path / "ran").exists()


def test_build_model_initializes_weights_from_seed():
    first, repeated, other = (build_model(make_sgd_task(seed=seed), make_mlp)[0].weight for seed in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
