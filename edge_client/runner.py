"""Connects the client's state machine to the broker, the clock and the worker.

Jobs run in the caller's thread, which receives `KeyboardInterrupt`. Messages and heartbeats are handled in two other
threads, so they continue during training.
"""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge_client.monitoring.progress import ProgressReporter
from edge_client.rounds.job_errors import JobError
from edge_client.rounds.jobs import Job, TrainJob
from edge_client.rounds.state_machine import Action, ClientStateMachine
from edge_client.rounds.worker import Worker
from fedbn.broker import topics
from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Event, Received
from fedbn.broker.retry import ConnectTimeout
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from fedbn.privacy.identity import Identity
from fedbn.protocol import ErrorCode, Publish
from firmware_profiles.governor import ThermalGovernor

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.2
_SENSOR_INTERVAL_S = 5.0
_RUN_DISCOVERY_DELAY_S = 2.0  # without a directive by then, subscribe to all runs' beacons to diagnose a wrong --run


class _TrainingCancelled(BaseException):
    """Aborts training without a commit. Derives from `BaseException` to bypass `except Exception` handlers."""


class ClientRunner:
    def __init__(
        self,
        broker: BrokerSettings,
        run_name: str,
        client_id: str,
        worker: Worker,
        governor: ThermalGovernor,
        reporter: ProgressReporter,
        *,
        identity: Identity | None,
        is_following: bool,
        retry_forever: bool,
        timeout_s: float | None,
    ) -> None:
        """`retry_forever` disables the first connection's timeout. `timeout_s` limits the time without progress."""
        now = time.monotonic()
        self.state_machine = ClientStateMachine(
            run_name, client_id, secrets.token_hex(4), now, is_following=is_following, identity=identity
        )
        self.state_machine.telemetry.board = governor.profile.name
        self._worker, self._governor, self._reporter = worker, governor, reporter
        self._connect_timeout = ConnectTimeout(now, retry_forever=retry_forever or timeout_s is not None)
        self._timeout_s = timeout_s
        self._run_discovery_at: float | None = now + _RUN_DISCOVERY_DELAY_S
        self._next_sensor_read_at = now
        self._state_machine_lock = threading.Lock()
        self._job_queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None only wakes `run_jobs_until`
        self._fatal_error: Exception | None = None
        self._closed_event = threading.Event()
        subscriptions = [topics.get_broadcast_topic(run_name), topics.get_downlink_topic(run_name, client_id)]
        self._connection = Connection(broker, client_id, subscriptions, self._handle_broker_event)

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Run the connection and heartbeat threads, and publish a "left" status when the context exits."""
        error_code: ErrorCode | None = None
        with self._connection:
            threading.Thread(target=self._run_heartbeat_loop, name="heartbeat", daemon=True).start()
            try:
                yield
            except JobError as error:
                error_code = error.code
                raise
            finally:
                self._closed_event.set()
                self._connection.publish(*self.state_machine.build_leave_message(error_code))

    def run_jobs_until(self, should_stop: Callable[[ClientStateMachine, float], bool]) -> None:
        """Execute jobs until `should_stop(state_machine, now)` is true. Raises the fatal error of any thread."""
        while self._fatal_error is None:
            with self._state_machine_lock:
                if should_stop(self.state_machine, time.monotonic()):
                    return
            try:
                job = self._job_queue.get(timeout=_TICK_INTERVAL_S)
            except queue.Empty:
                continue
            if job is not None and self._fatal_error is None:
                self._run_job(job)
        raise self._fatal_error

    def reload_data(self) -> None:
        self._run_handler(self.state_machine.handle_data_change)

    def _run_job(self, job: Job) -> None:
        def on_step(completed_step_count: int, total_step_count: int) -> bool:
            self.state_machine.telemetry.progress = completed_step_count / total_step_count
            if self._fatal_error is not None:
                raise _TrainingCancelled
            return isinstance(job, TrainJob) and self.state_machine.is_job_current(job)

        try:
            worker_state = self._worker.run_job(job, on_step)
        except _TrainingCancelled:
            return
        except JobError as error:
            self._reporter.record_error(error)
            if error.is_fatal:
                raise
            logger.warning("%s (trying again)", error)
            error_code = error.code
            self._run_handler(lambda now: self.state_machine.handle_job_error(error_code, now))
        else:
            self._run_handler(lambda now: self.state_machine.handle_job_result(worker_state, now))
            self._reporter.log_job_result(job, worker_state)

    def _handle_broker_event(self, event: Event) -> None:
        def handle_event(now: float) -> list[Action]:
            if isinstance(event, Received):
                return self.state_machine.handle_message(event.topic, event.payload, now)
            self._connect_timeout.record_event(event)
            return self.state_machine.handle_connect(now) if isinstance(event, Connected) else []

        self._run_handler(handle_event)

    def _run_heartbeat_loop(self) -> None:
        while not self._closed_event.wait(_TICK_INTERVAL_S):
            self._run_handler(self._handle_tick)
            if time.monotonic() >= self._next_sensor_read_at:
                self._next_sensor_read_at = time.monotonic() + _SENSOR_INTERVAL_S
                telemetry = self.state_machine.telemetry
                telemetry.temperature_c = self._governor.read_temperature_c()
                telemetry.undervoltage = self._governor.has_undervoltage()

    def _handle_tick(self, now: float) -> list[Action]:
        state_machine = self.state_machine
        self._connect_timeout.check_deadline(now)
        actions = state_machine.handle_tick(now)
        if state_machine.directive is None and self._run_discovery_at is not None and now >= self._run_discovery_at:
            self._run_discovery_at = None
            self._connection.subscribe_optional(topics.get_broadcast_topic(topics.WILDCARD))
        wait_reason = state_machine.describe_wait(now)
        if (broker_error := self._connect_timeout.last_error) and not state_machine.job:
            wait_reason = f"the broker: {broker_error}"
        if self._timeout_s is not None and now - state_machine.last_progress_at >= self._timeout_s:
            raise FedbnError(f"timed out after {self._timeout_s:g} s waiting for {wait_reason}")
        self._reporter.report_progress(state_machine, wait_reason, now)
        return actions

    def _run_handler(self, handler: Callable[[float], list[Action]]) -> None:
        """Call `handler(now)` under the lock and execute its actions. `run_jobs_until` re-raises any exception."""
        with self._state_machine_lock:
            if self._closed_event.is_set() or self._fatal_error is not None:
                return
            now = time.monotonic()
            try:
                for action in handler(now):
                    if isinstance(action, Publish):
                        self._connection.publish(*action)
                    else:
                        self._job_queue.put(action)
            except Exception as error:
                self._fatal_error = error
            if self._fatal_error is not None or self.state_machine.can_exit(now):
                self._job_queue.put(None)
