"""A run whose three clients share two cores, with default threads and with one each: python -m benchmarks.shared_cores

Also times one client alone, which can use both cores. Run it on an idle machine.
"""

import os
import statistics
from pathlib import Path
from unittest.mock import patch

import click

from benchmarks.digits import TRAIN_ROW_COUNTS, DataPaths, make_digits_task, write_digit_datasets
from benchmarks.directories import create_temporary_directory, data_option
from benchmarks.measurement import describe_machine
from benchmarks.process_run import measure_process_run

CORE_COUNT = 2
# `Processes` would set OMP_NUM_THREADS=1 if it were unset. One thread for each core is the libraries' default.
SETTINGS = {
    "one thread": {"OMP_NUM_THREADS": "1"},
    "default threads": {"OMP_NUM_THREADS": str(CORE_COUNT)},
    "default threads that spin": {
        "OMP_NUM_THREADS": str(CORE_COUNT),
        "OMP_WAIT_POLICY": "ACTIVE",
        "GOMP_SPINCOUNT": "300000",  # libgomp's default
    },
}


def measure_round_seconds(data_paths: DataPaths, round_count: int, variables: dict[str, str]) -> float:
    """Return the median round duration of a run whose processes have the environment `variables`."""
    task = make_digits_task("cnn-small", round_count, len(data_paths))
    with create_temporary_directory() as directory, patch.dict(os.environ, variables):
        return measure_process_run(task, data_paths, directory).median_round_s


@click.command(help=__doc__)
@data_option
@click.option("--rounds", "round_count", default=10, show_default=True)
@click.option("--repeat", "repeat_count", default=3, show_default=True, help="Report the median of this many runs.")
def main(data_directory: Path | None, round_count: int, repeat_count: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    click.echo(f"{describe_machine()}; the median round, in seconds")
    with create_temporary_directory() as directory:
        all_paths = write_digit_datasets(data_directory, TRAIN_ROW_COUNTS["digits"], directory)
        for client_count in (3, 1):
            data_paths = dict(list(all_paths.items())[:client_count])
            runs = [
                [measure_round_seconds(data_paths, round_count, variables) for variables in SETTINGS.values()]
                for _ in range(repeat_count)
            ]
            durations_s = [statistics.median(column) for column in zip(*runs, strict=True)]
            for name, duration_s in zip(SETTINGS, durations_s, strict=True):
                click.echo(f"{client_count} clients, {name}: {duration_s:.3f} ({duration_s / durations_s[0]:.2f} x)")


if __name__ == "__main__":
    main()
