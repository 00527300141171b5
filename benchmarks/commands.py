"""Duration in seconds of each command and of the Python API, including start-up: python -m benchmarks.commands

Uses three synthetic datasets, each at two sizes, and one larger model. Run it on an idle machine.
"""

import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from benchmarks.directories import create_temporary_directory
from benchmarks.measurement import describe_machine, measure_seconds
from benchmarks.synthetic_data import write_images, write_table, write_windows
from export import Predictor, export_model
from fedbn.task import load_task
from tests.support.brokers import Mosquitto
from tests.support.processes import BIN_DIRECTORY, Processes
from tests.support.tasks import write_task

PROGRAMS = ("fedbn-coordinator", "edge-client", "fedbn-export", "fedbn-predict", "fedbn-sim")
LARGE_MODEL = "resnet18"
DATASETS: dict[str, tuple[int, Callable[[Path, int], Path]]] = {
    "photos": (200, lambda path, sample_count: write_images(path, sample_count, (160, 120), "jpg")),
    "windows.npz": (500, write_windows),
    "table.csv": (5000, write_table),
}


def time_command(directory: Path, program: str, *arguments: object, repeat_count: int = 1) -> float:
    command, env = [str(BIN_DIRECTORY / program), *map(str, arguments)], {"FEDBN_STATE_DIR": "state"}
    return measure_seconds(
        lambda: subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True), repeat_count
    )


def time_workflow(directory: Path, data_path: Path, model: str | None) -> Iterator[tuple[str, float]]:
    """Yield the name and duration in seconds of each step from `init` to prediction."""
    yield "init", time_command(directory, "fedbn-coordinator", "init", "--data", data_path)
    task = load_task(directory / "task.toml").with_overrides(rounds={"count": 1, "min_clients": 1})
    task_file = write_task(directory, task.with_overrides(model={"name": model or task.model.name}))
    yield "inspect", time_command(directory, "fedbn-coordinator", "inspect", task_file)
    with Mosquitto(directory) as broker, Processes(directory) as processes:
        processes.serve(task_file, "--broker", broker.url).wait_for_output("connected to")
        join_options = ["--broker", broker.url, "--client-id", "a", "--data", data_path, "--allow-plain-updates"]
        yield "join, one round", time_command(directory, "edge-client", "join", *join_options)
    for program in PROGRAMS[:2]:
        yield f"{program} status", time_command(directory, program, "status", repeat_count=3)
    yield "export", time_command(directory, "fedbn-export", "--client-id", "a")
    yield "predict all", time_command(directory, "fedbn-predict", "a.onnx", data_path)
    onnx_path = directory / "a.onnx"
    yield "export_model", measure_seconds(lambda: export_model("a", onnx_path, state_dir=directory / "state"), 2)
    yield "predict_path", measure_seconds(lambda: list(Predictor(onnx_path).predict_path(data_path)))


@click.command(help=__doc__)
def main() -> None:
    click.echo(describe_machine())
    for program in PROGRAMS:
        click.echo(f"{program} --help: {time_command(Path(), program, '--help', repeat_count=3):.2f}")
    for name, (base_sample_count, write_dataset) in DATASETS.items():
        cases: list[tuple[int, str | None]] = [(base_sample_count, None), (10 * base_sample_count, None)]
        if name == "photos":
            cases.append((base_sample_count, LARGE_MODEL))
        for sample_count, model in cases:
            with create_temporary_directory() as directory:
                timings = time_workflow(directory, write_dataset(directory / name, sample_count), model)
                cells = ", ".join(f"{step} {duration_s:.2f}" for step, duration_s in timings)
                click.echo(f"{name}, {sample_count:,} samples, {model or 'the default model'}: {cells}")


if __name__ == "__main__":
    main()
