import numpy as np
import pytest

from fedbn.codecs.container import ContainerWriter
from fedbn.tensors import TensorInfo
from fedbn.transfer import Blob
from tests.support.coordinator_harness import CoordinatorHarness, make_harness_with_three_updates
from tests.support.fakes import make_fake_task


def encode_without_validation(delta):
    writer = ContainerWriter([TensorInfo("w", (len(delta),), "float32", "weight")])
    writer.write_exact_tile(np.asarray(delta))
    return Blob.from_bytes(writer.build_blob())


@pytest.mark.parametrize(
    ("delta", "expected_reason"),
    [
        ([np.nan, 0], "NaN"),
        ([1e30, 0], "too large"),
        ([1, 2, 3], "names or shapes"),
        (np.random.default_rng(0).random(9999), "exceeds the maximum of 1,096"),
    ],
)
def test_invalid_update_is_excluded_and_reported_to_its_sender(delta, expected_reason):
    harness = make_harness_with_three_updates()
    (directive,) = harness.send_blob("faulty", encode_without_validation(delta))
    harness.advance_time()
    assert harness.state.weights["w"].tolist() == pytest.approx([1, 0])
    assert expected_reason in directive.note
    assert expected_reason in harness.get_client_errors()["faulty"]


def test_update_is_rejected_when_variance_becomes_negative():
    harness = CoordinatorHarness(make_fake_task("fedavg"))
    harness.send_update("a", [0, 0], variance=-1.5)
    assert "negative variance" in harness.get_client_errors()["a"]
