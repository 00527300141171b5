"""A second run of a pretrained task, by clients that keep their sum ledgers."""

import collections

from edge_client.rounds.outbox import Outbox
from edge_client.rounds.sum_ledger import SumLedger
from fedbn_sim import simulator
from tests.support.pretrained import make_backbone, make_pretrained_task
from tests.support.trainers import make_stripe_dataset


def test_local_heads_are_averaged_when_rerun_without_one_client_omits_closed_form_round(tmp_path, monkeypatch):
    ledgers = collections.defaultdict(SumLedger)
    monkeypatch.setattr(simulator, "Outbox", lambda client_id, **_: Outbox(client_id, ledger=ledgers[client_id]))
    task = make_pretrained_task(tmp_path, rounds={"count": 2}, train={"lr": 1e-9})
    results = [
        simulator.run_simulation(
            task.with_overrides(seed=seed), {name: make_stripe_dataset(name) for name in names}, model=make_backbone
        )
        for seed, names in enumerate(["abc", "ab"])
    ]
    assert [[len(record.client_records) for record in item.round_records] for item in results] == [[3, 3], [0, 2]]
    assert results[1].metrics["a"]["accuracy"] > 90
