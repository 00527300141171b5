"""The `fedbn-sim compare` command."""

from functools import partial
from pathlib import Path

import click

from fedbn.cli import Command, json_option, option
from fedbn.errors import FedbnError, require_modules
from fedbn.limits import MAX_CLIENTS

_PATH_TYPE = click.Path(path_type=Path)
_DEFAULT_CLIENT_COUNT = 10


@click.command("compare", cls=Command)
@click.argument("task_file", metavar="TASK.toml", type=_PATH_TYPE)
@click.argument("data_paths", metavar="DATA...", nargs=-1, required=True, type=_PATH_TYPE)
@option(
    "--methods",
    default="fedbn,fedavg,local,centralised",
    show_default=True,
    help="Methods, each with optional task overrides, as in fedbn+local_head,fedavg+norm=layer.",
)
@option("--seeds", "seed_count", type=click.IntRange(1, 100), default=3, show_default=True, help="Runs per method.")
@option(
    "--train-rows",
    "train_row_count",
    type=click.IntRange(1),
    help="Train on each client's first N rows, and validate on the remaining rows.",
)
@option(
    "--validation",
    "validation_fraction",
    type=click.FloatRange(0, 0.5),
    default=0.1,
    show_default=True,
    help="Without --train-rows: the fraction of training rows held out to select the recommended method.",
)
@option("--partition", help="Partition one dataset: classes:COUNT, dirichlet:ALPHA, quantity:ALPHA or even.")
@option(
    "--clients",
    "client_count",
    type=click.IntRange(2, MAX_CLIENTS),
    help=f"Number of clients for --partition.  [default: {_DEFAULT_CLIENT_COUNT}]",
)
@option(
    "--own-test",
    "partition_test_split",
    is_flag=True,
    help="Partition the test split too, so that each client is tested on its own class distribution.",
)
@option(
    "--score",
    "metric_name",
    help="The metric: balanced_accuracy, mae, perplexity or metric.  [default: accuracy, or rmse for regression]",
)
@option("--model", metavar="FILE.py:FUNCTION", help="A custom model.  [default: model.name in the task file]")
@option("--init", metavar="WEIGHTS", help="Pretrained weights: a file, or a Hugging Face name.")
@option("--jobs", "job_count", type=click.IntRange(1), help="Parallel runs on this machine.  [default: one per core]")
@option("--ray", "ray_address", metavar="ADDRESS", help="Run on this Ray cluster.")
@option(
    "--report",
    "report_path",
    type=_PATH_TYPE,
    default="comparison.html",
    show_default=True,
    help="Output path of the HTML report.",
)
@option("--no-report", is_flag=True, help="Skip the HTML report and the evaluations for its curves.")
@json_option
def compare_command(
    task_file: Path,
    data_paths: tuple[Path, ...],
    methods: str,
    seed_count: int,
    train_row_count: int | None,
    validation_fraction: float,
    partition: str | None,
    client_count: int | None,
    partition_test_split: bool,
    metric_name: str | None,
    model: str | None,
    init: str | None,
    job_count: int | None,
    ray_address: str | None,
    report_path: Path,
    no_report: bool,
    as_json: bool,
) -> None:
    """Compare methods on your own data, and recommend one.

    Each DATA is one client's directory, CSV or .npz file. With --partition, a single DATA is partitioned into clients.
    """
    require_modules("train", "torch", "joblib", "jinja2")
    from joblib import cpu_count

    from coordinator.state.initial_weights import find_pretrained_file
    from fedbn.task import load_task, resolve_model_path
    from fedbn_sim.compare.clients import PartitionConfig, load_clients
    from fedbn_sim.compare.variants import parse_variants
    from fedbn_sim.partition import Partitioner

    if partition is None and (client_count or partition_test_split):
        raise FedbnError("--clients and --own-test require --partition: add --partition, or omit them")
    if not no_report and (report_path.is_dir() or not report_path.absolute().parent.is_dir()):
        raise FedbnError(f"cannot write the report to {report_path}: --report must be a file in an existing directory")
    task = load_task(task_file)
    # Paths are made absolute because Ray workers have a different working directory.
    model = str(Path(model).absolute()) if model else resolve_model_path(task, task_file.absolute())
    init = init or str(find_pretrained_file(task, task_file) or "") or None
    init = str(Path(init).absolute()) if init and Path(init).exists() else init
    variants = parse_variants(methods, task)
    partition_config = None
    if partition is not None:
        partitioner = Partitioner.from_string(partition)
        partition_config = PartitionConfig(partitioner, client_count or _DEFAULT_CLIENT_COUNT, partition_test_split)
    clients = load_clients(
        task,
        data_paths,
        train_row_count=train_row_count,
        validation_fraction=validation_fraction,
        partition_config=partition_config,
    )

    # These modules import torch, which is slow, so invalid arguments are rejected first.
    from fedbn_sim.compare.comparison import run_comparison
    from fedbn_sim.compare.executors import run_trials_locally, run_trials_on_ray
    from fedbn_sim.compare.report.html_report import write_html_report
    from fedbn_sim.compare.report.json_report import encode_json_report
    from fedbn_sim.compare.report.table import print_table

    if ray_address is None:
        run_trials = partial(run_trials_locally, clients=clients, job_count=job_count or cpu_count())
    else:
        run_trials = partial(run_trials_on_ray, clients=clients, address=ray_address)
    comparison = run_comparison(
        task,
        variants,
        run_trials,
        seed_count=seed_count,
        metric_name=metric_name,
        record_curves=not no_report,
        model=model,
        init=init,
    )

    if as_json:
        click.echo(encode_json_report(comparison))
    else:
        print_table(comparison)
    if comparison.successful_results and not no_report:
        write_html_report(comparison, report_path)
        click.echo(f"Report: {report_path}", err=as_json)
    if failed_results := comparison.failed_results:
        failed_labels = ", ".join(result.variant.label for result in failed_results)
        raise FedbnError(f"{failed_labels} did not finish: {failed_results[0].error}")
