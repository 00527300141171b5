"""Exposes a `RunStatus` as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.monitoring.formatting import count_client_states
from coordinator.monitoring.history import HistoryRow
from coordinator.monitoring.schema import ClientStatus, RunStatus

_CLIENT_GAUGES: dict[str, tuple[str, Callable[[ClientStatus], float | None]]] = {
    "temperature_celsius": ("Temperature of the board.", lambda client: client.temperature_c),
    "undervoltage": ("1 while the board's supply voltage is too low.", lambda client: client.undervoltage),
    "samples": ("Number of training samples.", lambda client: client.sample_count),
    "heard_ago_seconds": ("Time since the device's last message.", lambda client: client.last_seen_age_s),
    "error": ("1 if the device has a last error.", lambda client: client.last_error is not None),
    "outlier": ("1 if its metric is much worse than the median.", lambda client: client.outlier_warning is not None),
}


class RunCollector(Collector):
    """Collects one snapshot of a run. Every sample has a `run` label."""

    def __init__(self, status: RunStatus, last_round: HistoryRow | None) -> None:
        self._status = status
        self._last_round = last_round or {}

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_run_metrics()
        yield from self._collect_client_metrics()

    def _collect_run_metrics(self) -> Iterator[Metric]:
        status, last_round = self._status, self._last_round
        run_labels = {"run": status.name, "id": status.run_id, "method": status.method}
        yield InfoMetricFamily("fedbn_run", "The run's name, id and method.", run_labels)
        for name, help_text, value in (
            ("broker_connected", "1 while the coordinator is connected to a broker.", status.broker_error is None),
            ("rounds_done", "Committed rounds.", status.rounds_done),
            ("rounds_planned", "Rounds in the task.", status.rounds_total),
            ("round_quorum", "Updates that a round requires.", status.quorum),
            ("round_answered", "Updates accepted in the open round.", status.update_count),
            ("round_awaited", "Pending devices in the open round.", len(status.pending_ids)),
            ("round_deadline_seconds", "Time to the open round's deadline.", status.deadline_remaining_s),
            ("run_left_seconds", "Estimated time to the end of the run.", status.run_remaining_s),
            ("last_round_duration_seconds", "Duration of the last committed round.", last_round.get("duration_s")),
        ):
            yield self._build_gauge(name, help_text, None, {"": value})
        mean_metrics = last_round.get("scores", {})
        yield self._build_gauge("last_round_score", "Mean over the last round's devices.", "score", mean_metrics)
        yield self._build_gauge("devices", "Devices in each state.", "state", dict(count_client_states(status)))

    def _collect_client_metrics(self) -> Iterator[Metric]:
        clients = self._status.clients
        for name, (help_text, get_value) in _CLIENT_GAUGES.items():
            values = {client.client_id: get_value(client) for client in clients}
            yield self._build_gauge(f"device_{name}", help_text, "device", values)
        labels = ["run", "device"]
        info_family = InfoMetricFamily("fedbn_device", "A device's board and state.", labels=labels)
        bytes_family = CounterMetricFamily("fedbn_device_bytes", "Payload bytes.", labels=[*labels, "direction"])
        metric_family = GaugeMetricFamily("fedbn_device_score", "A device's latest metrics.", labels=[*labels, "score"])
        for client in clients:
            label_values = [self._status.name, client.client_id]
            info_family.add_metric(label_values, {"board": client.board, "state": client.state})
            bytes_family.add_metric([*label_values, "up"], client.bytes_up)
            bytes_family.add_metric([*label_values, "down"], client.bytes_down)
            for name, value in client.metrics.items():
                metric_family.add_metric([*label_values, name], value)
        yield from (info_family, bytes_family, metric_family)

    def _build_gauge(self, name: str, help_text: str, label: str | None, values: dict[str, float | None]) -> Metric:
        """Return a gauge with one sample for each of `values` that is not `None`, keyed by the value of `label`."""
        gauge = GaugeMetricFamily(f"fedbn_{name}", help_text, labels=["run", label] if label else ["run"])
        for label_value, value in values.items():
            if value is not None:
                gauge.add_metric([self._status.name, label_value] if label else [self._status.name], value)
        return gauge
