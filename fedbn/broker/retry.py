"""Decides whether a failed broker connection is retried or raised as an error."""

import logging

from fedbn.broker.events import Connected, Disconnected
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0


class ConnectTimeout:
    """Raise `FedbnError` if the first connection takes longer than `CONNECT_TIMEOUT_S`.

    The timeout does not apply with `retry_forever`, after any successful connection, or while the error is transient.
    """

    def __init__(self, now: float, *, retry_forever: bool) -> None:
        self.last_error: str | None = "no connection to the broker yet: check its address, and that it is running"
        self._deadline = None if retry_forever else now + CONNECT_TIMEOUT_S
        self._is_error_transient = False
        self._last_logged_error: str | None = None

    def record_event(self, event: Connected | Disconnected) -> None:
        """Update `last_error` from `event` and log changes. Raise `FedbnError` if the failure is permanent."""
        if isinstance(event, Connected):
            logger.info("connected to %s", event.url)
            self.last_error = self._deadline = self._last_logged_error = None
            return
        self.last_error = event.reason
        if event.is_permanent and not event.is_transient:
            raise FedbnError(event.reason)
        self._is_error_transient = event.is_transient
        if (self._deadline is None or event.is_transient) and event.reason != self._last_logged_error:
            self._last_logged_error = event.reason
            logger.warning("%s (trying again)", event.reason)

    def check_deadline(self, now: float) -> None:
        if self._deadline is not None and now >= self._deadline and not self._is_error_transient:
            raise FedbnError(self.last_error)
