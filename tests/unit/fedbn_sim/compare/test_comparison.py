import pytest

from fedbn.task import parse_task
from fedbn_sim.compare.comparison import Comparison, VariantResult
from fedbn_sim.compare.trial import TrialResult
from fedbn_sim.compare.variants import parse_variants
from tests.support.tasks import make_image_task

TASKS_BY_METRIC = {
    "accuracy": make_image_task(),
    "rmse": parse_task({"data": {"kind": "table", "features": ["x"], "targets": ["y"]}, "model": {"name": "mlp"}}),
}


def make_variant_result(variant, validation_values):
    """The test metric is the negated validation metric, so selecting on it would give the opposite ranking."""
    bytes_up, shares_norm = int(variant.label != "local"), variant.label == "fedavg"
    trial_results = [
        TrialResult({"a": -value}, {"a": value}, bytes_up=bytes_up, shares_norm=shares_norm)
        for value in validation_values
    ]
    return VariantResult(variant, trial_results)


@pytest.mark.parametrize(
    ("metric_name", "validation_values", "expected_label"),
    [
        ("accuracy", {"fedavg": (90, 91), "fedbn": (80, 81), "local": (70, 71)}, "fedavg"),
        ("accuracy", {"fedavg": (90, 92), "fedbn": (90, 91), "local": (70, 71)}, "fedbn"),
        ("accuracy", {"fedbn": (90, 92), "local": (90, 91), "centralised": (99, 99)}, "local"),
        ("rmse", {"fedbn": (1, 1.1), "local": (2, 2.1)}, "fedbn"),
    ],
)
def test_recommendation_selects_on_validation_and_breaks_ties_by_privacy(
    metric_name, validation_values, expected_label
):
    task = TASKS_BY_METRIC[metric_name]
    variants = parse_variants(",".join(validation_values), task)
    results = [make_variant_result(variant, validation_values[variant.label]) for variant in variants]
    result, message = Comparison(task, metric_name, results).recommend_variant()
    assert result.variant.label == expected_label
    assert ("--share-norm" in message) == (expected_label == "fedavg")
