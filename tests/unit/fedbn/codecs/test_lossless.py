import numpy as np

from fedbn.codecs.lossless import LosslessCodec, decode_snapshot, encode_snapshot
from tests.support.codecs import make_layout, make_normal_array


def test_snapshot_preserves_every_bit_and_shape():
    tensors = {
        "scalar": np.array(3.5, np.float32),
        "empty": np.zeros((0, 4), np.float32),
        "extreme_values": np.array([-0.0, 1e-45, 3.4e38], np.float32),
        "multiple_tiles": make_normal_array((1100, 1001)),
    }
    decoded = decode_snapshot(make_layout(tensors), encode_snapshot(make_layout(tensors), tensors))
    assert {name: (tensor.shape, tensor.tobytes()) for name, tensor in decoded.items()} == {
        name: (tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()
    }


def test_snapshot_is_within_max_size_when_values_are_incompressible():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32)
    tensors = {"w": np.nan_to_num(bits.view(np.float32))}
    layout = make_layout(tensors)
    assert 390_000 < len(encode_snapshot(layout, tensors)) <= LosslessCodec().get_max_size(layout)
