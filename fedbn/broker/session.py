"""A single MQTT session with one broker, from CONNECT to disconnection."""

import ssl
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from paho.mqtt.client import MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from fedbn.broker.address import BrokerAddress
from fedbn.broker.diagnostics import ConnectionDiagnostics
from fedbn.broker.events import Connected, Disconnected, Event, Received
from fedbn.broker.paho_client import BufferedClient
from fedbn.broker.settings import BrokerSettings

HANDSHAKE_TIMEOUT_S = 8.0  # below `retry.CONNECT_TIMEOUT_S`, so that a second broker is tried before that expires
MAX_SEND_QUEUE_BYTES = 32 << 20
_QUEUE_ENTRY_OVERHEAD_BYTES = 200  # Python's memory cost of one queued message, excluding the payload


class MqttSession:
    """Only `open` blocks. Not thread-safe: `Connection` holds the lock and polls the socket."""

    def __init__(
        self,
        address: BrokerAddress,
        settings: BrokerSettings,
        tls_context: ssl.SSLContext | None,
        mqtt_client_id: str,
        topics: Sequence[str],
    ) -> None:
        self.is_ready = False
        self.is_flushed = False  # after `request_disconnect`, the broker has confirmed that it read all output
        self.disconnect_event: Disconnected | None = None
        self._address = address
        self._keepalive_s = settings.keepalive_s
        self._topics = topics
        self._diagnostics = ConnectionDiagnostics(address, settings)
        self._events: list[Event] = []
        self._is_accepted = self._is_disconnecting = False
        self._subscribe_packet_id: int | None = None
        self._handshake_deadline = 0.0
        # paho's queue is unbounded, so it receives a message only after it has written the previous one.
        self._send_queue: deque[tuple[str, bytes]] = deque()
        self._send_queue_bytes = 0

        self._client = client = BufferedClient(
            CallbackAPIVersion.VERSION2,
            mqtt_client_id,
            transport="websockets" if address.uses_websocket else "tcp",
            reconnect_on_failure=False,
        )
        client.connect_timeout = HANDSHAKE_TIMEOUT_S
        client.username_pw_set(settings.username, settings.password)
        if address.uses_tls:
            client.tls_set_context(tls_context)
        if address.uses_websocket:
            client.ws_set_options(address.path)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_unsubscribe = self._on_unsubscribe
        client.on_message = self._on_message
        client.on_disconnect = self._on_disconnect

    def open(self) -> int | None:
        """Connect and return the socket's file descriptor. On failure, set `disconnect_event` and return `None`."""
        try:
            self._client.connect(self._address.host, self._address.port, self._keepalive_s)
        except OSError as error:
            self.disconnect_event = self._diagnostics.diagnose_connect_error(error)
        self._handshake_deadline = time.monotonic() + HANDSHAKE_TIMEOUT_S
        stream = self._client.socket()
        return None if stream is None else stream.fileno()

    @property
    def has_pending_output(self) -> bool:
        return self._client.want_write()

    def publish(self, topic: str, payload: bytes) -> bool:
        if not self.is_ready or self._send_queue_bytes >= MAX_SEND_QUEUE_BYTES:
            return False
        self._send_queue.append((topic, payload))
        self._send_queue_bytes += len(payload) + _QUEUE_ENTRY_OVERHEAD_BYTES
        self._drain_send_queue()
        return True

    def subscribe_optional(self, topic: str) -> None:
        if self.is_ready:
            self._client.subscribe(topic)

    def process_io(self, *, is_readable: bool) -> list[Event]:
        """Perform all non-blocking reads, writes and timeout checks, and return the resulting events."""
        client = self._client
        if is_readable:
            client.loop_read()
            while self.disconnect_event is None and client.has_unread_input:
                client.loop_read()
            client.send_tcp_ack()
        if client.want_write():
            client.loop_write()
        self._drain_send_queue()
        client.loop_misc()
        if not self.is_ready and time.monotonic() > self._handshake_deadline:
            self._mark_disconnected(self._diagnostics.diagnose_connect_error(TimeoutError()))
        events, self._events = self._events, []
        return events

    def request_disconnect(self) -> None:
        """Disconnect after the broker has read all output. Closing the socket earlier can discard in-flight data."""
        if not self.is_ready:
            self._mark_disconnected(self._diagnostics.diagnose_connection_loss(timed_out=False))
        elif not self._is_disconnecting and not self._client.want_write():
            self._is_disconnecting = True
            # A barrier: UNSUBSCRIBE is the only request without side effects whose acknowledgment paho reports.
            self._client.unsubscribe("fedbn")

    def close(self) -> None:
        self.is_ready = False
        self._send_queue.clear()  # paho's callbacks form a reference cycle that delays garbage collection
        if (stream := self._client.socket()) is not None:
            stream.close()

    def _drain_send_queue(self) -> None:
        while self._send_queue and self.is_ready and not self._client.want_write():
            topic, payload = self._send_queue.popleft()
            self._send_queue_bytes -= len(payload) + _QUEUE_ENTRY_OVERHEAD_BYTES
            self._client.publish(topic, payload)

    def _mark_disconnected(self, event: Disconnected) -> None:
        self.is_ready = False
        self.disconnect_event = self.disconnect_event or event

    def _mark_ready(self) -> None:
        self.is_ready = True
        self._events.append(Connected(str(self._address)))

    def _on_connect(self, _client: Any, _userdata: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self._mark_disconnected(self._diagnostics.diagnose_connack(str(reason)))
            return
        self._is_accepted = True
        if self._topics:
            _, self._subscribe_packet_id = self._client.subscribe([(topic, 0) for topic in self._topics])
        else:
            self._mark_ready()

    def _on_subscribe(
        self, _client: Any, _userdata: Any, packet_id: int, reasons: list[ReasonCode], _properties: Any
    ) -> None:
        if self.is_ready or packet_id != self._subscribe_packet_id:
            return
        denied_topics = [topic for topic, reason in zip(self._topics, reasons, strict=True) if reason.is_failure]
        if denied_topics:
            self._mark_disconnected(self._diagnostics.diagnose_denied_subscription(denied_topics))
        else:
            self._mark_ready()

    def _on_unsubscribe(self, *_: Any) -> None:
        self.is_flushed = True
        self._client.disconnect()

    def _on_message(self, _client: Any, _userdata: Any, message: MQTTMessage) -> None:
        self._events.append(Received(message.topic, bytes(message.payload)))

    def _on_disconnect(self, _client: Any, _userdata: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        timed_out = reason == "Keep alive timeout"
        if self._is_accepted:
            self._mark_disconnected(self._diagnostics.diagnose_connection_loss(timed_out=timed_out))
        else:
            error = TimeoutError() if timed_out else self._client.socket_error
            self._mark_disconnected(self._diagnostics.diagnose_connect_error(error))
