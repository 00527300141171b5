import pytest

from coordinator.state.early_stopping import EarlyStopping
from coordinator.state.records import ClientRoundRecord, RoundRecord
from fedbn.config.data import DataConfig


@pytest.mark.parametrize(
    ("target_keys", "expected_counts"), [({"classes": ["a", "b"]}, [0, 1, 1, 0]), ({"targets": ["y"]}, [0, 0, 0, 1])]
)
def test_improvement_uses_sample_weighted_mean_and_metric_direction(target_keys, expected_counts):
    task_type = DataConfig.model_validate({"kind": "table", "features": ["x"], **target_keys}).get_task_type()
    name, early_stopping, counts = f"validation_{task_type.primary_metric}", EarlyStopping(), []
    for large_client_metrics, small_client_metrics in [
        ({name: 50}, {name: 50}),
        ({name: 45}, {name: 70}),  # the weighted mean falls, and the plain mean rises
        ({}, {}),
        ({name: 60}, {}),
    ]:
        clients = [
            ClientRoundRecord("a", 900, 0.9, large_client_metrics, 0, 0),
            ClientRoundRecord("b", 100, 0.1, small_client_metrics, 0, 0),
        ]
        early_stopping.add_round(RoundRecord(1, 1.0, 0, 0, clients), task_type)
        counts.append(early_stopping.rounds_without_improvement)
    assert counts == expected_counts
