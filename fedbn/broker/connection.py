"""A broker connection with automatic reconnection and failover.

It drives paho from a custom event loop. paho's own loop uses `select`, which fails on file descriptors above 1023,
terminates when a callback raises, and cannot be stopped while it connects.
"""

import contextlib
import itertools
import logging
import random
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from fedbn.broker.address import BrokerAddress, is_loopback
from fedbn.broker.diagnostics import ConnectionDiagnostics
from fedbn.broker.events import Disconnected, Event
from fedbn.broker.session import MqttSession
from fedbn.broker.settings import BrokerSettings
from fedbn.broker.tls import create_tls_context
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

FLUSH_TIMEOUT_S = 1.0
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 8.0
_MIN_STABLE_UPTIME_S = 1.0  # a session that lasts this long resets the backoff


class Connection:
    """MQTT 3.1.1 at QoS 0 with a clean session, maintained by a network thread while the context is open.

    `on_event` runs in that thread and may call `publish`. Messages are dropped while the broker is unreachable or the
    send queue is full. QoS 0 permits this, and the round protocol retransmits. On exit, the context waits up to
    `flush_timeout_s` for the broker to confirm that it has read every message, and sets `is_flushed` if it did.
    """

    def __init__(
        self,
        settings: BrokerSettings,
        name: str,
        topics: Sequence[str],
        on_event: Callable[[Event], None],
        flush_timeout_s: float = FLUSH_TIMEOUT_S,
    ) -> None:
        self.is_flushed = False
        self._flush_timeout_s = flush_timeout_s
        self._addresses = settings.parse_addresses()
        if not self._addresses:
            raise FedbnError("no broker is specified: pass --broker HOST or --credentials DIR")
        for address in self._addresses:
            if settings.password and not address.uses_tls and not is_loopback(address.host):
                logger.warning("%s is not encrypted, so the password is sent in plaintext: use mqtts://", address)
        self._settings = settings
        uses_tls = any(address.uses_tls for address in self._addresses)
        self._tls_context = create_tls_context(settings) if uses_tls else None
        # Without the random suffix, two clones of one SD card would disconnect each other indefinitely.
        self._mqtt_client_id = f"{name}-{secrets.token_hex(4)}"
        self._topics = tuple(topics)
        self._optional_topics: set[str] = set()
        self._on_event = on_event
        self._session_lock = threading.Lock()  # never held while polling or while `on_event` runs
        self._session: MqttSession | None = None
        self._close_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_reconnect_loop, name=f"mqtt-{name}", daemon=True)

    def __enter__(self) -> "Connection":
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        session = self._session
        self._close_requested.set()
        # `_session_lock` is not acquired, because `publish` may have been interrupted while holding it. A thread
        # that is blocked in DNS or `connect` cannot be woken; it exits when that call returns.
        if session is not None:
            self._wake_thread()
            self._thread.join(self._flush_timeout_s)
            self.is_flushed = session.is_flushed

    def publish(self, topic: str, payload: bytes) -> bool:
        """Send `payload` from the calling thread if the socket is writable, and queue it otherwise. Never blocks.

        Returns False if the message was dropped.
        """
        return bool(self._call_session(lambda session: session.publish(topic, payload)))

    def subscribe_optional(self, topic: str) -> None:
        """Subscribe to `topic` now and after each reconnection. A denial by the broker is ignored."""
        self._optional_topics.add(topic)
        self._call_session(lambda session: session.subscribe_optional(topic))

    def _call_session(self, operation: Callable[[MqttSession], bool | None]) -> bool | None:
        """Return the result of `operation` on the current session, or None if there is no session."""
        with self._session_lock:
            if (session := self._session) is None:
                return None
            had_pending_output = session.has_pending_output
            result = operation(session)
            if session.disconnect_event or (session.has_pending_output and not had_pending_output):
                self._wake_thread()
            return result

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):  # a wakeup is already pending, or the thread has exited
            self._wakeup_writer.send(b"!")

    def _run_reconnect_loop(self) -> None:
        failures: list[Disconnected] = []  # in the current pass over `_addresses`
        backoff_s = _INITIAL_BACKOFF_S
        with self._wakeup_reader, self._wakeup_writer:
            for address in itertools.cycle(self._addresses):
                event, uptime_s = self._run_session(address)
                if event is None:
                    return
                if uptime_s >= _MIN_STABLE_UPTIME_S:
                    failures, backoff_s = [], _INITIAL_BACKOFF_S
                failures.append(event)
                if len(failures) < len(self._addresses):  # an untried address may succeed
                    self._emit_event(replace(event, is_permanent=False, is_transient=True))
                    continue
                is_permanent = all(failure.is_permanent for failure in failures)
                is_transient = any(failure.is_transient for failure in failures)
                self._emit_event(replace(event, is_permanent=is_permanent, is_transient=is_transient))
                # The jitter desynchronizes the clients' reconnections, so it must not come from a seeded generator.
                if self._close_requested.wait(backoff_s * random.SystemRandom().uniform(0.5, 1)):
                    return
                failures, backoff_s = [], min(2 * backoff_s, _MAX_BACKOFF_S)

    def _run_session(self, address: BrokerAddress) -> tuple[Disconnected | None, float]:
        """Run one session with `address`. Return its disconnect event (`None` when closing) and its uptime."""
        session = MqttSession(address, self._settings, self._tls_context, self._mqtt_client_id, self._topics)
        uptime_s = 0.0
        try:
            descriptor = session.open()
            if descriptor is not None:
                opened_at = time.monotonic()
                self._session = session
                if self._poll_session(session, descriptor):
                    uptime_s = time.monotonic() - opened_at
            event = session.disconnect_event
        except Exception as error:  # paho raises arbitrary exception types for some malformed packets
            logger.debug("the session with %s failed", address, exc_info=True)
            event = ConnectionDiagnostics(address, self._settings).diagnose_connect_error(error)
        finally:
            with self._session_lock:
                self._session = None
                session.close()
        return None if self._close_requested.is_set() else event, uptime_s

    def _poll_session(self, session: MqttSession, descriptor: int) -> bool:
        """Process I/O until `session` disconnects or the context exits. Return whether it ever became ready."""
        poller = select.poll()
        poller.register(self._wakeup_reader, select.POLLIN)
        poll_timeout_s = min(self._settings.keepalive_s / 4, 2.0)
        was_ready = False
        flush_deadline = None
        while session.disconnect_event is None:
            with self._session_lock:
                if self._close_requested.is_set():
                    flush_deadline = flush_deadline or time.monotonic() + self._flush_timeout_s
                    poll_timeout_s = flush_deadline - time.monotonic()
                    session.request_disconnect()
                    if session.disconnect_event or poll_timeout_s <= 0:
                        break
                has_pending_output = session.has_pending_output
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if has_pending_output else 0))
            event_masks = dict(poller.poll(1000 * poll_timeout_s))
            if self._wakeup_reader.fileno() in event_masks:
                self._wakeup_reader.recv(4096)
            with self._session_lock:
                events = session.process_io(is_readable=bool(event_masks.get(descriptor, 0) & ~select.POLLOUT))
                if session.is_ready and not was_ready:
                    was_ready = True
                    for topic in tuple(self._optional_topics):
                        session.subscribe_optional(topic)
            for event in events:
                self._emit_event(event)
        return was_ready

    def _emit_event(self, event: Event) -> None:
        if not self._close_requested.is_set():
            try:
                self._on_event(event)
            except Exception:
                logger.exception("failed to handle a %s event from the broker", type(event).__name__)
