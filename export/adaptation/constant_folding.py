"""Turns `bn_state` into a constant, so that an online graph runs as fast as a frozen one. Does not need `onnx`.

Concatenating serialized protocol buffers merges them. The appended message sets IR version 3, in which an initializer
is a constant even if it is also an input, and adds `bn_state` as an initializer. onnxruntime then removes the update
branches and folds BatchNorm into the convolutions. The result is never written to disk.
"""

import numpy as np

from export.metadata import STATE_INPUT_NAME

# Field numbers from onnx.proto.
_MODEL_IR_VERSION, _MODEL_GRAPH = 1, 7
_GRAPH_INITIALIZER = 5
_TENSOR_DIMS, _TENSOR_DATA_TYPE, _TENSOR_NAME, _TENSOR_RAW_DATA = 1, 2, 8, 9
_FLOAT_DATA_TYPE = 1


def append_constant_state(serialized_model: bytes, frozen_state: np.ndarray) -> bytes:
    """Return `serialized_model` with `frozen_state` as the constant value of its `bn_state` input."""
    tensor = (
        _encode_field(_TENSOR_DIMS, len(frozen_state))
        + _encode_field(_TENSOR_DATA_TYPE, _FLOAT_DATA_TYPE)
        + _encode_field(_TENSOR_NAME, STATE_INPUT_NAME.encode())
        + _encode_field(_TENSOR_RAW_DATA, frozen_state.astype("<f4").tobytes())
    )
    graph = _encode_field(_GRAPH_INITIALIZER, tensor)
    return serialized_model + (_encode_field(_MODEL_IR_VERSION, 3) + _encode_field(_MODEL_GRAPH, graph))


def _encode_field(field_number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(field_number << 3) + _encode_varint(value)
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(value)) + value


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
