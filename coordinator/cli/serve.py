"""The `serve` command."""

from pathlib import Path

import click

from fedbn.broker.options import broker_options
from fedbn.broker.settings import BrokerSettings
from fedbn.cli import Command, option, state_dir_option


@click.command("serve", cls=Command)
@click.argument("task_file", metavar="TASK.toml", type=click.Path(path_type=Path))
@broker_options
@option("--init", metavar="WEIGHTS", help="Start from a .safetensors or .pt file, a Hugging Face name, or run:NAME.")
@option("--new", is_flag=True, help="Start a new run even if a run with this name exists. The existing run is kept.")
@option("--stay", is_flag=True, help="Keep running after the last round: serve late devices, and retrain on new data.")
@option("--http", metavar="[HOST:]PORT", help="Serve a read-only status page and /metrics, on loopback by default.")
@option("--port", type=click.IntRange(0, 65535), help="The port of the built-in broker.  [default: 1883]")
@option("--ray", metavar="ADDRESS", help="Unmask each group's sum as a task on this Ray cluster.")
@state_dir_option
def serve_command(
    task_file: Path,
    broker: BrokerSettings,
    init: str | None,
    new: bool,
    stay: bool,
    http: str | None,
    port: int | None,
    ray: str | None,
    state_dir: Path,
) -> None:
    """Run or resume the rounds of a task.

    Exits when the run is finished and the devices have saved the final model. It waits up to rounds.deadline_s for an
    offline device whose update was aggregated. On a finished run, it serves the final model to devices that join late,
    or continues training if rounds.count was raised. Without --broker or --credentials, it starts a broker that
    listens on loopback only.
    """
    from coordinator.server import serve

    serve(task_file, broker=broker, init=init, state_dir=state_dir, new=new, stay=stay, http=http, port=port, ray=ray)
