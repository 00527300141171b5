"""The client side of the protocol, without I/O. Each handler takes an event and the time, and returns actions.

The client has no stored phase. `_select_next_job` compares the latest directive with the worker's state, and the
first matching row determines the job:

    run id differs                                              OpenStoreJob
    a download is complete                                      ApplyDownloadJob
    manifest differs, or the frozen tensors are missing         none
    the finished run's model is saved, for the loaded data      none
    data and model are not loaded                               PrepareJob
    weights differ                                              none
    the run is finished                                         FinalizeJob
    selected, can train, and has no update for these weights    TrainJob
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from edge_client.rounds.downloader import Downloader
from edge_client.rounds.jobs import ApplyDownloadJob, FinalizeJob, Job, OpenStoreJob, PrepareJob, TrainJob, WorkerState
from fedbn.broker import topics
from fedbn.config.rounds import RoundsConfig
from fedbn.errors import FedbnError
from fedbn.limits import MAX_CLIENTS
from fedbn.privacy.channel import Channel, MissingCertificateError
from fedbn.privacy.identity import COORDINATOR_NAME, Identity
from fedbn.protocol import (
    Activity,
    Beacon,
    Chunk,
    Directive,
    ErrorCode,
    Message,
    ProtocolError,
    Publish,
    Pull,
    Refusal,
    Status,
    Update,
    decode_message,
    get_heartbeat_interval_s,
    get_takeover_timeout_s,
)
from fedbn.transfer import STALL_MESSAGE

Action = Publish | Job

_RETRY_INTERVAL_S = 1.0
_STATUS_DELAY_S = 0.5  # a job that completes within this delay causes no status message of its own
_DEFAULT_LIVENESS_TIMEOUT_S: float = RoundsConfig.model_fields["silence_s"].default
_MAX_OTHER_RUN_NAMES = 8
_MAX_NAME_LENGTH = 64
_ACTIVITY_BY_JOB_TYPE: dict[type, Activity] = {
    OpenStoreJob: "loading",
    PrepareJob: "loading",
    ApplyDownloadJob: "syncing",
    TrainJob: "training",
    FinalizeJob: "finishing",
}


@dataclass
class Telemetry:
    """Values that the caller of the state machine updates, and that every status message includes."""

    board: str = ""
    temperature_c: float | None = None
    undervoltage: bool = False
    progress: float = 0.0


class _DoneStatus(NamedTuple):
    """The first status message with the activity "done"."""

    sequence: int
    sent_at: float


class ClientStateMachine:
    def __init__(
        self,
        run_name: str,
        client_id: str,
        nonce: str,
        now: float,
        *,
        is_following: bool = False,
        identity: Identity | None = None,
    ) -> None:
        """`is_following` means that the client stays connected after a run, and so can take part in retraining."""
        self._is_following = is_following
        self._channel = Channel(identity, is_coordinator=False)
        self.telemetry = Telemetry()
        self.worker_state = WorkerState()
        self.directive: Directive | None = None
        self.job: Job | None = None
        self.last_progress_at = now
        self.bytes_up = self.bytes_down = 0
        self._run_name, self._client_id, self._nonce = run_name, client_id, nonce
        self._downloader = Downloader()
        self._error_code: ErrorCode | None = None
        self._sequence = 0
        self._next_status_at = self._last_status_at = self._retry_job_at = now
        self._beacon_nonce = self._last_protocol_error = ""
        self._last_beacon_at = self._last_directive_at = self._coordinator_last_seen_at = -math.inf
        self._last_inlined_update: Update | None = None
        self._done_status: _DoneStatus | None = None
        self._other_run_names: set[str] = set()
        self._pending_actions: list[Action] = []

    @property
    def activity(self) -> Activity:
        if self.job is not None:
            return _ACTIVITY_BY_JOB_TYPE[type(self.job)]
        directive = self.directive
        if directive and directive.finished and self._is_synchronized(directive) and self.worker_state.is_final:
            return "done"
        return "syncing" if self._downloader.receiver else "idle"

    @property
    def progress(self) -> float:
        """The completed fraction of the current training job or download."""
        if isinstance(self.job, TrainJob):
            return self.telemetry.progress
        return self._downloader.receiver.progress if self._downloader.receiver else 0.0

    def can_exit(self, now: float) -> bool:
        """Return whether the final model is saved and the "done" status was acknowledged or has timed out."""
        if self._done_status is None or self.directive is None or self.activity != "done":
            return False
        is_acknowledged = self.directive.acked_sequence >= self._done_status.sequence
        return is_acknowledged or now - self._done_status.sent_at >= get_takeover_timeout_s(self._liveness_timeout_s)

    def is_job_current(self, job: TrainJob) -> bool:
        """Return whether the coordinator's weights are still those on which `job` trains."""
        return self.directive is not None and self.directive.weights_fingerprint == job.base_fingerprint

    def describe_wait(self, now: float) -> str | None:
        """Return the text that completes "waiting for ...", or None while a job is running."""
        if self.job is not None:
            return None
        if self.directive is not None and now - self._coordinator_last_seen_at < self._liveness_timeout_s / 2:
            if self._downloader.receiver:
                is_stalled = self._downloader.congestion_control.is_stalled
                return f"a download: {STALL_MESSAGE}" if is_stalled else "a download"
            if self.activity == "done":
                return "the next run"
            note = self.directive.note
            return f"other devices: {note}" if note else "the coordinator to accept the update"
        if self._last_protocol_error:
            return f"a compatible coordinator: cannot accept a message ({self._last_protocol_error})"
        if now - self._last_beacon_at < self._liveness_timeout_s / 2:
            return (
                "a reply from the coordinator, which is running: check that the broker's ACL lets this device "
                f"write {topics.get_uplink_topic(self._run_name, self._client_id)} "
                f"and read {topics.get_downlink_topic(self._run_name, self._client_id)}"
            )
        coordinator = f"a coordinator of the run '{self._run_name}'"
        if self._other_run_names:
            return f"{coordinator}; this broker has the run {', '.join(sorted(self._other_run_names))}: check --run"
        return f"{coordinator}: start `fedbn-coordinator serve`, or check the broker's ACL"

    def handle_connect(self, now: float) -> list[Action]:
        self._next_status_at = now
        return self.handle_tick(now)

    def handle_message(self, topic: str, payload: bytes, now: float) -> list[Action]:
        self.bytes_down += len(payload)
        if (run_name := topics.parse_run_name(topic)) != self._run_name:
            if len(self._other_run_names) < _MAX_OTHER_RUN_NAMES:
                self._other_run_names.add(ascii(run_name[:_MAX_NAME_LENGTH]))
            return []
        try:
            if topic != topics.get_broadcast_topic(run_name):
                message = self._channel.decode_message(topic, payload, COORDINATOR_NAME)
                self._last_protocol_error = ""
            elif not isinstance(message := decode_message(payload), Beacon):  # the only message that is not signed
                return []
        except MissingCertificateError:
            return []
        except ProtocolError as error:
            self._last_protocol_error = str(error)
            return []
        if isinstance(message, Beacon):
            if message.nonce != self._beacon_nonce:
                self._next_status_at = now
            self._beacon_nonce, self._last_beacon_at = message.nonce, now
        elif isinstance(message, Directive) and message.recipient_nonce == self._nonce:
            self._handle_directive(message, now)
        elif isinstance(message, Refusal) and message.recipient_nonce == self._nonce:
            self._handle_refusal(message)
        elif self.directive is not None and message.nonce == self.directive.nonce:
            self._handle_transfer(message, now)
        return self.handle_tick(now)

    def handle_job_result(self, worker_state: WorkerState, now: float) -> list[Action]:
        self.worker_state, self.job, self.last_progress_at = worker_state, None, now
        self._downloader.handle_directive(self.directive, worker_state, now)
        self._start_job(now)
        delay_s = _STATUS_DELAY_S if isinstance(self.job, TrainJob | FinalizeJob) else 0
        self._next_status_at = min(self._next_status_at, now + delay_s)
        return self.handle_tick(now)

    def handle_job_error(self, code: ErrorCode, now: float) -> list[Action]:
        """Report `code`, and reopen the store after one heartbeat interval."""
        self.worker_state, self.job, self._error_code = WorkerState(), None, code
        self._downloader = Downloader()
        self._next_status_at = now
        self._retry_job_at = now + get_heartbeat_interval_s(self._liveness_timeout_s)
        return self.handle_tick(now)

    def handle_data_change(self, now: float) -> list[Action]:
        """Load the data again. Has no effect unless the activity is "done"."""
        if self.activity == "done":
            self.worker_state = replace(self.worker_state, is_prepared=False, is_final=False)
        return self.handle_tick(now)

    def handle_tick(self, now: float) -> list[Action]:
        if self._error_code is not None and now >= self._retry_job_at:
            self._error_code = None
        if self.job is not None:
            self.last_progress_at = now
        self._start_job(now)
        if self.activity != "done":
            self._done_status = None
        elif self._done_status is None:
            self._done_status, self._next_status_at = _DoneStatus(self._sequence + 1, now), now
        if now >= min(self._next_status_at, self._last_status_at + self._get_status_interval_s(now)):
            self._pending_actions.append(self._build_publish(self._build_status(self.activity)))
            self._last_status_at, self._next_status_at = now, math.inf
        receiver = self._downloader.receiver
        if receiver and (pull := receiver.build_pull(self.worker_state.run_id, self._nonce, now)):
            self._pending_actions.append(self._build_publish(pull))
        actions, self._pending_actions = self._pending_actions, []
        return actions

    def build_leave_message(self, code: ErrorCode | None = None) -> Publish:
        """Return a best-effort "left" status, which saves the coordinator from waiting for the liveness timeout."""
        self._error_code = code
        return self._build_publish(self._build_status("left"))

    @property
    def _liveness_timeout_s(self) -> float:
        return max(self.directive.liveness_timeout_s, 1) if self.directive else _DEFAULT_LIVENESS_TIMEOUT_S

    def _get_status_interval_s(self, now: float) -> float:
        is_acknowledged = self.directive is not None and self.directive.acked_sequence == self._sequence
        last_seen_at = max(self._last_beacon_at, self._coordinator_last_seen_at)
        should_retry = now - last_seen_at < self._liveness_timeout_s and not is_acknowledged
        return min(get_heartbeat_interval_s(self._liveness_timeout_s), _RETRY_INTERVAL_S if should_retry else math.inf)

    def _handle_directive(self, directive: Directive, now: float) -> None:
        previous = self.directive
        if previous is not None and not self._should_accept(directive, previous, now):
            return
        if previous is None or directive.weights_fingerprint != previous.weights_fingerprint:
            self.last_progress_at = now
        self.directive = directive
        self._last_directive_at = self._coordinator_last_seen_at = now
        if directive.challenge_nonce:
            self._next_status_at = now
        if not isinstance(self.job, ApplyDownloadJob):
            self._downloader.handle_directive(directive, self.worker_state, now)

    def _should_accept(self, directive: Directive, previous: Directive, now: float) -> bool:
        if directive.nonce == previous.nonce:
            return directive.sequence > previous.sequence
        # A restarted coordinator is accepted immediately; any other only after the previous one has timed out.
        is_restart = directive.run_id == previous.run_id and directive.version >= previous.version
        has_timed_out = now - self._coordinator_last_seen_at >= get_takeover_timeout_s(self._liveness_timeout_s)
        return directive.acked_sequence > previous.acked_sequence and (is_restart or has_timed_out)

    def _handle_refusal(self, refusal: Refusal) -> None:
        if self.directive is not None and refusal.nonce != self.directive.nonce:
            return
        if refusal.reason == "full":
            raise FedbnError(f"the run already has {MAX_CLIENTS:,} devices, which is the limit: start another run")
        raise FedbnError(
            f"another live device already uses the id '{self._client_id}' (a cloned SD card?): "
            "use a unique --client-id or certificate"
        )

    def _handle_transfer(self, message: Message, now: float) -> None:
        update_blob = self.worker_state.update_blob
        if isinstance(message, Chunk) and self._downloader.handle_chunk(message, now):
            self.last_progress_at = self._coordinator_last_seen_at = now
        elif isinstance(message, Pull) and update_blob is not None and message.key == update_blob.descriptor.key:
            self.last_progress_at = self._coordinator_last_seen_at = now
            chunks = update_blob.iter_chunks(message, self.worker_state.run_id, self._nonce)
            self._pending_actions.extend(map(self._build_publish, chunks))

    def _is_synchronized(self, directive: Directive) -> bool:
        state = self.worker_state
        return (
            state.run_id == directive.run_id
            and state.manifest_key == directive.manifest_key
            and state.weights_fingerprint == directive.weights_fingerprint
        )

    def _start_job(self, now: float) -> None:
        if self.job is None and self._error_code is None and self.directive is not None:
            self.job = self._select_next_job(self.directive, now)
            if self.job is not None:
                self.telemetry.progress = 0.0
                self._next_status_at = min(self._next_status_at, now + _STATUS_DELAY_S)
                self._pending_actions.append(self.job)

    def _select_next_job(self, directive: Directive, now: float) -> Job | None:
        state, fingerprint = self.worker_state, directive.weights_fingerprint
        if state.run_id != directive.run_id:
            return OpenStoreJob(directive.run_id)
        if apply_job := self._downloader.pop_job():
            return apply_job
        if (
            state.manifest_key != directive.manifest_key
            or state.needs_frozen
            or (directive.finished and state.is_final)
        ):
            return None
        if not state.is_prepared:
            return PrepareJob(directive.finished)
        if state.weights_fingerprint != fingerprint:
            return None
        if directive.finished:
            return FinalizeJob()
        if directive.budget_s is None or state.update is not None or state.needs_basis or not state.can_train:
            return None
        budget_s = max(directive.budget_s - (now - self._last_directive_at), 0)
        cycle = directive.retraining_cycle
        schedule_rounds = range(cycle[0], sum(cycle)) if cycle else None
        return TrainJob(directive.version + 1, fingerprint, directive.last_aggregated_base, budget_s, schedule_rounds)

    def _build_status(self, activity: Activity) -> Status:
        state, inline_payload = self.worker_state, b""
        if state.update_blob and state.update != self._last_inlined_update:
            # Inline each update only once, so that the next status is delivered if this one exceeds a broker limit.
            self._last_inlined_update, inline_payload = state.update, state.update_blob.inline_payload
        reports_data_change = self._is_following and activity == "done" and not state.is_private
        self._sequence += 1
        return Status(
            run_id=state.run_id,
            nonce=self._nonce,
            sequence=self._sequence,
            activity=activity,
            manifest_key=state.manifest_key,
            needs_frozen=state.needs_frozen,
            needs_basis=state.needs_basis,
            weights_fingerprint=state.weights_fingerprint,
            update=state.update,
            inline_payload=inline_payload,
            progress=self.progress,
            error=self._error_code,
            can_train=state.can_train,
            changed_fraction=state.data_change.fraction if reports_data_change else None,
            metrics=state.metrics if state.is_final and not state.is_private else {},
            board=self.telemetry.board[:_MAX_NAME_LENGTH],
            temperature_c=self.telemetry.temperature_c,
            undervoltage=self.telemetry.undervoltage,
            challenge_nonce=self.directive.challenge_nonce if self.directive else "",
        )

    def _build_publish(self, message: Message) -> Publish:
        topic = topics.get_uplink_topic(self._run_name, self._client_id)
        publish = self._channel.encode_message(topic, message, COORDINATOR_NAME)
        self.bytes_up += len(publish.payload)
        return publish
