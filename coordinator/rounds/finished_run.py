"""The period after the last round: which clients still lack the final model, and when to retrain."""

from coordinator.rounds.client_manager import ClientManager
from coordinator.state.server_state import ServerState


class FinishedRun:
    def __init__(self, state: ServerState, client_manager: ClientManager, awaited_ids: set[str], now: float) -> None:
        """`awaited_ids` are the clients to wait for until `rounds.deadline_s` has elapsed, even if they are offline."""
        self._state = state
        self._config = state.manifest.task.rounds
        self._client_manager = client_manager
        self._awaited_ids = awaited_ids
        self.deadline = now + self._config.deadline_s

    def get_unfinished_ids(self) -> list[str]:
        """Return the ids of the awaited and the live clients that have not saved the final model."""
        clients = self._client_manager.clients
        live_ids = {client.client_id for client in self._client_manager.get_live_clients()}
        done_ids = {client_id for client_id, client in clients.items() if client.is_done}
        return sorted((self._awaited_ids | live_ids) - done_ids)

    def is_complete(self, now: float) -> bool:
        """Return whether every live client and, until `deadline`, every awaited client has saved the final model."""
        if now < self.deadline:
            return not self.get_unfinished_ids()
        return all(client.is_done for client in self._client_manager.get_live_clients())

    def get_retraining_round_count(self) -> int:
        """Return the number of further rounds to train now, which is 0 unless a client's data has changed enough.

        A quorum of following clients is required, because a run whose round cannot close serves no final model.
        """
        changed_fractions = []
        for client in self._client_manager.get_live_clients():
            status = client.status
            if status is not None and status.error is not None:
                continue
            if status is None or status.changed_fraction is None or not client.is_done:
                return 0  # the client is saving its model, or is about to exit
            if status.can_train and status.weights_fingerprint == self._state.metadata.fingerprint:
                changed_fractions.append(status.changed_fraction)
        config = self._config
        if len(changed_fractions) < config.min_clients or max(changed_fractions) < config.retrain_fraction:
            return 0
        return config.count if config.retrain_count is None else config.retrain_count
