"""An MQTT client with blocking waits, for tests."""

import queue
import time

from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Received
from fedbn.broker.settings import BrokerSettings


class MqttTestClient:
    """Wraps a `Connection` and queues its events. `settings` are passed to `BrokerSettings`."""

    def __init__(self, *urls, topics=("t",), **settings):
        self._events = queue.SimpleQueue()
        self.connection = Connection(BrokerSettings(urls, **settings), "test", topics, self._events.put)
        self.publish = self.connection.publish

    def wait_for_event(self, event_type=object, timeout_s=60):
        """Return the next event of `event_type`, discarding others. Raise `queue.Empty` after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not isinstance(event := self._events.get(timeout=max(0, deadline - time.monotonic())), event_type):
            pass
        return event

    def wait_for_connect(self):
        self.wait_for_event(Connected)
        return self

    def wait_for_payload(self):
        return self.wait_for_event(Received).payload

    def __enter__(self):
        self.connection.__enter__()
        return self

    def __exit__(self, *_):
        self.connection.__exit__()


def get_first_event(*urls, **settings):
    with MqttTestClient(*urls, **settings) as client:
        return client.wait_for_event()
