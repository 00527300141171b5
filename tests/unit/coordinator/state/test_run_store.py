import pytest

from coordinator.state import run_store
from coordinator.state.checkpoint import to_checkpoint
from fedbn.errors import FedbnError
from tests.support.fakes import make_fake_task, make_server_state


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    """A state directory with version 0 of a run of `make_fake_task(count=3)`."""
    task = make_fake_task(count=3)
    state = make_server_state(task, size=2)
    monkeypatch.setattr(run_store, "build_initial_weights", lambda *_: (state.manifest, state.weights))
    run_store.start_run(tmp_path, task, None, None)
    return tmp_path


def test_resume_run_adopts_changed_rounds_table(state_dir):
    _, state = run_store.resume_run(state_dir, make_fake_task(count=5))
    assert state.manifest.task.rounds.count == 5


def test_resume_run_names_changed_key_and_both_values(state_dir):
    task = make_fake_task(count=5).with_overrides(train={"batch_size": 8})
    with pytest.raises(FedbnError, match=r": train\.batch_size is 8 in the task file but 32 in the checkpoint;"):
        run_store.resume_run(state_dir, task)


def test_fixbn_statistics_stay_frozen_when_run_is_extended_twice(tmp_path, monkeypatch):
    state = make_server_state(make_fake_task("fixbn", count=4), size=2)
    monkeypatch.setattr(run_store, "build_initial_weights", lambda *_: (state.manifest, state.weights))
    run_store.start_run(tmp_path, state.manifest.task, None, None)
    for round_count in (20, 20, 40):
        _, resumed = run_store.resume_run(tmp_path, make_fake_task("fixbn", count=round_count))
        assert [len(resumed.manifest.get_update_layout(number)) for number in (2, 3, 5)] == [3, 1, 1]


def test_resume_run_keeps_retraining_rounds_unless_count_changes(state_dir):
    checkpoints, state = run_store.resume_run(state_dir, make_fake_task(count=3))
    state.metadata.version = 6
    state.reset_schedule(retraining_round_count=3)
    checkpoints.save(*to_checkpoint(state, state.manifest.to_bytes()))
    assert run_store.resume_run(state_dir, make_fake_task(count=3, deadline_s=5))[1].final_version == 9
    with pytest.raises(FedbnError, match="6 rounds are already complete"):
        run_store.resume_run(state_dir, make_fake_task(count=4))
    assert run_store.resume_run(state_dir, make_fake_task(count=7))[1].final_version == 7
