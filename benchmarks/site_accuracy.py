"""Accuracy on photos, and on classes that a site lacks, using the production round logic and the default codec.

    python -m benchmarks.site_accuracy DATA SUITE... [--methods fedbn,local] [--seeds N] [--jobs N] [--validation]

A SUITE is one of `benchmarks.photos` or `benchmarks.accuracy`. In SUITE-partial, each site trains on 60 % of the
classes and is evaluated on all of them.
"""

import logging
import multiprocessing
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from benchmarks.accuracy import SUITES, Suite
from benchmarks.directories import data_argument
from benchmarks.photos import PHOTO_SUITES, PhotoSuite
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn_sim.compare.variants import parse_variants
from fedbn_sim.simulator import limit_to_one_thread, run_simulation

ALL_SUITES: dict[str, Suite | PhotoSuite] = {**PHOTO_SUITES, **SUITES}
PARTIAL_SUFFIX = "-partial"
KEPT_CLASS_FRACTION = 0.6


@dataclass(frozen=True)
class Run:
    data_directory: Path
    suite_name: str
    method_label: str
    seed: int
    uses_validation: bool


def select_site_classes(class_count: int, site_count: int, seed: int) -> list[np.ndarray]:
    """Return each site's classes: consecutive ones in a random cyclic order, with evenly spaced starts."""
    order = np.random.default_rng(seed).permutation(class_count)
    offsets, stride = np.arange(round(KEPT_CLASS_FRACTION * class_count)), max(1, round(class_count / site_count))
    return [order[(site_index * stride + offsets) % class_count] for site_index in range(site_count)]


def filter_classes(dataset: ArrayDataset, classes: Iterable[int]) -> ArrayDataset:
    return ArrayDataset(*dataset.get_batch(np.flatnonzero(np.isin(np.asarray(dataset.targets), list(classes)))))


def measure_run(run: Run) -> np.ndarray:
    """Return the means over sites of the accuracy, the balanced accuracy, and the accuracy on missing classes."""
    logging.disable(logging.WARNING)
    suite = ALL_SUITES[run.suite_name.removesuffix(PARTIAL_SUFFIX)]
    task = parse_variants(run.method_label, suite.build_task(run.data_directory))[0].task.with_overrides(seed=run.seed)
    clients = suite.load_clients(run.data_directory, task)
    all_classes = np.arange(task.data.output_size)
    site_classes = [all_classes] * len(clients)
    if run.suite_name.endswith(PARTIAL_SUFFIX):
        site_classes = select_site_classes(len(all_classes), len(clients), run.seed)
    data = {
        client_id: DatasetSplits(
            filter_classes(client.train, classes), client.validation if run.uses_validation else client.test
        )
        for (client_id, client), classes in zip(clients.items(), site_classes, strict=True)
    }
    result = run_simulation(task, data, trainer_factory=limit_to_one_thread())
    rows = []
    for (client_id, splits), classes in zip(data.items(), site_classes, strict=True):
        if isinstance(splits.test, ArrayDataset):
            missing = filter_classes(splits.test, np.setdiff1d(all_classes, classes))
            missing_accuracy = result.trainers[client_id].evaluate(missing)["accuracy"] if len(missing) else np.nan
            rows.append(
                [*(result.metrics[client_id][name] for name in ("accuracy", "balanced_accuracy")), missing_accuracy]
            )
    return np.mean(rows, axis=0)


def format_cell(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "-"
    return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")


@click.command(help=__doc__)
@data_argument
@click.argument(
    "suite_names", nargs=-1, type=click.Choice([name + end for name in ALL_SUITES for end in ("", PARTIAL_SUFFIX)])
)
@click.option("--methods", default="fedbn", help="As for `fedbn-sim compare`.")
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--jobs", "job_count", type=click.IntRange(1), default=1)
@click.option("--validation", "uses_validation", is_flag=True, help="Evaluate on unused training rows, for tuning.")
def main(
    data_directory: Path,
    suite_names: tuple[str, ...],
    methods: str,
    seed_count: int,
    job_count: int,
    uses_validation: bool,
) -> None:
    rows = [(suite_name, label) for label in methods.split(",") for suite_name in suite_names]
    runs = [Run(data_directory, *row, seed, uses_validation) for row in rows for seed in range(seed_count)]
    click.echo("| Suite | Method | Accuracy | Balanced accuracy | Classes that a site lacks |\n|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(job_count) as pool:
        results = pool.imap(measure_run, runs)
        for suite_name, label in rows:
            columns = np.transpose([next(results) for _ in range(seed_count)])
            click.echo(f"| {suite_name} | `{label}` | {' | '.join(map(format_cell, columns))} |")


if __name__ == "__main__":
    main()
