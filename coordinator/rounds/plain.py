"""A round without secure aggregation, in which each client uploads its encoded update."""

from typing import IO

from coordinator.aggregation.update_buffer import UpdateBuffer
from coordinator.rounds.client_manager import ClientManager
from coordinator.rounds.round import Round
from coordinator.state.server_state import ServerState
from fedbn.protocol import Update


class PlainRound(Round):
    def __init__(self, state: ServerState, client_manager: ClientManager, spool: IO[bytes], now: float) -> None:
        super().__init__(state, client_manager, now)
        self._buffer = UpdateBuffer(state.manifest, self.number, state.weights, spool)
        self.max_blob_size = state.manifest.codec.get_max_size(self._buffer.layout)
        self.select_clients(now)

    def expects_blob(self, client_id: str, update: Update) -> bool:
        return client_id not in self.updates

    def add_blob(self, client_id: str, update: Update, blob: bytes, now: float) -> None:
        self._buffer.add_update(client_id, update, blob)
        self.updates[client_id] = update

    def advance(self, now: float) -> UpdateBuffer | None:
        if not self.can_close(now):
            return None
        self.record_missed_deadlines()
        return self._buffer
