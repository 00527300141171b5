import numpy as np

from fedbn.methods.fbn import FBN


class RobustFBN(FBN):
    """FBN with a robust aggregation rule, which bounds the effect of a minority of faulty statistics.

    Counts are ignored, because a faulty client could inflate its count. Weights are averaged as in FedAvg.
    """

    option_keys = ("rule", "nnm", "faulty_share")
    can_sum_statistics = False

    def aggregate_rows(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        # The epsilon keeps a product such as 0.29 * 100 from being truncated to 28.
        faulty_count = min(int(self.config.faulty_share * len(rows) + 1e-9), (len(rows) - 1) // 2)
        if self.config.nnm and faulty_count:
            rows = _mix_nearest_neighbors(rows, len(rows) - faulty_count)
        if self.config.rule == "median":
            return np.median(rows, axis=0)
        return np.sort(rows, axis=0)[faulty_count : len(rows) - faulty_count].mean(axis=0)


def _mix_nearest_neighbors(rows: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Replace each row with the mean of its `neighbor_count` nearest rows, which include the row itself."""
    return np.stack([rows[np.argsort(((rows - row) ** 2).sum(axis=1))[:neighbor_count]].mean(axis=0) for row in rows])
