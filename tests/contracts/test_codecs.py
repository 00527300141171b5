"""The `Codec` contract, checked for every entry of the registry."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbn.codecs.base import CodecError
from fedbn.codecs.registry import CODECS, get_codec
from fedbn.config.wire import WireConfig
from fedbn.errors import FedbnError
from tests.support.codecs import encode_tensors, make_layout, make_normal_array
from tests.support.corruption import corrupt_bytes

for_each_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


def test_registry_matches_names_accepted_by_task_file():
    assert set(CODECS) == set(get_args(WireConfig.model_fields["codec"].annotation))


def test_get_codec_suggests_closest_name_when_name_is_unknown():
    with pytest.raises(FedbnError, match="unknown codec 'compat': did you mean 'compact'"):
        get_codec("compat")


@for_each_codec
def test_accumulated_error_stays_bounded_over_many_rounds(codec):
    expected, weights, residual = np.zeros(70_000), {"w": np.zeros(70_000, np.float32)}, {}
    for seed in range(100):
        delta = {"w": make_normal_array(70_000, seed)}
        blob, residual = encode_tensors(codec, delta, residual=residual)
        codec.apply_delta(make_layout(delta), blob, weights)
        expected += delta["w"]
    assert expected.std() > 9
    assert (expected - weights["w"]).std() < 3


@for_each_codec
def test_encode_delta_is_deterministic_and_leaves_arguments_unchanged(codec):
    deltas, base_weights = {"w": make_normal_array((64, 64))}, {"w": make_normal_array((64, 64), 1)}
    _, residual = encode_tensors(codec, deltas, base_weights=base_weights)
    arrays = [*deltas.values(), *base_weights.values(), *residual.values()]
    expected_bytes = [array.tobytes() for array in arrays]
    blobs = {encode_tensors(codec, deltas, residual=residual, base_weights=base_weights)[0] for _ in range(2)}
    assert len(blobs) == 1
    assert [array.tobytes() for array in arrays] == expected_bytes


@for_each_codec
def test_blob_size_is_within_max_size(codec):
    deltas = {"w": make_normal_array((300, 300)), "b": make_normal_array(5), "empty": make_normal_array((0, 4))}
    blob, _ = encode_tensors(codec, deltas)
    assert len(blob) <= codec.get_max_size(make_layout(deltas))


@for_each_codec
@pytest.mark.parametrize(("role", "size"), [("norm_variance", 5000), ("norm_mean", 5000), ("weight", 64)])
def test_statistics_and_small_tensors_are_encoded_exactly(codec, role, size):
    deltas, weights = {"t": make_normal_array(size)}, {"t": np.zeros(size, np.float32)}
    blob, residual = encode_tensors(codec, deltas, role=role)
    codec.apply_delta(make_layout(deltas, role), blob, weights)
    assert weights["t"].tobytes() == deltas["t"].tobytes()
    assert residual == {}


@for_each_codec
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_encode_delta_rejects_non_finite_value(codec, value):
    deltas = {"w": make_normal_array(600)}
    deltas["w"][7] = value
    with pytest.raises(CodecError, match="tensor 'w' contains NaN or infinite values"):
        encode_tensors(codec, deltas)


@for_each_codec
@pytest.mark.parametrize("shapes", [{"v": 600}, {"w": (20, 30)}, {"w": 600, "x": 1}])
def test_decode_delta_rejects_blob_when_layout_differs(codec, shapes):
    blob, _ = encode_tensors(codec, {name: make_normal_array(shape) for name, shape in shapes.items()})
    with pytest.raises(CodecError, match="names or shapes"):
        list(codec.decode_delta(make_layout({"w": make_normal_array(600)}), blob, {}))


@for_each_codec
@pytest.mark.parametrize("has_base_weights", [False, True])
@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    data=st.data(),
    truncated_byte_count=st.sampled_from([0, 0, 0, 1]),
    suffix=st.binary(max_size=3).map(lambda data: data[2:]),
)
def test_decode_delta_yields_finite_values_or_raises_when_blob_is_corrupt(
    codec, has_base_weights, data, truncated_byte_count, suffix
):
    low_rank = make_normal_array((32, 2)) @ make_normal_array((2, 40))
    deltas = {"w": low_rank, "v": make_normal_array(300), "b": make_normal_array(5)}
    weights = {name: delta + make_normal_array(delta.shape, 1) for name, delta in deltas.items()}
    base_weights = weights if has_base_weights else {}
    blob, _ = encode_tensors(codec, deltas, base_weights=base_weights)
    corrupt_blob = data.draw(corrupt_bytes(blob, min_edit_count=0))[: len(blob) - truncated_byte_count] + suffix
    try:
        for name, indices, values in codec.decode_delta(make_layout(deltas), corrupt_blob, base_weights):
            weights[name].reshape(-1)[indices] += values
    except CodecError:
        return
    assert all(np.isfinite(tensor).all() for tensor in weights.values())
