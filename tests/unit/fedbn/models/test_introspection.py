import numpy as np
import pytest
from torch import nn

from fedbn.errors import FedbnError
from fedbn.models.introspection import get_arrays, get_signature, load_tensors
from fedbn_sim.simulator import run_simulation
from tests.support.models import TiedWeightsModel
from tests.support.trainers import make_client_datasets, make_sgd_task


def get_roles(model):
    return {tensor.name: tensor.role for tensor in get_signature(model)}


def test_signature_roles_follow_module_types_and_ties():
    actual = get_roles(TiedWeightsModel())
    assert {name for name, role in actual.items() if role == "weight"} == {
        *(f"{layer}.{part}" for layer in ("subnet", "downsample.0", "features.0.0") for part in ("weight", "bias")),
        *("bn_named_linear.bias", "instance.weight", "instance.bias", "head.weight", "head.bias"),
        *("temperature", "empty_1", "empty_2"),
    }
    assert actual["tied_weight"] == actual["downsample.1.bias"] == actual["features.0.1.weight"] == "norm_affine"
    assert actual["tied_buffer"] == actual["features.0.1.running_mean"] == "norm_mean"
    assert actual["non_affine_norm.running_var"] == "norm_variance"
    for name in ("order", "mask", "offset", "instance.running_mean", "non_affine_norm.num_batches_tracked"):
        assert actual[name] == "private"
    assert not {"downsample.1.weight", "bn_named_linear.weight", "non_affine_norm.running_mean"} & actual.keys()


def test_signature_gives_view_of_batch_norm_storage_its_role():
    model = nn.Sequential(nn.BatchNorm1d(4))
    model.partial_view = nn.Parameter(model[0].running_var[:2])
    assert get_roles(model)["partial_view"] == "norm_variance"


def test_signature_marks_last_linear_layer_as_head():
    assert {tensor.name for tensor in get_signature(TiedWeightsModel()) if tensor.in_head} == {
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize("codec", ["lossless", "compact"])
def test_run_preserves_shapes_dtypes_and_ties(codec):
    result = run_simulation(
        make_sgd_task(wire={"codec": codec}), make_client_datasets(a=20, b=30), model=TiedWeightsModel
    )
    assert result.shared_tensors.keys() == {
        name for name, role in get_roles(TiedWeightsModel()).items() if role == "weight"
    }
    assert result.shared_tensors["temperature"] != 1
    model = TiedWeightsModel()
    load_tensors(model, result.trainers["a"].get_tensors())
    for name, tensor in TiedWeightsModel().state_dict().items():
        assert (model.state_dict()[name].shape, model.state_dict()[name].dtype) == (tensor.shape, tensor.dtype)
    assert model.mask.tolist() == [True, False] and model.order.tolist() == [0, 1, 2, 3]
    assert model.tied_weight is model.downsample[1].weight
    np.testing.assert_array_equal(model.bn_named_linear.weight.detach(), result.shared_tensors["downsample.0.weight"])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("absent", np.zeros(2, np.float32), "has no tensor absent"),
        ("bias", np.zeros(1, np.float32), r"float32\[2\] in the model, not float32\[1\]"),
        ("bias", np.zeros(2, np.float64), r"not float64\[2\]"),
    ],
)
def test_load_tensors_copies_nothing_when_one_tensor_mismatches(name, values, message):
    model = nn.Linear(2, 2)
    with pytest.raises(FedbnError, match=message):
        load_tensors(model, {"weight": np.zeros((2, 2), np.float32), name: values})
    assert get_arrays(model)["weight"].any()


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Linear(2, 2).bfloat16(), "float32"), (nn.Linear(2, 2).double(), "float32"), (nn.LazyLinear(2), "no shape")],
)
def test_signature_rejects_unstorable_model(model, message):
    with pytest.raises(FedbnError, match=message):
        get_signature(model)
