"""The demo: FedBN with a broker, a coordinator and four client processes, compared with two simulated baselines."""

import logging
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from coordinator.embedded_broker import embedded_broker
from coordinator.monitoring.history import read_rounds
from coordinator.state.paths import find_latest_run_directory
from edge_client.data.load import load_data
from fedbn.errors import FedbnError
from fedbn.formatting import format_bytes
from fedbn.storage.checkpoints import CheckpointManager, select_prefix
from fedbn.task import Task, load_task
from fedbn_sim.demo.data import CLIENT_DESCRIPTIONS, TEST_ROW_COUNT, TRAIN_ROW_COUNT, write_client_datasets
from fedbn_sim.demo.processes import check_exit_codes, start_processes
from fedbn_sim.onnx_evaluation import measure_onnx_accuracy
from fedbn_sim.simulator import limit_to_one_thread, run_simulation

logger = logging.getLogger(__name__)

_TASK_FILE_HEADER = "# Written by fedbn-sim demo."
_TASK_TEMPLATE = """{header}
seed = {seed}

[data]
kind = "image"
shape = [3, 28, 28]
classes = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]

[model]
name = "cnn-small"

[rounds]
count = {round_count}
min_clients = 4
"""
_BASELINE_TITLES = {"local": "alone", "fedavg": "FedAvg"}
_POLL_INTERVAL_S = 0.2


def run_demo(output_directory: Path, round_count: int, seed: int) -> None:
    """Train, export and evaluate in `output_directory`, and print each client's test accuracy for each method."""
    start_time = time.monotonic()
    _prepare_output_directory(output_directory)
    task_file, state_dir = output_directory / "task.toml", output_directory / "state"
    task_file.write_text(_TASK_TEMPLATE.format(header=_TASK_FILE_HEADER, round_count=round_count, seed=seed))
    task = load_task(task_file)
    write_client_datasets(output_directory, seed)
    data = {client_id: load_data(task.data, output_directory / f"{client_id}.npz") for client_id in CLIENT_DESCRIPTIONS}
    for package in ("coordinator", "edge_client", "export"):
        logging.getLogger(package).setLevel(logging.WARNING)
    with (
        embedded_broker(0) as broker_url,
        start_processes(output_directory, data, broker_url) as processes,
        _show_progress(round_count) as report_progress,
    ):
        logger.info(
            "FedBN: a coordinator and four edge-client processes on %s; logs in %s", broker_url, output_directory
        )
        logger.info("baselines in this process: local training and FedAvg, with the same model and hyperparameters")

        def poll_processes() -> None:
            check_exit_codes(processes)
            run_directory = find_latest_run_directory(state_dir, task.name)
            report_progress("FedBN", len(list(read_rounds(run_directory))) if run_directory else 0)

        def run_baseline(method_name: str) -> dict[str, float]:
            def handle_round(round_number: int, *_: object) -> None:
                report_progress(_BASELINE_TITLES[method_name], round_number)
                poll_processes()

            # One thread leaves the other cores to the client processes.
            baseline_task = task.with_overrides(method={"name": method_name})
            result = run_simulation(baseline_task, data, on_round=handle_round, trainer_factory=limit_to_one_thread())
            return {client_id: metrics["accuracy"] for client_id, metrics in result.metrics.items()}

        accuracies = {title: run_baseline(method_name) for method_name, title in _BASELINE_TITLES.items()}
        while any(process.poll() is None for process in processes.values()):
            time.sleep(_POLL_INTERVAL_S)
            poll_processes()
        poll_processes()
    accuracies["FedBN (ONNX)"] = {
        client_id: measure_onnx_accuracy(client_id, splits.test, state_dir=state_dir, output_directory=output_directory)
        for client_id, splits in data.items()
        if splits.test is not None
    }
    _print_results(output_directory, task, accuracies, time.monotonic() - start_time)


def _prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`, or delete a previous demo's state in it. Reject any other non-empty directory."""
    task_file = output_directory / "task.toml"
    if output_directory.exists() and any(output_directory.iterdir()):
        if not (task_file.is_file() and task_file.read_bytes().startswith(_TASK_FILE_HEADER.encode())):
            raise FedbnError(
                f"--out {output_directory} contains files that are not the demo's: pass an empty or new directory"
            )
        shutil.rmtree(output_directory / "state", ignore_errors=True)
    output_directory.mkdir(parents=True, exist_ok=True)


@contextmanager
def _show_progress(round_count: int) -> Iterator[Callable[[str, int], None]]:
    """Yield a callback that updates a method's progress bar or, without a terminal, logs every tenth round."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar_ids = {
            title: progress.add_task(title, total=round_count) for title in ("FedBN", *_BASELINE_TITLES.values())
        }

        def report_progress(title: str, completed_rounds: int) -> None:
            if not console.is_terminal and completed_rounds // 10 > progress.tasks[bar_ids[title]].completed // 10:
                logger.info("%s: round %d of %d", title, completed_rounds, round_count)
            progress.update(bar_ids[title], completed=completed_rounds)

        yield report_progress


def _build_accuracy_table(accuracies: dict[str, dict[str, float]]) -> Table:
    table = Table("device", "data", box=None, pad_edge=False)
    for title in accuracies:
        table.add_column(title, justify="right")
    for client_id, description in CLIENT_DESCRIPTIONS.items():
        table.add_row(client_id, description, *(f"{column[client_id]:.1f}" for column in accuracies.values()))
    table.add_row("mean", "", *(f"{mean(column.values()):.1f}" for column in accuracies.values()), style="bold")
    return table


def _format_traffic_summary(run_directory: Path) -> str:
    """Describe the mean bytes per client, relative to exchanging the float32 weights both ways in every round."""
    rounds = list(read_rounds(run_directory))
    bytes_up, bytes_down = (
        sum(row[column] for row in rounds) / len(CLIENT_DESCRIPTIONS) for column in ("bytes_up", "bytes_down")
    )
    checkpoint = CheckpointManager(run_directory).load()
    assert checkpoint is not None
    float32_bytes = 2 * len(rounds) * sum(tensor.nbytes for tensor in select_prefix(checkpoint[0], "weights").values())
    return (
        f"In {len(rounds)} rounds each device sent {format_bytes(bytes_up)} and received {format_bytes(bytes_down)}:"
        f" {float32_bytes / (bytes_up + bytes_down):.0f} x less than float32 weights."
    )


def _print_results(
    output_directory: Path, task: Task, accuracies: dict[str, dict[str, float]], elapsed_s: float
) -> None:
    run_directory = find_latest_run_directory(output_directory / "state", task.name)
    assert run_directory is not None
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"\nAccuracy (%) on {TEST_ROW_COUNT:,} test digits, from {TRAIN_ROW_COUNT} training digits a device:\n"
    )
    console.print(_build_accuracy_table(accuracies))
    console.print(
        f"\n{_format_traffic_summary(run_directory)}"
        f"\nThe models, data, stores and logs are in {output_directory}. This took {elapsed_s:.0f} s."
        " To run it manually:\n"
        f"\n  cd {shlex.quote(str(output_directory))}"
        "\n  fedbn-coordinator serve task.toml --new --state-dir state &"
        f"\n  for id in {' '.join(CLIENT_DESCRIPTIONS)}; do"
        "\n    edge-client join --broker 127.0.0.1 --client-id $id --data $id.npz --state-dir state &"
        "\n  done; wait"
        "\n  fedbn-export --client-id paper --state-dir state"
        "\n  fedbn-predict paper.onnx paper.png"
    )
