"""Each mutation injects one bug, and the simulator must report the specific invariant that the bug violates."""

import pytest
from msgspec.structs import replace

from coordinator.aggregation import update_buffer
from coordinator.rounds.plain import PlainRound
from coordinator.rounds.round import Round
from coordinator.rounds.secure import SecureRound
from coordinator.rounds.state_machine import CoordinatorStateMachine, SaveCheckpoint
from edge_client.rounds.secure import SecureParticipant
from edge_client.state.backends import MemoryStorage
from edge_client.state.store import ClientStore
from tests.support.fakes import FakeTrainer
from tests.support.fault_simulator import FaultSchedule, run_fault_schedule
from tests.support.invariants import Invariant, InvariantError


def close_round_without_quorum(monkeypatch):
    monkeypatch.setattr(PlainRound, "can_close", lambda self, now: len(self.updates) > 0)


def keep_round_open_forever(monkeypatch):
    monkeypatch.setattr(Round, "can_close", lambda self, now: False)


def ignore_sample_counts(monkeypatch):
    monkeypatch.setattr(update_buffer, "cap_sample_count", lambda *_: 1)


def announce_version_before_commit(monkeypatch):
    flush_actions = CoordinatorStateMachine._flush_actions

    def flush_checkpoint_last(self, now):
        return sorted(flush_actions(self, now), key=lambda action: isinstance(action, SaveCheckpoint))

    monkeypatch.setattr(CoordinatorStateMachine, "_flush_actions", flush_checkpoint_last)


def skip_local_state_restore(monkeypatch):
    monkeypatch.setattr(FakeTrainer, "restore_local_state", lambda self, tensors: None)


def treat_every_update_as_aggregated(monkeypatch):
    load_residual = ClientStore.load_residual

    def load_pending_residual(self, last_aggregated_base):
        return load_residual(self, self.metadata.update and self.metadata.update.base_fingerprint)

    monkeypatch.setattr(ClientStore, "load_residual", load_pending_residual)


def skip_session_commit(monkeypatch):
    monkeypatch.setattr(MemoryStorage, "write_session", lambda self, session: None)


def skip_survivor_commit(monkeypatch):
    monkeypatch.setattr(SecureRound, "_encode_aggregation", lambda self: b"")


def reuse_self_mask_seed(monkeypatch):
    open_session = SecureParticipant._open_session
    monkeypatch.setattr(
        SecureParticipant,
        "_open_session",
        lambda self, *args: replace(open_session(self, *args), self_mask_seed=self.client_id.encode().ljust(32)),
    )


def reveal_both_kinds_of_share(monkeypatch):
    reveal_shares = SecureParticipant._reveal_shares

    def reveal_all_shares(self, session, signatures):
        key_shares = {peer_id: pair[32:] for peer_id, pair in session.peer_shares.items()}
        return replace(reveal_shares(self, session, signatures), key_shares=key_shares)

    monkeypatch.setattr(SecureParticipant, "_reveal_shares", reveal_all_shares)


def start_second_sum_without_one_client(monkeypatch):
    open_session, finish_round = SecureParticipant._open_session, SecureRound._finish_round

    def open_session_despite_confirmation(self, session, request):
        return open_session(self, session and replace(session, survivor_ids=frozenset()), request)

    def restart_without_first_client(self):
        if "d0" not in self.updates or len(self.updates) == self._config.min_clients:
            return finish_round(self)
        self.update_selection = lambda client, now, **options: (
            client.client_id == "d0" or SecureRound.update_selection(self, client, now, **options)
        )
        self.get_request = lambda client_id: None if client_id == "d0" else SecureRound.get_request(self, client_id)
        self._start_attempt(self.opened_at)
        return None

    monkeypatch.setattr(SecureParticipant, "_open_session", open_session_despite_confirmation)
    monkeypatch.setattr(SecureRound, "_finish_round", restart_without_first_client)


@pytest.mark.parametrize(
    ("apply_mutation", "expected_invariant"),
    [
        (close_round_without_quorum, Invariant.QUORUM),
        (keep_round_open_forever, Invariant.TERMINATION),
        (ignore_sample_counts, Invariant.WEIGHTED_MEAN),
        (announce_version_before_commit, Invariant.VERSION_COMMITTED_FIRST),
        (skip_local_state_restore, Invariant.LOCAL_STATE_CONTINUITY),
        (treat_every_update_as_aggregated, Invariant.ERROR_FEEDBACK),
        (skip_session_commit, Invariant.SESSION_COMMITTED_FIRST),
        (skip_survivor_commit, Invariant.SURVIVORS_COMMITTED_FIRST),
        (reuse_self_mask_seed, Invariant.SINGLE_USE_MASK),
        (reveal_both_kinds_of_share, Invariant.SINGLE_SHARE_KIND),
        (start_second_sum_without_one_client, Invariant.SINGLE_SUM),
    ],
)
def test_simulator_reports_invariant_violated_by_mutation(apply_mutation, expected_invariant, monkeypatch):
    apply_mutation(monkeypatch)
    with pytest.raises(InvariantError) as exception_info:
        for seed in range(200):
            run_fault_schedule(FaultSchedule.from_seed(seed))
    assert exception_info.value.invariant is expected_invariant
