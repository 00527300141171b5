"""`fedbn-coordinator status` and `fedbn-coordinator history`."""

import sys
from pathlib import Path

import click

from coordinator.state.paths import find_latest_run_directory, get_runs_directory
from fedbn.cli import Command, json_option, option, state_dir_option
from fedbn.errors import FedbnError, suggest_choice
from fedbn.identifiers import DEFAULT_RUN, is_valid_name

_MAX_LISTED_CLIENTS = 40
_STALE_AFTER_S = 10

_run_option = option("--run", help="The run's name, as in the task file.  [default: the most recently served run]")


@click.command("status", cls=Command)
@_run_option
@option("--all", "show_all", is_flag=True, help=f"List every device, not only {_MAX_LISTED_CLIENTS} by severity.")
@json_option
@state_dir_option
def status_command(run: str | None, show_all: bool, as_json: bool, state_dir: Path) -> None:
    """Show the current round, its pending devices and each device's state."""
    from coordinator.monitoring.formatting import format_duration
    from coordinator.monitoring.status_file import read_status
    from coordinator.monitoring.terminal import render_table

    report = read_status(_find_run_directory(state_dir, run))
    if as_json:
        click.echo(report.to_json())
        return
    if report.age_s is None:
        remedy = "" if report.status.is_finished else " 'fedbn-coordinator serve' resumes the run."
        click.secho(f"The coordinator is not running. This is its last report.{remedy}", fg="yellow")
    elif report.age_s > _STALE_AFTER_S:
        click.secho(f"The coordinator has not reported for {format_duration(report.age_s)}: see its log.", fg="yellow")
    max_clients = None if show_all else _MAX_LISTED_CLIENTS
    click.echo("\n".join(render_table(report.status, max_clients=max_clients, is_running=report.is_running)))


@click.command("history", cls=Command)
@_run_option
@option("--by-device", "by_client", is_flag=True, help="Print one row for each device in each round.")
@state_dir_option
def history_command(run: str | None, by_client: bool, state_dir: Path) -> None:
    """Print the committed rounds as CSV."""
    from coordinator.monitoring.history_csv import write_history_csv

    write_history_csv(_find_run_directory(state_dir, run), sys.stdout, by_client=by_client)


def _find_run_directory(state_dir: Path, run_name: str | None) -> Path:
    """Return the latest directory of `run_name`, or of the most recently served run if `run_name` is `None`."""
    coordinator_directory = get_runs_directory(state_dir, DEFAULT_RUN).parent
    run_names = sorted(filter(is_valid_name, (path.name for path in coordinator_directory.glob("*"))))
    directories = {name: directory for name in run_names if (directory := find_latest_run_directory(state_dir, name))}
    if not directories:
        raise FedbnError(
            f"the coordinator is not running, and {state_dir} contains no run: "
            "start one with 'fedbn-coordinator serve', or pass its --state-dir"
        )
    if run_name is None:
        return max(directories.values(), key=_get_last_served_time)
    if run_name not in directories:
        raise FedbnError(f"{state_dir} contains no run named {run_name!r}: {suggest_choice(run_name, directories)}")
    return directories[run_name]


def _get_last_served_time(run_directory: Path) -> float:
    from coordinator.monitoring.status_file import get_status_file

    path = get_status_file(run_directory).path
    return (path if path.exists() else run_directory).stat().st_mtime
