"""Renders a `RunStatus` as a terminal table. rich's `Table` is not used: it takes almost a second for 1,000 rows."""

import click

from coordinator.monitoring import formatting
from coordinator.monitoring.schema import RunStatus
from fedbn.formatting import escape_control_characters

_NUMERIC_COLUMNS = ("temp", "samples", "accuracy", "up", "down")
_MAX_BOARD_WIDTH = 24
_STATE_COLORS = {"failed": "red", "silent": "yellow", "answered": "green", "done": "green", "idle": None}


def render_table(status: RunStatus, *, max_clients: int | None = None, is_running: bool = True) -> list[str]:
    """Return lines with ANSI colors. If there are more than `max_clients` clients, select them by severity."""
    progress = formatting.format_progress(status, is_running=is_running)
    lines = [click.style(escape_control_characters(f"Run {status.name} ({status.method}): {progress}"), bold=True)]
    if is_running and (broker_error := formatting.format_broker_error(status)):
        lines.append(click.style(broker_error, fg="red"))
    if (is_running or status.is_finished) and (pending_text := formatting.format_pending(status)):
        lines.append(pending_text)
    if not status.clients:
        return [*lines, "No device has connected."]

    if max_clients is None or len(status.clients) <= max_clients:
        visible_clients = sorted(status.clients, key=lambda client: client.client_id)
    else:
        visible_clients = formatting.sort_by_severity(status)[:max_clients]
    rows = [formatting.format_client_row(client) for client in visible_clients]
    for row in rows:
        if len(row["board"]) > _MAX_BOARD_WIDTH:
            row["board"] = row["board"][: _MAX_BOARD_WIDTH - 3] + "..."
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    if is_running:  # keeps the column width constant between refreshes
        widths["state"] = max(widths["state"], len("uploading 100%"))
    widths["last error"] = 0

    headings = _pad_cells({column: column for column in widths}, widths)
    lines += ["", click.style("  ".join(headings.values()), dim=True)]
    for client, row in zip(visible_clients, rows, strict=True):
        cells = _pad_cells(row, widths)
        cells["state"] = click.style(cells["state"], fg=_STATE_COLORS.get(client.state, "cyan"))
        cells["last error"] = cells["last error"] and click.style(cells["last error"], fg="red")
        lines.append("  ".join(cells.values()).rstrip())
    if len(visible_clients) < len(status.clients):
        state_counts = formatting.count_client_states(status)
        summary = ", ".join(f"{count} {state}" for state, count in state_counts.items() if count)
        lines.append(
            f"{len(visible_clients)} of {len(status.clients)} devices shown ('status --all' lists all): {summary}"
        )
    return lines


def _pad_cells(row: dict[str, str], widths: dict[str, int]) -> dict[str, str]:
    return {
        column: (text.rjust if column in _NUMERIC_COLUMNS else text.ljust)(widths[column])
        for column, text in row.items()
    }
