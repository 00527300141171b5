"""A fake model and trainer that need no torch, and whose updates a test can compute independently."""

import zlib
from types import SimpleNamespace

import numpy as np

from coordinator.state.server_state import ServerState
from fedbn.manifest import Manifest
from fedbn.task import parse_task
from fedbn.tensors import TensorInfo

FAKE_RUN_ID = "abc123"


def make_fake_task(method="fedbn", codec="lossless", secure_aggregation=True, **rounds):
    return parse_task(
        {
            "data": {"kind": "image", "shape": [1, 8, 8], "classes": ["a", "b"]},
            "model": {"name": "cnn-small"},
            "method": {"name": method, "server_momentum": 0, "server_lr": 1},
            "train": {"batch_size": 32},
            "rounds": rounds,
            "wire": {"codec": codec},
            "privacy": {"secure_aggregation": secure_aggregation},
        }
    )


def make_frozen_values(frozen_size):
    return np.random.default_rng(0).standard_normal(frozen_size, np.float32)


def make_fake_signature(size, frozen_size=0):
    frozen_tensor = TensorInfo("trunk", (frozen_size,), "float32", "weight", is_frozen=True)
    return [
        *([frozen_tensor] if frozen_size else []),
        TensorInfo("w", (size,), "float32", "weight"),
        TensorInfo("bn.mean", (1,), "float32", "norm_mean"),
        TensorInfo("bn.var", (1,), "float32", "norm_variance"),
    ]


def make_server_state(task, size, signature=None):
    """Return version 0 of a run, with variances of 1 and all other weights 0."""
    manifest = Manifest(task, signature or make_fake_signature(size))
    weights = {
        tensor.name: np.full(tensor.shape, tensor.role == "norm_variance", np.float32)
        for tensor in manifest.shared_layout
    }
    return ServerState.create_initial(manifest, weights, FAKE_RUN_ID)


def get_sample_count(client_id):
    return 20 + zlib.crc32(client_id.encode()) % 80


def get_expected_delta(client_id, round_number, size):
    return np.random.default_rng([zlib.crc32(client_id.encode()), round_number]).standard_normal(size, np.float32)


class FakeTrainer:
    """Each round adds `get_expected_delta` to `w` and 1 to `bn.mean`, so `bn.mean` counts the rounds trained."""

    can_train = True

    def __init__(self, client_id, size, frozen_size=0):
        self.signature = make_fake_signature(size, frozen_size)
        self.uncovered_classes = []
        self._client_id, self._size = client_id, size
        self._tensors = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in self.signature}

    def get_tensors(self):
        return self._tensors

    def load_tensors(self, tensors):
        self._tensors.update({name: tensor.copy() for name, tensor in tensors.items()})

    restore_local_state = load_tensors

    def get_local_state(self):
        return {name: tensor.copy() for name, tensor in self._tensors.items() if name.startswith("bn.")}

    def train_round(self, round_number, shared_tensors, *, budget_s, on_step, schedule_rounds):
        self._tensors["w"] = shared_tensors["w"] + get_expected_delta(self._client_id, round_number, self._size)
        self._tensors["bn.mean"] += 1
        sample_count = get_sample_count(self._client_id)
        return SimpleNamespace(sample_count=sample_count, step_count=4, loss=1.0, metrics={}, extra_tensors={})

    def record_reference(self):
        return {}

    def finalize_model(self, shared_tensors, *, is_late_joiner):
        self.load_tensors(shared_tensors)
        return {"accuracy": 50.0}
