from coordinator.rounds import client_manager
from fedbn.protocol import Refusal
from tests.support.coordinator_harness import (
    CLIENT_NONCE,
    COORDINATOR_NONCE,
    CoordinatorHarness,
    make_harness_with_three_updates,
)
from tests.support.fakes import FAKE_RUN_ID, make_fake_task


def test_client_error_is_cleared_after_two_aggregated_updates():
    harness = CoordinatorHarness(make_fake_task(min_clients=1, count=5))
    harness.send_status("a", error="memory")
    harness.advance_time()
    ids_with_errors = []
    for _ in range(2):
        harness.send_update("a", [1, 0])
        ids_with_errors.append(list(harness.get_client_errors()))
    assert (len(harness.round_records), ids_with_errors) == (2, [["a"], []])


def test_client_is_rejected_when_max_clients_is_reached(monkeypatch):
    monkeypatch.setattr(client_manager, "MAX_CLIENTS", 3)
    expected = Refusal(run_id=FAKE_RUN_ID, nonce=COORDINATOR_NONCE, recipient_nonce=CLIENT_NONCE, reason="full")
    assert make_harness_with_three_updates().send_status("d") == [expected]
