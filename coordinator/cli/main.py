"""The entry point of `fedbn-coordinator`."""

import click

from coordinator.cli.init import init_command
from coordinator.cli.inspect import inspect_command
from coordinator.cli.provision import provision_command
from coordinator.cli.serve import serve_command
from coordinator.cli.status import history_command, status_command


@click.group(
    commands=[init_command, inspect_command, serve_command, status_command, history_command, provision_command]
)
@click.version_option(package_name="fedbn-edge")
def main() -> None:
    """Coordinate federated training of one model on a fleet of devices."""
