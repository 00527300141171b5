"""Rounds in which secure aggregation cannot finish as it started."""

import io

import pytest
from msgspec.structs import replace

from coordinator.rounds.state_machine import CoordinatorStateMachine, SaveCheckpoint
from edge_client.rounds.secure import SecureParticipant
from fedbn.errors import FedbnError
from fedbn.privacy.secure_aggregation.group import split_into_groups
from fedbn.privacy.secure_aggregation.messages import ConfirmSurvivors, MaskedInput, MaskInput, ShareKeys, Unmask
from tests.support.fakes import make_fake_task, make_server_state
from tests.support.fault_simulator import (
    LIVENESS_TIMEOUT_S,
    FaultSchedule,
    FaultSimulator,
    SimulatedCrash,
    run_fault_schedule,
)


def crash_once_at_request(monkeypatch, client_ids, request_type):
    answer_request, remaining_ids = SecureParticipant.answer_request, set(client_ids)

    def answer_or_crash(self, session, request):
        if self.client_id in remaining_ids and isinstance(request, request_type):
            remaining_ids.remove(self.client_id)
            raise SimulatedCrash
        return answer_request(self, session, request)

    monkeypatch.setattr(SecureParticipant, "answer_request", answer_or_crash)


def get_contributors(simulator, round_number):
    return [update.client_id for update in simulator.aggregated_updates if update.round_number == round_number]


@pytest.mark.parametrize("request_type", [ShareKeys, MaskInput])
def test_attempt_restarts_with_remaining_quorum_when_majority_drops_out(request_type, monkeypatch):
    crash_once_at_request(monkeypatch, ["d0", "d1", "d2"], request_type)
    simulator = run_fault_schedule(FaultSchedule(client_count=5, quorum=2, round_count=1, downtimes_s=(60,)))
    assert get_contributors(simulator, 1) == ["d3", "d4"]


@pytest.mark.parametrize(("deadline_s", "expected_count"), [(3600, 5), (10, 0)])
def test_fixed_survivor_sum_is_unmasked_or_discarded_when_majority_drops_out(deadline_s, expected_count, monkeypatch):
    crash_once_at_request(monkeypatch, ["d0", "d1", "d2"], ConfirmSurvivors)
    schedule = FaultSchedule(client_count=5, quorum=2, round_count=2, deadline_s=deadline_s, downtimes_s=(60,))
    simulator = run_fault_schedule(schedule)
    assert len(get_contributors(simulator, 1)) == expected_count
    assert len(get_contributors(simulator, 2)) >= 2


def test_seeds_are_rebuilt_without_liveness_timeout_when_survivors_crash_before_revealing(monkeypatch):
    crash_once_at_request(monkeypatch, ["d0", "d1"], Unmask)
    simulator = run_fault_schedule(FaultSchedule(client_count=5, quorum=2, round_count=1, downtimes_s=(60,)))
    assert len(get_contributors(simulator, 1)) == 5
    assert simulator.committed_at < LIVENESS_TIMEOUT_S


def test_client_is_logged_and_excluded_when_its_masked_input_is_malformed(monkeypatch, caplog):
    mask_input = SecureParticipant._mask_input

    def truncate_input(self, session):
        return MaskedInput(b"", b"") if self.client_id == "d1" else mask_input(self, session)

    monkeypatch.setattr(SecureParticipant, "_mask_input", truncate_input)
    assert get_contributors(run_fault_schedule(FaultSchedule(quorum=2, round_count=1)), 1) == ["d0", "d2"]
    assert "d1: its update for round 1 was rejected: its masked input has 0 bytes" in caplog.text


def test_coordinator_stops_with_unchanged_weights_when_every_sum_is_invalid(monkeypatch, caplog):
    mask_input = SecureParticipant._mask_input

    def mask_with_wrong_seed(self, session):
        return mask_input(self, replace(session, self_mask_seed=bytes(32)) if self.client_id == "d1" else session)

    monkeypatch.setattr(SecureParticipant, "_mask_input", mask_with_wrong_seed)
    simulator = FaultSimulator(FaultSchedule(quorum=2, round_count=5, deadline_s=10))
    with pytest.raises(FedbnError, match="3 consecutive rounds were invalid"):
        simulator.run()
    assert not simulator.committed_tensors["weights/w"].any()
    assert "discarding the sum of d0, d1, d2: the masks did not cancel" in caplog.text


@pytest.mark.parametrize(("client_count", "expected_count"), [(2, 0), (3, 3), (4, 3), (5, 5)])
def test_rerun_sums_repeated_updates_only_with_their_earlier_group(client_count, expected_count, caplog):
    earlier_run = run_fault_schedule(FaultSchedule(client_count=3, quorum=3, round_count=1))
    simulator = run_fault_schedule(FaultSchedule(client_count=client_count, quorum=2, round_count=2), earlier_run)
    assert get_contributors(simulator, 1) == [f"d{index}" for index in range(expected_count)]
    assert len(get_contributors(simulator, 2)) == client_count
    assert ("round 1: leaving out" in caplog.text) == (expected_count < client_count)


def test_restored_sum_is_discarded_when_min_clients_was_raised():
    simulator = run_fault_schedule(FaultSchedule(client_count=2, quorum=2, round_count=1))
    state = make_server_state(make_fake_task(min_clients=3), 300)
    coordinator = CoordinatorStateMachine(state, io.BytesIO(), "0", 0, simulator._saved_aggregation)
    (record,) = [action.record for action in coordinator.handle_tick(2) if isinstance(action, SaveCheckpoint)]
    assert record.client_records == []


def test_coordinator_rejects_min_clients_above_limit():
    with pytest.raises(FedbnError, match="min_clients is 101, but secure aggregation supports at most 100"):
        run_fault_schedule(FaultSchedule(quorum=101))


@pytest.mark.parametrize(("min_clients", "min_size", "max_size"), [(2, 8, 15), (20, 25, 49), (100, 125, 249)])
def test_group_size_is_bounded_for_any_fleet_size(min_clients, min_size, max_size):
    for client_count in [*range(min_size, 3 * min_size), 20_000]:
        client_ids = [f"d{index}" for index in range(client_count)]
        groups = split_into_groups(client_ids, min_clients)
        assert sorted(client_id for group in groups for client_id in group) == sorted(client_ids)
        assert min_size <= min(map(len, groups)) <= max(map(len, groups)) <= max_size
