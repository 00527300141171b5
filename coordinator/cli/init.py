"""The `fedbn-coordinator init` command."""

from pathlib import Path
from typing import Any

import click

from fedbn.cli import Command, option, run_option
from fedbn.errors import FedbnError


@click.command("init", cls=Command)
@option("--data", required=True, type=click.Path(path_type=Path), help="A directory, or an .npz, .csv or .txt file.")
@option(
    "--output",
    "-o",
    default="task.toml",
    show_default=True,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The file to write, or - for standard output.",
)
@option(
    "--kind",
    # The kinds that `coordinator.task_init` can infer a [data] table for.
    type=click.Choice(["image", "series", "table", "text", "audio", "next-word"]),
    help="The modality of the data.  [default: inferred]",
)
@option(
    "--task-type",
    metavar="NAME",
    help="classification, regression, next_word, object_detection or anomaly_detection.  [default: inferred]",
)
@option("--label", metavar="COLUMN", help="The column with the class to predict.")
@option("--normal", multiple=True, metavar="LABEL", help="For anomaly detection: a label of normal data. Repeatable.")
@option("--target", metavar="COLUMN", help="The column with the number to predict.")
@option("--text", metavar="COLUMN", help="The column with the input of a text task.")
@option("--include", multiple=True, metavar="COLUMN", help="Keep a column that would be excluded. Repeatable.")
@option("--exclude", multiple=True, metavar="COLUMN", help="Exclude a column. Repeatable.")
@option("--categorical", multiple=True, metavar="COLUMN", help="Take each value as a category or class. Repeatable.")
@option("--window", type=click.IntRange(min=1), help="Read a CSV file as a time series, in windows of this many rows.")
@option("--header-line", type=click.IntRange(min=1), help="The number of the line that names the columns.")
@option("--class-level", type=click.IntRange(min=1), help="The level of the class directories, where 1 is the top.")
@run_option
def init_command(data: Path, output: Path, run: str, **option_values: Any) -> None:
    """Write a commented task file from a sample of the data.

    Prints the inferred settings and excluded columns. If the sample is ambiguous, it lists the options that resolve
    that. The file contains names from the sample (columns, classes, categories, common words) but no rows.
    """
    from coordinator.task_init.infer import draft_task
    from coordinator.task_init.options import parse_options
    from coordinator.task_init.summary import format_summary
    from coordinator.task_init.template import render_task

    options = parse_options(**option_values)
    if output.exists():
        raise FedbnError(f"{output} exists and was not modified: remove it, or choose another file with -o")
    draft = draft_task(data, options)
    task_text = render_task(draft, run)
    click.echo("\n".join(format_summary(draft)), err=True)
    if str(output) == "-":
        click.echo(task_text, nl=False)
        return
    output.write_text(task_text, encoding="utf-8")
    click.echo(f"Wrote {output}. Check it, then run: fedbn-coordinator serve {output}", err=True)
