"""The results table of a comparison, and its terminal output."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbn.formatting import format_bytes
from fedbn_sim.compare.comparison import Comparison

_MAX_CLIENT_COLUMNS = 8


def print_table(comparison: Comparison) -> None:
    """Print the results table, transposed if there are over `_MAX_CLIENT_COLUMNS` clients, and the recommendation."""
    console = Console(highlight=False, markup=False)
    if comparison.successful_results:
        rows = build_table_rows(comparison)
        if len(comparison.successful_results[0].client_means) > _MAX_CLIENT_COLUMNS:
            rows = [list(column) for column in zip(*rows, strict=True)]
        table = Table(box=box.SIMPLE_HEAD)
        for column_index, heading in enumerate(rows[0]):
            table.add_column(Text(heading), justify="right" if column_index else "left", no_wrap=True)
        for row in rows[1:]:
            table.add_row(*map(Text, row))
        console.print(format_caption(comparison), soft_wrap=True)
        # Widen the console to fit the table, since rich would otherwise truncate the values.
        console.width = max(console.width, console.measure(table, options=console.options.update_width(10_000)).maximum)
        console.print(table)
    console.print(comparison.recommend_variant()[1], soft_wrap=True)


def build_table_rows(comparison: Comparison) -> list[list[str]]:
    """Return the header row, followed by one row for each successful variant."""
    format_spec = ".1f" if _is_percentage(comparison.metric_name) else ".4g"
    rows = [["", *comparison.successful_results[0].client_means, "mean", "std", "bytes", "--share-norm"]]
    for result in comparison.successful_results:
        metric_cells = [format(value, format_spec) for value in (*result.client_means.values(), result.compute_mean())]
        std_cell = f"±{result.compute_std():{format_spec}}" if len(result.trial_results) > 1 else "-"
        bytes_cell = "-" if result.variant.is_centralized else format_bytes(result.bytes_up + result.bytes_down)
        rows.append(
            [result.variant.label, *metric_cells, std_cell, bytes_cell, "needed" if result.shares_norm else "-"]
        )
    return rows


def format_caption(comparison: Comparison) -> str:
    seed_count = len(comparison.results[0].trial_results)
    return (
        f"Test {format_metric_name(comparison.metric_name)} over {seed_count} seed{'s' * (seed_count > 1)}. "
        "std is the standard deviation across seeds; bytes is one client's upload plus download over the whole run."
    )


def format_metric_name(metric_name: str) -> str:
    return metric_name.replace("_", " ") + " in percent" * _is_percentage(metric_name)


def _is_percentage(metric_name: str) -> bool:
    return metric_name.endswith("accuracy")
