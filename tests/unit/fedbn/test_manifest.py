import pytest
from hypothesis import given, settings

from fedbn.errors import FedbnError
from fedbn.manifest import Manifest
from fedbn.tensors import TensorInfo
from tests.support.corruption import corrupt_bytes
from tests.support.fakes import make_fake_signature, make_fake_task


@settings(max_examples=300, derandomize=True, deadline=None)
@given(corrupt_bytes(Manifest(make_fake_task(), make_fake_signature(9)).to_bytes()))
def test_from_bytes_returns_valid_manifest_or_raises_when_data_is_corrupt(data):
    try:
        manifest = Manifest.from_bytes(data)
    except FedbnError:
        return
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


def test_manifest_rejects_model_above_size_limit():
    with pytest.raises(FedbnError, match=r"4,096 MiB.*limits are 1,024 MiB"):
        Manifest(make_fake_task(), [TensorInfo("w", (1 << 30,), "float32", "weight")])
