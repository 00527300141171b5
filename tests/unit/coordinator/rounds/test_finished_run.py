import pytest

from coordinator.state.checkpoint import from_checkpoint, to_checkpoint
from tests.support.coordinator_harness import CoordinatorHarness
from tests.support.fakes import make_fake_task


def finish_run(**rounds):
    harness = CoordinatorHarness(make_fake_task(count=1, **rounds))
    for client_id in "ab":
        harness.send_update(client_id, [1, 0])
    harness.advance_time()
    return harness


def send_done_status(harness, client_id, **fields):
    defaults = {"activity": "done", "weights_fingerprint": harness.state.metadata.fingerprint, "changed_fraction": 0.0}
    return harness.send_status(client_id, **defaults | fields)


@pytest.mark.parametrize(
    ("rounds", "fields_a", "fields_b", "expected_final_version"),
    [
        ({}, {"changed_fraction": 0.1}, {}, 2),
        ({"retrain_count": 5}, {"changed_fraction": 1.0}, {}, 6),
        ({"retrain_count": 0}, {"changed_fraction": 1.0}, {}, 1),
        ({}, {"changed_fraction": 0.09}, {"changed_fraction": 0.09}, 1),
        ({}, {"changed_fraction": 1.0}, {"activity": "left"}, 1),
        ({}, {"changed_fraction": 1.0}, {"can_train": False}, 1),
        ({}, {"changed_fraction": 1.0, "weights_fingerprint": "0"}, {}, 1),
        ({"min_clients": 1}, {"changed_fraction": 1.0}, {"changed_fraction": None}, 1),
        ({"min_clients": 1}, {"changed_fraction": 1.0}, {"activity": "idle", "error": "disk"}, 2),
    ],
)
def test_retraining_needs_enough_change_and_quorum_of_followers(rounds, fields_a, fields_b, expected_final_version):
    harness = finish_run(**rounds)
    send_done_status(harness, "a", **fields_a)
    send_done_status(harness, "b", **fields_b)
    assert harness.state_machine.start_retraining_if_due(2) == (expected_final_version > 1)
    restored_state = from_checkpoint(*to_checkpoint(harness.state, harness.state_machine.manifest_bytes))
    assert restored_state.final_version == expected_final_version


def test_client_that_is_offline_during_retraining_lacks_the_new_final_model():
    harness = finish_run(min_clients=1)
    send_done_status(harness, "a", changed_fraction=1.0)
    send_done_status(harness, "b")
    harness.send_status("b", activity="left")
    assert harness.state_machine.finished_run.get_unfinished_ids() == []
    assert harness.state_machine.start_retraining_if_due(1)
    (directive,) = harness.send_status("a")
    assert (directive.finished, directive.retraining_cycle) == (False, (2, 1))
    harness.send_update("a", [1, 0])
    assert harness.state_machine.finished_run.get_unfinished_ids() == ["a", "b"]
