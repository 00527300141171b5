import numpy as np
import pytest

from fedbn.codecs.fixed_point import FixedPointFormat, RotatedFormat, WordFormat


@pytest.mark.parametrize("bit_count", [5, 8, 11, 24, 32, 48])
@pytest.mark.parametrize("size", [0, 3, 1001])
def test_packed_words_are_little_endian_bit_fields(bit_count, size):
    word_format = WordFormat(size, bit_count)
    values = np.random.default_rng(0).integers(-(2 ** (bit_count - 1)), 2 ** (bit_count - 1), size)
    packed = word_format.pack(values.astype(word_format.dtype))
    expected = sum(int(value) % 2**bit_count << index * bit_count for index, value in enumerate(values))
    assert packed == expected.to_bytes(word_format.byte_count, "little")
    assert word_format.to_signed(word_format.unpack(packed)).tolist() == values.tolist()


@pytest.mark.parametrize("sign", [1, -1])
def test_sum_does_not_overflow_when_every_client_exceeds_its_norm(sign):
    max_norms = {"a": 1.0, "b": 0.001, "c": 0.37}
    vector_format = FixedPointFormat(1, 6, max_norms)
    words = sum(vector_format.quantize(np.array([sign * 1e9]), 1, client_id) for client_id in max_norms)
    assert 1.371 <= sign * vector_format.dequantize(words, list(max_norms), np.float64)[0] < 1.53


@pytest.mark.parametrize("size", [257, 5003, 1_100_001])
def test_rotated_format_keeps_error_small_for_sparse_vectors(size):
    vectors = {"a": np.zeros(size, np.float32), "b": np.zeros(size, np.float32)}
    vectors["a"][[1, 100]], vectors["b"][[6, 7, 100]] = (3, -4), (2, 1, 2)
    vector_format = RotatedFormat(size, 8, {"a": 5, "b": 3}, "seed")
    words = sum(
        vector_format.unpack(vector_format.pack(vector_format.quantize(vectors[name], 1, name))) for name in "ab"
    )
    error = vector_format.dequantize(words, ["a", "b"], np.float32) - vectors["a"] - vectors["b"]
    assert np.linalg.norm(error) < 0.1


def test_rotated_format_is_unbiased_for_client_below_one_step():
    small = np.random.default_rng(0).standard_normal(200_000, np.float32)
    small /= np.linalg.norm(small)
    vector_format = RotatedFormat(len(small), 5, {"large": 100, "small": 1}, "seed")
    decoded = vector_format.dequantize(vector_format.quantize(small, 1, "small"), ["small"], np.float32)
    assert decoded @ small == pytest.approx(1, abs=0.05)
