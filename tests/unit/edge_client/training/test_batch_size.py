import pytest

from edge_client.training.trainer import Trainer
from fedbn.errors import FedbnError
from firmware_profiles.governor import ThermalGovernor
from tests.support.tasks import make_image_task
from tests.support.trainers import make_stripe_dataset


def test_batch_size_shrinks_to_available_memory_then_raises(monkeypatch):
    def get_batch_size(mib):
        monkeypatch.setattr(ThermalGovernor, "get_available_bytes", lambda self: int(mib * 2**20))
        task = make_image_task(train={"batch_size": 256})
        return Trainer(task, make_stripe_dataset("a", 256), client_id="a").batch_size

    assert 2 <= get_batch_size(3) < get_batch_size(8) < get_batch_size(1000) == 238  # all but the validation samples
    with pytest.raises(FedbnError, match=r"MiB more even at batch 2.*smaller model"):
        get_batch_size(0.5)
