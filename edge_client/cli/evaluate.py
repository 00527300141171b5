"""The `edge-client evaluate` command."""

from pathlib import Path

import click

from edge_client.cli.output import print_json_record
from fedbn.cli import Command, json_option, option, state_dir_option
from fedbn.errors import require_modules


@click.command("evaluate", cls=Command)
@option("--client-id", required=True, metavar="ID", help="The client whose model to evaluate.")
@option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="Labeled samples.  [default: the test split of the training data]",
)
@option("--model-version", type=click.IntRange(1), metavar="N", help="From `edge-client models`.  [default: latest]")
@option("--run", metavar="NAME", help="The run name.  [default: the latest run]")
@option("--model", metavar="FILE.py:FUNCTION", help="The model's source.  [default: the one used for training]")
@option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write a report that shows the worst mistakes.",
)
@json_option
@state_dir_option
def evaluate_command(
    client_id: str,
    data: Path | None,
    model_version: int | None,
    run: str | None,
    model: str | None,
    report: Path | None,
    as_json: bool,
    state_dir: Path,
) -> None:
    """Score a model of this device, with per-class precision and recall. Nothing leaves the device."""
    require_modules("train", "torch", "jinja2")
    from edge_client.evaluation.evaluator import evaluate_stored_model
    from edge_client.evaluation.html_report import write_html_report
    from edge_client.evaluation.summary import build_json_record, format_text_lines
    from edge_client.state.model_versions import ModelVersions

    evaluation = evaluate_stored_model(
        ModelVersions(state_dir, client_id), run=run, version_number=model_version, data_path=data, model_source=model
    )
    if as_json:
        print_json_record(build_json_record(evaluation))
    else:
        click.echo("\n".join(format_text_lines(evaluation)))
    if report:
        write_html_report(evaluation, report)
        click.echo(f"wrote {report}", err=True)
