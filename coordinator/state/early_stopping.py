"""Early stopping on the fleet's validation metric."""

import logging

import msgspec

from coordinator.state.records import RoundRecord
from fedbn.task_types.base import TaskType

logger = logging.getLogger(__name__)


class EarlyStopping(msgspec.Struct):
    """Tracks the sample-weighted mean of the primary validation metric. Stored in the coordinator's checkpoint."""

    best_value: float | None = None
    rounds_without_improvement: int = 0

    def add_round(self, record: RoundRecord, task_type: TaskType) -> bool:
        """Return whether the weights that the round started from, which its metric describes, are among the best."""
        metric_name = f"validation_{task_type.primary_metric}"
        clients = [client for client in record.client_records if metric_name in client.metrics]
        if not clients:
            logger.warning(
                "rounds.early_stopping_rounds ignores round %d: no device has enough samples to report %s",
                record.round_number,
                metric_name,
            )
            return False
        weighted_sum = sum(client.sample_count * client.metrics[metric_name] for client in clients)
        value = weighted_sum / sum(client.sample_count for client in clients)
        sign = -1 if task_type.primary_metric in task_type.minimized_metrics else 1
        if self.best_value is None or sign * value > sign * self.best_value:
            self.best_value, self.rounds_without_improvement = value, 0
        else:
            self.rounds_without_improvement += 1
        return value == self.best_value
