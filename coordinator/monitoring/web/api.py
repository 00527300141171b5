"""The JSON payloads of the status page. Text is formatted on the server, so that the page matches the terminal."""

from pathlib import Path

from msgspec import Struct, field

from coordinator.monitoring import formatting
from coordinator.monitoring.history import read_rounds
from coordinator.monitoring.schema import ClientPhase, ClientStatus, RunStatus
from fedbn.formatting import escape_control_characters

_MAX_CHART_POINTS = 500


class ClientPayload(Struct, kw_only=True):
    """One table row. `cells` and `sort_values` are keyed by column heading."""

    cells: dict[str, str]
    state: ClientPhase
    progress: float
    is_unhealthy: bool = field(name="inTrouble")
    is_pending: bool = field(name="awaited")
    sort_values: dict[str, float | None] = field(name="numbers")


class FleetPayload(Struct, kw_only=True, rename="camel"):
    """The body of `/fleet.json`. `is_complete` means that the run is finished and no client is still active."""

    name: str
    run_id: str
    method: str
    rounds_done: int
    rounds_total: int
    is_finished: bool = field(name="finished")
    is_complete: bool = field(name="complete")
    progress_text: str = field(name="progress")
    broker_error_text: str = field(name="problem")
    pending_text: str = field(name="waiting")
    state_counts: dict[str, int] = field(name="states")
    clients: list[ClientPayload] = field(name="devices")


class ChartPayload(Struct, kw_only=True):
    """The body of `/charts.json`. Every list has one element for each of `round_numbers`."""

    round_numbers: list[int] = field(name="rounds")
    metric_name: str = field(name="scoreName")
    metric_values: list[float | None] = field(name="score")
    losses: list[float | None] = field(name="loss")
    bytes_up: list[int] = field(name="up")
    bytes_down: list[int] = field(name="down")


def build_fleet_payload(status: RunStatus) -> FleetPayload:
    pending_ids = set(status.pending_ids)
    has_active_clients = any(client.state not in ("done", "silent", "failed") for client in status.clients)
    return FleetPayload(
        name=status.name,
        run_id=status.run_id,
        method=status.method,
        rounds_done=status.rounds_done,
        rounds_total=status.rounds_total,
        is_finished=status.is_finished,
        is_complete=status.is_finished and not has_active_clients,
        progress_text=formatting.format_progress(status),
        broker_error_text=formatting.format_broker_error(status),
        pending_text=formatting.format_pending(status),
        state_counts=formatting.count_client_states(status),
        clients=[_build_client_payload(client, client.client_id in pending_ids) for client in status.clients],
    )


def build_chart_payload(run_directory: Path, status: RunStatus) -> ChartPayload:
    """Return the series up to `status.rounds_done`, because the history can briefly contain a later round."""
    rows = [
        row for row in read_rounds(run_directory, max_count=_MAX_CHART_POINTS) if row["round"] <= status.rounds_done
    ]
    metric_names = {name for row in rows for name in row["scores"]} - {"loss"}
    metric_name = formatting.select_primary_metric(metric_names) or "accuracy"
    return ChartPayload(
        round_numbers=[row["round"] for row in rows],
        metric_name=escape_control_characters(metric_name),
        metric_values=[row["scores"].get(metric_name) for row in rows],
        losses=[row["scores"].get("loss") for row in rows],
        bytes_up=[row["bytes_up"] for row in rows],
        bytes_down=[row["bytes_down"] for row in rows],
    )


def _build_client_payload(client: ClientStatus, is_pending: bool) -> ClientPayload:
    return ClientPayload(
        cells=formatting.format_client_row(client),
        state=client.state,
        progress=client.progress,
        is_unhealthy=formatting.is_unhealthy(client),
        is_pending=is_pending,
        sort_values={
            "temp": client.temperature_c,
            "samples": client.sample_count,
            "accuracy": client.metrics.get(formatting.select_primary_metric(client.metrics) or ""),
            "up": client.bytes_up,
            "down": client.bytes_down,
        },
    )
