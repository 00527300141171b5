"""Derives a `RunStatus` and progress log lines from the coordinator's state machine."""

import logging
import math
import statistics
from collections import deque

from coordinator.monitoring.outliers import OutlierDetector
from coordinator.monitoring.schema import ClientPhase, ClientStatus, RunStatus
from coordinator.rounds.client_manager import ClientState
from coordinator.rounds.round import Round
from coordinator.rounds.state_machine import CoordinatorStateMachine
from coordinator.state.records import RoundRecord
from fedbn.broker import topics
from fedbn.formatting import format_bytes, format_truncated_list

logger = logging.getLogger(__name__)

_MIN_LOG_INTERVAL_S = 10.0
_REPEAT_LOG_INTERVAL_S = 300.0
_MAX_LISTED_CLIENTS = 4


class RunMonitor:
    def __init__(self, state_machine: CoordinatorStateMachine, now: float) -> None:
        self._state_machine = state_machine
        self._task = state_machine.state.manifest.task
        self._recent_durations_s: deque[float] = deque(maxlen=5)
        self._outlier_detector = OutlierDetector(self._task.data.get_task_type())
        self._last_pending_message = ""
        self._last_logged_at = now

    def log_round(self, record: RoundRecord, now: float) -> None:
        self._recent_durations_s.append(record.duration_s)
        self._last_logged_at = now
        loss = sum(client.weight * client.metrics.get("loss", math.nan) for client in record.client_records)
        logger.info(
            "round %d/%d: %d devices, loss %s, %s up, %s down, %.1f s",
            record.round_number,
            self._state_machine.state.final_version,
            len(record.client_records),
            "withheld" if self._task.privacy.is_differentially_private else f"{loss:.4g}",
            format_bytes(record.bytes_up),
            format_bytes(record.bytes_down),
            record.duration_s,
        )
        for client_id in self._outlier_detector.add_round(record):
            logger.warning("%s: %s", client_id, self._outlier_detector.warnings[client_id])

    def log_pending(self, now: float) -> None:
        """Log what blocks the run, if nothing was logged in the last `_MIN_LOG_INTERVAL_S`."""
        elapsed_s = now - self._last_logged_at
        if elapsed_s < _MIN_LOG_INTERVAL_S:
            return
        message = self._describe_pending()
        if message != self._last_pending_message or elapsed_s >= _REPEAT_LOG_INTERVAL_S:
            self._last_pending_message, self._last_logged_at = message, now
            logger.info("%s", message)

    def build_status(self, now: float, broker_error: str | None) -> RunStatus:
        open_round, metadata = self._state_machine.round, self._state_machine.state.metadata
        # After the last round, omit clients known only from the checkpoint: they have probably finished and exited.
        clients = [
            client
            for _, client in sorted(self._state_machine.client_manager.clients.items())
            if open_round or client.status
        ]
        final_version = self._state_machine.state.final_version
        remaining_round_count = final_version - metadata.version
        durations_s = self._recent_durations_s
        return RunStatus(
            name=self._task.name,
            run_id=metadata.run_id,
            method=self._task.method.name,
            rounds_done=metadata.version,
            rounds_total=final_version,
            quorum=self._task.rounds.min_clients,
            update_count=len(open_round.updates) if open_round else 0,
            pending_ids=sorted(open_round.pending_ids) if open_round else [],
            deadline_remaining_s=open_round.get_remaining_time_s(now) if open_round else None,
            run_remaining_s=remaining_round_count * statistics.median_low(durations_s) if durations_s else None,
            clients=[_build_client_status(client, open_round, now, self._outlier_detector) for client in clients],
            broker_error=broker_error,
        )

    def _describe_pending(self) -> str:
        state_machine = self._state_machine
        if not state_machine.has_received_own_beacon:
            topic = topics.get_broadcast_topic(self._task.name)
            return f"the broker drops the coordinator's messages: its ACL must allow writing and reading {topic}"
        if state_machine.round is not None:
            return f"round {state_machine.round.number} is waiting for {state_machine.round.describe_pending()}"
        if state_machine.finished_run and (client_ids := state_machine.finished_run.get_unfinished_ids()):
            return f"waiting for {format_truncated_list(client_ids, _MAX_LISTED_CLIENTS)} to save the final model"
        return "the run is finished: serving devices that join late"


def _build_client_status(
    client: ClientState, open_round: Round | None, now: float, outlier_detector: OutlierDetector
) -> ClientStatus:
    status = client.status
    phase, progress = _get_phase_and_progress(client, open_round)
    return ClientStatus(
        client_id=client.client_id,
        state=phase,
        progress=progress,
        board=status.board if status else "",
        temperature_c=status.temperature_c if status else None,
        undervoltage=bool(status and status.undervoltage),
        sample_count=client.sample_count,
        metrics=client.metrics,
        bytes_up=client.bytes_up,
        bytes_down=client.bytes_down,
        last_error=client.last_error,
        last_seen_age_s=now - client.last_seen_at,
        outlier_warning=outlier_detector.warnings.get(client.client_id),
    )


def _get_phase_and_progress(client: ClientState, open_round: Round | None) -> tuple[ClientPhase, float]:
    status, client_id = client.status, client.client_id
    if status and (status.error or (open_round and client_id in open_round.rejections)):
        return "failed", 0
    if open_round is None and client.is_done:
        return "done", 1
    if status is None or status.activity == "left" or not client.is_live:
        return "silent", 0
    if open_round and client_id in open_round.updates:
        return "answered", 1
    if open_round and (upload := open_round.uploads.active.get(client_id)) and upload.receiver:
        return "uploading", upload.receiver.progress
    if open_round and client_id in open_round.pending_ids and status.activity == "idle":
        return "training", 0  # a client sends no "training" status for a short job
    return status.activity, status.progress
