import numpy as np
import pytest

from fedbn.tensors import TensorInfo
from fedbn_sim.compare.covariate_shift import measure_covariate_shift


def test_covariate_shift_matches_hand_computed_values():
    signature = [
        TensorInfo("weight", (1, 2), "float32", "weight"),
        TensorInfo("mean", (1,), "float32", "norm_mean"),
        TensorInfo("variance", (1,), "float32", "norm_variance"),
    ]
    models = [
        {"weight": np.float32([[3, 4]]), "mean": np.float32([0]), "variance": np.float32([1])},
        {"weight": np.float32([[9, 12]]), "mean": np.float32([8]), "variance": np.float32([9])},
    ]
    shift = measure_covariate_shift(signature, models)
    assert shift.running_means == pytest.approx({"mean": 4 / 2})
    assert shift.running_stds == pytest.approx({"variance": 1 / 2})
    assert shift.weight_norms == pytest.approx({"weight": 5 / 10})
