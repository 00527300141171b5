"""Reruns of one round, in which each client keeps its ledger."""

import itertools

import numpy as np
import pytest

from edge_client.rounds.sum_ledger import SqliteSumLedger
from fedbn.errors import PrivacyError
from fedbn.privacy.secure_aggregation.messages import DeclineError
from tests.support.fakes import make_fake_task, make_server_state
from tests.support.secure_harness import SecureHarness


@pytest.fixture
def start_run(tmp_path):
    run_numbers = itertools.count()

    def start(member_ids, changed_ids="", run_id=None):
        state = make_server_state(make_fake_task(), 3)
        state.metadata.run_id = run_id or str(next(run_numbers))
        updates = {name: ({"w": np.full(3, ord(name) + (name in changed_ids))}, 10, 1) for name in member_ids}
        ledgers = {name: SqliteSumLedger(tmp_path / name / "sums.sqlite") for name in member_ids}
        return SecureHarness(state, updates, ledgers=ledgers)

    return start


def finish_round(harness, absent_ids=""):
    harness.collect_inputs(absent_ids)
    harness.apply_sum()
    return harness.state.weights["w"].tolist()


def assert_declined_as_repeated(harness, absent_ids=""):
    with pytest.raises(DeclineError, match="earlier run") as exception_info:
        finish_round(harness, absent_ids)
    assert exception_info.value.reason == "repeated"


def test_rerun_with_same_members_and_updates_has_same_result(start_run):
    for _ in range(3):
        assert finish_round(start_run("abc")) == pytest.approx([ord("b")] * 3)


def test_rerun_is_accepted_when_every_update_has_changed(start_run):
    finish_round(start_run("abc"))
    assert finish_round(start_run("ab", changed_ids="ab")) == pytest.approx([ord("b") + 0.5] * 3)


@pytest.mark.parametrize(
    ("member_ids", "changed_ids", "absent_ids"),
    [("abc", "", ""), ("abcde", "", ""), ("abce", "", ""), ("abcd", "d", ""), ("abcd", "", "d")],
    ids=["removed", "added", "replaced", "changed update", "dropout"],
)
def test_rerun_is_declined_when_one_member_differs(start_run, member_ids, changed_ids, absent_ids):
    finish_round(start_run("abcd"))
    assert_declined_as_repeated(start_run(member_ids, changed_ids), absent_ids)


def test_rerun_accepts_only_survivors_of_sum_with_dropout(start_run):
    expected = finish_round(start_run("abcd"), absent_ids="d")
    assert_declined_as_repeated(start_run("abcd"))
    assert finish_round(start_run("abc")) == pytest.approx(expected)


def test_unconfirmed_attempt_restricts_only_later_runs(start_run):
    start_run("abc", run_id="a").collect_inputs()
    assert_declined_as_repeated(start_run("ab"))
    assert finish_round(start_run("ab", run_id="a"))


def test_corrupt_ledger_raises_error_with_its_path(tmp_path):
    path = tmp_path / "sums.sqlite"
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(PrivacyError, match=r"sums\.sqlite is corrupt"):
        SqliteSumLedger(path).find_earlier_sum("key", "a")
