"""Assigns a limited number of transfer slots to the updates that the coordinator has yet to pull."""

from collections.abc import Iterator
from dataclasses import dataclass

from coordinator.rounds.client_manager import ClientState
from fedbn.protocol import Update
from fedbn.transfer import MAX_WINDOW, BlobReceiver

# Mosquitto queues 1,000 messages for a subscriber by default, and drops any more.
_MAX_ACTIVE_UPLOADS = 768 // MAX_WINDOW
_MAX_ACTIVE_BYTES = 32 << 20  # total size of the active uploads; a larger upload runs alone
_TIMEOUTS_TO_EXPIRE = 3


@dataclass
class Upload:
    client: ClientState
    update: Update
    receiver: BlobReceiver | None = None  # None while queued
    checksum_failure_count: int = 0

    def reset_receiver(self) -> None:
        self.receiver = BlobReceiver(self.update.descriptor, self.client.congestion_control)


class UploadScheduler:
    """A stalled upload keeps its slot and its received chunks, unless another upload is queued."""

    def __init__(self) -> None:
        self.active: dict[str, Upload] = {}
        self._queue: dict[str, Upload] = {}

    def enqueue_upload(self, client: ClientState, update: Update) -> None:
        """Queue `update`, replacing any other upload from `client`. Does nothing if it is already queued or active."""
        existing = self.active.get(client.client_id) or self._queue.get(client.client_id)
        if existing is None or existing.update.descriptor != update.descriptor:
            self.remove_upload(client.client_id)
            self._queue[client.client_id] = Upload(client, update)

    def remove_upload(self, client_id: str) -> None:
        self.active.pop(client_id, None)
        self._queue.pop(client_id, None)

    def expire_stalled_uploads(self) -> None:
        """Free the slots of stalled uploads if any upload is queued. A client's next status queues its upload again."""
        if self._queue:
            for client_id, upload in list(self.active.items()):
                congestion_control = upload.client.congestion_control
                if not upload.client.is_live or congestion_control.timeout_count >= _TIMEOUTS_TO_EXPIRE:
                    congestion_control.timeout_count = 0
                    self.remove_upload(client_id)

    def start_queued_uploads(self) -> Iterator[Upload]:
        """Activate and yield queued uploads, oldest first, within `_MAX_ACTIVE_UPLOADS` and `_MAX_ACTIVE_BYTES`."""
        while self._queue and len(self.active) < _MAX_ACTIVE_UPLOADS:
            client_id, upload = next(iter(self._queue.items()))
            active_bytes = sum(active_upload.update.descriptor.size for active_upload in self.active.values())
            if self.active and active_bytes + upload.update.descriptor.size > _MAX_ACTIVE_BYTES:
                return
            self.active[client_id] = self._queue.pop(client_id)
            upload.reset_receiver()
            yield upload
