import pytest

from tests.support.coordinator_harness import CoordinatorHarness
from tests.support.fakes import make_fake_task


def test_round_stays_open_after_deadline_and_selects_late_joiner_when_quorum_is_missing():
    harness = CoordinatorHarness(make_fake_task(min_clients=2, deadline_s=5, silence_s=10))
    harness.send_update("a", [1, 0])
    harness.send_status("timed-out")
    harness.advance_time(60)
    assert harness.send_status("a")[0].note == "round 1 is waiting for 1 more device (min_clients is 2)"
    assert harness.send_status("late-joiner")[0].budget_s == pytest.approx(3.5)
    harness.send_update("late-joiner", [1, 0])
    assert [record.client_id for record in harness.round_records[0].client_records] == ["a", "late-joiner"]
