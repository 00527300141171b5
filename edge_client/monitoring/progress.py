"""Reports a running client's progress through a terminal progress bar, log messages and the status file."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from edge_client.monitoring.status import ProcessStatus, format_metrics
from edge_client.rounds.jobs import FinalizeJob, Job, PrepareJob, TrainJob, WorkerState
from edge_client.rounds.state_machine import ClientStateMachine
from fedbn.storage.status_file import StatusFile

if TYPE_CHECKING:
    from rich.progress import Progress

logger = logging.getLogger(__name__)

_WAIT_LOG_DELAY_S = 3.0
_WAIT_LOG_INTERVAL_S = 600.0
_STATUS_WRITE_INTERVAL_S = 1.0


class ProgressReporter:
    def __init__(self, status_file: StatusFile) -> None:
        self._status_file = status_file
        self._progress_bar: Progress | None = None
        self._last_error: str | None = None
        self._wait_reason: str | None = None
        self._next_log_at = self._next_write_at = 0.0

    @contextlib.contextmanager
    def start_reporting(self) -> Iterator[None]:
        """Mark the process as running, and display a progress bar if stderr is a terminal, until the context exits."""
        with self._status_file.mark_running(), contextlib.ExitStack() as stack:
            if sys.stderr.isatty():
                self._progress_bar = stack.enter_context(_create_progress_bar())
                self._progress_bar.add_task("starting", total=None)
            yield

    def report_progress(self, state_machine: ClientStateMachine, wait_reason: str | None, now: float) -> None:
        if wait_reason != self._wait_reason:
            self._wait_reason, self._next_log_at = wait_reason, now + _WAIT_LOG_DELAY_S
        if wait_reason and now >= self._next_log_at:
            self._next_log_at = now + _WAIT_LOG_INTERVAL_S
            logger.info("waiting for %s", wait_reason)
        if self._progress_bar is not None:
            if isinstance(state_machine.job, TrainJob):
                description = f"training round {state_machine.job.round_number}"
            else:
                description = f"waiting for {wait_reason.partition(':')[0]}" if wait_reason else state_machine.activity
            self._progress_bar.update(
                self._progress_bar.task_ids[0], description=description, total=1, completed=state_machine.progress
            )
        if now >= self._next_write_at:
            self._next_write_at = now + _STATUS_WRITE_INTERVAL_S
            self.write_status(state_machine)

    def log_job_result(self, job: Job, worker_state: WorkerState) -> None:
        if isinstance(job, TrainJob) and (update := worker_state.update):
            logger.info(
                "round %d: %d steps, %s",
                job.round_number,
                update.step_count,
                format_metrics(update.metrics),
            )
        elif isinstance(job, FinalizeJob):
            logger.info("saved the final model: %s", format_metrics(worker_state.metrics))
        change = worker_state.data_change
        if isinstance(job, FinalizeJob | PrepareJob) and worker_state.is_final and change.fraction:
            logger.info(
                "the fleet has not learned %d of this device's %d training samples%s; only its own model is fitted to "
                "them. To train the fleet, use `serve --stay` with `join --follow`, or raise rounds.count",
                change.added_count,
                change.sample_count,
                f", and has learned {change.removed_count} that were changed or removed" * bool(change.removed_count),
            )

    def record_error(self, error: Exception) -> None:
        # A file name that is not valid UTF-8 contains surrogates, which msgspec cannot encode.
        self._last_error = str(error).encode(errors="backslashreplace").decode()

    def write_status(self, state_machine: ClientStateMachine) -> None:
        status = ProcessStatus(
            state=state_machine.activity,
            waiting_for=self._wait_reason,
            progress=state_machine.progress,
            board=state_machine.telemetry.board,
            temperature_c=state_machine.telemetry.temperature_c,
            undervoltage=state_machine.telemetry.undervoltage,
            bytes_up=state_machine.bytes_up,
            bytes_down=state_machine.bytes_down,
            last_error=self._last_error,
        )
        with contextlib.suppress(OSError):  # a full disk is reported by the next commit
            self._status_file.write(status)


def _create_progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5, redirect_stdout=False)
