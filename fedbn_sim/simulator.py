"""Single-process simulation of a run: the production state machines with a message queue and a virtual clock."""

import io
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from coordinator.rounds.state_machine import Action as CoordinatorAction
from coordinator.rounds.state_machine import CoordinatorStateMachine, SaveCheckpoint
from coordinator.state.initial_weights import build_initial_weights
from coordinator.state.records import RoundRecord
from coordinator.state.server_state import ServerState
from edge_client.data.datasets import DatasetSplits
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.state_machine import Action as ClientAction
from edge_client.rounds.state_machine import ClientStateMachine
from edge_client.rounds.worker import Worker
from edge_client.state.backends import FileStorage, MemoryStorage, StorageBackend
from edge_client.state.data_content import DataContent
from edge_client.state.metadata import SourcePaths
from edge_client.state.paths import get_store_directory
from edge_client.training.trainer import Trainer
from fedbn.broker import topics
from fedbn.errors import FedbnError
from fedbn.identifiers import validate_name
from fedbn.model_factory import ModelSource
from fedbn.protocol import Publish
from fedbn.task import Task
from fedbn.tensors import Tensors
from firmware_profiles.detect import resolve_profile

RoundCallback = Callable[[int, dict[str, Trainer], Tensors], None]
TrainerFactory = Callable[..., Trainer]


@dataclass
class SimulationResult:
    """The final shared tensors and the round records of a run. The other fields are keyed by client id."""

    shared_tensors: Tensors
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    round_records: list[RoundRecord] = field(default_factory=list)
    bytes_up: dict[str, int] = field(default_factory=dict)
    bytes_down: dict[str, int] = field(default_factory=dict)
    trainers: dict[str, Trainer] = field(default_factory=dict)


def limit_to_one_thread(trainer_factory: TrainerFactory = Trainer) -> TrainerFactory:
    """Return `trainer_factory` bound to the detected hardware profile with `max_threads=1`."""
    return partial(trainer_factory, profile=resolve_profile(None).model_copy(update={"max_threads": 1}))


def run_simulation(
    task: Task,
    data: Mapping[str, DatasetSplits],
    *,
    model: ModelSource = None,
    init: str | Path | None = None,
    late_joiners: Mapping[str, DatasetSplits] | None = None,
    state_dir: Path | None = None,
    on_round: RoundCallback | None = None,
    trainer_factory: TrainerFactory = Trainer,
) -> SimulationResult:
    """Run every round of `task` with one client for each entry of `data`, then add the `late_joiners`.

    With `state_dir`, client stores are written to disk and can be exported; otherwise they stay in memory.
    `on_round` is called after each round with the round number, the trainers and the shared tensors.
    """
    labeled_client_count = sum(splits.train.is_labeled for splits in data.values())
    if not labeled_client_count:
        raise FedbnError(
            f"cannot train: none of the {len(data)} clients has labeled training data; add a labeled data source"
        )
    task = task.with_overrides(rounds={"min_clients": min(task.rounds.min_clients, labeled_client_count)})
    state = ServerState.create_initial(*build_initial_weights(task, model, init), secrets.token_hex(6))
    simulator = _Simulator(state, on_round)
    trainers = simulator.result.trainers

    def create_worker(client_id: str, splits: DatasetSplits) -> Worker:
        def create_storage(run_id: str) -> StorageBackend:
            if state_dir is None:
                return MemoryStorage()
            return FileStorage(get_store_directory(state_dir, client_id, task.name, run_id))

        def create_trainer(task: Task) -> Trainer:
            trainers[client_id] = trainer_factory(task, splits, client_id=client_id, model=model)
            return trainers[client_id]

        source_paths = SourcePaths(model=str(model) if isinstance(model, str | Path) else None)
        return Worker(
            create_storage,
            create_trainer,
            Outbox(client_id, allow_plain_updates=True),
            share_norm=True,
            sources=source_paths,
            load_content=lambda task: DataContent("", np.empty(0, np.uint64), splits.measured_keys),
        )

    for client_group in (data, late_joiners or {}):
        for client_id, splits in client_group.items():
            simulator.add_client(validate_name(client_id, "client id"), create_worker(client_id, splits))
        simulator.run_until_complete()
    return simulator.result


class _Simulator:
    """Routes messages between the state machines without loss, and executes client jobs synchronously."""

    def __init__(self, state: ServerState, on_round: RoundCallback | None) -> None:
        self.result = SimulationResult(state.weights)
        self._on_round = on_round
        self._run_name = state.manifest.task.name
        self._now = 0.0
        self._coordinator = CoordinatorStateMachine(state, io.BytesIO(), "0", self._now)
        self._clients: dict[str, ClientStateMachine] = {}
        self._workers: dict[str, Worker] = {}
        self._message_queue: deque[Publish] = deque()

    def add_client(self, client_id: str, worker: Worker) -> None:
        self._clients[client_id] = ClientStateMachine(self._run_name, client_id, "1", self._now)
        self._workers[client_id] = worker

    def run_until_complete(self) -> None:
        """Advance the virtual clock in steps of one second until every client can exit, then fill in `result`."""
        while not all(client.can_exit(self._now) for client in self._clients.values()):
            self._now += 1
            for client_id, client in self._clients.items():
                self._execute_client_actions(client_id, client.handle_tick(self._now))
            self._execute_coordinator_actions(self._coordinator.handle_tick(self._now))
            while self._message_queue:
                self._deliver_message(*self._message_queue.popleft())
            current_round = self._coordinator.round
            if current_round and current_round.rejections and not current_round.has_quorum:
                client_id, (_, reason) = next(iter(current_round.rejections.items()))
                raise FedbnError(f"{client_id}: {reason}")
        for client_id, client in self._clients.items():
            self.result.metrics[client_id] = client.worker_state.metrics
            self.result.bytes_up[client_id], self.result.bytes_down[client_id] = client.bytes_up, client.bytes_down

    def _deliver_message(self, topic: str, payload: bytes) -> None:
        client_id = topics.parse_client_id(topic)
        if topic == topics.get_downlink_topic(self._run_name, client_id):
            self._execute_client_actions(client_id, self._clients[client_id].handle_message(topic, payload, self._now))
        else:
            self._execute_coordinator_actions(self._coordinator.handle_message(topic, payload, self._now))

    def _execute_client_actions(self, client_id: str, actions: list[ClientAction]) -> None:
        client, worker = self._clients[client_id], self._workers[client_id]
        for action in actions:
            if isinstance(action, Publish):
                self._message_queue.append(action)
            else:
                worker_state = worker.run_job(action, lambda completed_steps, step_count: True)
                self._execute_client_actions(client_id, client.handle_job_result(worker_state, self._now))

    def _execute_coordinator_actions(self, actions: list[CoordinatorAction]) -> None:
        for action in actions:
            if isinstance(action, Publish):
                self._message_queue.append(action)
            if not isinstance(action, SaveCheckpoint):
                continue
            self.result.round_records.append(action.record)
            if self._on_round:
                self._on_round(action.record.round_number, self.result.trainers, self.result.shared_tensors)
