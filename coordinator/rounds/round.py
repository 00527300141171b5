"""One open round: client sampling, the quorum and the deadline."""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from coordinator.aggregation.base import Aggregator
from coordinator.rounds.client_manager import ClientManager, ClientState
from coordinator.rounds.upload_scheduler import UploadScheduler
from coordinator.state.server_state import ServerState
from fedbn.protocol import Update
from fedbn.transfer import Blob

_TRAINING_TIME_FRACTION = 0.7  # of the remaining time; the rest is reserved for the upload
_MAX_LISTED_CLIENTS = 4


class Rejection(NamedTuple):
    blob_key: str
    message: str


class Round(ABC):
    """A subclass collects the clients' blobs, and calls `select_clients` once it is initialized."""

    max_blob_size: int

    def __init__(self, state: ServerState, client_manager: ClientManager, now: float) -> None:
        self.number = state.metadata.version + 1
        self.opened_at = now
        self.has_invalid_sum = False
        # The caller clears these two: it commits the aggregation, and only then sends those clients a directive.
        self.unsaved_aggregation = b""
        self.notified_ids: list[str] = []
        self._client_manager = client_manager
        self._config, self._seed = state.manifest.task.rounds, state.manifest.task.seed

    @abstractmethod
    def expects_blob(self, client_id: str, update: Update) -> bool:
        """Return whether the round needs the blob that `update` offers."""

    @abstractmethod
    def add_blob(self, client_id: str, update: Update, blob: bytes, now: float) -> None:
        """Process an expected `blob`. Raises `CodecError` if it is invalid."""

    @abstractmethod
    def advance(self, now: float) -> Aggregator | None:
        """Process the timers, and return the collected updates if the round is complete."""

    def get_request(self, client_id: str) -> Blob | None:
        """Return the secure aggregation request that `client_id` must answer once it has trained, if any."""
        return None

    def select_clients(self, now: float) -> None:
        """Start collecting updates, from a seeded sample of the live clients."""
        self.updates: dict[str, Update] = {}
        self.rejections: dict[str, Rejection] = {}  # keyed by client id
        self._selected_ids: set[str] = set()
        self._timer_started_at: float | None = None
        self.reset_pending()

        def get_sampling_key(client: ClientState) -> bytes:
            return hashlib.sha256(f"{self._seed} {self.number} {client.client_id}".encode()).digest()

        for client in sorted(self._client_manager.get_live_clients(), key=get_sampling_key):
            self.update_selection(client, now)

    def reset_pending(self) -> None:
        self.uploads = UploadScheduler()
        self.pending_ids: set[str] = set()  # selected clients whose blob is still expected

    def record_missed_deadlines(self) -> None:
        for client_id in sorted(self.pending_ids):
            self._client_manager.clients[client_id].record_error(f"it missed the deadline of round {self.number}")

    @property
    def has_quorum(self) -> bool:
        return len(self.updates) >= self._config.min_clients

    def update_selection(self, client: ClientState, now: float, *, has_update: bool = False) -> None:
        """Add `client` to `pending_ids` or remove it. Call whenever its state changes.

        `has_update` means that the client has trained for this round, so it was selected, possibly before a restart.
        """
        client_id = client.client_id
        if not client.can_train or client_id in self.updates or client_id in self.rejections:
            self.pending_ids.discard(client_id)
            return
        slot_count = self._config.clients_per_round
        has_free_slot = slot_count is None or len(self.updates) + len(self.pending_ids) < slot_count
        if client_id in self._selected_ids or has_update or (has_free_slot and not self.has_quorum):
            self._selected_ids.add(client_id)
            self.pending_ids.add(client_id)
            if self._timer_started_at is None and len(self._selected_ids) >= self._config.min_clients:
                self._timer_started_at = now

    def get_remaining_time_s(self, now: float) -> float | None:
        """Return the time until the deadline, or None until `min_clients` are selected, which starts the timer."""
        if self._timer_started_at is None:
            return None
        return max(self._timer_started_at + self._config.deadline_s - now, 0)

    def get_training_budget_s(self, client_id: str, now: float) -> float | None:
        """Return the training time limit for `client_id`, or None if no update is expected from it."""
        if client_id not in self.pending_ids:
            return None
        return _TRAINING_TIME_FRACTION * (self.get_remaining_time_s(now) or self._config.deadline_s)

    def can_close(self, now: float) -> bool:
        return self.has_quorum and (not self.pending_ids or self.get_remaining_time_s(now) == 0)

    def describe_pending(self) -> str:
        """Return the text that completes "round N is waiting for ..."."""
        min_clients = self._config.min_clients
        missing_count = min_clients - len(self.updates) - len(self.pending_ids)
        if missing_count > 0:
            return f"{missing_count} more device{'s' * (missing_count > 1)} (min_clients is {min_clients})"
        if len(self.pending_ids) > _MAX_LISTED_CLIENTS:
            return f"{len(self.pending_ids)} devices"
        return ", ".join(sorted(self.pending_ids)) or "0 devices"
