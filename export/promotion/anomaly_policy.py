"""The rule that compares a candidate anomaly detector with the deployed one. It needs no labels. No I/O.

A detector that was trained on a fault raises no alarm on it, and so looks perfect on its own samples. The deployed
detector does raise alarms on them. Only an operator can tell such a fault from a new normal state.
"""

import numpy as np

from export.promotion.policy import PairedPredictions
from export.promotion.scoring import Scorer
from fedbn.task_types.anomaly_detection import NORMAL

_MIN_ALARM_RATE_GAP = 0.1  # two thresholds that were set on few samples can differ by less than this


class AlarmScorer(Scorer):
    def format_score(self, predictions: np.ndarray, targets: np.ndarray) -> str:
        return f"an alarm rate of {100 * predictions.mean():.1f} %"

    def get_refusal_reason(
        self, current_pair: PairedPredictions | None, earlier_pair: PairedPredictions | None, *, is_trusted: bool
    ) -> str | None:
        """Return why the candidate may not replace the deployed model, or None if it may.

        `is_trusted` means that the candidate's data defines what is normal, as in a rollback.
        """
        if current_pair and not is_trusted and self._raises_more_alarms(current_pair.deployed, current_pair.candidate):
            return "the new model was trained on data that the existing file flags as anomalous; check the machine"
        for pair in filter(None, [current_pair] if is_trusted else [current_pair, earlier_pair]):
            is_normal = pair.targets == NORMAL
            if is_normal.any() and self._raises_more_alarms(pair.candidate[is_normal], pair.deployed[is_normal]):
                return "the new model raises clearly more false alarms"
        return None

    def _raises_more_alarms(self, alarms: np.ndarray, baseline_alarms: np.ndarray) -> bool:
        has_gap = alarms.mean() - baseline_alarms.mean() > _MIN_ALARM_RATE_GAP
        return bool(has_gap) and self.is_clearly_better(baseline_alarms, alarms, np.full_like(alarms, NORMAL))
