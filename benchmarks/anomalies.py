"""Measures anomaly detection with the task that `init` drafts, federated and alone, and classifiers' monitors."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from anomaly_inputs import iter_classifier_sites, measure_monitor, measure_monitor_cost
from directories import create_temporary_directory, data_argument
from numpy.lib.stride_tricks import sliding_window_view

from coordinator.task_init.infer import draft_task
from coordinator.task_init.options import InitOptions
from edge_client.data.datasets import ArrayDataset, DatasetSplits, select_subset
from edge_client.data.load import load_data
from fedbn.models.reference import compute_outputs
from fedbn.task import Task, parse_task
from fedbn.task_types.anomaly_detection import DEFAULT_FALSE_ALARM_RATE, NORMAL, AnomalyDetection, compute_alarm_metrics
from fedbn_sim.simulator import limit_to_one_thread, run_simulation

Metrics = dict[str, float]
_SKAB_TRAINING_ROWS = 400
_SYNTHETIC_ROWS, _SYNTHETIC_FAULT_ROWS, _SYNTHETIC_SHIFT_STDS = 1100, slice(600, 1000), 4


@dataclass(frozen=True)
class OneClassSuite:
    """Labeled sites, of which each of `normal_labels` in turn is the only class to train on."""

    pattern: str
    normal_labels: tuple[str, ...]

    def iter_runs(self, data: Path, is_validation: bool) -> Iterator[tuple[Task, dict[str, DatasetSplits]]]:
        paths = sorted(data.glob(self.pattern))
        for label in self.normal_labels:
            task = draft_anomaly_task(paths[0], label)
            yield task, {path.stem: _keep_normal(load_data(task.data, path), is_validation) for path in paths}


ONE_CLASS_SUITES = {
    "bearings": OneClassSuite("cwru/*.npz", tuple("012345678")),
    "tiles": OneClassSuite("photos/magnetic_tile/exposure*", ("free",)),
    "speech": OneClassSuite("audio/fsdd/*/", ("zero", "five")),
    "heart": OneClassSuite("heart_disease/[chv]*.csv", ("0",)),  # the fourth site has 8 healthy rows
}


def draft_anomaly_task(path: Path, *normal_labels: str) -> Task:
    draft = draft_task(path, InitOptions(task_type=AnomalyDetection.name, normal_labels=normal_labels))
    return parse_task({"data": draft.inferred.table, "model": {"name": draft.model_name}} | draft.inferred.other_tables)


def _keep_normal(splits: DatasetSplits, is_validation: bool) -> DatasetSplits:
    """Remove the anomalies from the training split. For validation, test on them and on some normal samples."""
    indices = np.arange(len(splits.train))
    normal_indices = np.flatnonzero(splits.train.get_batch(indices)[1] == NORMAL)
    if not is_validation:
        return DatasetSplits(select_subset(splits.train, normal_indices), splits.test)
    normal_indices = np.random.default_rng(0).permutation(normal_indices)[: len(normal_indices) * 3 // 4]
    return DatasetSplits(
        *(select_subset(splits.train, part) for part in (normal_indices, np.delete(indices, normal_indices)))
    )


def measure_one_class(task: Task, sites: dict[str, DatasetSplits]) -> Metrics:
    """Return the mean metrics over `sites`."""
    return _average(list(run_simulation(task, sites, trainer_factory=limit_to_one_thread()).metrics.values()))


def load_skab(data: Path, is_validation: bool) -> tuple[Task, dict[str, DatasetSplits], list[np.ndarray]]:
    """Return the task, a client for each recording's first rows, and the recordings as [rows, channels + label].

    The validation recordings are cut from the anomaly-free file, and each gets a level shift in one channel.
    """
    paths = sorted(data.glob("skab/[ov]*/*.csv"))
    header = paths[0].read_text().partition("\n")[0]
    recordings = [np.loadtxt(path, delimiter=";", skiprows=1, usecols=range(1, 10)) for path in paths]
    if is_validation:
        rows = np.loadtxt(data / "skab/anomaly-free/anomaly-free.csv", delimiter=";", skiprows=1, usecols=range(1, 9))
        starts = range(0, len(rows) - _SYNTHETIC_ROWS, 350)
        recordings = [np.pad(rows[start : start + _SYNTHETIC_ROWS], ((0, 0), (0, 1))) for start in starts]
        for index, recording in enumerate(recordings):
            channel = index % rows.shape[1]
            recording[_SYNTHETIC_FAULT_ROWS, [channel, -1]] += [_SYNTHETIC_SHIFT_STDS * rows[:, channel].std(), 1]
    with create_temporary_directory() as directory:
        path = directory / "train.csv"
        path.write_text("\n".join(paths[0].read_text().splitlines()[: 1 + _SKAB_TRAINING_ROWS]))
        task, clients = draft_anomaly_task(path), {}
        for index, recording in enumerate(recordings):
            channel_names = ";".join(header.split(";")[1:9])
            np.savetxt(path, recording[:_SKAB_TRAINING_ROWS, :-1], "%.9g", ";", header=channel_names, comments="")
            train = load_data(task.data, path).train
            clients[f"recording-{index}"] = DatasetSplits(ArrayDataset(*train.get_batch(np.arange(len(train)))))
    return task, clients, recordings


def measure_skab(task: Task, clients: dict[str, DatasetSplits], recordings: list[np.ndarray]) -> Metrics:
    """Return metrics over all rows of all `recordings`, as the authors compute them.

    As in their Conv-AE notebook, a row is an anomaly if every window that contains it is one. The `causal_` metrics
    use only the window that ends at the row.
    """
    trainers = run_simulation(task, clients, trainer_factory=limit_to_one_thread()).trainers
    length, row_scores, causal_scores = task.data.shape[1], [], []
    for client_id, recording in zip(clients, recordings, strict=True):
        windows = sliding_window_view(recording[:, :-1].astype(np.float32), length, axis=0)
        scores = np.pad(compute_outputs(trainers[client_id].model.eval(), windows.copy()).ravel(), length - 1)
        row_scores.append(sliding_window_view(scores, length).min(1))
        causal_scores.append(scores[: len(recording)])
    targets = np.concatenate([recording[:, -1] for recording in recordings])
    causal_metrics = compute_alarm_metrics(np.concatenate(causal_scores), targets)
    return compute_alarm_metrics(np.concatenate(row_scores), targets) | {
        f"causal_{name}": value for name, value in causal_metrics.items()
    }


def _average(records: list[Metrics]) -> Metrics:
    return {name: float(np.mean([record[name] for record in records])) for name in records[0]}


def _print_metrics(title: str, metrics: Metrics) -> None:
    click.echo(f"{title:<20}" + "  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))


def _print_monitor_metrics(data: Path, seed_count: int) -> None:
    records, costs = defaultdict(list), {}
    for name, config, train, test in iter_classifier_sites(data):
        records[name] += [measure_monitor(config, train, test, seed) for seed in range(seed_count)]
        if name not in costs:
            costs[name] = measure_monitor_cost(config, train)
    for name, site_records in records.items():
        _print_metrics(f"{name} monitor", _average(site_records) | costs[name])


@click.command()
@data_argument
@click.argument("suites", nargs=-1, type=click.Choice(["skab", *ONE_CLASS_SUITES, "monitors"]), required=True)
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--methods", default="fedbn,local", show_default=True)
@click.option("--validation", "is_validation", is_flag=True, help="Score detectors without the test data, for tuning.")
@click.option("--false-alarm-rate", "rate", default=DEFAULT_FALSE_ALARM_RATE, show_default=True)
def main(
    data_directory: Path, suites: tuple[str, ...], seed_count: int, methods: str, is_validation: bool, rate: float
) -> None:
    """Print the mean metrics of each of SUITES over sites and seeds."""
    logging.disable(logging.WARNING)
    for suite in suites:
        if suite == "monitors":
            _print_monitor_metrics(data_directory, seed_count)
            continue
        runs = (
            [load_skab(data_directory, is_validation)]
            if suite == "skab"
            else list(ONE_CLASS_SUITES[suite].iter_runs(data_directory, is_validation))
        )
        measure = measure_skab if suite == "skab" else measure_one_class
        for method in methods.split(","):
            overrides = {"method": {"name": method}, "data": {"false_alarm_rate": rate}}
            records = [
                measure(task.with_overrides(seed=seed, **overrides), *arguments)
                for task, *arguments in runs
                for seed in range(seed_count)
            ]
            _print_metrics(f"{suite} {method}", _average(records))


if __name__ == "__main__":
    main()
