"""The `edge-client benchmark` command."""

from pathlib import Path

import click

from edge_client.cli.options import profile_option
from edge_client.cli.output import print_json_record
from fedbn.cli import Command, json_option, option
from fedbn.errors import require_modules

_MAX_SAMPLE_COUNT = 10_000_000


@click.command("benchmark", cls=Command)
@click.argument("task_file", metavar="TASK.toml", type=click.Path(path_type=Path))
@option("--data", metavar="PATH", help="Train on this data.  [default: synthetic samples]")
@option(
    "--samples",
    "sample_count",
    type=click.IntRange(2, _MAX_SAMPLE_COUNT),
    default=200,
    show_default=True,
    help="The number of synthetic samples.",
)
@option("--model", metavar="FILE.py:FUNCTION", help="The custom model.  [default: the one that the task names]")
@profile_option
@json_option
def benchmark_command(
    task_file: Path, data: str | None, sample_count: int, model: str | None, profile: str | None, as_json: bool
) -> None:
    """Measure a task's round time, peak memory and prediction time on this board, without a broker."""
    from fedbn.task import load_task, resolve_model_path
    from firmware_profiles.detect import resolve_profile

    task, board_profile = load_task(task_file), resolve_profile(profile)
    require_modules("train", "torch", "onnx", "onnxruntime")
    from fedbn_sim.board_benchmark import format_result, run_benchmark

    result = run_benchmark(task, board_profile, data, sample_count, model or resolve_model_path(task, task_file))
    if as_json:
        print_json_record(result)
    else:
        click.echo(format_result(result))
