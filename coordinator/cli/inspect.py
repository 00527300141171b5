"""The `inspect` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from fedbn.cli import Command, json_option
from fedbn.formatting import format_bytes

if TYPE_CHECKING:
    from fedbn.manifest import Manifest
    from fedbn.tensors import TensorInfo

_LOCAL_TITLE = "Stays on each device"
_ROLE_LABELS = {
    "weight": "weight",
    "norm_affine": "BatchNorm scale or shift",
    "norm_mean": "BatchNorm mean",
    "norm_variance": "BatchNorm variance",
    "private": "buffer",
}


class _TensorRow(msgspec.Struct):
    """One element of the `--json` output."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str
    in_head: bool
    byte_count: int = msgspec.field(name="bytes")
    is_shared: bool = msgspec.field(name="shared")
    is_frozen: bool = msgspec.field(name="frozen")


@click.command("inspect", cls=Command)
@click.argument("task_file", metavar="TASK.toml", type=click.Path(path_type=Path))
@json_option
def inspect_command(task_file: Path, as_json: bool) -> None:
    """List which of the model's tensors are shared and which stay on each device."""
    from coordinator.state.initial_weights import build_initial_weights, find_pretrained_file
    from fedbn.task import load_task, resolve_model_path

    task = load_task(task_file)
    manifest, _ = build_initial_weights(
        task, resolve_model_path(task, task_file), find_pretrained_file(task, task_file)
    )
    if as_json:
        _print_json(manifest)
    else:
        _print_tables(manifest)


def _print_json(manifest: Manifest) -> None:
    is_shared = manifest.method.is_shared
    rows = [
        _TensorRow(
            tensor.name,
            tensor.shape,
            tensor.dtype,
            tensor.role,
            tensor.in_head,
            tensor.nbytes,
            is_shared(tensor),
            tensor.is_frozen,
        )
        for tensor in manifest.signature
    ]
    print(msgspec.json.encode(rows).decode())


def _print_tables(manifest: Manifest) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    groups: dict[str, list[TensorInfo]] = {"Shared": [], _LOCAL_TITLE: []}
    for tensor in manifest.signature:
        title = "Frozen" if tensor.is_frozen else "Shared" if manifest.method.is_shared(tensor) else _LOCAL_TITLE
        groups.setdefault(title, []).append(tensor)
    for title, tensors in groups.items():
        value_count = sum(tensor.size for tensor in tensors)
        total_size = format_bytes(sum(tensor.nbytes for tensor in tensors))
        console.print(f"{title}: {len(tensors)} tensors, {value_count:,} values, {total_size}", style="bold")
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        table.add_column(overflow="fold")
        for tensor in tensors:
            table.add_row(tensor.name, _ROLE_LABELS[tensor.role], str(list(tensor.shape)), format_bytes(tensor.nbytes))
        console.print(table)
    if any(tensor.is_norm_state for tensor in manifest.shared_layout):
        method_name = manifest.task.method.name
        console.print(f"{method_name} shares BatchNorm state, so each device's owner must pass --share-norm.")
