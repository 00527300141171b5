"""Accuracy of every method on real data, using the production round logic and the default codec.

    python -m benchmarks.accuracy DATA suites|methods|robust|newcomers [--seeds N] [--resume FILE]

docs/performance.md describes the DATA directory. Each run uses one core. `--resume` caches the results of finished
runs in FILE, so delete FILE when the code changes.
"""

import json
import logging
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.digits import DIGIT_SOURCES, TRAIN_ROW_COUNTS
from benchmarks.directories import data_argument
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer, TrainResult
from fedbn.methods.registry import METHODS
from fedbn.task import Task, parse_task
from fedbn_sim.compare.clients import ClientSplits, PartitionConfig, load_clients
from fedbn_sim.compare.trial import Trial, run_trial
from fedbn_sim.compare.variants import parse_variants
from fedbn_sim.partition import Partitioner
from fedbn_sim.simulator import TrainerFactory, run_simulation

ClientMetrics = dict[str, float]
"""One metric of one run, by client id. Empty if the run diverged."""
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal"
BYZANTINE_CLIENT_IDS = ("client-01", "client-02")
# A client id seeds that client's training, so changing these values changes the results.
LABELED_JOINER_ID, UNLABELED_JOINER_ID = "labelled", "unlabelled"


@dataclass(frozen=True)
class Suite:
    """A dataset, how it is divided into clients, and the model to train on it."""

    subdirectory: str
    data_table: dict[str, Any]
    model: str
    train_row_count: int | None = None
    source_patterns: tuple[str, ...] = ("*",)
    partition_config: PartitionConfig | None = None
    file_suffix: str = ".npz"

    def build_task(self, data_directory: Path) -> Task:
        classes = (data_directory / self.subdirectory / "classes.txt").read_text().splitlines()
        task = parse_task({"data": self.data_table | {"classes": classes}, "model": {"name": self.model}})
        # Partitioned suites have many clients, so they run 20 rounds of one epoch to limit the run time.
        return task.with_overrides(train={"min_steps": 1}, rounds={"count": 20}) if self.partition_config else task

    def load_clients(self, data_directory: Path, task: Task) -> dict[str, ClientSplits]:
        directory = data_directory / self.subdirectory
        paths = [path for stem in self.source_patterns for path in sorted(directory.glob(stem + self.file_suffix))]
        return load_clients(task, paths, train_row_count=self.train_row_count, partition_config=self.partition_config)

    def load_splits(self, data_directory: Path, task: Task) -> dict[str, DatasetSplits]:
        clients = self.load_clients(data_directory, task)
        return {client_id: DatasetSplits(client.train, client.test) for client_id, client in clients.items()}


def make_image_table(image_size: int) -> dict[str, Any]:
    return {"kind": "image", "shape": [3, image_size, image_size]}


SUITES = {
    **{
        name: Suite("digits", make_image_table(28), "cnn-small", row_count, DIGIT_SOURCES)
        for name, row_count in TRAIN_ROW_COUNTS.items()
    },
    **{
        f"scarce-{model}": Suite(
            "digits", make_image_table(28), model, TRAIN_ROW_COUNTS["digits-scarce"], DIGIT_SOURCES
        )
        for model in ("fedbn-digits", "resnet18")
    },
    "office": Suite("office_caltech10", make_image_table(64), "cnn-small", 125),
    "bearings": Suite("cwru", {"kind": "series", "shape": [1, 1024]}, "cnn-1d", 90),
    "heart": Suite(
        "heart_disease",
        {"kind": "table", "features": HEART_COLUMNS.split(), "test_fraction": 1 / 3},
        "mlp",
        file_suffix=".csv",
    ),
    "label-skew": Suite(
        "cifar10", make_image_table(32), "cnn-small", partition_config=PartitionConfig(Partitioner("classes", 2), 20)
    ),
    "ten-clients": Suite(
        "digits", make_image_table(28), "cnn-small", 100, ("mnist_m",), PartitionConfig(Partitioner("dirichlet", 1), 10)
    ),
}
FEATURE_SHIFT_SUITES = ("digits-scarce", "digits", "office", "bearings", "heart")
ALL_VARIANT_LABELS = (*METHODS, "fedavg+norm=layer", "fedavg+norm=group", "centralised")


class ByzantineTrainer(Trainer):
    """Trains normally, then adds 10 to the running means and multiplies the running variances by 100."""

    def train_round(self, *args: Any, **kwargs: Any) -> TrainResult:
        result = super().train_round(*args, **kwargs)
        tensors = self.get_tensors()
        for tensor in self.signature:
            if tensor.role == "norm_mean":
                tensors[tensor.name] += 10
            elif tensor.role == "norm_variance":
                tensors[tensor.name] *= 100
        return result


def create_attack_trainer(task: Task, data: DatasetSplits, *, client_id: str, **kwargs: Any) -> Trainer:
    """Return a `ByzantineTrainer` for `BYZANTINE_CLIENT_IDS`, and a normal trainer for the other clients."""
    trainer_class = ByzantineTrainer if client_id in BYZANTINE_CLIENT_IDS else Trainer
    return trainer_class(task, data, client_id=client_id, **kwargs)


class AccuracyBenchmark:
    """Each `run_*` method returns the client accuracies for each seed, cached in `cache_file` if there is one."""

    def __init__(self, data_directory: Path, seed_count: int, cache_file: Path | None) -> None:
        self.data_directory, self.seed_count, self.cache_file = data_directory, seed_count, cache_file

    def run_variant(
        self, suite_name: str, label: str, trainer_factory: TrainerFactory = Trainer
    ) -> list[ClientMetrics]:
        def run_seed(seed: int) -> ClientMetrics:
            result = run_trial(*self._prepare_trial(suite_name, label, seed), trainer_factory)
            if result.error:
                click.echo(f"{suite_name} {label}: {result.error}", err=True)
            return result.test_metrics

        return self._run_seeds(f"{suite_name} {label} {trainer_factory.__name__}", run_seed)

    def run_single_clients(self, suite_name: str) -> list[ClientMetrics]:
        """Run FedBN separately for each client. Unlike `local`, this applies the server momentum and whitening."""

        def run_seed(seed: int) -> ClientMetrics:
            trial, clients = self._prepare_trial(suite_name, "fedbn+codec=lossless", seed)
            return {
                client_id: run_trial(trial, {client_id: client}).test_metrics[client_id]
                for client_id, client in clients.items()
            }

        return self._run_seeds(f"{suite_name} single clients", run_seed)

    def run_late_joiner(self, held_out_id: str) -> list[ClientMetrics]:
        """Train without `held_out_id`, which then joins twice: with labels and without."""

        def run_seed(seed: int) -> ClientMetrics:
            suite = SUITES["digits-scarce"]
            task = suite.build_task(self.data_directory).with_overrides(seed=seed)
            data = suite.load_splits(self.data_directory, task)
            labeled = data.pop(held_out_id)
            inputs, _ = labeled.train.get_batch(np.arange(len(labeled.train)))
            late_joiners = {
                LABELED_JOINER_ID: labeled,
                UNLABELED_JOINER_ID: DatasetSplits(ArrayDataset(inputs), labeled.test),
            }
            metrics = run_simulation(task, data, late_joiners=late_joiners).metrics
            return {client_id: metrics[client_id]["accuracy"] for client_id in late_joiners}

        return self._run_seeds(f"late joiner {held_out_id}", run_seed)

    def _prepare_trial(self, suite_name: str, label: str, seed: int) -> tuple[Trial, dict[str, ClientSplits]]:
        task = SUITES[suite_name].build_task(self.data_directory)
        trial = Trial(parse_variants(label, task)[0], seed, "accuracy")
        return trial, SUITES[suite_name].load_clients(self.data_directory, task)

    def _run_seeds(self, cache_key: str, run_seed: Callable[[int], ClientMetrics]) -> list[ClientMetrics]:
        return [self._run_cached(f"{cache_key} seed {seed}", run_seed, seed) for seed in range(self.seed_count)]

    def _run_cached(self, cache_key: str, run_seed: Callable[[int], ClientMetrics], seed: int) -> ClientMetrics:
        if self.cache_file and self.cache_file.exists():
            for stored_key, accuracies in map(json.loads, self.cache_file.read_text().splitlines()):
                if stored_key == cache_key:
                    return accuracies
        accuracies = run_seed(seed)
        if self.cache_file:
            with self.cache_file.open("a") as file:
                print(json.dumps([cache_key, accuracies]), file=file)
        return accuracies


def compute_mean(runs: list[ClientMetrics]) -> float:
    return statistics.fmean(statistics.fmean(run.values()) for run in runs)


def format_mean_and_std(runs: list[ClientMetrics]) -> str:
    if not all(runs):
        return f"diverged in {sum(not run for run in runs)} of {len(runs)}"
    std_suffix = f" ± {statistics.stdev(compute_mean([run]) for run in runs):.1f}" if len(runs) > 1 else ""
    return f"{compute_mean(runs):.1f}{std_suffix}"


def format_error_ratio(runs: list[ClientMetrics], baseline_runs: list[ClientMetrics]) -> str:
    baseline_error = 100 - compute_mean(baseline_runs)
    return f"{(100 - compute_mean(runs)) / baseline_error:.2f}" if baseline_error else "-"


def select_client(runs: list[ClientMetrics], client_id: str) -> list[ClientMetrics]:
    return [{client_id: run[client_id]} for run in runs]


def build_suites_table(benchmark: AccuracyBenchmark, row_names: list[str]) -> Iterator[list[str]]:
    yield ["Suite", "FedBN", "FedAvg", "Local", "Error ratio to the best", "Single-client FedBN", "Error ratio to it"]
    for suite_name in row_names or FEATURE_SHIFT_SUITES:
        fedbn, *baselines = (benchmark.run_variant(suite_name, label) for label in ("fedbn", "fedavg", "local"))
        single_client = benchmark.run_single_clients(suite_name)
        yield [
            suite_name,
            *map(format_mean_and_std, (fedbn, *baselines)),
            format_error_ratio(fedbn, max(baselines, key=compute_mean)),
            format_mean_and_std(single_client),
            format_error_ratio(fedbn, single_client),
        ]


def build_methods_table(
    benchmark: AccuracyBenchmark, row_names: list[str], suite_names: tuple[str, ...]
) -> Iterator[list[str]]:
    yield ["Method", *suite_names]
    for label in row_names or ALL_VARIANT_LABELS:
        yield [f"`{label}`", *(format_mean_and_std(benchmark.run_variant(name, label)) for name in suite_names)]


def build_robustness_table(benchmark: AccuracyBenchmark, row_names: list[str]) -> Iterator[list[str]]:
    yield ["Method", "No Byzantine clients", "2 of 10 send wrong statistics"]
    trainer_factories: list[TrainerFactory] = [Trainer, create_attack_trainer]
    for label in row_names or ("fbn", "fbn-robust", "fbn-robust+rule=trimmed-mean+nnm=false"):
        columns = (benchmark.run_variant("ten-clients", label, factory) for factory in trainer_factories)
        yield [f"`{label}`", *map(format_mean_and_std, columns)]


def build_late_joiners_table(benchmark: AccuracyBenchmark, row_names: list[str]) -> Iterator[list[str]]:
    yield ["Held out", "Joins with 150 labeled rows", "Joins with 150 unlabeled rows", "Local training on the 150 rows"]
    local_runs = benchmark.run_variant("digits-scarce", "local")
    columns: list[list[ClientMetrics]] = [[{} for _ in local_runs] for _ in range(3)]
    for source in row_names or DIGIT_SOURCES:
        joiner_runs = benchmark.run_late_joiner(source)
        row = [
            select_client(joiner_runs, LABELED_JOINER_ID),
            select_client(joiner_runs, UNLABELED_JOINER_ID),
            select_client(local_runs, source),
        ]
        yield [source, *map(format_mean_and_std, row)]
        for column, runs in zip(columns, row, strict=True):
            for seed, run in enumerate(runs):
                column[seed][source] = compute_mean([run])
    yield ["mean", *map(format_mean_and_std, columns)]


@click.command(help=__doc__)
@data_argument
@click.argument("table", type=click.Choice(["suites", "methods", "robust", "newcomers"]))
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--rows", default="", help="Only these table rows, separated by commas.")
@click.option(
    "--suite", "suite_names", multiple=True, type=click.Choice(list(SUITES)), help="The columns of the methods table."
)
@click.option("--resume", "cache_file", type=click.Path(dir_okay=False, path_type=Path))
def main(
    data_directory: Path, table: str, seed_count: int, rows: str, suite_names: tuple[str, ...], cache_file: Path | None
) -> None:
    logging.basicConfig(level=logging.ERROR)
    benchmark = AccuracyBenchmark(data_directory, seed_count, cache_file)
    row_names = [name for name in rows.split(",") if name]
    tables = {
        "suites": build_suites_table(benchmark, row_names),
        "methods": build_methods_table(benchmark, row_names, suite_names or ("digits-scarce", "label-skew")),
        "robust": build_robustness_table(benchmark, row_names),
        "newcomers": build_late_joiners_table(benchmark, row_names),
    }
    for row_index, row in enumerate(tables[table]):
        click.echo(f"| {' | '.join(row)} |" + f"\n|{'---|' * len(row)}" * (row_index == 0))


if __name__ == "__main__":
    main()
