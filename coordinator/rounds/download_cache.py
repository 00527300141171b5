"""The blobs that clients download: the manifest, the frozen tensors, recent deltas and a snapshot."""

from typing import NamedTuple

from msgspec.structs import replace

from coordinator.state.server_state import ServerState
from fedbn.codecs.lossless import encode_snapshot
from fedbn.protocol import DownloadDescriptor, Status
from fedbn.transfer import Blob

_MAX_DELTA_COUNT = 64


class CacheEntry(NamedTuple):
    download: DownloadDescriptor
    blob: Blob


class DownloadCache:
    """A snapshot stays cached while the deltas that follow it are, so a slow download need not restart each round."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self.manifest_blob = Blob.from_bytes(state.manifest.to_bytes())
        self._max_delta_bytes = sum(tensor.size for tensor in state.manifest.shared_layout) * 3  # about one snapshot
        self._deltas: dict[str, CacheEntry] = {}  # keyed by base fingerprint, oldest first
        self._snapshot: CacheEntry | None = None
        if state.encoded_delta:
            self.add_latest_delta()

    def add_latest_delta(self) -> None:
        """Cache `state.encoded_delta`, and evict the oldest deltas that exceed the count or size limit."""
        metadata, blob = self._state.metadata, Blob.from_bytes(self._state.encoded_delta)
        download = DownloadDescriptor(
            kind="difference",
            descriptor=blob.descriptor,
            version=metadata.version,
            base_fingerprint=metadata.previous_fingerprint,
            result_fingerprint=metadata.fingerprint,
        )
        self._deltas[download.base_fingerprint] = CacheEntry(download, blob)
        while len(self._deltas) > 1 and (
            len(self._deltas) > _MAX_DELTA_COUNT
            or sum(entry.blob.descriptor.size for entry in self._deltas.values()) > self._max_delta_bytes
        ):
            del self._deltas[next(iter(self._deltas))]
        if self._snapshot and self._snapshot.download.result_fingerprint not in self._deltas:
            self._snapshot = None

    def get_next_download(self, status: Status, needs_weights: bool, request: Blob | None) -> CacheEntry | None:
        """Return the next blob for the client that sent `status`, or None if it needs none.

        `request` is the secure aggregation request that it must answer once it has trained.
        """
        metadata = self._state.metadata
        if status.run_id != metadata.run_id:
            return None  # the client has not opened its store for this run, which may already be up to date
        if status.manifest_key != self.manifest_blob.descriptor.key:
            download = DownloadDescriptor(kind="manifest", descriptor=self.manifest_blob.descriptor)
            return CacheEntry(download, self.manifest_blob)
        if status.needs_frozen and (frozen_blob := self._state.frozen_blob):
            return CacheEntry(DownloadDescriptor(kind="frozen", descriptor=frozen_blob.descriptor), frozen_blob)
        update, fingerprint = status.update, metadata.fingerprint
        if request and update and update.base_fingerprint == fingerprint:
            download = DownloadDescriptor(kind="request", descriptor=request.descriptor, base_fingerprint=fingerprint)
            return None if update.request_key == request.descriptor.key else CacheEntry(download, request)
        if not needs_weights:
            return None
        if status.weights_fingerprint == fingerprint:
            latest = self._deltas.get(metadata.previous_fingerprint) if status.needs_basis else None
            return latest and CacheEntry(replace(latest.download, kind="basis"), latest.blob)
        if status.weights_fingerprint in self._deltas:
            return self._deltas[status.weights_fingerprint]
        if self._snapshot is None:
            self._snapshot = self._build_snapshot()
        return self._snapshot

    def get_blob(self, key: str) -> Blob | None:
        entries = [*reversed(self._deltas.values()), *filter(None, [self._snapshot])]
        blobs = [*(entry.blob for entry in entries), self.manifest_blob, *filter(None, [self._state.frozen_blob])]
        return next((blob for blob in blobs if blob.descriptor.key == key), None)

    def _build_snapshot(self) -> CacheEntry:
        state = self._state
        blob = Blob.from_bytes(encode_snapshot(state.manifest.shared_layout, state.weights))
        download = DownloadDescriptor(
            kind="snapshot",
            descriptor=blob.descriptor,
            version=state.metadata.version,
            result_fingerprint=state.metadata.fingerprint,
        )
        return CacheEntry(download, blob)
