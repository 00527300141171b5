"""A federated run of the coordinator and client commands as processes, over Mosquitto with its default settings."""

import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.digits import DataPaths
from benchmarks.directories import REPOSITORY_ROOT
from benchmarks.measurement import ClientLinks, RunMeasurement, monitor_until_exit
from coordinator.monitoring.history import read_rounds
from coordinator.state.paths import find_latest_run_directory
from edge_client.state.stored_model import read_stored_model
from fedbn.task import Task
from tests.support.brokers import Mosquitto
from tests.support.processes import Processes
from tests.support.tasks import write_task


def get_run_directory(state_dir: Path, task: Task) -> Path:
    """Return the directory of the latest run of `task`, which must exist."""
    run_directory = find_latest_run_directory(state_dir, task.name)
    assert run_directory is not None, f"{state_dir} contains no run named {task.name!r}"
    return run_directory


def measure_process_run(
    task: Task,
    data_paths: DataPaths,
    directory: Path,
    *,
    is_perturbed: bool = False,
    link_bytes_per_s: float | None = None,
) -> RunMeasurement:
    """Run `task` with one client for each of `data_paths`.

    `is_perturbed` replaces training with `add_noise`. `link_bytes_per_s` is passed to `ClientLinks`.
    """
    with Mosquitto(directory) as broker, Processes(directory) as processes, ExitStack() as stack:
        links = ClientLinks(stack, broker.port, len(data_paths), link_bytes_per_s)
        program = ["python", "-m", "benchmarks.perturbed_client"] if is_perturbed else ["edge-client"]
        start_time = time.monotonic()
        started_processes = [processes.serve(write_task(directory, task), "--broker", broker.url)]
        for (client_id, path), port in zip(data_paths.items(), links.ports, strict=True):
            command = [*program, "join", "--broker", f"127.0.0.1:{port}", "--data", path, "--allow-plain-updates"]
            started_processes.append(processes.start(*command, env={"FEDBN_CLIENT_ID": client_id}, cwd=REPOSITORY_ROOT))
        coordinator_usage, *client_usages = monitor_until_exit(started_processes)
        duration_s = time.monotonic() - start_time
        rounds = list(read_rounds(get_run_directory(processes.state_dir, task)))
        models = {client_id: read_stored_model(processes.state_dir, client_id) for client_id in data_paths}
        return RunMeasurement(
            duration_s,
            [row["duration_s"] for row in rounds],
            coordinator_usage,
            client_usages,
            links.get_bytes_per_client(),
            {client_id: model.metrics["accuracy"] for client_id, model in models.items()},
            (rounds[0]["bytes_up"] + rounds[0]["bytes_down"]) / len(data_paths),
        )
