import io
import re

import numpy as np
import pytest

from coordinator.rounds.state_machine import CoordinatorStateMachine
from tests.support.coordinator_harness import COORDINATOR_NONCE, CoordinatorHarness, make_harness_with_three_updates
from tests.support.fakes import make_fake_task


@pytest.mark.parametrize(
    ("update_fields", "max_influence", "expected_log"),
    [
        ({"delta": [0, 1e6], "sample_count": 100}, 0.25, "scaled down"),
        ({"delta": [0, 1], "sample_count": 10**9}, 0.25, "sample count .* reduced to 100"),
        ({"delta": [0, 1e6], "sample_count": 10**9}, 0.25, "sample count .* reduced to 100.*scaled down"),
        ({"delta": [0, 1], "sample_count": 5000, "step_count": 4}, 0.31, None),
    ],
)
def test_clipping_bounds_influence_of_one_faulty_client(update_fields, max_influence, expected_log, caplog):
    harness = make_harness_with_three_updates()
    harness.send_update("faulty", **update_fields)
    harness.advance_time()
    correct_component, faulty_component = harness.state.weights["w"]
    assert 0 < faulty_component <= max_influence
    assert correct_component >= 1 - max_influence
    assert list(harness.get_client_errors()) == (["faulty"] if expected_log else [])
    assert expected_log is None or re.search(f"faulty: .*{expected_log}", caplog.text)


def run_round(updates, base_norm):
    """Return the change of the weights and the client errors. Each update is (delta, sample count, step count)."""
    harness = CoordinatorHarness(make_fake_task(min_clients=len(updates)))
    harness.state.weights["w"][1] = base_norm
    harness.state_machine = CoordinatorStateMachine(harness.state, io.BytesIO(), COORDINATOR_NONCE, 0)
    for index, (delta, sample_count, step_count) in enumerate(updates):
        harness.send_update(f"d{index}", delta, sample_count=sample_count, step_count=step_count)
    harness.advance_time()
    return harness.state.weights["w"] - [0, base_norm], harness.get_client_errors()


@pytest.mark.parametrize(
    ("updates", "base_norm", "expected_sample_counts"),
    [
        pytest.param([([1e-4, 0], 100, 4), ([0, 1], 100, 4)], 0, [100, 100], id="norms 0.0001 and 1"),
        pytest.param([([0.05, 0], 8000, 1), ([0, 5], 8000, 250)], 1, [33, 8000], id="1 step and 250 steps"),
        pytest.param([([0.3, 0], 300, 10), ([0, 9.3], 300, 10)], 15, [300, 300], id="one site has the fault data"),
        pytest.param([([0, 0], 50, 2), ([0, 2], 50, 2)], 1, [50, 50], id="one site has converged"),
        pytest.param([([1, 0], 12, 1), ([0, 40], 90_000, 2813)], 5, [12, 90_000], id="7,500 times the samples"),
        pytest.param(
            [([0.01, 0], 64, 2), ([0.02, 0], 64, 2), ([0, 80], 64, 2)], 100, [64, 64, 64], id="two idle sites of three"
        ),
    ],
)
def test_correct_updates_count_in_full_in_small_fleet(updates, base_norm, expected_sample_counts):
    change, errors = run_round(updates, base_norm)
    expected = np.average([delta for delta, _, _ in updates], axis=0, weights=expected_sample_counts)
    np.testing.assert_allclose(change, expected, rtol=1e-5)
    assert errors == {}


@pytest.mark.parametrize("correct_count", [1, 2])
@pytest.mark.parametrize("correct_norm", [0, 1e-4, 1])
@pytest.mark.parametrize(
    "faulty_update", [([0, 100], 100, 4), ([0, 1e15], 100, 4), ([0, 1e4], 100, 10**9), ([0, 1e4], 10**9, 10**9)]
)
def test_faulty_update_is_reduced_to_correct_norm_in_small_fleet(correct_count, correct_norm, faulty_update):
    change, errors = run_round([*[([correct_norm, 0], 100, 4)] * correct_count, faulty_update], base_norm=15)
    expected = np.array([correct_count, 1]) * correct_norm / (correct_count + 1)
    np.testing.assert_allclose(change, expected, rtol=1e-5, atol=1e-6)
    assert list(errors) == [f"d{correct_count}"]


def test_single_update_is_compared_with_earlier_rounds():
    harness = CoordinatorHarness(make_fake_task(min_clients=1))
    for client_id in "ab":
        harness.send_update(client_id, [1, 0])
    harness.advance_time()
    harness.send_status("a", activity="left")
    harness.send_update("b", [0, 1e6])
    assert harness.state.weights["w"].tolist() == pytest.approx([1, 1])
