"""Connects the coordinator's state machine to the broker, the disk and the clock."""

from __future__ import annotations

import logging
import queue
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.aggregation.unmasking import open_unmasker
from coordinator.embedded_broker import embedded_broker
from coordinator.monitoring.monitor import RunMonitor
from coordinator.monitoring.reporter import StatusReporter
from coordinator.monitoring.schema import RunStatus
from coordinator.rounds.state_machine import Action, CoordinatorStateMachine, SaveAggregation, SaveCheckpoint
from coordinator.state.checkpoint import to_checkpoint
from coordinator.state.initial_weights import find_pretrained_file
from coordinator.state.paths import get_runs_directory
from coordinator.state.run_store import resume_run, start_run
from fedbn.allocator import raise_mmap_threshold
from fedbn.broker import topics
from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Event, Received
from fedbn.broker.retry import ConnectTimeout
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from fedbn.limits import MAX_MESSAGE_BYTES
from fedbn.privacy.identity import COORDINATOR_NAME, load_identity
from fedbn.storage.aggregation import load_aggregation, save_aggregation
from fedbn.storage.atomic import acquire_write_lock
from fedbn.storage.checkpoints import CheckpointManager
from fedbn.storage.paths import get_default_state_dir
from fedbn.task import Task, load_task, resolve_model_path

if TYPE_CHECKING:
    from fedbn.model_factory import ModelSource

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.2
_MAX_TICK_DELAY_S = 5.0
_STATUS_INTERVAL_S = 1.0
_MAX_SPOOL_MEMORY_BYTES = 4 << 20
_MAX_QUEUED_BYTES = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 512


def serve(
    task: Task | str | Path,
    *,
    broker: BrokerSettings | str | None = None,
    model: ModelSource = None,
    init: str | Path | None = None,
    state_dir: str | Path | None = None,
    new: bool = False,
    stay: bool = False,
    http: str | None = None,
    port: int | None = None,
    ray: str | None = None,
) -> RunStatus:
    """Run or resume `task`, as `fedbn-coordinator serve` does with the options of the same names.

    Returns the final status once the run is finished, every live client has saved its model, and every client whose
    update was aggregated has too or `rounds.deadline_s` has elapsed. Does not return if `stay` is set or the run was
    already finished.
    """
    pretrained_file = None
    if not isinstance(task, Task):
        task_file = Path(task)
        task = load_task(task_file)
        model = resolve_model_path(task, task_file) if model is None else model
        pretrained_file = find_pretrained_file(task, task_file)
    state_dir = Path(state_dir or get_default_state_dir())
    settings = BrokerSettings(urls=(broker,)) if isinstance(broker, str) else broker or BrokerSettings()
    raise_mmap_threshold()
    with ExitStack() as stack:
        lock_path = get_runs_directory(state_dir, task.name) / "lock"
        stack.enter_context(acquire_write_lock(lock_path, f"a coordinator of '{task.name}'"))
        unmasker = stack.enter_context(open_unmasker(ray))
        resumed_run = None if new else resume_run(state_dir, task)
        if resumed_run and init:
            logger.info("--init applies only to a new run: add --new to start from %s", init)
        if not settings.urls:
            settings = replace(settings, urls=(stack.enter_context(embedded_broker(port)),))
            logger.info("started a broker for this computer only: join with --broker %s", settings.urls[0])
        checkpoints, state = resumed_run or start_run(state_dir, task, model, init or pretrained_file)
        run_directory = checkpoints.directory
        spool = stack.enter_context(tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, dir=str(run_directory)))
        reporter = stack.enter_context(StatusReporter(run_directory, http=http))
        if state.metadata.last_round:
            reporter.record_round(state.metadata.last_round)
        events = _BoundedEventQueue()
        subscriptions = [topics.get_uplink_topic(task.name, topics.WILDCARD), topics.get_broadcast_topic(task.name)]
        connection = stack.enter_context(Connection(settings, COORDINATOR_NAME, subscriptions, events.put))
        identity = load_identity(settings, COORDINATOR_NAME)
        state_machine = CoordinatorStateMachine(
            state, spool, secrets.token_hex(4), time.monotonic(), load_aggregation(run_directory), identity, unmasker
        )
        # Until a round has been committed, an unreachable broker may be a mistyped address.
        connect_timeout = ConnectTimeout(time.monotonic(), retry_forever=stay or state.metadata.version > 0)
        event_loop = _EventLoop(state_machine, connection, checkpoints, reporter)
        stack.callback(_log_unfinished_clients, state_machine)
        return event_loop.run(events, connect_timeout, serve_forever=stay or state.is_finished, retrains=stay)


def _log_unfinished_clients(state_machine: CoordinatorStateMachine) -> None:
    if state_machine.finished_run and (client_ids := state_machine.finished_run.get_unfinished_ids()):
        logger.warning(
            "these devices lack the final model: %s. To deliver it, run serve again, and join on each of them",
            ", ".join(client_ids),
        )


class _BoundedEventQueue:
    """Passes events from the connection thread to the event loop, dropping messages above `_MAX_QUEUED_BYTES`."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._enqueued_bytes = self._dequeued_bytes = 0  # each has a single writer thread, so neither needs a lock

    def is_empty(self) -> bool:
        return self._queue.empty()

    def put(self, event: Event) -> None:
        if isinstance(event, Received):
            if self._enqueued_bytes - self._dequeued_bytes > _MAX_QUEUED_BYTES:
                return
            if len(event.payload) > MAX_MESSAGE_BYTES:
                event = replace(event, payload=event.payload[: MAX_MESSAGE_BYTES + 1])
            self._enqueued_bytes += len(event.payload) + _MESSAGE_OVERHEAD_BYTES
        self._queue.put(event)

    def get(self, timeout_s: float) -> Event | None:
        try:
            event = self._queue.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(event, Received):
            self._dequeued_bytes += len(event.payload) + _MESSAGE_OVERHEAD_BYTES
        return event


class _EventLoop:
    def __init__(
        self,
        state_machine: CoordinatorStateMachine,
        connection: Connection,
        checkpoints: CheckpointManager,
        reporter: StatusReporter,
    ) -> None:
        self._state_machine = state_machine
        self._connection = connection
        self._checkpoints = checkpoints
        self._reporter = reporter
        self._monitor = RunMonitor(state_machine, time.monotonic())

    def run(
        self, events: _BoundedEventQueue, connect_timeout: ConnectTimeout, *, serve_forever: bool, retrains: bool
    ) -> RunStatus:
        state_machine = self._state_machine
        next_tick_at = next_status_at = time.monotonic()
        while True:
            event, now = events.get(_TICK_INTERVAL_S), time.monotonic()
            if isinstance(event, Received):
                self._execute_actions(state_machine.handle_message(event.topic, event.payload, now))
            elif event is not None:
                connect_timeout.record_event(event)
                next_status_at = now
                if isinstance(event, Connected):
                    self._execute_actions(state_machine.handle_connect(now))
            # Drain the queue before a tick, so that a client whose status is still queued does not time out.
            if now < next_tick_at or not (events.is_empty() or now > next_tick_at + _MAX_TICK_DELAY_S):
                continue
            next_tick_at = now + _TICK_INTERVAL_S
            connect_timeout.check_deadline(now)
            if connect_timeout.last_error is None:
                self._execute_actions(state_machine.handle_tick(now))
                self._monitor.log_pending(now)
                if retrains and state_machine.start_retraining_if_due(now):
                    self._save_checkpoint()
            finished_run = state_machine.finished_run
            should_exit = not serve_forever and finished_run is not None and finished_run.is_complete(now)
            if now >= next_status_at or should_exit:
                next_status_at = now + _STATUS_INTERVAL_S
                status = self._monitor.build_status(now, connect_timeout.last_error)
                self._reporter.publish_status(status)
                if should_exit:
                    logger.info("the run is complete, and every live device has saved the final model")
                    return status

    def _execute_actions(self, actions: list[Action]) -> None:
        records = []
        for action in actions:
            if isinstance(action, SaveCheckpoint):
                self._save_checkpoint()
                records.append(action.record)
            elif isinstance(action, SaveAggregation):
                with self._report_save_error():
                    save_aggregation(self._checkpoints.directory, action.data)
            else:
                self._connection.publish(action.topic, action.payload)
        for record in records:  # after publishing, so that writing the history does not delay the clients
            self._reporter.record_round(record)
            self._monitor.log_round(record, time.monotonic())

    def _save_checkpoint(self) -> None:
        state = self._state_machine.state
        with self._report_save_error():
            self._checkpoints.save(*to_checkpoint(state, self._state_machine.manifest_bytes))

    @contextmanager
    def _report_save_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FedbnError(
                f"cannot save the run ({error}): free some disk space and run serve again, which resumes it"
            ) from error
