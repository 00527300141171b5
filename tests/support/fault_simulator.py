"""Runs the real state machines under a seeded schedule of crashes and lost, duplicated and delayed messages.

The simulator checks each `Invariant` against independently computed values, and raises `InvariantError` for the first
violation.
"""

import collections
import heapq
import io
import itertools
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coordinator.provisioning.certificates import create_authority
from coordinator.rounds.state_machine import CoordinatorStateMachine, SaveAggregation, SaveCheckpoint
from coordinator.state.checkpoint import from_checkpoint, to_checkpoint
from edge_client.rounds.job_errors import JobError
from edge_client.rounds.jobs import ApplyDownloadJob, TrainJob
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.state_machine import ClientStateMachine
from edge_client.rounds.sum_ledger import SumLedger
from edge_client.rounds.worker import Worker
from edge_client.state.backends import MemoryStorage, copy_tensors
from edge_client.state.metadata import SourcePaths
from edge_client.state.store import ClientStore
from fedbn.broker import topics
from fedbn.codecs.linear import Broadcast
from fedbn.privacy.channel import Channel
from fedbn.privacy.secure_aggregation.summand import Summand, SummandCodec
from fedbn.protocol import Directive, Publish
from tests.support.fakes import FakeTrainer, get_expected_delta, get_sample_count, make_fake_task, make_server_state
from tests.support.identities import make_identity
from tests.support.invariants import Invariant, check_invariant
from tests.support.secure_observer import SecureAggregationObserver

TICK_INTERVAL_S = 0.5
LIVENESS_TIMEOUT_S = 8
FAULT_DURATION_S = 60
RUN_TIMEOUT_S = 400
COORDINATOR = "coordinator"
_UNSIGNED_CHANNEL = Channel(None, is_coordinator=False)


@dataclass(frozen=True)
class FaultSchedule:
    seed: int = 0
    client_count: int = 3
    quorum: int = 3
    uses_sampling: bool = False
    round_count: int = 3
    codec: str = "lossless"
    secure_aggregation: bool = True  # has no effect with a quorum of 1
    uses_certificates: bool = False
    model_size: int = 300  # above 15,000 values, a lossless update needs more than one chunk
    deadline_s: float = 3600
    straggler_slowdown: float = 1  # multiplies the last client's training time
    drop_probability: float = 0
    duplicate_probability: float = 0
    delay_probability: float = 0
    crash_probability: float = 0  # for each step: one action executed, or one file written
    disk_full_probability: float = 0
    session_loss_probability: float = 0  # for each restart: the node's secure aggregation file is corrupt
    crash_at_step: int = -1
    downtimes_s: tuple = (0.1, 1, 1.5 * LIVENESS_TIMEOUT_S)  # after a crash
    turn_s: float | None = None  # if set, clients take turns of this length, and no two run at the same time

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(seed)
        client_count = rng.choice([1, 2, 3, 3, 4, 5])
        return cls(
            seed=seed,
            client_count=client_count,
            quorum=rng.choice(range(1, client_count + 1)),
            uses_sampling=rng.choice([False, False, True]),
            codec=rng.choice(["lossless", "compact"]),
            model_size=rng.choice([300, 300, 300, 40_000]),
            deadline_s=rng.choice([3, 3600]),
            straggler_slowdown=rng.choice([1, 10]),
            drop_probability=rng.choice([0, 0.1, 0.4]),
            duplicate_probability=rng.choice([0, 0.3]),
            delay_probability=rng.choice([0, 0.1, 0.4]),
            crash_probability=rng.choice([0, 0.005, 0.03]),
            disk_full_probability=rng.choice([0, 0, 0.05]),
            secure_aggregation=rng.choice([False, True, True, True]),
            session_loss_probability=rng.choice([0, 0, 0.3]),
            uses_certificates=rng.random() < 0.1,
        )


class AggregatedUpdate(NamedTuple):
    round_number: int
    base_fingerprint: str
    client_id: str


class SimulatedCrash(BaseException):
    """Not an `Exception`, so that the code under test cannot catch it."""


class FaultInjectingStorage(MemoryStorage):
    def __init__(self, simulator):
        super().__init__()
        self._simulator = simulator
        self.rounds_trained = 0
        self.updates = {}  # encoded, keyed by base fingerprint

    def write_part(self, kind, tensors):
        self._simulator.inject_faults(is_write=True)
        return super().write_part(kind, tensors)

    def save(self, tensors, metadata):
        self._simulator.inject_faults(is_write=True)
        if not metadata["final"]:
            self.rounds_trained += 1
            base_fingerprint = metadata["update"]["base"]
            check_invariant(Invariant.SINGLE_UPDATE_PER_VERSION, base_fingerprint not in self.updates)
            self.updates[base_fingerprint] = tensors["update"].tobytes()
        if self.rounds_trained:
            check_invariant(Invariant.LOCAL_STATE_CONTINUITY, tensors["local/bn.mean"] == self.rounds_trained)
        super().save(tensors, metadata)
        self._simulator.inject_faults()

    def write_session(self, session):
        self._simulator.inject_faults(is_write=True)
        super().write_session(session)
        self._simulator.inject_faults()


class FaultSimulator:
    """A discrete-event simulation. A node is the state machine of the coordinator or of one client."""

    def __init__(self, schedule, earlier_run=None):
        """The clients keep their ledgers from the simulator `earlier_run`, if there is one."""
        self.schedule, self._is_rerun = schedule, earlier_run is not None
        self.now = self.committed_at = 0.0
        self.step_count = self.crash_count = self.discarded_round_count = 0
        self.observer = SecureAggregationObserver(schedule.quorum)
        self._saved_aggregation, self._has_lost_session = b"", False
        self.aggregated_updates = []
        self._rng = random.Random(schedule.seed)
        self._event_queue, self._event_numbers = [], itertools.count()
        self._nonces = (f"{number:x}" for number in itertools.count(1))
        task = make_fake_task(
            codec=schedule.codec,
            secure_aggregation=schedule.secure_aggregation,
            silence_s=LIVENESS_TIMEOUT_S,
            count=schedule.round_count,
            min_clients=schedule.quorum,
            deadline_s=schedule.deadline_s,
            **({"clients_per_round": schedule.quorum} if schedule.uses_sampling else {}),
        )
        initial_state = make_server_state(task, schedule.model_size)
        initial_state.metadata.run_id += "0" if earlier_run else ""
        self._manifest = initial_state.manifest
        self.committed_tensors, self.committed_metadata = to_checkpoint(initial_state, self._manifest.to_bytes())
        self._weights_by_fingerprint = {}
        self._storages = {f"d{index}": FaultInjectingStorage(self) for index in range(schedule.client_count)}
        self._ledgers = earlier_run._ledgers if earlier_run else collections.defaultdict(SumLedger)
        self._identities = dict.fromkeys([COORDINATOR, *self._storages])
        if schedule.uses_certificates:
            authority = create_authority()
            self._identities = {name: make_identity(authority, name) for name in self._identities}
        self._nodes = {}
        self._workers = {}

    def run(self):
        for name in [COORDINATOR] if self.schedule.turn_s else [COORDINATOR, *self._storages]:
            self._schedule_event(self._rng.random(), self._start_node, name)
        if self.schedule.turn_s:
            self._start_turn(0)
        while not all(name in self._nodes and self._nodes[name].can_exit(self.now) for name in self._storages):
            self.now, _, callback, arguments = heapq.heappop(self._event_queue)
            check_invariant(Invariant.TERMINATION, self.now < RUN_TIMEOUT_S + 100 * (self.schedule.turn_s or 0))
            callback(*arguments)
        check_invariant(Invariant.CONSECUTIVE_VERSIONS, self.committed_metadata["version"] == self.schedule.round_count)
        for client_id in self._storages:
            self._check_final_client_state(client_id)

    def inject_faults(self, is_write=False):
        """Count one step, and raise a crash or, if `is_write`, a disk error when the schedule calls for one."""
        self.step_count += 1
        if self.step_count == self.schedule.crash_at_step or self._draw_bernoulli(self.schedule.crash_probability):
            raise SimulatedCrash
        if is_write and self._draw_bernoulli(self.schedule.disk_full_probability):
            raise OSError("No space left on device")

    def _draw_bernoulli(self, probability):
        return self.now < FAULT_DURATION_S and self._rng.random() < probability

    def _schedule_event(self, delay_s, callback, *arguments):
        heapq.heappush(self._event_queue, (self.now + delay_s, next(self._event_numbers), callback, arguments))

    def _start_turn(self, turn_number):
        """Stop the running client without notice and start the next one, or all of them once the run is finished."""
        client_ids = list(self._storages)
        self._nodes = {name: node for name, node in self._nodes.items() if name == COORDINATOR}
        if self.committed_metadata["version"] < self.schedule.round_count:
            self._schedule_event(self.schedule.turn_s, self._start_turn, turn_number + 1)
            client_ids = [client_ids[turn_number % len(client_ids)]]
        for client_id in client_ids:
            self._start_node(client_id)

    def _start_node(self, name):
        loses_session = self.now > 1 and self._draw_bernoulli(self.schedule.session_loss_probability)
        self._has_lost_session |= loses_session
        identity, nonce = self._identities[name], next(self._nonces)
        if name == COORDINATOR:
            self._saved_aggregation = b"" if loses_session else self._saved_aggregation
            state = from_checkpoint(copy_tensors(self.committed_tensors), self.committed_metadata)
            node = CoordinatorStateMachine(state, io.BytesIO(), nonce, self.now, self._saved_aggregation, identity)
        else:
            self._storages[name].session = b"" if loses_session else self._storages[name].session
            node = ClientStateMachine("default", name, nonce, self.now, identity=identity)
            self._workers[name] = Worker(
                lambda run_id: self._storages[name],
                lambda task: FakeTrainer(name, self.schedule.model_size),
                Outbox(name, not self._manifest.uses_secure_aggregation, identity, self._ledgers[name]),
                share_norm=False,
                sources=SourcePaths(),
            )
        self._nodes[name] = node
        self._execute_actions(name, node, lambda: node.handle_connect(self.now))
        self._schedule_event(TICK_INTERVAL_S, self._tick_node, name, node)

    def _tick_node(self, name, node):
        if self._nodes.get(name) is node:
            self._execute_actions(name, node, lambda: node.handle_tick(self.now))
            self._schedule_event(TICK_INTERVAL_S, self._tick_node, name, node)

    def _execute_actions(self, name, node, handler):
        """Execute the actions that `handler` returns, unless `node` has crashed since the event was scheduled."""
        if self._nodes.get(name) is not node:
            return
        try:
            for action in handler():
                self.inject_faults()
                if isinstance(action, Publish):
                    self._publish_message(action)
                elif isinstance(action, SaveCheckpoint):
                    self._save_checkpoint(action)
                    self.inject_faults()
                elif isinstance(action, SaveAggregation):
                    self._saved_aggregation = action.data
                    self.observer.observe_saved_aggregation(action.data)
                    self.inject_faults()
                else:
                    self._schedule_job(name, node, action)
        except SimulatedCrash:
            self.crash_count += 1
            del self._nodes[name]
            self._schedule_event(self._rng.choice(self.schedule.downtimes_s), self._start_node, name)

    def _schedule_job(self, name, node, job):
        slowdown = self.schedule.straggler_slowdown if name == f"d{self.schedule.client_count - 1}" else 1
        duration_s = self._rng.random() * (0.6 * slowdown if isinstance(job, TrainJob) else 0.05)
        self._schedule_event(duration_s, self._execute_actions, name, node, lambda: self._run_job(name, node, job))

    def _run_job(self, name, node, job):
        if isinstance(job, ApplyDownloadJob) and job.download.kind == "request":
            self.observer.observe_request(job.payload)
        try:
            worker_state = self._workers[name].run_job(job, lambda completed, total: True)
        except JobError as error:
            if error.code != "disk":
                raise error.__cause__ from None
            return node.handle_job_error(error.code, self.now)
        if self._manifest.uses_secure_aggregation and (blob := worker_state.update_blob):
            check_invariant(Invariant.SUMMAND_NEVER_OFFERED, blob.data not in self._storages[name].updates.values())
            self.observer.observe_reply(blob.data, self._storages[name].session)
        return node.handle_job_result(worker_state, self.now)

    def _publish_message(self, publish):
        client_id = topics.parse_client_id(publish.topic)
        message = _UNSIGNED_CHANNEL.decode_message(*publish, client_id)
        if isinstance(message, Directive):
            check_invariant(Invariant.VERSION_COMMITTED_FIRST, message.version == self.committed_metadata["version"])
        if publish.topic == topics.get_broadcast_topic("default"):
            recipients = [COORDINATOR, *self._storages]
        elif publish.topic == topics.get_uplink_topic("default", client_id):
            if update := getattr(message, "update", None):
                is_committed = update.base_fingerprint in self._storages[client_id].updates
                check_invariant(Invariant.UPDATE_COMMITTED_FIRST, is_committed)
            recipients = [COORDINATOR]
        else:
            recipients = [client_id]
        for recipient in recipients:
            for _ in range(1 + self._draw_bernoulli(self.schedule.duplicate_probability)):
                if not self._draw_bernoulli(self.schedule.drop_probability):
                    is_delayed = self._draw_bernoulli(self.schedule.delay_probability)
                    delay_s = self._rng.uniform(0, 2 * LIVENESS_TIMEOUT_S) if is_delayed else 0.01
                    self._schedule_event(delay_s, self._deliver_message, recipient, publish)

    def _deliver_message(self, name, publish):
        if node := self._nodes.get(name):
            self._execute_actions(name, node, lambda: node.handle_message(publish.topic, publish.payload, self.now))

    def _save_checkpoint(self, action):
        tensors, metadata = to_checkpoint(action.state, self._manifest.to_bytes())
        round_number, base_fingerprint = action.record.round_number, self.committed_metadata["fingerprint"]
        expected_version = self.committed_metadata["version"] + 1
        check_invariant(Invariant.CONSECUTIVE_VERSIONS, round_number == metadata["version"] == expected_version)
        client_ids = [record.client_id for record in action.record.client_records]
        if not client_ids:
            # A sum is discarded only if its secrets are lost, or if survivors stay away until the deadline.
            can_time_out = (
                self.schedule.deadline_s < RUN_TIMEOUT_S and self.schedule.quorum < self.schedule.client_count
            )
            check_invariant(
                Invariant.QUORUM,
                self._manifest.uses_secure_aggregation and (self._has_lost_session or can_time_out or self._is_rerun),
            )
            self.discarded_round_count += 1
        else:
            check_invariant(Invariant.QUORUM, self.schedule.quorum <= len(set(client_ids)) == len(client_ids))
        self.aggregated_updates += [AggregatedUpdate(round_number, base_fingerprint, name) for name in client_ids]
        self._weights_by_fingerprint[base_fingerprint] = self.committed_tensors["weights/w"].copy()
        deltas = [self._decode_update(name, base_fingerprint) for name in client_ids]
        expected = np.average(deltas, axis=0, weights=list(map(get_sample_count, client_ids))) if deltas else 0
        previous_weights = _add_residual(self.committed_tensors["weights/w"], self.committed_tensors, "residual/w")
        actual = _add_residual(tensors["weights/w"], tensors, "residual/w") - previous_weights
        if self._manifest.uses_secure_aggregation and self.schedule.codec == "compact":
            # The deltas have a standard deviation of 1, and the sum is quantized to a few bits.
            check_invariant(Invariant.WEIGHTED_MEAN, np.std(actual - expected) < 0.15)
        else:
            check_invariant(Invariant.WEIGHTED_MEAN, np.abs(actual - expected).max() < self._get_tolerance(1))
        self.committed_tensors, self.committed_metadata = copy_tensors(tensors), metadata
        self.committed_at = self.now

    def _decode_update(self, client_id, base_fingerprint):
        base_weights = {"w": self._weights_by_fingerprint[base_fingerprint]}
        blob = self._storages[client_id].updates[base_fingerprint]
        delta, layout = np.zeros_like(base_weights["w"]), self._manifest.shared_layout
        if self._manifest.uses_secure_aggregation:
            codec = SummandCodec(self._manifest, 1, Broadcast(layout, base_weights, base_fingerprint, b""))
            tiles = codec.decode_parameters(Summand.from_bytes(blob))
        else:
            tiles = self._manifest.codec.decode_delta(layout, blob, base_weights)
        for _, indices, values in tiles:
            delta[indices] = values
        return delta

    def _get_tolerance(self, round_count):
        # The compact codec stores its residual with a precision of 1/160 of a quantization step.
        return round_count * (1e-4 if self.schedule.codec == "lossless" else 0.05)

    def _check_final_client_state(self, client_id):
        weights, storage = self.committed_tensors["weights/w"], self._storages[client_id]
        store = ClientStore(storage)
        final_model = storage.read_part(store.metadata.final_part)
        check_invariant(Invariant.FINAL_WEIGHTS, final_model["w"].tobytes() == weights.tobytes())
        check_invariant(Invariant.LOCAL_STATE_CONTINUITY, final_model["bn.mean"] == storage.rounds_trained)
        updates = [update for update in self.aggregated_updates if update.client_id == client_id]
        _, residual = store.load_residual(self.committed_metadata["counted"].get(client_id, ""))
        deltas = [self._decode_update(client_id, update.base_fingerprint) for update in updates]
        actual = _add_residual(sum(deltas, np.zeros_like(weights)), residual, "w")
        expected = sum(get_expected_delta(client_id, update.round_number, weights.size) for update in updates)
        check_invariant(Invariant.ERROR_FEEDBACK, np.abs(actual - expected).max() <= self._get_tolerance(len(updates)))


def _add_residual(values, tensors, key):
    """Return `values` plus the dequantized residual `tensors[key]`, if there is one."""
    return values + tensors[key] * tensors[f"{key}@unit"] if key in tensors else values


def run_fault_schedule(schedule, earlier_run=None):
    """Run `schedule` to completion and return the simulator."""
    simulator = FaultSimulator(schedule, earlier_run)
    simulator.run()
    return simulator
