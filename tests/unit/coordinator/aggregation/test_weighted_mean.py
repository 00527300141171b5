import numpy as np

from tests.support.coordinator_harness import CoordinatorHarness
from tests.support.fakes import make_fake_task


def test_mean_weights_parameters_and_statistics_by_sample_count():
    harness = CoordinatorHarness(make_fake_task("fedavg"))
    harness.send_update("a", [0, 8], sample_count=1, mean=0, variance=1)
    harness.send_update("b", [4, 4], sample_count=3, mean=4, variance=-1)
    harness.advance_time()
    actual = {name: tensor.tolist() for name, tensor in harness.state.weights.items()}
    assert actual == {"w": [3, 5], "bn.mean": [3], "bn.var": [0.5]}


def test_mean_is_unclipped_when_dataset_sizes_differ_widely():
    harness = CoordinatorHarness(make_fake_task(min_clients=3))
    harness.send_update("small", [1, 0], sample_count=20)
    harness.send_update("medium", [0, 2], sample_count=80)
    harness.send_update("large", [0, 30], sample_count=9900)
    harness.advance_time()
    np.testing.assert_allclose(harness.state.weights["w"], [0.002, 0.016 + 29.7], rtol=1e-5)
    assert harness.get_client_errors() == {}
