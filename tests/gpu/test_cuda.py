"""`make test-gpu`: training on CUDA, compared with the CPU and with onnxruntime."""

import numpy as np
import pytest
import torch
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from export import Predictor, export_model
from fedbn.methods.registry import METHODS
from fedbn.models.introspection import get_signature
from fedbn.models.registry import BUILT_IN_MODELS
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.models import TiedWeightsModel, get_data_table, make_random_inputs
from tests.support.tasks import make_image_task
from tests.support.trainers import (
    PLAIN_SGD,
    get_changed_names,
    get_shared_tensors,
    make_client_datasets,
    make_mlp,
    make_sgd_task,
    make_stripe_dataset,
    make_trainer_factory,
)

HALF_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(autouse=True)
def require_gpu():
    assert torch.cuda.is_available(), "CUDA is not available to torch"


def make_task_and_data(name, sample_count=32, **train):
    task = parse_task({"data": get_data_table(name), "model": {"name": name}, "train": train})
    x = make_random_inputs(task.data, sample_count)
    is_next_word = task.data.get_task_type().has_sequence_output
    y = np.where(x > 0, x - 1, -100) if is_next_word else np.arange(sample_count) % 3
    return task.with_overrides(rounds={"count": 2}), DatasetSplits(ArrayDataset(x, y))


def assert_export_matches_model(result, x, directory, **options):
    trained_model = result.trainers["a"].model
    with torch.no_grad():
        expected = trained_model(torch.tensor(x, device="cuda")).cpu().numpy()
    actual = Predictor(export_model("a", directory / "a.onnx", state_dir=directory, **options).path).logits(x)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("name", ["cnn-small", "fedbn-digits", "cnn-1d", "mlp"])
def test_float32_step_matches_cpu(name):
    task, data = make_task_and_data(name, **PLAIN_SGD, precision="fp32")

    def run_step(device):
        trainer = make_trainer_factory(device)(task, data, client_id="a")
        for layer in trainer.model.modules():
            if isinstance(layer, nn.Dropout):  # the CPU and CUDA generators differ
                layer.p = 0
        initial_tensors = get_shared_tensors(trainer)
        loss = trainer.train_round(1, initial_tensors).loss
        return loss, np.concatenate(
            [(tensor - initial_tensors[key]).ravel() for key, tensor in get_shared_tensors(trainer).items()]
        )

    (loss, delta), (cpu_loss, cpu_delta) = run_step("cuda"), run_step("cpu")
    assert loss == pytest.approx(cpu_loss, rel=1e-5)
    assert np.linalg.norm(delta - cpu_delta) < 0.01 * np.linalg.norm(cpu_delta)


@pytest.mark.parametrize("precision", HALF_DTYPES)
@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_model_learns_and_reproduces_round_after_restart(name, precision):
    task, data = make_task_and_data(name, precision="profile", augment=[], min_steps=20)
    uninterrupted, restarted = (make_trainer_factory("cuda", precision)(task, data, client_id="a") for _ in range(2))
    assert uninterrupted._local_model.runner.accelerator.half_dtype == HALF_DTYPES[precision]
    first = uninterrupted.train_round(1, get_shared_tensors(uninterrupted))
    shared_tensors = get_shared_tensors(uninterrupted)
    restarted.restore_local_state(uninterrupted.get_local_state())
    assert (
        uninterrupted.train_round(2, shared_tensors).loss == restarted.train_round(2, shared_tensors).loss < first.loss
    )
    assert not get_changed_names(uninterrupted.get_tensors(), restarted.get_tensors())


@pytest.mark.parametrize("name", ["resnet18", "cnn-1d", "mlp", "transformer", "lstm"])
def test_export_matches_gpu_model_for_each_modality(name, tmp_path):
    task, data = make_task_and_data(name, precision="mixed")
    result = run_simulation(task, {"a": data}, state_dir=tmp_path, trainer_factory=make_trainer_factory("cuda", "bf16"))
    assert_export_matches_model(result, data.train.inputs, tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_method_learns_in_half_precision_and_export_matches_model(method, precision, tmp_path):
    task = make_image_task(method={"name": method}, rounds={"count": 4}, train={"min_steps": 4, "augment": ["light"]})
    data = {client_id: make_stripe_dataset(client_id) for client_id in "ab"}
    result = run_simulation(task, data, state_dir=tmp_path, trainer_factory=make_trainer_factory("cuda", precision))
    assert result.metrics["a"]["accuracy"] > 60
    assert_export_matches_model(result, data["a"].test.inputs.astype(np.float32), tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("unit", [1, 100], ids=["hPa", "Pa"])
def test_default_precision_resolves_small_changes_in_large_values(unit, precision):
    delta = np.random.default_rng(0).normal(0, 0.3, (400, 4)).astype(np.float32)
    x, y = (1013 + delta) * unit, delta[:, :3].argmax(1)
    data = DatasetSplits(ArrayDataset(x[:200], y[:200]), ArrayDataset(x[200:], y[200:]))
    task = make_sgd_task(train={"min_steps": 50}, rounds={"count": 2})
    result = run_simulation(task, {"a": data}, model=make_mlp, trainer_factory=make_trainer_factory("cuda", precision))
    assert result.metrics["a"]["accuracy"] > 80


def test_move_to_gpu_preserves_roles_and_ties():
    def make_model_with_view():
        model = TiedWeightsModel()
        model.partial_view = nn.Parameter(model.non_affine_norm.running_var[2:], requires_grad=False)
        model.register_buffer("grid", torch.arange(3.0).expand(4, -1))
        return model

    trainer = make_trainer_factory("cuda")(
        make_sgd_task(), make_client_datasets(a=20)["a"], client_id="a", model=make_model_with_view
    )
    assert trainer.signature == get_signature(make_model_with_view())
    trainer.train_round(1, get_shared_tensors(trainer))
    trainer.restore_local_state(trainer.get_local_state())
    model = trainer.model
    assert model.grid.tolist() == [[0, 1, 2]] * 4
    assert (
        model.tied_buffer.is_cuda
        and model.tied_buffer.any()
        and torch.equal(model.tied_buffer, model.non_affine_norm.running_mean)
    )
    assert torch.equal(model.partial_view, model.non_affine_norm.running_var[2:])


def test_gpu_module_trains_with_cpu_client_and_exports(tmp_path):
    def make_trainer_by_client(task, data, *, client_id, **settings):
        return make_trainer_factory("cuda" if client_id == "a" else "cpu")(task, data, client_id=client_id, **settings)

    model, data = make_mlp().cuda(), make_client_datasets(a=20, b=30)
    model.register_buffer("tied_buffer", model[1].running_mean)
    result = run_simulation(
        make_sgd_task(), data, model=model, state_dir=tmp_path, trainer_factory=make_trainer_by_client
    )
    assert not get_changed_names(*map(get_shared_tensors, result.trainers.values()))
    assert_export_matches_model(result, data["a"].train.inputs, tmp_path, model=model)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batch_size_shrinks_to_fit_free_gpu_memory(precision, monkeypatch):
    free_bytes = 1 << 30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, free_bytes))
    images = {"kind": "image", "shape": [3, 160, 160], "classes": list("xyz")}
    task = parse_task({"data": images, "model": {"name": "resnet18"}, "train": {"batch_size": 256, "min_steps": 2}})
    data = DatasetSplits(ArrayDataset(make_random_inputs(task.data, 256), np.arange(256) % 3))
    trainer = make_trainer_factory("cuda", precision)(task, data, client_id="a")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.train_round(1, get_shared_tensors(trainer))
    assert trainer.batch_size < 256
    assert free_bytes / 8 < torch.cuda.max_memory_allocated() - before < free_bytes
