"""What a client downloads before its first round: the task, the model's signature and any pretrained local tensors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import zstandard

from fedbn.codecs.base import Codec, CodecError
from fedbn.codecs.lossless import decode_snapshot, encode_snapshot
from fedbn.codecs.registry import get_codec
from fedbn.errors import FedbnError
from fedbn.limits import MAX_MODEL_BYTES, MAX_TASK_BYTES, MAX_TENSORS
from fedbn.methods.base import Method
from fedbn.protocol import BlobDescriptor
from fedbn.task import Task, parse_task
from fedbn.tensors import Signature, TensorInfo, Tensors
from fedbn.transfer import Blob


class _ManifestHeader(msgspec.Struct):
    task: dict[str, Any]
    signature: list[TensorInfo]
    pretrained_names: list[str] = msgspec.field(name="pretrained")
    frozen_descriptor: BlobDescriptor | None = msgspec.field(name="frozen", default=None)


@dataclass(frozen=True)
class Manifest:
    task: Task
    signature: Signature
    pretrained: Tensors = field(default_factory=dict)
    """Initial values from `--init` for local tensors. They come from a file, never from a client."""
    frozen_descriptor: BlobDescriptor | None = None
    """Identifies the snapshot of the frozen tensors, which `split_frozen` has removed from `pretrained`."""

    def __post_init__(self) -> None:
        byte_count = sum(tensor.nbytes for tensor in self.signature)
        if byte_count > MAX_MODEL_BYTES or len(self.signature) > MAX_TENSORS:
            raise FedbnError(
                f"the model has {byte_count >> 20:,} MiB in {len(self.signature):,} tensors; "
                f"the limits are {MAX_MODEL_BYTES >> 20:,} MiB and {MAX_TENSORS:,} tensors"
            )

    @cached_property
    def method(self) -> Method:
        return self.task.create_method()

    @property
    def codec(self) -> Codec:
        return get_codec(self.task.wire.codec)

    @cached_property
    def shared_layout(self) -> Signature:
        """The layout of snapshots and broadcast deltas."""
        return [tensor for tensor in self.signature if self.method.is_shared(tensor)]

    @property
    def uses_secure_aggregation(self) -> bool:
        return self.task.privacy.secure_aggregation and self.task.rounds.min_clients > 1 and bool(self.shared_layout)

    def uses_basis(self, round_number: int) -> bool:
        """Return whether the updates of `round_number` are projected onto a basis from the previous round's delta."""
        has_trained_delta = round_number > 1 and not self.method.is_closed_form_round(self.signature, round_number - 1)
        return has_trained_delta and self.uses_secure_aggregation and self.task.wire.codec == "compact"

    @property
    def frozen_layout(self) -> Signature:
        return [tensor for tensor in self.signature if tensor.is_frozen]

    def split_frozen(self) -> tuple["Manifest", Blob | None]:
        """Return a manifest that names the frozen tensors of `pretrained` by hash, and their snapshot, if any."""
        if not self.frozen_layout:
            return self, None
        blob = Blob.from_bytes(encode_snapshot(self.frozen_layout, self.pretrained))
        frozen_names = {tensor.name for tensor in self.frozen_layout}
        pretrained = {name: tensor for name, tensor in self.pretrained.items() if name not in frozen_names}
        return replace(self, pretrained=pretrained, frozen_descriptor=blob.descriptor), blob

    def decode_frozen(self, snapshot: bytes) -> Tensors:
        """Return the tensors in the `snapshot` from `split_frozen`, with the dtypes of `signature`."""
        tensors = decode_snapshot(self.frozen_layout, snapshot)
        return {tensor.name: tensors[tensor.name].astype(tensor.dtype, copy=False) for tensor in self.frozen_layout}

    def get_update_layout(self, round_number: int) -> Signature:
        """Return the layout of a client's update in round `round_number`."""
        return self.method.get_update_layout(self.signature, round_number)

    def to_bytes(self) -> bytes:
        task_tables = self.task.model_dump(mode="json")
        header = _ManifestHeader(task_tables, list(self.signature), list(self.pretrained), self.frozen_descriptor)
        layout = [tensor for tensor in self.signature if tensor.name in self.pretrained]
        compressed_header = zstandard.compress(msgspec.json.encode(header))
        return msgspec.msgpack.encode((compressed_header, encode_snapshot(layout, self.pretrained)))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        try:
            compressed_header, snapshot = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
            header_json = zstandard.ZstdDecompressor().stream_reader(compressed_header).read(4 * MAX_TASK_BYTES)
            header = msgspec.json.decode(header_json, type=_ManifestHeader)
            # Constructed before the snapshot is decoded, so that the size limits apply before any allocation.
            manifest = cls(parse_task(header.task, "the coordinator's task"), header.signature)
            layout = [tensor for tensor in manifest.signature if tensor.name in header.pretrained_names]
            return cls(manifest.task, manifest.signature, decode_snapshot(layout, snapshot), header.frozen_descriptor)
        except (msgspec.DecodeError, zstandard.ZstdError, RecursionError, TypeError, ValueError) as error:
            raise CodecError(f"cannot decode the coordinator's manifest ({error}): use matching releases") from error
