"""Bytes at the socket in 30-round runs, and the codec's effect on accuracy: python -m benchmarks.traffic DATA

Five `edge-client` processes run over Mosquitto with the default codec, and each client's ONNX export is evaluated.
The baseline, with plain lossless updates, needs no byte counts, so it runs in the single-process simulator.
"""

import statistics
from pathlib import Path

import click

from benchmarks.accuracy import AccuracyBenchmark, format_mean_and_std
from benchmarks.digits import TRAIN_ROW_COUNTS, make_digits_task, write_digit_datasets
from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.measurement import RunMeasurement
from benchmarks.process_run import measure_process_run
from coordinator.state.initial_weights import build_initial_weights
from edge_client.data.load import load_data
from fedbn.task import Task
from fedbn_sim.onnx_evaluation import measure_onnx_accuracy

ROUND_COUNT = 30


def measure_run(task: Task, data_directory: Path, train_row_count: int) -> tuple[RunMeasurement, float]:
    """Return one run's measurements, and the maximum difference between a client's reported and ONNX accuracy."""
    with create_temporary_directory() as directory:
        data_paths = write_digit_datasets(data_directory, train_row_count, directory)
        run = measure_process_run(task, data_paths, directory, link_bytes_per_s=0)
        differences = []
        for client_id, path in data_paths.items():
            test = load_data(task.data, path).test
            assert test is not None, f"{path} has no test split"
            accuracy = measure_onnx_accuracy(client_id, test, state_dir=directory / "state", output_directory=directory)
            differences.append(abs(accuracy - run.accuracies[client_id]))
    return run, max(differences)


@click.command(help=__doc__)
@data_argument
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--suite", "suite_names", multiple=True, type=click.Choice(list(TRAIN_ROW_COUNTS)))
@click.option(
    "--resume", "cache_file", type=click.Path(dir_okay=False, path_type=Path), help="Cache file for the lossless runs."
)
def main(data_directory: Path, seed_count: int, suite_names: tuple[str, ...], cache_file: Path | None) -> None:
    task = make_digits_task("cnn-small", ROUND_COUNT)
    float32_round_bytes = 2 * sum(tensor.nbytes for tensor in build_initial_weights(task)[1].values())
    benchmark = AccuracyBenchmark(data_directory, seed_count, cache_file)
    for suite_name in suite_names or TRAIN_ROW_COUNTS:
        seeded_tasks = [task.with_overrides(seed=seed) for seed in range(seed_count)]
        results = [measure_run(task, data_directory, TRAIN_ROW_COUNTS[suite_name]) for task in seeded_tasks]
        runs, onnx_differences = zip(*results, strict=True)
        total_bytes = statistics.fmean(run.bytes_per_client for run in runs)
        round_bytes = (total_bytes - statistics.fmean(run.first_round_bytes for run in runs)) / (ROUND_COUNT - 1)
        written_bytes = statistics.fmean(usage.written_bytes for run in runs for usage in run.client_usages)
        lossless_runs = benchmark.run_variant(suite_name, "fedbn+codec=lossless+secure_aggregation=false")
        click.echo(
            f"{suite_name}: upload plus download per client is {round_bytes / 1000:.1f} kB per round after round 1 "
            f"({float32_round_bytes / round_bytes:.1f} x less than float32), {total_bytes / 1000:,.0f} kB in total "
            f"({ROUND_COUNT * float32_round_bytes / total_bytes:.1f} x)\n"
            f"  accuracy {format_mean_and_std([run.accuracies for run in runs])}, "
            f"lossless {format_mean_and_std(lossless_runs)}; "
            f"ONNX within {max(onnx_differences):.2f} points of each client's reported accuracy; "
            f"{written_bytes / ROUND_COUNT / 1000:.0f} kB written to disk per round"
        )


if __name__ == "__main__":
    main()
