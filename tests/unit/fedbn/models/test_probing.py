import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedbn.errors import ModelError
from fedbn.model_factory import build_model
from tests.support.custom_models import CallbackModel, export_client, train_client
from tests.support.trainers import make_mlp, make_sgd_task, read_all_tensors


class FittedAttributeModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.offset = 0.0

    def fit_local(self, batches):
        self.offset = torch.cat(list(batches)).mean().item()

    def forward(self, inputs):
        return super().forward(inputs - self.offset)


def apply_mlp(model, inputs):
    return model.mlp(inputs)


def impute_if_missing(model, inputs):
    if inputs.isnan().any():
        inputs = inputs.nan_to_num()
    return model.mlp(inputs)


def assert_valid_inputs(model, inputs):
    assert inputs.shape[1] == 4
    if not inputs.isfinite().all():
        raise ValueError("not finite")
    return model.mlp(inputs) * model.gain.item()


def make_builder(compute_result, **attributes):
    return lambda: CallbackModel(compute_result, **attributes)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (make_builder(lambda model, x: (model.mlp(x),) * 2 if model.training else model.mlp(x)), "add a method loss"),
        (make_builder(lambda model, x: (model.mlp(x),) * 2, loss=min), "evaluation mode the model returns 2 tensors"),
        (make_builder(lambda model, x: model.mlp(x)[:, : 3 - model.training]), r"training mode .* returns \[2, 2\]"),
        (
            make_builder(lambda model, x: model.mlp(x) + (model.noise if model.training else 0)),
            r"fails in training mode \(.*test_probing.py, line \d+: AttributeError",
        ),
        (make_builder(lambda model, x: model.mlp(x).detach()), "cannot be differentiated"),
        (make_builder(lambda model, x: model.mlp(x).tanh().mul_(2)), "cannot be differentiated.*inplace"),
        (make_builder(apply_mlp, loss=nn.CrossEntropyLoss(reduction="none")), "loss.* must return a tensor with one"),
        (make_builder(apply_mlp, metric=lambda outputs, targets: outputs), "metric.* must return one number"),
        (make_builder(lambda model, x: model.mlp(x).squeeze()), r"for one sample the model returns \[3\]"),
        (make_builder(lambda model, x: model.mlp(functional.dropout(x))), "different outputs for the same input"),
        (make_builder(lambda model, x: model.mlp(functional.dropout(x, 0.05))), "different outputs for the same"),
        (make_builder(lambda model, x: model.mlp(x / x.max())), "depends on the other samples"),
        (make_builder(lambda model, x: model.mlp(x).softmax(0)), "depends on the other samples"),
        (make_builder(lambda model, x: model.mlp(model.gru(x)[0]), gru=nn.GRU(4, 4)), "depends on the other samples"),
        (
            lambda: nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3)),
            "layer '0' has no running statistics",
        ),
        (make_builder(impute_if_missing), r"test_probing.py, line \d+: the model reads its input's values"),
        (make_builder(lambda model, x: model.mlp(x / 255 if x.max() > 1 else x)), "reads its input's values"),
        (make_builder(lambda model, x: model.mlp(torch.from_numpy(np.abs(x.numpy())))), "reads its input's values"),
        (FittedAttributeModel, "use register_buffer"),
        (
            lambda: CallbackModel(lambda model, x: model.mlp(x + model.shift), shift=np.random.default_rng().normal()),
            "use register_buffer",
        ),
        (CallbackModel(apply_mlp, lock=threading.Lock()), "cannot be copied.*pass a function"),
        (lambda: nn.Linear(4), "model function raised TypeError"),
        ("missing.py:build", "does not exist"),
    ],
)
def test_build_model_error_names_cause(source, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        build_model(make_sgd_task(), source)


def test_value_branch_in_trained_model_is_logged(caplog):
    build_model(make_sgd_task(), make_builder(impute_if_missing), is_trained=True)
    assert "reads its input's values" in caplog.text


def test_probing_preserves_tensors_and_modes_when_function_returns_same_object():
    model = make_mlp()
    model[2].eval()
    expected_tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert build_model(make_sgd_task(), lambda: model) is model
    torch.testing.assert_close(model.state_dict(), expected_tensors)
    assert [module.training for module in model.modules()] == [True, True, True, False, True]


def make_model_with_cached_activation():
    model = CallbackModel(apply_mlp)
    model.last_outputs = model(torch.ones(2, 4))
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make_model",
    [
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), make_mlp()),
        lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)),
        lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), make_mlp()),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), make_mlp()),
        make_model_with_cached_activation,
        lambda: CallbackModel(assert_valid_inputs, gain=torch.tensor(2.0)),
    ],
)
def test_module_instance_trains_and_exports(make_model, tmp_path):
    model = make_model()
    trainer = train_client(model, tmp_path)
    inputs, targets = read_all_tensors(trainer.data.train)
    logits = export_client(model, tmp_path).logits(inputs.numpy())
    np.testing.assert_allclose(logits, trainer.model(inputs).detach(), atol=1e-3)
    assert (logits.argmax(1) == targets.numpy()).mean() > 0.8
