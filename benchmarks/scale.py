"""One coordinator process and many simulated clients, each with its own MQTT connection: python -m benchmarks.scale

A simulated client runs the production protocol and pulls every download, but has no model: it masks and uploads a
pre-encoded update. The clients and Mosquitto run on the same machine as the coordinator.
"""

import queue
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
from msgspec import structs

from benchmarks.digits import make_digits_task
from benchmarks.directories import create_temporary_directory
from benchmarks.measurement import describe_machine, monitor_until_exit
from benchmarks.perturbation import add_noise
from benchmarks.process_run import get_run_directory
from coordinator.monitoring.history import read_contributions, read_rounds
from coordinator.state.initial_weights import build_initial_weights
from edge_client.rounds.jobs import ApplyDownloadJob, FinalizeJob, Job, OpenStoreJob, PrepareJob, TrainJob, WorkerState
from edge_client.rounds.secure import SecureParticipant, Session
from edge_client.rounds.state_machine import Action, ClientStateMachine
from edge_client.rounds.sum_ledger import SumLedger
from fedbn.broker import topics
from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Event, Received
from fedbn.broker.settings import BrokerSettings
from fedbn.codecs.linear import Broadcast
from fedbn.privacy.secure_aggregation.messages import decode_request, encode_canonically
from fedbn.privacy.secure_aggregation.summand import SummandCodec
from fedbn.protocol import Publish, Update
from fedbn.task import Task
from fedbn.transfer import Blob
from tests.support.brokers import Mosquitto
from tests.support.processes import Processes
from tests.support.secure_harness import make_delta_source
from tests.support.tasks import write_task

ROUND_COUNT = 5
SAMPLE_COUNT = 150
DEFAULT_CASES = ("cnn-small:100", "cnn-small:300", "cnn-small:1000", "fedbn-digits:5", "fedbn-digits:50")
_TICK_INTERVAL_S = 0.5


class SyntheticUpdates:
    """One noise update for each round of `task`, which every simulated client masks as its own."""

    def __init__(self, task: Task) -> None:
        self._manifest, self._weights = build_initial_weights(task)
        self._rounds: dict[str, tuple[SummandCodec, Blob]] = {}

    def get_round(self, job: TrainJob) -> tuple[SummandCodec, Blob]:
        """Return the codec and the encoded summand for the round of `job`."""
        if job.base_fingerprint not in self._rounds:
            manifest, layout = self._manifest, self._manifest.shared_layout
            delta = {name: np.zeros(tensor.size, np.float32) for name, tensor in self._weights.items()}
            add_noise(delta.values(), "synthetic", job.round_number)
            source = make_delta_source(delta)
            encoded_delta, _ = manifest.codec.encode_delta(layout, source, self._weights, {})
            broadcast = Broadcast(layout, self._weights, job.base_fingerprint, encoded_delta)
            codec = SummandCodec(manifest, job.round_number, broadcast)
            summand, _ = codec.encode_delta(source, {}, SAMPLE_COUNT)
            self._rounds = {job.base_fingerprint: (codec, Blob.from_bytes(summand.to_bytes()))}
        return self._rounds[job.base_fingerprint]


class SimulatedWorker:
    """Answers secure aggregation requests, and only pretends to execute any other job."""

    def __init__(self, client_id: str, updates: SyntheticUpdates) -> None:
        self._client_id, self._updates = client_id, updates
        self._participant: SecureParticipant | None = None
        self._session: Session | None = None

    def run_job(self, job: Job, state: WorkerState) -> WorkerState:
        match job:
            case OpenStoreJob():
                return WorkerState(job.run_id)
            case ApplyDownloadJob() if job.download.kind == "manifest":
                return replace(state, manifest_key=job.download.descriptor.key)
            case ApplyDownloadJob() if job.download.kind == "request":
                assert self._participant is not None
                self._session, reply = self._participant.answer_request(self._session, decode_request(job.payload))
                blob, request_key = Blob.from_bytes(encode_canonically(reply)), job.download.descriptor.key
                update = structs.replace(self._participant.update, descriptor=blob.descriptor, request_key=request_key)
                return replace(state, update=update, update_blob=blob)
            case ApplyDownloadJob():
                return replace(
                    state, weights_fingerprint=job.download.result_fingerprint, update=None, update_blob=None
                )
            case PrepareJob():
                return replace(state, is_prepared=True)
            case TrainJob():
                codec, blob = self._updates.get_round(job)
                update = Update(
                    descriptor=blob.descriptor,
                    base_fingerprint=job.base_fingerprint,
                    sample_count=SAMPLE_COUNT,
                    step_count=20,
                    metrics={"loss": 1.0},
                )
                self._participant = SecureParticipant(
                    self._client_id, None, update, blob, codec, "", SumLedger(), "", ""
                )
                return replace(state, update=update)
            case FinalizeJob():
                return replace(state, is_final=True)


class SimulatedClients:
    """`client_count` client state machines, driven from one thread. `stack` closes their connections."""

    def __init__(
        self, broker_url: str, run_name: str, client_count: int, updates: SyntheticUpdates, stack: ExitStack
    ) -> None:
        self._workers: dict[str, SimulatedWorker] = {}
        self._events: queue.SimpleQueue[tuple[str, Event]] = queue.SimpleQueue()
        self._clients: dict[str, ClientStateMachine] = {}
        self._connections: dict[str, Connection] = {}
        for client_id in (f"d{index}" for index in range(client_count)):
            self._clients[client_id] = ClientStateMachine(run_name, client_id, "1", time.monotonic())
            self._workers[client_id] = SimulatedWorker(client_id, updates)
            subscriptions = [topics.get_broadcast_topic(run_name), topics.get_downlink_topic(run_name, client_id)]
            on_event = partial(self._enqueue_event, client_id)
            connection = Connection(BrokerSettings(urls=(broker_url,)), client_id, subscriptions, on_event)
            self._connections[client_id] = stack.enter_context(connection)

    def run_until_complete(self) -> None:
        while not all(client.can_exit(time.monotonic()) for client in self._clients.values()):
            next_tick_at = time.monotonic() + _TICK_INTERVAL_S
            while (now := time.monotonic()) < next_tick_at:
                try:
                    client_id, event = self._events.get(timeout=next_tick_at - now)
                except queue.Empty:
                    break
                self._handle_event(client_id, event)
            for client_id, client in self._clients.items():
                self._execute_actions(client_id, client.handle_tick(time.monotonic()))

    def _enqueue_event(self, client_id: str, event: Event) -> None:
        self._events.put((client_id, event))

    def _handle_event(self, client_id: str, event: Event) -> None:
        client = self._clients[client_id]
        if isinstance(event, Received):
            self._execute_actions(client_id, client.handle_message(event.topic, event.payload, time.monotonic()))
        elif isinstance(event, Connected):
            self._execute_actions(client_id, client.handle_connect(time.monotonic()))

    def _execute_actions(self, client_id: str, actions: list[Action]) -> None:
        client = self._clients[client_id]
        for action in actions:
            if isinstance(action, Publish):
                self._connections[client_id].publish(*action)
            else:
                worker_state = self._workers[client_id].run_job(action, client.worker_state)
                self._execute_actions(client_id, client.handle_job_result(worker_state, time.monotonic()))


def measure_case(model: str, client_count: int, directory: Path) -> str:
    """Run `model` with `client_count` clients, and return the Markdown table row."""
    task = make_digits_task(model, ROUND_COUNT, min_clients=2)
    updates = SyntheticUpdates(task)
    with (
        Mosquitto(directory) as broker,
        Processes(directory) as processes,
        ExitStack() as stack,
        ThreadPoolExecutor(1) as executor,
    ):
        coordinator = processes.serve(write_task(directory, task), "--broker", broker.url)
        usage_future = executor.submit(monitor_until_exit, [coordinator])
        coordinator.wait_for_output("connected to")
        SimulatedClients(broker.url, task.name, client_count, updates, stack).run_until_complete()
        (usage,) = usage_future.result()
    run_directory = get_run_directory(processes.state_dir, task)
    first_round_s, *later_rounds_s = (row["duration_s"] for row in read_rounds(run_directory))
    round_s = statistics.median(later_rounds_s)
    # Round 1 can close before every client has connected.
    lost_count = client_count * (ROUND_COUNT - 1) - sum(row["round"] > 1 for row in read_contributions(run_directory))
    return (
        f"| `{model}` | {client_count:,} | {first_round_s:.2f} "
        f"| {round_s:.2f} | {1000 * round_s / client_count:.1f} | {usage.peak_mib:.0f} | {lost_count} |"
    )


@click.command(help=__doc__)
@click.argument("cases", metavar="[MODEL:CLIENTS]...", nargs=-1)
def main(cases: tuple[str, ...]) -> None:
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    click.echo(describe_machine())
    click.echo("| Model | Clients | First round, s | Round, s | Per client, ms | Peak, MiB | Updates lost |")
    for case in cases or DEFAULT_CASES:
        model, client_count = case.split(":")
        with create_temporary_directory() as directory:
            click.echo(measure_case(model, int(client_count), directory))


if __name__ == "__main__":
    main()
