"""Publishes a run's status and history to all monitoring outputs."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from coordinator.monitoring.history import HistoryWriter
from coordinator.monitoring.schema import RunStatus
from coordinator.monitoring.status_file import get_status_file, write_status
from coordinator.state.records import RoundRecord
from fedbn.errors import require_modules

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_PERIOD_S = 2.0  # lets an open page, which polls once a second, fetch the final status
_THREAD_JOIN_TIMEOUT_S = 5.0


class StatusReporter:
    """Maintains the status file, the history, the terminal table and, with `http`, the web server.

    `__enter__` raises `FedbnError` if `http` is unusable. Later errors are logged and never propagate to the caller.
    """

    def __init__(self, run_directory: Path, *, http: str | None = None) -> None:
        self.url: str | None = None
        self._run_directory = run_directory
        self._http_address = http
        self._history_writer = HistoryWriter(run_directory)
        self._sinks: dict[str, Callable[[RunStatus], None]] = {"status file": partial(write_status, run_directory)}
        self._failing_components: set[str] = set()
        self._status: RunStatus | None = None
        self._status_changed = threading.Event()
        self._is_closing = False

    def __enter__(self) -> "StatusReporter":
        with ExitStack() as stack:
            if self._http_address is not None:
                require_modules("server", "prometheus_client")
                from coordinator.monitoring.web.server import serve_status_page

                self.url = stack.enter_context(
                    serve_status_page(self._http_address, self._run_directory, lambda: self._status)
                )
                logger.info("status page on %s", self.url)
            with self._log_errors("status file"):
                stack.enter_context(get_status_file(self._run_directory).mark_running())
            if sys.stderr.isatty():
                from coordinator.monitoring.live_table import open_live_table

                self._sinks["table"] = stack.enter_context(open_live_table())
            stack.callback(self._history_writer.close)
            self._thread = threading.Thread(target=self._run_publish_loop, name="status", daemon=True)
            self._thread.start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._is_closing = True
        self._status_changed.set()
        self._thread.join(_THREAD_JOIN_TIMEOUT_S)
        if self.url and error_type is None and self._status and self._status.is_finished:
            time.sleep(_SHUTDOWN_GRACE_PERIOD_S)
        with self._log_errors("status"):
            self._exit_stack.close()

    def publish_status(self, status: RunStatus) -> None:
        """Pass `status` to the background thread. The caller must not mutate it afterwards."""
        self._status = status
        self._status_changed.set()

    def record_round(self, record: RoundRecord) -> None:
        """Commit `record` to the history synchronously, so that SIGKILL cannot lose a queued round."""
        with self._log_errors("history"):
            self._history_writer.write_round(record)

    def _run_publish_loop(self) -> None:
        is_last_iteration = False
        while not is_last_iteration:
            self._status_changed.wait()
            self._status_changed.clear()
            is_last_iteration = self._is_closing
            if (status := self._status) is not None:
                for name, write_to_sink in self._sinks.items():
                    with self._log_errors(name):
                        write_to_sink(status)

    @contextmanager
    def _log_errors(self, component: str) -> Iterator[None]:
        """Suppress exceptions, and log only the first of consecutive failures of `component`."""
        try:
            yield
        except Exception as error:
            if component not in self._failing_components:
                logger.warning("cannot update the %s (%s); the run continues without it", component, error)
            self._failing_components.add(component)
        else:
            self._failing_components.discard(component)
