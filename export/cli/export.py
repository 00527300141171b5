"""The `fedbn-export` command."""

from pathlib import Path
from typing import get_args

import click

from export.metadata import BatchNormMode, Precision
from fedbn.cli import Command, option, state_dir_option
from fedbn.formatting import format_bytes


@click.command("fedbn-export", cls=Command)
@click.version_option(package_name="fedbn-edge")
@option("--client-id", required=True, metavar="ID", help="The client whose model to export.")
@option("--output", "-o", type=click.Path(path_type=Path), metavar="FILE", help="[default: ID.onnx]")
@option(
    "--bn",
    type=click.Choice(get_args(BatchNormMode)),
    default="frozen",
    show_default=True,
    help="frozen folds BatchNorm into the weights; online adapts its statistics to the unlabeled input stream.",
)
@option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="fp32",
    show_default=True,
    help="auto measures both on this machine, and selects int8 only if it is faster and about as accurate.",
)
@option("--profile", metavar="NAME", help="The target board, or a TOML profile.  [default: detected]")
@option("--run", metavar="NAME", help="The run name.  [default: the latest run]")
@option("--model-version", type=click.IntRange(1), metavar="N", help="From `edge-client models`.  [default: latest]")
@option("--force", is_flag=True, help="Replace the file even with a worse, unfinished or incomparable model.")
@option("--data", metavar="PATH", help="Calibration data for online, int8 and auto.  [default: the training data]")
@option("--model", metavar="FILE.py:FUNCTION", help="The model's source.  [default: the one used for training]")
@state_dir_option
def main(
    client_id: str,
    output: Path | None,
    bn: BatchNormMode,
    precision: Precision,
    profile: str | None,
    run: str | None,
    model_version: int | None,
    force: bool,
    data: str | None,
    model: str | None,
    state_dir: Path,
) -> None:
    """Export a client's model as one ONNX file, verified in onnxruntime against PyTorch.

    An existing file is replaced only if the new model is not clearly worse on held-out samples.

    The file contains this device's BatchNorm statistics, so a new file is readable only by its owner.
    """
    from export.exporter import export_model

    result = export_model(
        client_id,
        output,
        state_dir=state_dir,
        run=run,
        bn=bn,
        precision=precision,
        profile=profile,
        data=data,
        model=model,
        model_version=model_version,
        force=force,
    )
    metadata = result.metadata
    if result.quantization_summary:
        click.echo(result.quantization_summary)
    click.echo(
        f"wrote {result.path} ({format_bytes(result.path.stat().st_size)}): {metadata.client_id}, run {metadata.run}, "
        f"round {metadata.round}, {metadata.bn}, {metadata.precision}, for {metadata.profile}; "
        f"{f'version {metadata.model_version}' if metadata.model_version else 'unfinished'}; "
        f"fp32 is within {result.max_relative_error:.0e} of PyTorch"
    )
