"""The `edge-client models` command."""

import time
from pathlib import Path
from typing import Any

import click

from edge_client.cli.output import print_json_record
from fedbn.cli import Command, json_option, option, state_dir_option
from fedbn.errors import FedbnError


@click.command("models", cls=Command)
@option("--client-id", metavar="ID", help="Show only the device with this id.")
@json_option
@state_dir_option
def models_command(client_id: str | None, as_json: bool, state_dir: Path) -> None:
    """List this device's finished models. Pass a version to --model-version to export or evaluate it."""
    from edge_client.monitoring.table import format_table
    from edge_client.state.paths import list_client_ids

    client_ids = [client_id] if client_id else list_client_ids(state_dir)
    records = [record for client_id in client_ids for record in _read_records(state_dir, client_id)]
    if not records:
        raise FedbnError(
            f"{state_dir} has no finished model{f' of {client_id!r}' if client_id else ''}: "
            "check --state-dir and --client-id, or run `edge-client join` until the run is finished"
        )
    if as_json:
        for record in records:
            print_json_record(record)
        return
    rows = [["device", "version", "run", "round", "finished", "scores", "deployed as"], *map(_format_cells, records)]
    click.echo("\n".join(format_table(rows)))


def _read_records(state_dir: Path, client_id: str) -> list[dict[str, Any]]:
    from edge_client.state.deployments import read_deployments
    from edge_client.state.model_versions import ModelVersions

    versions = ModelVersions(state_dir, client_id)
    paths_by_version = read_deployments(versions.client_directory)
    return [
        {
            "client_id": client_id,
            "version": version.number,
            "run": version.run,
            "run_id": version.run_id,
            "round": version.round_number,
            "finished_at": version.finished_at,
            "scores": version.metrics,
            "deployed": paths_by_version.get(version.number, []),
        }
        for version in versions.list_versions()
    ]


def _format_cells(record: dict[str, Any]) -> list[str]:
    finished_at = record["finished_at"]
    scores = [f"{name} {value:.4g}" for name, value in record["scores"].items() if not name.startswith("validation_")]
    return [
        *(str(record[key]) for key in ("client_id", "version", "run", "round")),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(finished_at)) if finished_at else "-",
        ", ".join(scores) or "-",
        ", ".join(record["deployed"]),
    ]
