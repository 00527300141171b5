"""The `edge-client doctor` command."""

import time
from itertools import chain
from pathlib import Path

import click

from edge_client.cli.options import profile_option
from edge_client.cli.output import print_json_record
from fedbn.broker.options import broker_options
from fedbn.broker.settings import BrokerSettings
from fedbn.cli import Command, json_option, option, run_option, state_dir_option
from fedbn.errors import FedbnError
from fedbn.formatting import escape_control_characters
from fedbn.identifiers import validate_name

_COLOR_BY_LEVEL = {"ok": "green", "warning": "yellow", "problem": "red", "skipped": None}


@click.command("doctor", cls=Command)
@option("--client-id", metavar="ID", help="The client id for the broker check.  [default: the certificate's id]")
@run_option
@broker_options
@profile_option
@option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="The timeout of the broker check.",
)
@json_option
@state_dir_option
def doctor_command(
    client_id: str | None,
    run: str,
    broker: BrokerSettings,
    profile: str | None,
    timeout: float,
    as_json: bool,
    state_dir: Path,
) -> None:
    """Check the board, torch, onnxruntime, the disk, the clock and the broker, and print a remedy for each problem.

    Exits with status 1 if any check reports a problem. Warnings do not affect the exit status.
    """
    from edge_client.diagnostics import checks
    from firmware_profiles.detect import resolve_profile
    from firmware_profiles.governor import ThermalGovernor

    board_profile = resolve_profile(profile)
    client_id = validate_name(client_id or broker.read_client_id() or "doctor", "client id")
    problem_count = 0
    for result in chain(
        checks.check_board(ThermalGovernor(board_profile)),
        checks.check_torch(board_profile),
        checks.check_onnxruntime(board_profile),
        checks.check_disk(state_dir),
        checks.check_clock(time.time()),
        checks.check_broker(broker, validate_name(run, "run name"), client_id, timeout),
    ):
        problem_count += result.level == "problem"
        if as_json:
            print_json_record(result)
        else:
            level = click.style(f"{result.level:8}", fg=_COLOR_BY_LEVEL[result.level])
            text = escape_control_characters(": ".join(filter(None, (result.message, result.remedy))))
            click.echo(f"{level} {result.check:12} {text}")
    if problem_count:
        raise FedbnError(f"{problem_count} problem{'s' if problem_count > 1 else ''} to fix, as listed above")
