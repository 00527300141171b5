"""The codecs, keyed by the task's `wire.codec`."""

from fedbn.codecs.base import Codec
from fedbn.codecs.compact import CompactCodec
from fedbn.codecs.lossless import LosslessCodec
from fedbn.errors import FedbnError, suggest_choice

CODECS: dict[str, Codec] = {
    "compact": CompactCodec(),
    "lossless": LosslessCodec(),
}


def get_codec(name: str) -> Codec:
    """Return the codec registered as `name`. Raises `FedbnError` if there is none."""
    if name not in CODECS:
        raise FedbnError(f"unknown codec {name!r}: {suggest_choice(name, CODECS)}")
    return CODECS[name]
