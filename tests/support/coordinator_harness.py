"""Drives the coordinator's state machine with hand-written messages and a manual clock."""

import io
import math

import numpy as np

from coordinator.rounds.state_machine import CoordinatorStateMachine, SaveCheckpoint
from fedbn.codecs.lossless import encode_snapshot
from fedbn.protocol import Publish, Status, Update, decode_message, encode_message
from fedbn.transfer import Blob
from tests.support.fakes import FAKE_RUN_ID, make_fake_task, make_server_state

COORDINATOR_NONCE, CLIENT_NONCE = "c", "1"


class CoordinatorHarness:
    """The `send_*` methods and `advance_time` return the messages that the coordinator publishes in response.

    The task runs with plain updates, so that a test can write them by hand.
    """

    def __init__(self, task, size=2, signature=None):
        task = task.with_overrides(privacy={"secure_aggregation": False})
        self.state = make_server_state(task, size, signature)
        self.state_machine = CoordinatorStateMachine(self.state, io.BytesIO(), COORDINATOR_NONCE, 0)
        self.round_records = []
        self._now, self._sequence = 0.0, 0

    def send_message(self, client_id, message):
        topic = f"fedbn/default/from/{client_id}"
        return self._collect_actions(self.state_machine.handle_message(topic, encode_message(message), self._now))

    def send_status(self, client_id, **fields):
        self._sequence += 1
        defaults = {"run_id": FAKE_RUN_ID, "nonce": CLIENT_NONCE, "sequence": self._sequence, "activity": "idle"}
        return self.send_message(client_id, Status(**defaults | fields))

    def send_blob(self, client_id, blob, sample_count=10, step_count=None, base_fingerprint=None):
        """Send a status that offers `blob` as an update, by default for the open round."""
        update = Update(
            descriptor=blob.descriptor,
            base_fingerprint=base_fingerprint or self.state.metadata.fingerprint,
            sample_count=sample_count,
            step_count=step_count or math.ceil(sample_count / 32),
        )
        return self.send_status(client_id, update=update, inline_payload=blob.inline_payload)

    def send_update(self, client_id, delta, *, mean=0, variance=0, **update_fields):
        """Offer `delta` for `w`, and `mean` and `variance` as the deltas of the statistics if those are shared."""
        return self.send_blob(client_id, self.encode_update(delta, mean, variance), **update_fields)

    def encode_update(self, delta, mean=0, variance=0):
        deltas = {"w": np.asarray(delta), "bn.mean": [mean], "bn.var": [variance]}
        return Blob.from_bytes(encode_snapshot(self.state.manifest.shared_layout, deltas))

    def advance_time(self, seconds=1.0):
        self._now += seconds
        return self._collect_actions(self.state_machine.handle_tick(self._now))

    def get_client_errors(self):
        clients = self.state_machine.client_manager.clients
        return {client_id: client.last_error for client_id, client in clients.items() if client.last_error}

    def _collect_actions(self, actions):
        self.round_records += [action.record for action in actions if isinstance(action, SaveCheckpoint)]
        return [decode_message(action.payload) for action in actions if isinstance(action, Publish)]


def make_harness_with_three_updates():
    """Return a harness whose open round has a quorum: the delta [1, 0] with 100 samples from clients a, b and c."""
    harness = CoordinatorHarness(make_fake_task(min_clients=3))
    for client_id in "abc":
        harness.send_update(client_id, [1, 0], sample_count=100)
    return harness
