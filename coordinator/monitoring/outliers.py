"""Detects clients whose error exceeds `_MIN_ERROR_RATIO` times the median, for example because of swapped labels."""

import statistics
from collections import defaultdict, deque

from coordinator.state.records import RoundRecord
from fedbn.task_types.base import TaskType

_WINDOW_ROUNDS = 3
# Local BatchNorm parameters learn to compensate for swapped labels within a few rounds, which restores the client's
# metric while its model stays wrong. A warning therefore outlasts its cause by the length of a default run.
_WARNING_ROUNDS = 30
_MIN_ERROR_RATIO = 3.0
_MIN_PERCENT_GAP = 20.0  # so that 97 % is not an outlier among clients with 99.5 %


class OutlierDetector:
    """Compares each client's mean error over its last `_WINDOW_ROUNDS` rounds with the median over all clients."""

    def __init__(self, task_type: TaskType) -> None:
        self.warnings: dict[str, str] = {}
        """The description of each recent outlier, by client id."""
        self._last_outlier_rounds: dict[str, int] = {}
        self._metric_name = task_type.primary_metric
        self._is_percentage = self._metric_name not in task_type.minimized_metrics
        self._recent_values: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW_ROUNDS))

    def add_round(self, record: RoundRecord) -> list[str]:
        """Update `warnings` from `record`, and return the ids of the clients that became outliers."""
        for client in record.client_records:
            # A client with too few samples for a validation split reports only its training metric.
            metric_keys = (f"validation_{self._metric_name}", f"train_{self._metric_name}")
            if reported_values := [client.metrics[key] for key in metric_keys if key in client.metrics]:
                self._recent_values[client.client_id].append(reported_values[0])
        errors = {
            client_id: self._convert_error(statistics.fmean(values))
            for client_id, values in self._recent_values.items()
            if len(values) == _WINDOW_ROUNDS
        }
        median_error = statistics.median_low(errors.values() or [0.0])
        threshold = max(_MIN_ERROR_RATIO * median_error, median_error + _MIN_PERCENT_GAP * self._is_percentage)
        previous_ids = set(self.warnings)
        for client_id, error in errors.items():
            if error > threshold:
                self._last_outlier_rounds[client_id] = record.round_number
                self.warnings[client_id] = (
                    f"in round {record.round_number} its {self._metric_name} was {self._convert_error(error):.3g} and "
                    f"the fleet's median was {self._convert_error(median_error):.3g}: check its labels and its sensor"
                )
            elif record.round_number - self._last_outlier_rounds.get(client_id, 0) >= _WARNING_ROUNDS:
                self.warnings.pop(client_id, None)
        return sorted(self.warnings.keys() - previous_ids)

    def _convert_error(self, value: float) -> float:
        """Convert a metric value to an error, for which lower is better, or an error back to a metric value."""
        return 100 - value if self._is_percentage else value
