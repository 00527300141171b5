"""Publishes predictions to an MQTT broker without ever blocking the caller."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping

from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Event, Received
from fedbn.broker.retry import CONNECT_TIMEOUT_S
from fedbn.broker.settings import BrokerSettings
from fedbn.broker.topics import HOME_ASSISTANT_STATUS_TOPIC
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

FLUSH_TIMEOUT_S = 5.0
MAX_STARTUP_BACKLOG_COUNT = 10_000
_MAX_TOPIC_BYTES = 65_535


class Publisher:
    """Publishes to `topic` while the context is open, and sends `discovery_messages` to Home Assistant.

    Predictions made before the first connection are buffered for `CONNECT_TIMEOUT_S`. During any later outage they are
    dropped, because a subscriber would take them for current. On exit, a dropped prediction raises `FedbnError`.

    No message is retained, which not every broker allows. Instead, `discovery_messages` are sent after each connection
    and whenever Home Assistant reports that it has started.
    """

    def __init__(
        self, settings: BrokerSettings, client_id: str, topic: str, discovery_messages: Mapping[str, bytes]
    ) -> None:
        # A broker closes the connection on such a topic, or reserves it.
        is_valid = topic.isprintable() and 0 < len(topic.encode()) <= _MAX_TOPIC_BYTES
        if not is_valid or topic.startswith("$") or "+" in topic or "#" in topic:
            raise FedbnError(f"--topic is {topic!r:.80}: expected a printable name without +, # or a leading $")
        self._topic, self._discovery_messages = topic, discovery_messages
        self._connection = Connection(settings, client_id, (), self._handle_event, FLUSH_TIMEOUT_S)
        self._connection.subscribe_optional(HOME_ASSISTANT_STATUS_TOPIC)
        self._lock = threading.Lock()
        self._startup_backlog: deque[bytes] = deque(maxlen=MAX_STARTUP_BACKLOG_COUNT)
        self._startup_finished = threading.Event()
        self._prediction_count = self._sent_count = 0
        self._last_error = "the broker did not respond in time: check its address and the network"
        self._is_error_logged = False

    def __enter__(self) -> "Publisher":
        self._startup_deadline = time.monotonic() + CONNECT_TIMEOUT_S
        self._connection.__enter__()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None and self._prediction_count:
                self._startup_finished.wait(self._startup_deadline - time.monotonic())
        finally:
            self._connection.__exit__()
        if exception_type is not None:
            return
        if dropped_count := self._prediction_count - self._sent_count:
            raise FedbnError(
                f"{dropped_count:,} of {self._prediction_count:,} predictions were not published: {self._last_error}"
            )
        if self._sent_count and not self._connection.is_flushed:
            raise FedbnError(f"the last predictions may not have been published: {self._last_error}")

    def publish(self, payload: bytes) -> None:
        with self._lock:
            self._prediction_count += 1
            if self._startup_finished.is_set():
                self._sent_count += self._connection.publish(self._topic, payload)
            else:
                self._startup_backlog.append(payload)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Received):
            if event.payload == b"online":
                self._send_discovery_messages()
        elif isinstance(event, Connected):
            logger.info("publishing to %s on %s", self._topic, event.url)
            self._is_error_logged = False
            self._send_discovery_messages()
            self._finish_startup()
        else:
            if not self._is_error_logged or event.reason != self._last_error:
                logger.warning("%s (trying again)", event.reason)
            self._last_error, self._is_error_logged = event.reason, True
            if event.is_permanent:
                self._finish_startup()

    def _send_discovery_messages(self) -> None:
        for topic, payload in self._discovery_messages.items():
            self._connection.publish(topic, payload)

    def _finish_startup(self) -> None:
        with self._lock:
            if time.monotonic() < self._startup_deadline:
                for payload in self._startup_backlog:
                    self._sent_count += self._connection.publish(self._topic, payload)
            self._startup_backlog.clear()
            self._startup_finished.set()
