"""Accuracy with differential privacy, and the reported epsilon beside that of Google's `dp-accounting`.

    python -m benchmarks.differential_privacy DATA SUITE... [--epsilon X] [--seeds N]

A SUITE is one of `benchmarks.photos` or `benchmarks.accuracy`. `dp-accounting` pins a `typing-extensions` that torch
rejects, so install it with `pip install --no-deps dp-accounting absl-py attrs dm-tree wrapt`.
"""

import logging
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import dp_accounting
import numpy as np

from benchmarks.directories import data_argument
from benchmarks.site_accuracy import ALL_SUITES
from edge_client.data.datasets import DatasetSplits
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn_sim.simulator import limit_to_one_thread, run_simulation

# The typical range of each input, from its definition and not from the data.
INPUT_RANGES = {
    "heart": {
        **dict.fromkeys(("sex", "fbs", "exang"), (0, 1)),
        **{"age": (30, 80), "cp": (1, 4), "trestbps": (90, 180), "chol": (0, 400), "restecg": (0, 2)},
        **{"thalach": (80, 200), "oldpeak": (0, 4), "slope": (1, 3), "ca": (0, 3), "thal": (3, 7)},
    },
    "bearings": {"channel 0": (-0.5, 0.5)},
}


def compute_reference_epsilons(mechanism: SampledGaussian, step_count: int, delta: float) -> list[float]:
    """Return the epsilon from the Rényi accountant and from the tight numerical accountant of `dp-accounting`."""
    gaussian = dp_accounting.GaussianDpEvent(mechanism.noise_multiplier)
    event = dp_accounting.PoissonSampledDpEvent(mechanism.sampling_rate, gaussian)
    accountants = dp_accounting.rdp.RdpAccountant(), dp_accounting.pld.PLDAccountant()
    return [accountant.compose(event, step_count).get_epsilon(delta) for accountant in accountants]


def measure_run(data_directory: Path, suite_name: str, epsilon: float, seed: int) -> list[float]:
    """Return the mean accuracy of the sites, the reported epsilon, and the reference values for the executed steps."""
    suite = ALL_SUITES[suite_name]
    task = suite.build_task(data_directory).with_overrides(seed=seed)
    clients = suite.load_clients(data_directory, task)
    data = {client_id: DatasetSplits(client.train, client.test) for client_id, client in clients.items()}
    privacy: dict[str, Any] = {"epsilon": epsilon, "ranges": INPUT_RANGES.get(suite_name, {})}
    task = task.with_overrides(data={"test_fraction": 0}, privacy=privacy)
    with patch.object(
        SampledGaussian, "compute_noisy_sum", autospec=True, side_effect=SampledGaussian.compute_noisy_sum
    ) as compute_noisy_sum:
        metrics = list(run_simulation(task, data, trainer_factory=limit_to_one_thread()).metrics.values())
    (mechanism,) = {call.args[0] for call in compute_noisy_sum.call_args_list}
    references = compute_reference_epsilons(mechanism, compute_noisy_sum.call_count // len(data), task.privacy.delta)
    return [float(np.mean([site["accuracy"] for site in metrics])), metrics[0]["epsilon"], *references]


@click.command(help=__doc__)
@data_argument
@click.argument("suite_names", metavar="SUITE...", nargs=-1, required=True, type=click.Choice(list(ALL_SUITES)))
@click.option("--epsilon", default=8.0, show_default=True)
@click.option("--seeds", "seed_count", default=3, show_default=True)
def main(data_directory: Path, suite_names: tuple[str, ...], epsilon: float, seed_count: int) -> None:
    logging.disable(logging.WARNING)
    click.echo("| Suite | Accuracy | Each seed | Reported epsilon | Rényi reference | Tight reference |")
    click.echo("|---" * 6 + "|")
    for suite_name in suite_names:
        rows = np.array([measure_run(data_directory, suite_name, epsilon, seed) for seed in range(seed_count)])
        accuracies = ", ".join(f"{accuracy:.1f}" for accuracy in rows[:, 0])
        epsilons = " | ".join(f"{value:.3f}" for value in rows[0, 1:])
        click.echo(f"| {suite_name} | {rows[:, 0].mean():.1f} | {accuracies} | {epsilons} |")


if __name__ == "__main__":
    main()
