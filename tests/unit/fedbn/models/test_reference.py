import random

import numpy as np
import pytest
import torch

from fedbn.errors import FedbnError, ModelError
from fedbn.models.reference import record_reference
from tests.support.custom_models import CallbackModel, export_client, train_client
from tests.support.exports import export_test_model
from tests.support.trainers import make_mlp, make_sgd_task, read_all_tensors


def project_inputs(model, inputs):
    return model.mlp(inputs @ torch.as_tensor(model.projection, dtype=torch.float32))


def make_model_with_unsaved_buffer():
    model = CallbackModel(project_inputs)
    model.register_buffer("projection", torch.randn(4, 4), persistent=False)
    return model


def assert_export_matches_trainer(predictor, trainer):
    inputs, _ = read_all_tensors(trainer.data.train)
    np.testing.assert_allclose(predictor.logits(inputs.numpy()), trainer.model(inputs).detach(), atol=1e-3)


@pytest.mark.parametrize(
    "make_model",
    [
        make_model_with_unsaved_buffer,
        lambda: CallbackModel(project_inputs, projection=torch.randn(4, 4)),
        lambda: CallbackModel(project_inputs, projection=np.random.default_rng().normal(size=(4, 4))),
    ],
)
def test_export_with_new_instance_restores_values_outside_state_dict(make_model, tmp_path):
    trainer = train_client(make_model(), tmp_path)
    assert_export_matches_trainer(export_client(make_model(), tmp_path), trainer)


def test_export_reproduces_constructor_that_uses_global_generators(tmp_path):
    def build():
        order, shift = random.sample(range(4), 4), np.random.rand()
        return CallbackModel(lambda model, x: model.mlp(x[:, order] + shift))

    trainer = train_client(build, tmp_path)
    assert_export_matches_trainer(export_client(build, tmp_path), trainer)


@pytest.mark.parametrize(
    "compute_result",
    [lambda model, x: model.mlp(x / 2), lambda model, x: model.mlp(x.flip(1)), lambda model, x: 1.1 * model.mlp(x)],
)
def test_export_rejects_model_whose_code_has_changed(compute_result, tmp_path):
    train_client(CallbackModel(lambda model, x: model.mlp(x)), tmp_path)
    with pytest.raises(ModelError, match="from those that the device saved"):
        export_client(CallbackModel(compute_result), tmp_path)
    assert not (tmp_path / "a.onnx").exists()


def test_export_rejects_graph_that_differs_only_on_real_inputs(tmp_path):
    model = torch.nn.Sequential(torch.nn.Hardtanh(-1000, 1000), make_mlp())
    reference = record_reference(model, np.array([[1e4, 0, 0, 0], [0, 1, 0, 0]], np.float32))
    model[0] = torch.nn.Identity()
    with pytest.raises(FedbnError, match="from those that the device saved"):
        export_test_model(model, make_sgd_task().data, tmp_path / "a.onnx", reference=reference)
