import numpy as np
import pytest

from fedbn.codecs.base import CodecError
from fedbn.codecs.compact import CompactCodec
from fedbn.codecs.linear import Broadcast, LinearCodec
from fedbn.codecs.subspace import Subspace
from fedbn.codecs.tiles import Tile
from fedbn.tensors import TensorInfo
from tests.support.secure_harness import make_delta_source

LAYOUT = [
    TensorInfo("bias", (10,), "float32", "weight"),
    TensorInfo("matrix", (128, 64, 3, 3), "float32", "weight"),
    TensorInfo("vector", (700,), "float32", "weight"),
]


def make_random_tensors(seed):
    rng = np.random.default_rng(seed)
    return {tensor.name: rng.standard_normal(tensor.shape, np.float32) for tensor in LAYOUT}


def make_codec(previous_delta):
    weights = make_random_tensors(0)
    encoded_delta, _ = CompactCodec().encode_delta(LAYOUT, make_delta_source(previous_delta), weights, {})
    return LinearCodec(LAYOUT, Broadcast(LAYOUT, weights, "f", encoded_delta), is_lossless=False, uses_basis=True)


def decode_tensors(codec, fine, coarse):
    return {name: values for name, _, values in codec.decode_delta(fine, coarse)}


def test_sum_of_encodings_decodes_to_sum_of_decodings():
    codec = make_codec(make_random_tensors(1))
    first, second = (codec.encode_delta(make_delta_source(make_random_tensors(seed)), {})[:2] for seed in (2, 3))
    actual = decode_tensors(codec, first[0] + second[0], first[1] + second[1])
    for name, values in actual.items():
        np.testing.assert_allclose(
            values, decode_tensors(codec, *first)[name] + decode_tensors(codec, *second)[name], atol=1e-4
        )
    assert codec.coarse_size < 0.26 * sum(tensor.size for tensor in LAYOUT)


def test_decoded_delta_plus_residual_equals_delta_plus_decayed_residual():
    codec, delta, residual, carried = make_codec(make_random_tensors(1)), make_random_tensors(2), {}, 0
    for _ in range(2):
        fine, coarse, residual = codec.encode_delta(make_delta_source(delta), residual)
        decoded, error = decode_tensors(codec, fine, coarse), residual["matrix"] * residual["matrix@unit"]
        np.testing.assert_allclose(decoded["matrix"] + error, delta["matrix"].ravel() + 0.98 * carried, atol=0.04)
        np.testing.assert_allclose(decoded["vector"], delta["vector"], atol=1e-5)
        assert decoded["bias"].tolist() == delta["bias"].tolist()
        assert np.linalg.norm(fine) == pytest.approx(np.linalg.norm(np.concatenate([*decoded.values()])), rel=0.01)
        carried = error


def test_weight_decay_and_directions_of_previous_delta_are_transmitted_at_once():
    rng = np.random.default_rng(1)
    left = rng.standard_normal((128, 4))
    previous, current = ((left @ rng.standard_normal((4, 576))).reshape(128, 64, 3, 3) for _ in range(2))
    codec = make_codec(make_random_tensors(1) | {"matrix": previous})
    delta = make_random_tensors(2) | {"matrix": current - 3 * make_random_tensors(0)["matrix"]}
    decoded = decode_tensors(codec, *codec.encode_delta(make_delta_source(delta), {})[:2])["matrix"]
    assert np.linalg.norm(decoded - delta["matrix"].ravel()) < 0.1 * np.linalg.norm(delta["matrix"])


def test_unchanged_tensor_stays_zero_despite_quantization_noise():
    codec = make_codec(make_random_tensors(1))
    fine, coarse, _ = codec.encode_delta(make_delta_source(make_random_tensors(2) | {"vector": np.zeros(700)}), {})
    assert not decode_tensors(codec, fine, coarse + 0.1)["vector"].any()


def test_encode_delta_raises_when_value_is_not_finite():
    with pytest.raises(CodecError, match="'vector' contains NaN"):
        make_codec(make_random_tensors(1)).encode_delta(
            make_delta_source(make_random_tensors(2) | {"vector": np.full(700, np.nan)}), {}
        )


@pytest.mark.parametrize("rank", [0, 3, 128])
def test_subspace_is_orthonormal_and_stable_under_rounding_error(rank):
    rng = np.random.default_rng(0)
    delta = (rng.standard_normal((128, rank)) @ rng.standard_normal((rank, 576))).astype(np.float32)
    perturbed = delta * (1 + 1e-7 * rng.standard_normal(delta.shape)).astype(np.float32)
    subspaces = [Subspace.from_previous_delta(Tile(0, 128, 576), values, "seed") for values in (delta, perturbed)]
    for basis, other_basis in zip(*subspaces, strict=True):
        np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-4)
        np.testing.assert_allclose(basis, other_basis, atol=1e-3)
