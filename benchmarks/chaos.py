"""Fifty rounds of training under random SIGKILLs, against an uninterrupted run: python -m benchmarks.chaos

Five clients, the coordinator and Mosquitto are killed and restarted. Exits with status 1 if an invariant is violated.
"""

import random
import statistics
import time
from collections import Counter
from pathlib import Path

import click

from benchmarks.digits import DataPaths, make_digits_task, write_digit_datasets
from benchmarks.directories import create_temporary_directory, data_option
from benchmarks.process_run import get_run_directory, measure_process_run
from coordinator.monitoring.history import read_contributions
from coordinator.state.paths import find_latest_run_directory
from edge_client.state.backends import FileStorage
from edge_client.state.paths import list_store_directories
from edge_client.state.store import ClientStore
from edge_client.state.stored_model import read_stored_model
from fedbn.storage.checkpoints import CheckpointManager, select_prefix
from fedbn.task import Task
from tests.support.brokers import Mosquitto
from tests.support.processes import Processes
from tests.support.tasks import write_task

ROUND_COUNT = 50
KILLS_PER_ROUND = 2.4


class InvariantMonitor:
    """Reads the coordinator's and the clients' stores, and counts every decrease of their round counts."""

    def __init__(self, state_dir: Path, task: Task, client_ids: list[str]) -> None:
        self.state_dir, self.task = state_dir, task
        self.committed_rounds = 0
        self.trained_rounds = dict.fromkeys(client_ids, 0)
        self.rollback_count = self.state_reset_count = 0

    def check_stores(self) -> None:
        run_directory = find_latest_run_directory(self.state_dir, self.task.name)
        checkpoint = CheckpointManager(run_directory).load() if run_directory else None
        version = checkpoint[1]["version"] if checkpoint else 0
        self.rollback_count += version < self.committed_rounds
        self.committed_rounds = version
        for client_id, previous_round_count in self.trained_rounds.items():
            for directory in list_store_directories(self.state_dir, client_id, self.task.name):
                store = ClientStore(FileStorage(directory))
                self.trained_rounds[client_id] = round_count = store.metadata.rounds_trained
                # If BatchNorm state was reinitialized, `num_batches_tracked` is below the number of training steps.
                has_wrong_batch_count = any(
                    int(tensor) != round_count * self.task.hyperparameters.min_steps
                    for name, tensor in store.local_state.items()
                    if name.endswith("num_batches_tracked")
                )
                self.state_reset_count += round_count < previous_round_count or has_wrong_batch_count


def run_with_kills(
    task: Task, data_paths: DataPaths, directory: Path, seed: int
) -> tuple[InvariantMonitor, Counter[str]]:
    """Run `task` while killing and restarting random processes. Return the monitor and each process's kill count."""
    rng = random.Random(seed)
    kill_counts: Counter[str] = Counter()
    with Mosquitto(directory) as broker, Processes(directory) as processes:
        coordinator = processes.serve(write_task(directory, task), "--broker", broker.url)
        targets = {"broker": broker, "coordinator": coordinator}
        for client_id, path in data_paths.items():
            targets[client_id] = processes.join(client_id, path, "--broker", broker.url)
        monitor = InvariantMonitor(processes.state_dir, task, list(data_paths))
        while monitor.committed_rounds < ROUND_COUNT - 1:
            # The random delay distributes kills over the phases of a round. The kill count follows the committed
            # rounds, not the clock, so that the run finishes on a machine of any speed.
            time.sleep(rng.uniform(0.05, 0.7))
            monitor.check_stores()
            if kill_counts.total() < KILLS_PER_ROUND * monitor.committed_rounds:
                name = rng.choice([*targets, "coordinator"])
                targets[name].kill()
                monitor.check_stores()
                targets[name].start()
                kill_counts[name] += 1
        for name in (*data_paths, "coordinator"):
            targets[name].assert_success(600)
    monitor.check_stores()
    return monitor, kill_counts


def has_identical_shared_weights(state_dir: Path, task: Task, client_ids: list[str]) -> bool:
    """Return whether every client's copy of the shared weights is bitwise equal to the coordinator's."""
    checkpoint = CheckpointManager(get_run_directory(state_dir, task)).load()
    assert checkpoint is not None
    expected_weights = select_prefix(checkpoint[0], "weights")
    for client_id in client_ids:
        store = ClientStore(FileStorage(list_store_directories(state_dir, client_id, task.name)[0]))
        actual_weights = store.load_weights(store.load_manifest())
        if any(actual_weights[name].tobytes() != tensor.tobytes() for name, tensor in expected_weights.items()):
            return False
    return True


@click.command(help=__doc__)
@data_option
@click.option("--seed", default=0, help="Random seed for the kills.")
@click.option("--quorum", type=click.IntRange(1, 5), default=5, help="rounds.min_clients for the run with kills.")
def main(data_directory: Path | None, seed: int, quorum: int) -> None:
    with create_temporary_directory() as directory:
        task = make_digits_task("cnn-small", ROUND_COUNT)
        data_paths = write_digit_datasets(data_directory, 150, directory)
        baseline = measure_process_run(task, data_paths, directory / "baseline")
        baseline_accuracy = statistics.fmean(baseline.accuracies.values())
        chaos_task = task.with_overrides(rounds={"min_clients": quorum, "silence_s": 5})
        monitor, kill_counts = run_with_kills(chaos_task, data_paths, directory / "chaos", seed)

        state_dir, trained_rounds = monitor.state_dir, monitor.trained_rounds
        models = [read_stored_model(state_dir, client_id) for client_id in data_paths]
        accuracy = statistics.fmean(model.metrics["accuracy"] for model in models)
        aggregated_counts = Counter(row["client_id"] for row in read_contributions(get_run_directory(state_dir, task)))
        checks = [
            (f"at least 100 kills: {kill_counts.total()}, {dict(kill_counts)}", kill_counts.total() >= 100),
            (
                f"no committed round lost: {monitor.committed_rounds} committed",
                monitor.committed_rounds == ROUND_COUNT and not monitor.rollback_count,
            ),
            (
                f"no update aggregated twice: {aggregated_counts.total()} of {sum(trained_rounds.values())} trained",
                all(
                    aggregated_counts[client_id] <= count <= ROUND_COUNT for client_id, count in trained_rounds.items()
                ),
            ),
            ("no BatchNorm state reset", not monitor.state_reset_count),
            ("bitwise identical shared weights", has_identical_shared_weights(state_dir, task, list(data_paths))),
            (
                f"accuracy within 1 point: {accuracy:.2f} against {baseline_accuracy:.2f} without kills",
                abs(accuracy - baseline_accuracy) <= 1,
            ),
        ]
    for description, has_passed in checks:
        click.echo(f"{'ok    ' if has_passed else 'FAILED'} {description}")
    raise SystemExit(not all(has_passed for _, has_passed in checks))


if __name__ == "__main__":
    main()
