"""Runs the workload of `benchmarks.process_run.measure_process_run` in Flower's virtual environment."""

import json
import signal
import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tomli_w
import torch

from benchmarks.digits import DataPaths
from benchmarks.directories import REPOSITORY_ROOT
from benchmarks.measurement import ClientLinks, RunMeasurement, monitor_until_exit
from edge_client.training.schedule import get_steps_per_round
from fedbn.model_factory import build_model
from fedbn.models.introspection import get_arrays, get_max_fan_in, get_signature
from fedbn.models.pretrained import load_pretrained_weights
from fedbn.task import Task
from tests.support.brokers import find_free_port, is_listening
from tests.support.processes import Process
from tests.support.waiting import wait_until


class FlowerRunner:
    def __init__(self, venv_directory: Path) -> None:
        self._bin_directory = venv_directory.absolute() / "bin"

    def measure_grpc_run(
        self,
        task: Task,
        data_paths: DataPaths,
        directory: Path,
        *,
        is_perturbed: bool = False,
        link_bytes_per_s: float | None = None,
    ) -> RunMeasurement:
        """Run `task` with clients connected directly to the server. The arguments are as in `measure_process_run`."""
        _write_job(task, data_paths, directory, is_perturbed)
        server_port, node_arguments = find_free_port(), ["-m", "benchmarks.flower.nodes", directory]
        with ExitStack() as stack:
            links = ClientLinks(stack, server_port, len(data_paths), link_bytes_per_s)

            def start_node(role: str, port: int) -> Process:
                return self._start_process(stack, directory, role, "python", *node_arguments, role, port)

            start_time = time.monotonic()
            processes = [start_node("server", server_port)]
            wait_until(lambda: is_listening(server_port))  # a Flower client does not retry its first connection
            processes += [start_node(client_id, port) for client_id, port in zip(data_paths, links.ports, strict=True)]
            server_usage, *client_usages = monitor_until_exit(processes)
            return RunMeasurement(
                time.monotonic() - start_time,
                json.loads((directory / "rounds.json").read_text()),
                server_usage,
                client_usages,
                links.get_bytes_per_client(),
                {path.stem: float(path.read_text()) for path in directory.glob("*.accuracy")},
            )

    def measure_superlink_round(
        self, task: Task, data_paths: DataPaths, directory: Path, *, uses_secagg: bool = False
    ) -> tuple[float, float]:
        """Run `task` through a SuperLink and SuperNodes: with training and SecAgg+, or else with neither.

        Returns the median seconds and the mean bytes per client of the rounds after the first. Bytes are counted only
        with `uses_secagg`.
        """
        _write_job(task, data_paths, directory, is_perturbed=not uses_secagg)
        port = find_free_port()
        _write_flower_app(directory, port, "secagg_nodes" if uses_secagg else "nodes")
        with ExitStack() as stack:
            superlink_options = ["--insecure", "--disable-runtime-dependency-installation", "--port", port]
            self._start_process(stack, directory, "superlink", "flower-superlink", *superlink_options)
            wait_until(lambda: is_listening(port))
            links = ClientLinks(stack, port, len(data_paths), 0 if uses_secagg else None)
            for client_id, link_port in zip(data_paths, links.ports, strict=True):
                node_options = ["--insecure", "--superlink", f"127.0.0.1:{link_port}", "--port", find_free_port()]
                node_options += ["--node-config", f'id="{client_id}"']
                self._start_process(stack, directory, client_id, "flower-supernode", *node_options)
            self._start_process(stack, directory, "run", "flwr", "run", directory / "app", "loopback").assert_success()
            times, byte_counts = [], []

            def poll_result() -> list[str]:
                times.append(time.monotonic())
                byte_counts.append(links.get_bytes_per_client())
                return [text for path in directory.glob("rounds.json") if (text := path.read_text())]

            _, *durations_s = json.loads(wait_until(poll_result, 1800)[0])
            byte_count = byte_counts[-1] - np.interp(times[-1] - sum(durations_s), times, byte_counts)
            return statistics.median(durations_s), float(byte_count) / len(durations_s)

    def _start_process(self, stack: ExitStack, directory: Path, name: str, program: str, *arguments: object) -> Process:
        env = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_HOME": str(directory / "home")}
        env |= {"PYTHONPATH": str(REPOSITORY_ROOT), "PATH": f"{self._bin_directory}:/usr/bin:/bin"}
        process = Process(directory / f"{name}.log", [self._bin_directory / program, *arguments], env)
        stack.callback(lambda: process.is_running and process.kill(signal.SIGTERM))
        return process


def _write_job(task: Task, data_paths: DataPaths, directory: Path, is_perturbed: bool) -> None:
    """Write the model, its initial weights and `job.json`, which `benchmarks.flower.nodes` reads."""
    directory.mkdir(parents=True)
    model = build_model(task)  # its layers import only torch, so unpickling adds no modules to Flower's memory
    if task.model.pretrained:
        load_pretrained_weights(task.model.pretrained, model)
    signature = get_signature(model)
    torch.save(model, directory / "model.pt")
    np.savez(directory / "initial_weights.npz", allow_pickle=False, **get_arrays(model))
    step_count = max(
        get_steps_per_round(task.hyperparameters, len(np.load(path)["y_train"]), task.hyperparameters.batch_size)
        for path in data_paths.values()
    )
    hyperparameters = task.hyperparameters.scale_for_client(step_count, get_max_fan_in(model))
    job = {
        "shared_names": [tensor.name for tensor in signature if task.create_method().is_shared(tensor)],
        "data_paths": data_paths,
        "round_count": task.rounds.count,
        "is_perturbed": is_perturbed,
        "step_count": step_count,
        "hyperparameters": asdict(hyperparameters),
        "lr_scales": {tensor.name: hyperparameters.get_lr_scale(tensor) for tensor in signature},
    }
    (directory / "job.json").write_text(json.dumps(job, default=str))


def _write_flower_app(directory: Path, superlink_port: int, module_name: str) -> None:
    components = {"serverapp": "entry:server_app", "clientapp": "entry:client_app"}
    app = {"publisher": "benchmark", "components": components, "config": {"job_directory": str(directory)}}
    project = {"project": {"name": "overhead", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    connection = {"address": f"127.0.0.1:{superlink_port}", "insecure": True}
    entry_source = f"from benchmarks.flower import {module_name} as nodes\n"
    entry_source += "client_app = nodes.client_app\nserver_app = nodes.server_app"
    for relative_path, content in {
        "app/pyproject.toml": tomli_w.dumps(project),
        "app/entry.py": entry_source,
        "home/config.toml": tomli_w.dumps({"superlink": {"default": "loopback", "loopback": connection}}),
    }.items():
        (directory / relative_path).parent.mkdir(exist_ok=True)
        (directory / relative_path).write_text(content)
