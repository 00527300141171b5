"""Client registration, liveness, and the resolution of duplicate client ids.

A status with a known client id and a new nonce comes from either a restarted process or a second one. The coordinator
sends that nonce to the registered process as a challenge. If the registered process echoes it, the new one is rejected.
If the registered process sends nothing for the takeover timeout, the new one replaces it.
"""

import logging
from dataclasses import dataclass, field
from typing import Literal

from fedbn.limits import MAX_CLIENTS
from fedbn.protocol import ERROR_DESCRIPTIONS, Status, get_takeover_timeout_s
from fedbn.transfer import CongestionControl

logger = logging.getLogger(__name__)

RegistrationResult = Literal["accepted", "stale", "challenge_pending", "duplicate", "full"]
_MAX_RETAINED_NONCES = 8  # besides the latest
_SUCCESSES_TO_CLEAR_ERROR = 2  # so that an error stays visible for at least one full round


@dataclass
class ClientState:
    client_id: str
    last_seen_at: float
    status: Status | None = None  # None for a client known only from the checkpoint
    is_live: bool = True
    is_done: bool = False
    # The nonces of other processes that use `client_id`, each with the time at which it was first seen.
    conflicting_nonces: dict[str, float] = field(default_factory=dict)
    rejected_nonces: list[str] = field(default_factory=list)
    congestion_control: CongestionControl = field(default_factory=CongestionControl)
    last_inlined_key: str = ""
    sample_count: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    last_error: str | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    _previous_byte_counts: tuple[int, int] = (0, 0)
    _success_count: int = 0  # since `last_error` was set

    @property
    def can_train(self) -> bool:
        return self.is_live and self.can_train_when_live

    @property
    def can_train_when_live(self) -> bool:
        return self.status is None or (self.status.can_train and self.status.error is None)

    def pop_byte_counts(self) -> tuple[int, int]:
        """Return the increase of `bytes_up` and `bytes_down` since the previous call."""
        previous_up, previous_down = self._previous_byte_counts
        self._previous_byte_counts = (self.bytes_up, self.bytes_down)
        return self.bytes_up - previous_up, self.bytes_down - previous_down

    def record_error(self, message: str) -> None:
        """Set `last_error` to `message`, and log it unless it is unchanged."""
        if message != self.last_error:
            logger.warning("%s: %s", self.client_id, message)
        self.last_error, self._success_count = message, 0

    def record_success(self) -> None:
        """Record that an update was aggregated without clipping."""
        self._success_count += 1
        if self._success_count >= _SUCCESSES_TO_CLEAR_ERROR:
            self.last_error = None


class ClientManager:
    def __init__(self, known_client_ids: list[str], liveness_timeout_s: float, now: float) -> None:
        self.clients = {client_id: ClientState(client_id, now) for client_id in known_client_ids}
        self._liveness_timeout_s = liveness_timeout_s

    def get_live_clients(self) -> list[ClientState]:
        return [client for client in self.clients.values() if client.is_live]

    def register_status(self, client_id: str, status: Status, now: float) -> RegistrationResult:
        """Store `status` as the current status of `client_id` if the result is "accepted"."""
        client = self.clients.get(client_id)
        if client is None:
            if len(self.clients) >= MAX_CLIENTS:
                return "full"
            client = self.clients[client_id] = ClientState(client_id, now)
        previous = client.status
        if previous is not None and previous.nonce != status.nonce:
            if (result := self._resolve_id_conflict(client, status, now)) != "accepted":
                return result
        elif previous is not None and status.sequence <= previous.sequence:
            return "stale"
        # Only an echoed challenge proves that this process is alive, because any other message may have been delayed.
        if client.conflicting_nonces.pop(status.challenge_nonce, None) is not None:
            client.rejected_nonces = [*client.rejected_nonces[-_MAX_RETAINED_NONCES:], status.challenge_nonce]
            client.record_error("a second process with this client id was rejected")
        if previous is None or previous.nonce != status.nonce:
            logger.info("%s %s", client_id, "joined" if previous is None else "restarted")
            client.conflicting_nonces.clear()
            client.last_inlined_key = ""
        if status.error is not None and (previous is None or previous.error != status.error):
            client.last_error = None
            client.record_error(f"{ERROR_DESCRIPTIONS[status.error]} (see its log)")
        client.status, client.last_seen_at, client.is_live = status, now, status.activity != "left"
        client.is_done = status.activity == "done" or (client.is_done and not client.is_live)
        client.metrics = status.metrics or client.metrics
        return "accepted"

    def expire_clients(self, now: float) -> list[ClientState]:
        """Clear `is_live` for each client whose liveness timeout has elapsed at `now`, and return those clients."""
        expired_clients = [
            client for client in self.get_live_clients() if now - client.last_seen_at >= self._liveness_timeout_s
        ]
        for client in expired_clients:
            client.is_live = False
            if not client.is_done:
                logger.warning("%s timed out: no message for %g s", client.client_id, self._liveness_timeout_s)
        return expired_clients

    def reset_liveness_timers(self, now: float) -> None:
        """Set `last_seen_at` to `now` for every live client, so that a broker outage does not time them out."""
        for client in self.get_live_clients():
            client.last_seen_at = now

    def _resolve_id_conflict(self, client: ClientState, status: Status, now: float) -> RegistrationResult:
        """Decide whether the sender of `status` replaces the process that is registered for `client`."""
        if status.activity == "left":
            return "stale"
        if not client.is_live:
            return "accepted"
        if status.nonce in client.rejected_nonces:
            client.rejected_nonces.remove(status.nonce)  # if the refusal is lost, the next status starts a challenge
            return "duplicate"
        first_seen_at = client.conflicting_nonces.pop(status.nonce, now)
        if now - max(first_seen_at, client.last_seen_at) >= get_takeover_timeout_s(self._liveness_timeout_s):
            return "accepted"
        retained_nonces = dict(list(client.conflicting_nonces.items())[-_MAX_RETAINED_NONCES:])
        client.conflicting_nonces = {**retained_nonces, status.nonce: first_seen_at}
        return "challenge_pending"
