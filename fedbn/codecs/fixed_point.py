"""Fixed-point encoding of vectors that a group of clients sums modulo a power of two."""

import math
from collections.abc import Mapping

import numpy as np

from fedbn.codecs.subspace import generate_public_bytes

_BLOCK_SIZE = 1 << 18  # values processed at a time; a multiple of 8, so that a packed block is whole bytes
_ROTATED_RANGE = 2.5  # in units of a bound on the root mean square
_MAX_LANE_SIZE = 1 << 18  # values rotated together, which bounds the memory of the FFT
_LANE_SIZE_BITS = 6  # significant bits of a padded lane size, which keeps the FFT fast


class WordFormat:
    """`size` unsigned integers modulo `2**bit_count`, each held in the smallest NumPy type that fits."""

    def __init__(self, size: int, bit_count: int) -> None:
        self.size, self.bit_count = size, bit_count
        self.dtype = np.min_scalar_type(2**bit_count - 1).newbyteorder("<")
        self.byte_count = math.ceil(size * bit_count / 8)

    def pack(self, words: np.ndarray) -> bytes:
        word_bytes = words.view(np.uint8).reshape(self.size, self.dtype.itemsize)
        if self.bit_count % 8 == 0:
            return word_bytes[:, : self.bit_count // 8].tobytes()
        blocks = (np.unpackbits(word_bytes[block], 1, self.bit_count, "little") for block in _iter_blocks(self.size))
        return b"".join(np.packbits(bits, bitorder="little").tobytes() for bits in blocks)

    def unpack(self, data: bytes | memoryview) -> np.ndarray:
        words, packed = np.zeros(self.size, self.dtype), np.frombuffer(data, np.uint8)
        word_bytes = words.view(np.uint8).reshape(self.size, self.dtype.itemsize)[:, : math.ceil(self.bit_count / 8)]
        if self.bit_count % 8 == 0:
            word_bytes[:] = packed.reshape(word_bytes.shape)
            return words
        for block in _iter_blocks(self.size):
            block_bytes = packed[block.start * self.bit_count // 8 : math.ceil(block.stop * self.bit_count / 8)]
            bits = np.unpackbits(block_bytes, count=(block.stop - block.start) * self.bit_count, bitorder="little")
            word_bytes[block] = np.packbits(bits.reshape(-1, self.bit_count), 1, "little")
        return words

    def to_signed(self, words: np.ndarray) -> np.ndarray:
        """Return `words` as two's complement integers of `bit_count` bits."""
        unused_bit_count = 8 * self.dtype.itemsize - self.bit_count
        return (words << unused_bit_count).view(f"<i{self.dtype.itemsize}") >> unused_bit_count


class FixedPointFormat(WordFormat):
    """Quantizes each client's vector with one common step, and clips it so that the sum cannot overflow.

    `max_norms` has a bound on the L2 norm of each client's vector, keyed by client id.
    """

    def __init__(self, size: int, bit_count: int, max_norms: Mapping[str, float], range_per_norm: float = 1) -> None:
        super().__init__(size, bit_count)
        self._max_norms = max_norms
        # Rounding each client's limit up uses at most one level for each client.
        level_count = 2 ** (bit_count - 1) - 1 - len(max_norms)
        self.step = range_per_norm * math.fsum(max_norms.values()) / level_count or 1.0
        self._limits = {name: math.ceil(range_per_norm * norm / self.step) for name, norm in max_norms.items()}

    def quantize(self, values: np.ndarray, weight: float, client_id: str) -> np.ndarray:
        """Return the words of `weight * values`."""
        words = np.empty(self.size, self.dtype)
        for block in _iter_blocks(self.size):
            words[block] = self._round_levels(np.multiply(values[block], weight / self.step, dtype=float), client_id)
        return words

    def dequantize(self, words: np.ndarray, client_ids: list[str], dtype: type[np.floating]) -> np.ndarray:
        """Return the values of `words`, which is the sum of the words of `client_ids`."""
        values = np.empty(self.size, dtype)
        for block in _iter_blocks(self.size):
            values[block] = self.to_signed(words[block]) * self.step
        return values

    def get_max_norm(self, client_ids: list[str]) -> float:
        """Return an upper bound on the norm of the sum of the vectors of `client_ids`, with rounding errors."""
        # Each client's error in a value is under one step, has mean zero, and is independent of other clients' errors.
        rounding_norm = self.step * (math.sqrt(len(client_ids) * self.size) + 8 * len(client_ids))
        return 1.001 * math.fsum(self._max_norms[client_id] for client_id in client_ids) + rounding_norm

    def _round_levels(self, levels: np.ndarray, client_id: str) -> np.ndarray:
        """Return `levels`, which is modified, as integers within the limit of `client_id`."""
        limit = self._limits[client_id]
        return np.rint(levels, out=levels).clip(-limit, limit, out=levels).astype(np.int64)


class RotatedFormat(FixedPointFormat):
    """A format for few bits. A random rotation spreads the norm evenly, so a small range clips almost no value.

    The values are split into interleaved lanes, which have similar norms. Each lane is rotated and quantized by itself.
    """

    def __init__(self, size: int, bit_count: int, max_norms: Mapping[str, float], seed: str) -> None:
        self._lane_count = math.ceil(size / _MAX_LANE_SIZE)
        lane_size = math.ceil(size / (self._lane_count or 1))
        granularity = 1 << max(lane_size.bit_length() - _LANE_SIZE_BITS, 0)
        self._lane_size = math.ceil(lane_size / granularity) * granularity
        padded_size = self._lane_count * self._lane_size
        super().__init__(padded_size, bit_count, max_norms, _ROTATED_RANGE / math.sqrt(padded_size or 1))
        self._unpadded_size, self._seed = size, seed

    def quantize(self, values: np.ndarray, weight: float, client_id: str) -> np.ndarray:
        words = np.empty((self._lane_count, self._lane_size), self.dtype)
        for index in range(self._lane_count):
            lane = values[index :: self._lane_count]
            rotated = _apply_hartley_transform(lane * self._get_signs(index, len(lane)), self._lane_size)
            levels = np.multiply(rotated, weight / self.step, dtype=float)
            levels += self._get_dither(index, client_id)
            words[index] = self._round_levels(levels, client_id)
        return words.reshape(-1)

    def dequantize(self, words: np.ndarray, client_ids: list[str], dtype: type[np.floating]) -> np.ndarray:
        values = np.empty(self._unpadded_size, dtype)
        for index, lane_words in enumerate(words.reshape(self._lane_count, self._lane_size)):
            levels = self.to_signed(lane_words).astype(dtype)
            for client_id in client_ids:
                levels -= self._get_dither(index, client_id)
            lane = values[index :: self._lane_count]
            lane[:] = _apply_hartley_transform(levels, self._lane_size)[: len(lane)] * self._get_signs(index, len(lane))
        values *= self.step
        return values

    def _get_dither(self, lane_index: int, client_id: str) -> np.ndarray:
        """Return public offsets between -0.5 and 0.5. With them, values below one step still count on average."""
        seed = f"{self._seed} dither {client_id} {lane_index}"
        return (generate_public_bytes(seed, self._lane_size) + np.float32(0.5)) / 256

    def _get_signs(self, lane_index: int, count: int) -> np.ndarray:
        return generate_public_bytes(f"{self._seed} signs {lane_index}", count) >> 7 | 1


def _apply_hartley_transform(values: np.ndarray, size: int) -> np.ndarray:
    """Return the transform of `values`, padded with zeros to `size`. It is orthonormal, and its own inverse."""
    spectrum = np.fft.rfft(values, size, norm="ortho")
    mirrored = spectrum[(size - 1) // 2 : 0 : -1]
    return np.concatenate([spectrum.real - spectrum.imag, mirrored.real + mirrored.imag])


def _iter_blocks(size: int) -> list[slice]:
    return [slice(start, min(start + _BLOCK_SIZE, size)) for start in range(0, size, _BLOCK_SIZE)]
