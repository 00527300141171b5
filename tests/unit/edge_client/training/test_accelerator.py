import numpy as np
import pytest
import torch

from edge_client.training.accelerator import Accelerator
from firmware_profiles.detect import resolve_profile
from tests.support.trainers import get_shared_tensors, make_sgd_task, make_trainer


def test_accelerator_defaults_to_float32_on_cpu_and_warns_without_gpu(caplog):
    profile = resolve_profile("generic").model_copy(update={"training_device": "cpu", "training_precision": "auto"})
    assert Accelerator(profile, "profile").half_dtype is None
    assert Accelerator(profile.model_copy(update={"training_precision": "bf16"}), "fp32").half_dtype is None
    accelerator = Accelerator(
        profile.model_copy(update={"training_device": "cuda", "training_precision": "fp16"}), "profile"
    )
    assert (accelerator.device.type, accelerator.half_dtype) == ("cpu", None)
    assert "cannot use the GPU" in caplog.text


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_half_precision_update_approximates_float32(half_dtype, monkeypatch):
    def compute_head_delta(trainer):
        initial_tensors = get_shared_tensors(trainer)
        trainer.train_round(1, initial_tensors)
        return trainer.get_tensors()["3.weight"] - initial_tensors["3.weight"]

    expected = compute_head_delta(make_trainer(make_sgd_task()))
    monkeypatch.setattr("edge_client.training.accelerator._select_half_dtype", lambda *_: half_dtype)
    actual = compute_head_delta(make_trainer(make_sgd_task()))
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())
    assert not np.array_equal(actual, expected)
