import struct

import pytest
import zstandard

from fedbn.codecs.base import CodecError
from fedbn.codecs.compact import CompactCodec
from fedbn.codecs.lossless import decode_snapshot, encode_snapshot
from tests.support.codecs import encode_tensors, make_layout, make_normal_array


def test_decoder_rejects_base_scale_when_base_weights_are_missing():
    weights = {"w": make_normal_array(600)}
    blob, _ = encode_tensors(CompactCodec(), weights, base_weights=weights)
    with pytest.raises(CodecError, match="tensor 'w': base scale is 1, but there are no base weights"):
        decode_snapshot(make_layout(weights), blob)


def test_decoder_rejects_decompression_bomb():
    tensors = {"w": make_normal_array(4)}
    magic, layout_digest = struct.unpack_from("<4s8s", encode_snapshot(make_layout(tensors), tensors))
    parameters = zstandard.ZstdCompressionParameters(window_log=17)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    stream = b"".join(compressor.compress(bytes(1 << 20)) for _ in range(256)) + compressor.flush()
    blob = struct.pack("<4s8s10I", magic, layout_digest, *[len(stream)] * 10) + stream * 10
    with pytest.raises(CodecError, match="more values"):
        decode_snapshot(make_layout(tensors), blob)
