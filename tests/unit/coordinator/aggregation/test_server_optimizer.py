import numpy as np
import pytest

from coordinator.aggregation.server_optimizer import whiten_update
from fedbn.tensors import TensorInfo
from tests.support.codecs import make_normal_array
from tests.support.coordinator_harness import CoordinatorHarness
from tests.support.fakes import make_fake_task


def whiten_with_svd(delta, weights, strength):
    """The reference implementation of `whiten_update`, for one block. Returns a matrix."""
    delta, weights = (array.reshape(len(array), -1).astype(float) for array in (delta, weights))
    parallel = weights * np.linalg.lstsq(weights.reshape(-1, 1), delta.reshape(-1))[0]
    left, singular_values, right = np.linalg.svd(delta - parallel, full_matrices=False)
    whitened = (left * singular_values ** (1 - strength)) @ right
    return parallel + whitened * np.linalg.norm(delta - parallel) / np.linalg.norm(whitened)


def test_momentum_accumulates_across_rounds():
    task = make_fake_task(min_clients=1).with_overrides(method={"server_momentum": 0.5, "server_lr": 2})
    harness = CoordinatorHarness(task)
    for delta in (1, 1, 0):
        harness.send_update("a", [delta, 0])
        harness.advance_time()
    assert harness.state.weights["w"][0] == 2 * (1 + 1.5 + 0.75)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
@pytest.mark.parametrize("shape", [(32, 3, 3, 3), (48, 32, 3, 3), (16, 4, 9), (1, 8, 1, 1)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e18])
def test_whiten_update_matches_svd_reference(shape, strength, scale):
    weights = make_normal_array(shape, 0) * np.float32(scale)
    correlated_noise = make_normal_array(shape, 1) + 3 * make_normal_array(shape[1:], 2)
    delta = correlated_noise * np.float32(scale / 50) - np.float32(0.1) * weights
    actual = whiten_update(delta, weights, strength)
    assert (actual.shape, actual.dtype) == (shape, np.float32)
    expected = whiten_with_svd(delta, weights, strength)
    np.testing.assert_allclose(actual.reshape(shape[0], -1), expected, atol=1e-5 * scale)


def test_whiten_update_uses_blocks_of_128_kernels():
    weights = make_normal_array((256, 40, 3, 3), 0)
    delta = make_normal_array((256, 40, 3, 3), 1) + make_normal_array((40, 3, 3), 2)
    blocks = [whiten_with_svd(delta[rows], weights[rows], 0.5) for rows in (slice(128), slice(128, 256))]
    np.testing.assert_allclose(whiten_update(delta, weights, 0.5).reshape(256, -1), np.concatenate(blocks), atol=1e-4)


def test_whiten_update_returns_zero_when_delta_is_zero():
    weights = make_normal_array((8, 3, 3, 3))
    assert not whiten_update(np.zeros_like(weights), weights, 0.5).any()


def test_whiten_update_preserves_norm_and_zero_kernels_when_weights_are_zero():
    delta = make_normal_array((8, 3, 3, 3), 1)
    delta[2] = 0
    actual = whiten_update(delta, np.zeros_like(delta), 0.5)
    assert np.abs(actual[2]).max() < 1e-6
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(delta))


@pytest.mark.parametrize(
    ("shape", "method_options", "expected_diagonal"),
    [
        ((2, 2, 1, 1), {}, np.array([4, 1]) * (257 / 17) ** 0.5),
        ((2, 2, 1, 1), {"server_whitening": 0}, [16, 1]),
        ((2, 2), {}, [16, 1]),
    ],
)
def test_optimizer_whitens_only_convolutions_when_whitening_is_enabled(shape, method_options, expected_diagonal):
    task = make_fake_task(min_clients=1).with_overrides(method=method_options)
    harness = CoordinatorHarness(task, signature=[TensorInfo("w", shape, "float32", "weight")])
    harness.send_update("a", np.diag([16, 1]))
    harness.advance_time()
    np.testing.assert_allclose(harness.state.weights["w"].reshape(2, 2), np.diag(expected_diagonal), atol=1e-5)
