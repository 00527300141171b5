"""The `edge-client status` command."""

from pathlib import Path

import click

from edge_client.cli.output import print_json_record
from fedbn.cli import Command, json_option, option, state_dir_option


@click.command("status", cls=Command)
@option("--client-id", metavar="ID", help="Show only the device with this id.")
@option("--run", help="Show only the run with this name.")
@json_option
@state_dir_option
def status_command(client_id: str | None, run: str | None, as_json: bool, state_dir: Path) -> None:
    """Show this device's round, metrics, traffic and last error. Does not connect to the broker."""
    from edge_client.monitoring.status import format_status_lines, read_status_reports

    for report in read_status_reports(state_dir, client_id, run):
        if as_json:
            print_json_record(report)
        else:
            click.echo("\n".join(format_status_lines(report)))
