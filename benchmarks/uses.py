"""Text classification, next-word prediction and a pretrained ResNet: python -m benchmarks.uses DATA

docs/performance.md describes the DATA directory. The local-training baseline uses the same model, hyperparameters and
step count as FedBN.
"""

import csv
import statistics
from pathlib import Path

import click

from benchmarks.accuracy import SUITES, format_mean_and_std
from benchmarks.directories import create_temporary_directory, data_argument
from coordinator.task_init.targets import infer_next_word_config
from edge_client.data.load import load_data
from fedbn.task import Task, parse_task
from fedbn_sim.onnx_evaluation import measure_onnx_accuracy
from fedbn_sim.simulator import run_simulation

PRETRAINED_WEIGHTS = "timm/resnet18.a1_in1k"
RunMetrics = dict[str, dict[str, float]]
"""The metrics of one run, by client id and metric name."""


def print_metrics(label: str, runs: list[RunMetrics]) -> None:
    """Print each metric's mean over clients, with its standard deviation across `runs`."""
    cells = []
    for metric_name in next(iter(runs[0].values())):
        values = [{client_id: metrics[metric_name] for client_id, metrics in run.items()} for run in runs]
        cells.append(f"{metric_name} {format_mean_and_std(values)}")
    click.echo(f"{label:24}{', '.join(cells)}")


def compare_with_local_training(task: Task, directory: Path, seed_count: int) -> None:
    data = {path.stem: load_data(task.data, path) for path in sorted(directory.glob("*.csv"))}
    for method_name in ("local", "fedbn"):
        seeded_tasks = [task.with_overrides(seed=seed, method={"name": method_name}) for seed in range(seed_count)]
        runs = [run_simulation(seeded_task, data).metrics for seeded_task in seeded_tasks]
        print_metrics(f"{directory.name}, {method_name}", runs)


def run_sentiment(data_directory: Path, seed_count: int) -> None:
    directory = data_directory / "sentiment"
    data_table = {"kind": "text", "classes": (directory / "classes.txt").read_text().split()}
    task = parse_task({"data": data_table, "model": {"name": "bag-of-words"}})
    compare_with_local_training(task, directory, seed_count)


def run_shakespeare(data_directory: Path, seed_count: int) -> None:
    """Use the vocabulary that `fedbn-coordinator init` infers from the training lines of all speakers."""
    directory, lines = data_directory / "shakespeare", []
    for path in sorted(directory.glob("*.csv")):
        with path.open(newline="") as file:
            lines += [row["text"] for row in csv.DictReader(file) if row["split"] == "train"]
    task = parse_task({"data": infer_next_word_config(lines).table, "model": {"name": "lstm"}})
    compare_with_local_training(task, directory, seed_count)


def run_resnet(data_directory: Path, seed_count: int) -> None:
    """Run only FedBN with one seed, ignoring `seed_count`, because a run takes minutes."""
    suite = SUITES["office"]
    task = suite.build_task(data_directory).with_overrides(model={"name": "resnet18"}, rounds={"count": 10})
    data = suite.load_splits(data_directory, task)
    with create_temporary_directory() as directory:
        result = run_simulation(task, data, init=PRETRAINED_WEIGHTS, state_dir=directory)
        print_metrics("resnet, fedbn", [result.metrics])
        onnx_accuracy = statistics.fmean(
            measure_onnx_accuracy(client_id, splits.test, state_dir=directory, output_directory=directory)
            for client_id, splits in data.items()
            if splits.test is not None
        )
        click.echo(f"{'resnet, fedbn in ONNX':24}accuracy {onnx_accuracy:.1f}")


BENCHMARKS = {"sentiment": run_sentiment, "shakespeare": run_shakespeare, "resnet": run_resnet}


@click.command(help=__doc__)
@data_argument
@click.argument("benchmark_names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
def main(data_directory: Path, benchmark_names: tuple[str, ...], seed_count: int) -> None:
    for name in benchmark_names or BENCHMARKS:
        BENCHMARKS[name](data_directory, seed_count)


if __name__ == "__main__":
    main()
