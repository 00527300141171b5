"""The `edge-client join` command."""

import os
import subprocess
from pathlib import Path

import click

from edge_client.cli.options import profile_option
from fedbn.broker.options import broker_options
from fedbn.broker.settings import BrokerSettings
from fedbn.cli import Command, option, run_option, state_dir_option
from fedbn.errors import FedbnError


@click.command("join", cls=Command)
@option(
    "--data",
    required=True,
    metavar="PATH",
    help="A directory with one subdirectory per class, a CSV file or an .npz file.",
)
@option("--client-id", metavar="ID", help="This device's id.  [default: the certificate's id, else the host name]")
@run_option
@broker_options
@option("--model", metavar="FILE.py:FUNCTION", help="The function that builds the model, if the task's is custom.")
@profile_option
@option("--share-norm", is_flag=True, help="Allow methods that upload BatchNorm state, such as fedavg.")
@option(
    "--allow-plain-updates",
    is_flag=True,
    help="Allow tasks without secure aggregation, which expose this device's update.",
)
@option(
    "--max-epsilon",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="Require differential privacy, and stop before this device's epsilon over all runs exceeds X.",
)
@option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Exit with an error after this many seconds without progress.",
)
@option("--follow", is_flag=True, help="Keep running: refit when the data changes, and join further rounds and runs.")
@option(
    "--on-finish",
    metavar="COMMAND",
    help="A shell command to run after each run, with FEDBN_CLIENT_ID, FEDBN_RUN and FEDBN_STATE_DIR set.",
)
@state_dir_option
def join_command(
    data: str,
    client_id: str | None,
    run: str,
    broker: BrokerSettings,
    model: str | None,
    profile: str | None,
    share_norm: bool,
    allow_plain_updates: bool,
    max_epsilon: float | None,
    timeout: float | None,
    follow: bool,
    on_finish: str | None,
    state_dir: Path,
) -> None:
    """Join or resume a run, and exit when the final model is saved.

    A device that joins a finished run fits its BatchNorm layers to its data, or calibrates them if it has no labels.
    If its data has changed since it finished, it refits its model and reports what the fleet has not learned.
    """
    from edge_client.client import join

    def run_finish_command(resolved_client_id: str, metrics: dict[str, float]) -> None:
        if not on_finish:
            return
        environment = os.environ | {
            "FEDBN_CLIENT_ID": resolved_client_id,
            "FEDBN_RUN": run,
            "FEDBN_STATE_DIR": str(state_dir.absolute()),
        }
        if exit_status := subprocess.run(on_finish, shell=True, env=environment).returncode:
            raise FedbnError(f"the --on-finish command exited with status {exit_status}; the model is saved")

    join(
        broker,
        data,
        client_id=client_id,
        run=run,
        model=model,
        profile=profile,
        share_norm=share_norm,
        allow_plain_updates=allow_plain_updates,
        max_epsilon=max_epsilon,
        timeout=timeout,
        state_dir=state_dir,
        follow=follow,
        on_finish=run_finish_command,
    )
