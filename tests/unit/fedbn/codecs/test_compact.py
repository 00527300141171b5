import math

import numpy as np
import pytest

from fedbn.codecs.compact import CompactCodec
from fedbn.codecs.lossless import decode_snapshot
from tests.support.codecs import encode_tensors, make_layout, make_normal_array

CODEC = CompactCodec()


def encode_and_decode(delta):
    """Return the decoded values of the array `delta`, and the blob size in bytes."""
    blob, _ = encode_tensors(CODEC, {"w": delta})
    return decode_snapshot(make_layout({"w": delta}), blob)["w"], len(blob)


def test_compression_ratio_exceeds_50_for_gaussian_deltas():
    residual, blob_sizes = {}, []
    for seed in range(100):
        blob, residual = encode_tensors(CODEC, {"w": make_normal_array(70_000, seed)}, residual=residual)
        blob_sizes.append(len(blob))
    assert np.mean(blob_sizes) < 70_000 * 4 / 50


@pytest.mark.parametrize("shape", [(50_000,), (200, 300), (40, 50_000)])
def test_uniform_shift_is_transmitted_in_one_round(shape):
    decoded, _ = encode_and_decode(np.full(shape, 0.01, np.float32))
    np.testing.assert_allclose(decoded, 0.01, rtol=0.5)


@pytest.mark.parametrize("shape", [(200, 64, 3, 3), (2000, 1500)])
def test_low_rank_delta_is_transmitted_in_one_round_at_compression_ratio_100(shape):
    delta = (make_normal_array((shape[0], 6), 1) @ make_normal_array((6, math.prod(shape[1:])), 2)).reshape(shape)
    decoded, blob_size = encode_and_decode(delta)
    assert (decoded - delta).std() < 0.3 * delta.std()
    assert blob_size < delta.nbytes / 100


@pytest.mark.parametrize("shape", [(5000,), (10, 160), (160, 864), (2000, 1500)])
def test_weight_decay_is_transmitted_in_one_round_in_under_300_bytes(shape):
    weights = {"w": make_normal_array(shape)}
    expected = 0.9 * weights["w"]
    blob, _ = encode_tensors(CODEC, {"w": expected - weights["w"]}, base_weights=weights)
    CODEC.apply_delta(make_layout(weights), blob, weights)
    np.testing.assert_allclose(weights["w"], expected, atol=1e-5)
    assert len(blob) < 300


def test_delta_is_transmitted_when_weight_decay_is_much_larger():
    weights = {"w": make_normal_array((200, 2000))}
    learned = 1e-3 * (make_normal_array((200, 48), 1) @ make_normal_array((48, 2000), 2)) / math.sqrt(48)
    expected = 0.98 * weights["w"] + learned
    blob, _ = encode_tensors(CODEC, {"w": expected - weights["w"]}, base_weights=weights)
    CODEC.apply_delta(make_layout(weights), blob, weights)
    assert (weights["w"] - expected).std() < 0.4 * learned.std()


def test_row_sparse_embedding_delta_is_transmitted():
    delta = np.zeros((5000, 64), np.float32)
    delta[::50] = make_normal_array((100, 64))
    decoded, _ = encode_and_decode(delta)
    assert (decoded - delta).std() < 0.5 * delta.std()


def test_single_outlier_is_transmitted():
    delta = make_normal_array(32_768) * 1e-6
    delta[-1] = -1000
    decoded, _ = encode_and_decode(delta)
    assert decoded[-1] == pytest.approx(-1000, rel=0.02)


def test_zero_delta_is_encoded_in_under_200_bytes():
    deltas = {"w": np.zeros((1000, 1000), np.float32)}
    _, residual = encode_tensors(CODEC, deltas)
    blob, _ = encode_tensors(CODEC, deltas, residual=residual)
    assert len(blob) < 200


def test_sparse_values_are_exactly_representable_in_float32():
    decoded, _ = encode_and_decode(make_normal_array(9999) ** 5)
    assert np.count_nonzero(decoded) > 50
    assert not (decoded.view(np.uint32) & 0xFF).any()


def test_round_random_weights_keeps_three_significant_bits():
    weights = np.array([0, 1.1, 1.2, -1.9, 0.7], np.float32)
    CODEC.round_random_weights(weights)
    assert weights.tolist() == [0, 1, 1.25, -2, 0.75]
