"""Status text that the terminal table and the web page share."""

from collections import Counter
from collections.abc import Collection
from typing import get_args

from coordinator.monitoring.schema import ClientPhase, ClientStatus, RunStatus
from fedbn.formatting import escape_control_characters, format_bytes, format_truncated_list

_MAX_LISTED_IDS = 6


def format_duration(duration_s: float) -> str:
    duration_s = max(duration_s, 0)
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if duration_s >= 2 * unit_s:
            return f"{duration_s / unit_s:.0f} {unit}"
    return f"{duration_s:.0f} s"


def format_progress(status: RunStatus, *, is_running: bool = True) -> str:
    if status.is_finished:
        return f"finished, {status.rounds_done} of {status.rounds_total} rounds"
    text = f"round {status.rounds_done + 1} of {status.rounds_total}"
    if is_running and status.broker_error is None and status.run_remaining_s is not None:
        text += f", about {format_duration(status.run_remaining_s)} left"
    return text


def format_broker_error(status: RunStatus) -> str:
    if not status.broker_error:
        return ""
    return escape_control_characters(f"Device states are stale: {status.broker_error}")


def format_pending(status: RunStatus) -> str:
    """Describe what the open round is waiting for or, after the last round, how many clients have finished."""
    if status.is_finished:
        done_count = sum(client.state == "done" for client in status.clients)
        return f"{done_count} of {len(status.clients)} devices have saved the final model" if status.clients else ""
    clauses = [f"{status.update_count} answered, {status.quorum} needed"]
    if status.pending_ids:
        clauses.append(f"awaiting {format_truncated_list(status.pending_ids, _MAX_LISTED_IDS)}")
    missing_count = status.quorum - status.update_count - len(status.pending_ids)
    if missing_count > 0:
        clauses.append(f"waiting for {missing_count} more {'device' if missing_count == 1 else 'devices'}")
    if (remaining_s := status.deadline_remaining_s) is not None:
        clauses.append(f"deadline in {format_duration(remaining_s)}" if remaining_s > 0 else "past the deadline")
    return escape_control_characters("; ".join(clauses))


def count_client_states(status: RunStatus) -> dict[str, int]:
    """Return the number of clients in each state, including zeros, in the order of `ClientPhase`."""
    counts = Counter(client.state for client in status.clients)
    return {state: counts[state] for state in get_args(ClientPhase)}


def select_primary_metric(metric_names: Collection[str]) -> str | None:
    """Select from `metric_names`: by split (test, validation, train), then accuracy before others, and `loss` last."""

    def get_priority(name: str) -> tuple[bool, bool, bool, bool, str]:
        split, base_name = _split_metric_name(name)
        return base_name == "loss", split == "train", split == "validation", base_name != "accuracy", name

    return min(metric_names, key=get_priority, default=None)


def _split_metric_name(name: str) -> tuple[str, str]:
    """Return the split that `name` was measured on, which is empty for the test split, and the name without it."""
    split, _, base_name = name.partition("_")
    return (split, base_name) if split in ("train", "validation") else ("", name)


def is_unhealthy(client: ClientStatus) -> bool:
    return client.state in ("failed", "silent") or bool(_list_client_errors(client))


def _list_client_errors(client: ClientStatus) -> list[str]:
    errors = ["undervoltage" if client.undervoltage else None, client.last_error, client.outlier_warning]
    return [error for error in errors if error]


def sort_by_severity(status: RunStatus) -> list[ClientStatus]:
    """Return the unhealthy clients, then the pending clients, then the others."""
    pending_ids = set(status.pending_ids)
    return sorted(
        status.clients,
        key=lambda client: (not is_unhealthy(client), client.client_id not in pending_ids, client.client_id),
    )


def format_client_row(client: ClientStatus) -> dict[str, str]:
    """Return the escaped table cells of `client`, keyed by column heading."""
    state: str = client.state
    if state in ("training", "uploading"):
        state += f" {client.progress:.0%}"
    elif state == "silent":
        state += f" {format_duration(client.last_seen_age_s)}"
    cells = {
        "device": client.client_id,
        "state": state,
        "board": client.board,
        "temp": "" if client.temperature_c is None else f"{client.temperature_c:.0f} °C",
        "samples": f"{client.sample_count:,}",
        "accuracy": _format_primary_metric(client.metrics),
        "up": format_bytes(client.bytes_up),
        "down": format_bytes(client.bytes_down),
        "last error": "; ".join(_list_client_errors(client)),
    }
    return {column: escape_control_characters(text) for column, text in cells.items()}


def _format_primary_metric(metrics: dict[str, float]) -> str:
    name = select_primary_metric(metrics)
    if name is None:
        return ""
    split, base_name = _split_metric_name(name)
    if base_name == "accuracy":
        return f"{split} {metrics[name]:.1f}%".lstrip()
    return f"{name} {metrics[name]:.3g}"
