"""The `edge-client` command group. Subcommands import their implementation lazily, to keep `--help` fast."""

import click

from edge_client.cli.benchmark import benchmark_command
from edge_client.cli.doctor import doctor_command
from edge_client.cli.evaluate import evaluate_command
from edge_client.cli.join import join_command
from edge_client.cli.models import models_command
from edge_client.cli.status import status_command


@click.group(
    commands=[join_command, status_command, models_command, evaluate_command, doctor_command, benchmark_command]
)
@click.version_option(package_name="fedbn-edge")
def main() -> None:
    """Train on this device's data as a client of a federated run. The data and the BatchNorm state stay local."""
