"""The client's bit-exact replica of the global weights. Training never modifies it.

The replica is stored as a snapshot followed by the encoded deltas since that snapshot, so the bytes written per round
are close to the bytes downloaded.
"""

from edge_client.state.backends import StorageBackend
from fedbn.codecs.base import Codec
from fedbn.codecs.lossless import decode_snapshot
from fedbn.storage.checkpoints import bytes_to_array
from fedbn.tensors import Signature, Tensors, compute_fingerprint

_MAX_PART_COUNT = 64


class GlobalModelReplica:
    def __init__(self) -> None:
        self.weights: Tensors = {}
        self.version = 0
        self.fingerprint = ""
        self.latest_delta = b""  # the encoded delta that produced `weights`, if it is known
        self._part_names: list[str] = []  # the snapshot, then the deltas; empty if the next save writes a snapshot
        self._delta_byte_count = 0
        self._unsaved_deltas: list[bytes] = []

    def load_parts(
        self, storage: StorageBackend, part_names: list[str], codec: Codec, layout: Signature, version: int
    ) -> None:
        """Restore the weights from the `part_names` that `save_parts` returned."""
        weights, delta_byte_count, latest_delta = storage.read_part(part_names[0]), 0, b""
        for part_name in part_names[1:]:
            for _, encoded_delta in sorted(storage.read_part(part_name).items()):
                latest_delta = encoded_delta.tobytes()
                codec.apply_delta(layout, latest_delta, weights)
                delta_byte_count += len(encoded_delta)
        self.weights, self._part_names, self._delta_byte_count = weights, part_names, delta_byte_count
        self._set_version(version, latest_delta)

    def load_snapshot(self, layout: Signature, encoded_snapshot: bytes, version: int) -> None:
        self.weights = {}  # release the old weights before decoding, to reduce peak memory
        self.weights = decode_snapshot(layout, encoded_snapshot)
        self._reset_parts()
        self._set_version(version, b"")

    def apply_delta(self, codec: Codec, layout: Signature, encoded_delta: bytes, version: int) -> None:
        codec.apply_delta(layout, encoded_delta, self.weights)
        self._delta_byte_count += len(encoded_delta)
        max_delta_bytes = sum(tensor.nbytes for tensor in self.weights.values()) // 2
        if 0 < len(self._part_names) < _MAX_PART_COUNT and self._delta_byte_count < max_delta_bytes:
            self._unsaved_deltas.append(encoded_delta)
        else:
            self._reset_parts()
        self._set_version(version, encoded_delta)

    def save_parts(self, storage: StorageBackend) -> list[str]:
        """Write a snapshot or the unsaved deltas, and return the names of all parts needed to restore the weights."""
        if not self._part_names:
            self._part_names = [storage.write_part("weights", self.weights)]
        elif self._unsaved_deltas:
            deltas = {f"{index:09}": bytes_to_array(delta) for index, delta in enumerate(self._unsaved_deltas)}
            self._part_names = [*self._part_names, storage.write_part("differences", deltas)]
            self._unsaved_deltas = []
        return self._part_names

    def _reset_parts(self) -> None:
        self._part_names, self._unsaved_deltas, self._delta_byte_count = [], [], 0

    def _set_version(self, version: int, latest_delta: bytes) -> None:
        self.version, self.fingerprint = version, compute_fingerprint(version, self.weights)
        self.latest_delta = latest_delta
