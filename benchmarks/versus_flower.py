"""Time, memory and traffic of fedbn-edge relative to Flower: `make bench`. Run it on an idle machine.

Five clients and a server run as processes on loopback, with one thread each. fedbn-edge communicates through Mosquitto
and saves a checkpoint in every round. Flower saves nothing, and except in `superlink` and `secagg` it uses direct
gRPC, its fastest transport. fedbn-edge always uses secure aggregation, and Flower only in `secagg`.
"""

import statistics
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import click

from benchmarks.digits import TRAIN_ROW_COUNTS, make_digits_task, write_digit_datasets
from benchmarks.directories import create_temporary_directory, data_option
from benchmarks.flower.runner import FlowerRunner
from benchmarks.measurement import RunMeasurement, describe_machine
from benchmarks.process_run import measure_process_run

SMALL_MODEL, LARGE_MODEL = "cnn-small", "fedbn-digits"
LINK_BYTES_PER_S = 1e6
ResultRow = tuple[str, float, float]
"""A description, the value for fedbn-edge, and the value for Flower."""


class FlowerComparison:
    def __init__(self, flower_runner: FlowerRunner, data_directory: Path | None, work_directory: Path) -> None:
        self._flower_runner, self._data_directory = flower_runner, data_directory
        self._directories = (work_directory / str(index) for index in count())

    def measure_overhead(self) -> Iterator[ResultRow]:
        for model, round_count in ((SMALL_MODEL, 60), (LARGE_MODEL, 6)):
            fedbn, flower = self._run_both_frameworks(model, round_count, is_perturbed=True)
            yield f"Round overhead, {model}, ms", 1000 * fedbn.median_round_s, 1000 * flower.median_round_s
        yield f"Coordinator peak, {model}, MiB", fedbn.coordinator_usage.peak_mib, flower.coordinator_usage.peak_mib
        yield f"Client peak without training, {model}, MiB", fedbn.mean_client_peak_mib, flower.mean_client_peak_mib

    def measure_training_memory(self) -> Iterator[ResultRow]:
        for model in (SMALL_MODEL, LARGE_MODEL):
            fedbn, flower = self._run_both_frameworks(model, 3)
            yield f"Client peak in training, {model}, MiB", fedbn.mean_client_peak_mib, flower.mean_client_peak_mib

    def measure_slow_link(self) -> Iterator[ResultRow]:
        row_counts = TRAIN_ROW_COUNTS if self._data_directory else {"the demo's digits": 100}
        for suite_name, row_count in row_counts.items():
            fedbn, flower = self._run_both_frameworks(SMALL_MODEL, 30, row_count, link_bytes_per_s=LINK_BYTES_PER_S)
            fedbn_error, flower_error = (100 - statistics.fmean(run.accuracies.values()) for run in (fedbn, flower))
            yield f"30 rounds at 1 MB/s, {suite_name}, s", fedbn.duration_s, flower.duration_s
            yield "  median round, ms", 1000 * fedbn.median_round_s, 1000 * flower.median_round_s
            yield "  total traffic per client, kB", fedbn.bytes_per_client / 1000, flower.bytes_per_client / 1000
            yield "  test error, %", fedbn_error, flower_error

    def measure_superlink_overhead(self) -> Iterator[ResultRow]:
        data_paths = write_digit_datasets(self._data_directory, 150, next(self._directories))
        for model in (SMALL_MODEL, LARGE_MODEL):
            fedbn_task, flower_task = make_digits_task(model, 8), make_digits_task(model, 3)
            fedbn = measure_process_run(fedbn_task, data_paths, next(self._directories), is_perturbed=True)
            flower_round_s, _ = self._flower_runner.measure_superlink_round(
                flower_task, data_paths, next(self._directories)
            )
            yield f"Round overhead, {model}, SuperLink, ms", 1000 * fedbn.median_round_s, 1000 * flower_round_s

    def measure_secure_aggregation(self) -> Iterator[ResultRow]:
        data_paths = write_digit_datasets(self._data_directory, 150, next(self._directories))
        fedbn_task, flower_task = make_digits_task(SMALL_MODEL, 10), make_digits_task(SMALL_MODEL, 3)
        fedbn = measure_process_run(fedbn_task, data_paths, next(self._directories), link_bytes_per_s=0)
        flower_round_s, flower_round_bytes = self._flower_runner.measure_superlink_round(
            flower_task, data_paths, next(self._directories), uses_secagg=True
        )
        round_bytes = (fedbn.bytes_per_client - fedbn.first_round_bytes) / (fedbn_task.rounds.count - 1)
        yield f"A round with training, {SMALL_MODEL}, SecAgg+, s", fedbn.median_round_s, flower_round_s
        yield "  traffic per client, kB", round_bytes / 1000, flower_round_bytes / 1000

    def _run_both_frameworks(
        self, model: str, round_count: int, train_row_count: int = 150, **options: Any
    ) -> tuple[RunMeasurement, RunMeasurement]:
        task = make_digits_task(model, round_count)
        data_paths = write_digit_datasets(self._data_directory, train_row_count, next(self._directories))
        return (
            measure_process_run(task, data_paths, next(self._directories), **options),
            self._flower_runner.measure_grpc_run(task, data_paths, next(self._directories), **options),
        )


BENCHMARKS = {
    "overhead": FlowerComparison.measure_overhead,
    "memory": FlowerComparison.measure_training_memory,
    "slow_link": FlowerComparison.measure_slow_link,
    "superlink": FlowerComparison.measure_superlink_overhead,
    "secagg": FlowerComparison.measure_secure_aggregation,
}


@click.command(help=__doc__)
@click.argument("benchmark_names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--flower", "flower_venv", required=True, type=Path, help="A virtual environment with flwr and torch.")
@data_option
def main(benchmark_names: tuple[str, ...], flower_venv: Path, data_directory: Path | None) -> None:
    click.echo(f"{describe_machine():56} {'fedbn':>8} {'Flower':>8} {'ratio':>7}")
    with create_temporary_directory() as work_directory:
        comparison = FlowerComparison(FlowerRunner(flower_venv), data_directory, work_directory)
        for name in benchmark_names or BENCHMARKS:
            for description, fedbn_value, flower_value in BENCHMARKS[name](comparison):
                ratio = flower_value / fedbn_value
                click.echo(f"{description:56} {fedbn_value:8,.1f} {flower_value:8,.1f} {ratio:6.2f}x")


if __name__ == "__main__":
    main()
