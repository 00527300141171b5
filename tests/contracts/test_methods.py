"""Properties of every entry of `METHODS`, with the default hyperparameters and codec."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from edge_client.training.trainer import Trainer
from export import export_model
from fedbn.methods.registry import METHODS
from fedbn_sim.simulator import run_simulation
from tests.support.tasks import make_image_task
from tests.support.trainers import (
    copy_tensors,
    get_changed_names,
    get_shared_tensors,
    make_stripe_dataset,
    read_all_tensors,
)

VARIANTS = {
    **{name: {"method": {"name": name}} for name in METHODS},
    "fedbn with every option": {"method": {"local_head": True, "proximal_mu": 0.01, "finetune_epochs": 1}},
    **{f"{norm} norm": {"method": {"name": "fedavg"}, "model": {"norm": norm}} for norm in ("group", "instance")},
}
LOCAL_NORM_VARIANTS = {"fedbn", "local", "fedwon", "fedbn with every option", "group norm", "instance norm"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_method_learns_and_export_matches_model(variant, tmp_path):
    task = make_image_task(rounds={"count": 4}, train={"min_steps": 4, "augment": ["light"]}).with_overrides(
        **VARIANTS[variant]
    )
    data = {client_id: make_stripe_dataset(client_id) for client_id in "ab"}
    result = run_simulation(task, data, state_dir=tmp_path)
    assert result.metrics["a"]["accuracy"] > 60

    x = read_all_tensors(data["a"].test)[0].float()
    session = onnxruntime.InferenceSession(export_model("a", tmp_path / "a.onnx", state_dir=tmp_path).path)
    with torch.no_grad():
        expected = result.trainers["a"].model(x)
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_method_reproduces_round_and_final_model_after_restart(variant):
    task = make_image_task(train={"min_steps": 2}).with_overrides(**VARIANTS[variant])
    uninterrupted, restarted = (Trainer(task, make_stripe_dataset("a", 12), client_id="a") for _ in range(2))
    uninterrupted.train_round(1, get_shared_tensors(uninterrupted))
    shared_tensors = get_shared_tensors(uninterrupted)
    original_shared = copy_tensors(shared_tensors)
    restarted.restore_local_state(uninterrupted.get_local_state())
    torch.manual_seed(1)
    assert uninterrupted.train_round(3, shared_tensors).loss == restarted.train_round(3, shared_tensors).loss
    assert uninterrupted.finalize_model(shared_tensors, is_late_joiner=False) == restarted.finalize_model(
        shared_tensors, is_late_joiner=False
    )
    assert not get_changed_names(uninterrupted.get_tensors(), restarted.get_tensors())
    assert not get_changed_names(original_shared, shared_tensors)

    # Clients use `is_shared` to decide whether --share-norm is required, so it must cover every uploaded tensor.
    method, signature = uninterrupted.method, uninterrupted.signature
    shares_norm = any(method.is_shared(tensor) and tensor.is_norm_state for tensor in signature)
    assert shares_norm == (variant not in LOCAL_NORM_VARIANTS)
    for round_number in (1, 2, 3):
        assert all(method.is_shared(tensor) for tensor in signature if method.is_uploaded(tensor, round_number))
        assert shares_norm or not method.get_extra_tensors(signature, round_number)


def test_method_registry_does_not_import_torch():
    code = "import sys, fedbn.methods.registry, fedbn.task; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
