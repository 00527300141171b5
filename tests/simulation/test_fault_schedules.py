from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fault_simulator import FaultSchedule, run_fault_schedule


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 2**32).map(FaultSchedule.from_seed))
def test_invariants_hold_for_random_schedules(schedule):
    simulator = run_fault_schedule(schedule)
    assert (
        len(simulator.aggregated_updates) >= (schedule.round_count - simulator.discarded_round_count) * schedule.quorum
    )


@pytest.mark.parametrize(("codec", "secure_aggregation"), [("lossless", False), ("compact", False), ("compact", True)])
def test_final_weights_are_identical_when_any_step_crashes(codec, secure_aggregation):
    schedule = FaultSchedule(
        client_count=2, quorum=2, round_count=2, codec=codec, secure_aggregation=secure_aggregation
    )
    baseline = run_fault_schedule(schedule)
    assert baseline.step_count > 50
    for step in range(1, baseline.step_count + 1):
        crashed = run_fault_schedule(replace(schedule, crash_at_step=step))
        assert crashed.crash_count == 1
        assert crashed.committed_metadata["fingerprint"] == baseline.committed_metadata["fingerprint"]


@pytest.mark.parametrize(("client_count", "quorum"), [(2, 2), (3, 2), (3, 3), (5, 2)])
@pytest.mark.parametrize(("turn_s", "deadline_s"), [(4, 3600), (20, 3)])
def test_every_round_is_aggregated_when_clients_are_never_online_together(client_count, quorum, turn_s, deadline_s):
    schedule = FaultSchedule(
        client_count=client_count, quorum=quorum, round_count=2, turn_s=turn_s, deadline_s=deadline_s
    )
    assert run_fault_schedule(schedule).discarded_round_count == 0


def test_round_closes_without_client_that_drops_out_at_any_step():
    schedule = FaultSchedule(client_count=3, quorum=2, round_count=1, downtimes_s=(15,))
    steps = range(1, run_fault_schedule(schedule).step_count, 2)
    simulators = [run_fault_schedule(replace(schedule, crash_at_step=step)) for step in steps]
    assert {len(simulator.aggregated_updates) for simulator in simulators} == {2, 3}
    assert any(simulator.observer.revealed_key_count for simulator in simulators)


def test_large_fleet_is_averaged_over_several_groups():
    schedule = FaultSchedule(client_count=25, quorum=2, round_count=1)
    assert len(run_fault_schedule(schedule).aggregated_updates) == 25


def test_sampling_selects_clients_per_round_and_covers_all_clients():
    schedule = FaultSchedule(client_count=5, quorum=2, uses_sampling=True, round_count=20)
    updates = run_fault_schedule(schedule).aggregated_updates
    assert len(updates) == 40
    assert len({update.client_id for update in updates}) == 5


def test_straggler_is_excluded_but_receives_final_weights_when_it_misses_every_deadline():
    schedule = FaultSchedule(seed=1, client_count=3, quorum=2, straggler_slowdown=100, deadline_s=2)
    assert {update.client_id for update in run_fault_schedule(schedule).aggregated_updates} == {"d0", "d1"}
