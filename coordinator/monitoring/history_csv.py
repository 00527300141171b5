"""Exports the history as CSV, escaped against spreadsheet formula injection."""

import csv
from pathlib import Path
from typing import Any, TextIO

from coordinator.monitoring.history import read_contributions, read_rounds
from fedbn.formatting import escape_control_characters

_ROUND_COLUMNS = ("round", "duration_s", "devices", "samples", "bytes_up", "bytes_down")
_CLIENT_COLUMNS = ("round", "client_id", "samples", "weight", "bytes_up", "bytes_down", "note")


def write_history_csv(run_directory: Path, output: TextIO, *, by_client: bool) -> None:
    """Write one row per round or, with `by_client`, per aggregated update. Metric columns follow the fixed ones."""
    columns, read_rows = (_CLIENT_COLUMNS, read_contributions) if by_client else (_ROUND_COLUMNS, read_rounds)
    metric_names = sorted({name for row in read_rounds(run_directory) for name in row["scores"]})
    metric_headings = [_escape_formula(f"score:{name}" if name in columns else name) for name in metric_names]
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*columns, *metric_headings])
    for row in read_rows(run_directory):
        writer.writerow([*(_escape_formula(row[column]) for column in columns), *map(row["scores"].get, metric_names)])


def _escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
