"""Tracks the client's current download from the coordinator, without I/O."""

from edge_client.rounds.jobs import ApplyDownloadJob, WorkerState
from fedbn.protocol import Chunk, Directive, DownloadDescriptor
from fedbn.transfer import BlobReceiver, CongestionControl


class Downloader:
    def __init__(self) -> None:
        self.congestion_control = CongestionControl()
        self.receiver: BlobReceiver | None = None
        self._download: DownloadDescriptor | None = None
        self._verified_payload: bytes | None = None

    def handle_directive(self, directive: Directive | None, worker_state: WorkerState, now: float) -> None:
        """Start `directive.download` if `worker_state` needs it. An active transfer of the same blob continues."""
        if directive is None:
            return
        download = directive.download if _is_download_needed(directive, worker_state) else None
        if download != self._download:
            self._download, self._verified_payload = download, None
            self.receiver = BlobReceiver(download.descriptor, self.congestion_control) if download else None
        if directive.inline_payload:
            self._add_chunk(0, directive.inline_payload, now)

    def handle_chunk(self, chunk: Chunk, now: float) -> bool:
        """Return whether `chunk` belongs to the active download and was accepted."""
        is_expected = self._download is not None and chunk.key == self._download.descriptor.key
        return is_expected and self._add_chunk(chunk.offset, chunk.data, now)

    def pop_job(self) -> ApplyDownloadJob | None:
        """Remove the completed download and return the job that applies it, or return None if there is none."""
        if self._download is None or self._verified_payload is None:
            return None
        job = ApplyDownloadJob(self._download, self._verified_payload)
        self._download = self._verified_payload = None
        return job

    def _add_chunk(self, offset: int, data: bytes, now: float) -> bool:
        receiver = self.receiver
        if receiver is None or not receiver.add_chunk(offset, data, now):
            return False
        if receiver.is_complete:
            self._verified_payload = receiver.get_verified_bytes()
            # A checksum mismatch restarts the transfer.
            self.receiver = (
                None if self._verified_payload else BlobReceiver(receiver.descriptor, self.congestion_control)
            )
        return True


def _is_download_needed(directive: Directive, worker_state: WorkerState) -> bool:
    download = directive.download
    if download is None or directive.run_id != worker_state.run_id:
        return False
    if download.kind == "manifest":
        return worker_state.manifest_key != download.descriptor.key
    if download.kind == "frozen":
        return worker_state.manifest_key == directive.manifest_key and worker_state.needs_frozen
    fingerprint = worker_state.weights_fingerprint
    if worker_state.manifest_key != directive.manifest_key:
        return False
    if download.kind == "request":
        update = worker_state.update
        is_current = download.base_fingerprint == fingerprint
        return is_current and update is not None and update.request_key != download.descriptor.key
    if download.kind == "basis":
        return worker_state.needs_basis and fingerprint == download.result_fingerprint
    if fingerprint == download.result_fingerprint:
        return False
    return download.kind == "snapshot" or download.base_fingerprint == fingerprint
