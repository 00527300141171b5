"""The blob format of the `lossless` and `compact` codecs: a header followed by ten zstd streams.

The header contains a digest of the layout and the size of each stream. An exact tile is stored as the four byte planes
of its float32 values, and a quantized tile as the fields of `QuantizedTile`. Each plane and field has its own stream,
which improves compression.
"""

import struct
from collections.abc import Iterator

import numpy as np
import xxhash
import zstandard

from fedbn.codecs.base import Codec, CodecError, DecodedTile
from fedbn.codecs.low_rank import MAX_RANK, LowRankFactors, QuantizedTile
from fedbn.codecs.tiles import Tile, iter_tiles, require_finite
from fedbn.tensors import Signature, Tensors

_MAGIC = b"FBN1"
_STREAM_COUNT = 10
_TILE_HEADER_STREAM, _FACTOR_STREAM, _MAGNITUDE_STREAM = 0, 1, 2
_GAP_STREAMS, _VALUE_STREAMS = range(3, 6), range(6, 10)
_HEADER = struct.Struct(f"<4s8s{_STREAM_COUNT}I")
_TILE_HEADER = struct.Struct("<fIfBf")  # sparse step, sparse count, factor step, rank, base scale
_EXACT_TILE_MARKER = -1.0  # stored as the sparse step
_WINDOW_LOG = 17
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, window_log=_WINDOW_LOG, write_content_size=False)


class ContainerCodec(Codec):
    """Decodes blobs written by `ContainerWriter`. Subclasses choose how each tile is encoded."""

    def decode_delta(self, layout: Signature, blob: bytes, base_weights: Tensors) -> Iterator[DecodedTile]:
        try:
            reader = _ContainerReader(layout, blob)
            for tensor in layout:
                for tile in iter_tiles(tensor):
                    indices, values = reader.read_tile(tensor.name, tile, base_weights.get(tensor.name))
                    yield DecodedTile(tensor.name, indices, require_finite(values, tensor.name))
            reader.check_end_of_streams()
        except (zstandard.ZstdError, struct.error) as error:
            raise CodecError(f"cannot decode the blob ({error})") from error

    def get_max_size(self, layout: Signature) -> int:
        return sum(tensor.size * 4 + tensor.size // 16 + 64 for tensor in layout) + 1024


class ContainerWriter:
    """Builds a blob from the tiles of `layout`, which must be written in order."""

    def __init__(self, layout: Signature) -> None:
        self._layout_digest = _compute_layout_digest(layout)
        self._compressors = [
            zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS).compressobj() for _ in range(_STREAM_COUNT)
        ]
        self._streams: list[list[bytes]] = [[] for _ in range(_STREAM_COUNT)]

    def write_exact_tile(self, values: np.ndarray) -> None:
        self._write_bytes(_TILE_HEADER_STREAM, _TILE_HEADER.pack(_EXACT_TILE_MARKER, 0, 0, 0, 0))
        self._write_planes(_VALUE_STREAMS, np.ascontiguousarray(values, "<f4"))

    def write_quantized_tile(self, tile: QuantizedTile) -> None:
        base_scale, factors, sparse_values = tile
        rank, factor_step = (len(factors.right), factors.step) if factors else (0, 0)
        header = _TILE_HEADER.pack(sparse_values.step, len(sparse_values.indices), factor_step, rank, base_scale)
        self._write_bytes(_TILE_HEADER_STREAM, header)
        if factors:
            self._write_bytes(_FACTOR_STREAM, factors.left.tobytes() + factors.right.tobytes())
        # The sign shares a byte with the index gap, because zstd uses at least one bit for each byte that varies.
        gaps = np.diff(sparse_values.indices, prepend=-1) - 1
        self._write_planes(_GAP_STREAMS, (gaps << 1 | (sparse_values.levels < 0)).astype("<u4"))
        self._write_bytes(_MAGNITUDE_STREAM, np.abs(sparse_values.levels).astype(np.uint8).tobytes())

    def build_blob(self) -> bytes:
        """Flush the streams and return the blob. The writer cannot be used afterwards."""
        for stream, compressor in zip(self._streams, self._compressors, strict=True):
            stream.append(compressor.flush())
        header = _HEADER.pack(_MAGIC, self._layout_digest, *(sum(map(len, stream)) for stream in self._streams))
        return b"".join([header, *(chunk for stream in self._streams for chunk in stream)])

    def _write_planes(self, stream_indices: range, words: np.ndarray) -> None:
        for stream_index, plane in zip(stream_indices, words.view(np.uint8).reshape(-1, 4).T, strict=False):
            self._write_bytes(stream_index, plane.tobytes())

    def _write_bytes(self, stream_index: int, data: bytes) -> None:
        self._streams[stream_index].append(self._compressors[stream_index].compress(data))


class _ContainerReader:
    """Decompresses on demand, so that the output never exceeds the size of `layout`."""

    def __init__(self, layout: Signature, blob: bytes) -> None:
        magic, layout_digest, *stream_sizes = _HEADER.unpack_from(blob)
        if magic != _MAGIC:
            raise CodecError(f"the blob starts with {magic!r}, expected {_MAGIC!r}")
        if len(blob) != (expected_size := _HEADER.size + sum(stream_sizes)):
            raise CodecError(f"the blob has {len(blob):,} bytes, but its header specifies {expected_size:,}")
        if layout_digest != _compute_layout_digest(layout):
            raise CodecError("the blob's tensor names or shapes differ from the model's")
        self._streams = []
        remaining = memoryview(blob)[_HEADER.size :]
        for size in stream_sizes:
            decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)
            self._streams.append(decompressor.stream_reader(remaining[:size]))
            remaining = remaining[size:]

    def read_tile(
        self, name: str, tile: Tile, base_weights: np.ndarray | None
    ) -> tuple[slice | np.ndarray, np.ndarray]:
        """Return the flat indices and the values of `tile`, which belongs to the tensor `name`."""
        header = self._read_bytes(_TILE_HEADER_STREAM, _TILE_HEADER.size)
        sparse_step, sparse_count, factor_step, rank, base_scale = _TILE_HEADER.unpack(header.data)
        if sparse_step == _EXACT_TILE_MARKER:
            return tile.flat_slice, self._read_planes(_VALUE_STREAMS, tile.size).view("<f4")
        if sparse_count > tile.size:
            raise CodecError(f"tensor {name!r}: sparse value count {sparse_count} exceeds the tile size {tile.size}")
        if rank > (max_rank := min(MAX_RANK, tile.row_count, tile.column_count)):
            raise CodecError(f"tensor {name!r}: rank {rank} exceeds the maximum of {max_rank}")
        signed_gaps = self._read_planes(_GAP_STREAMS, sparse_count)
        indices = np.cumsum((signed_gaps >> 1) + 1, dtype=np.int64) - 1
        if sparse_count and indices[-1] >= tile.size:
            raise CodecError(f"tensor {name!r}: sparse index {indices[-1]} is out of range for tile size {tile.size}")
        with np.errstate(over="ignore", invalid="ignore"):
            magnitudes = self._read_bytes(_MAGNITUDE_STREAM, sparse_count)
            sparse_values = magnitudes * (1 - 2 * (signed_gaps & 1).astype(np.float32)) * np.float32(sparse_step)
            if not rank and not base_scale:
                return indices + tile.start, sparse_values
            left = self._read_factor(tile.row_count, rank)
            right = self._read_factor(rank, tile.column_count)
            values = LowRankFactors(factor_step, left, right).compute_product()
            if base_scale:
                if base_weights is None:
                    raise CodecError(f"tensor {name!r}: base scale is {base_scale:g}, but there are no base weights")
                values += base_weights.reshape(-1)[tile.flat_slice] * np.float32(base_scale)
            values[indices] += sparse_values
        return tile.flat_slice, values

    def check_end_of_streams(self) -> None:
        if any(stream.read(1) for stream in self._streams):
            raise CodecError("the blob contains more values than the model has")

    def _read_factor(self, row_count: int, column_count: int) -> np.ndarray:
        return self._read_bytes(_FACTOR_STREAM, row_count * column_count).view(np.int8).reshape(row_count, column_count)

    def _read_planes(self, stream_indices: range, word_count: int) -> np.ndarray:
        planes = np.zeros((word_count, 4), np.uint8)
        for plane_index, stream_index in enumerate(stream_indices):
            planes[:, plane_index] = self._read_bytes(stream_index, word_count)
        return planes.view("<u4").reshape(-1)

    def _read_bytes(self, stream_index: int, size: int) -> np.ndarray:
        data = self._streams[stream_index].read(size)
        if len(data) != size:
            raise CodecError(f"stream {stream_index} of the blob is truncated: read {len(data)} bytes, expected {size}")
        return np.frombuffer(data, np.uint8)


def _compute_layout_digest(layout: Signature) -> bytes:
    return xxhash.xxh3_64_digest("".join(f"{tensor.name}{list(tensor.shape)}" for tensor in layout).encode())
