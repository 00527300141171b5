import errno
import shutil

import numpy as np
import pytest

from coordinator.state.initial_weights import build_initial_weights
from edge_client.rounds.job_errors import JobError
from edge_client.rounds.jobs import ApplyDownloadJob, FinalizeJob, OpenStoreJob, PrepareJob, TrainJob
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.privacy_budget import PrivacyBudget
from edge_client.rounds.state_machine import ClientStateMachine
from edge_client.rounds.worker import Worker
from edge_client.state.backends import FileStorage
from edge_client.state.data_content import DataContent
from edge_client.state.metadata import SourcePaths
from edge_client.state.privacy_ledger import PrivacyLedger
from fedbn.codecs.lossless import encode_snapshot
from fedbn.errors import FedbnError
from fedbn.privacy.accountant import compute_epsilon
from fedbn.protocol import DownloadDescriptor, Status, decode_message
from fedbn.task import parse_task
from fedbn.tensors import compute_fingerprint
from fedbn.transfer import Blob
from fedbn_sim.simulator import run_simulation
from tests.support.trainers import make_client_datasets, make_mlp, make_trainer

PLAIN_TASK = parse_task(
    {
        "data": {"kind": "table", "features": list("abcd"), "classes": list("xyz")},
        "model": {"name": "custom"},
        "rounds": {"count": 3},
    }
)
TASK = PLAIN_TASK.with_overrides(privacy={"epsilon": 4})


class Device:
    """Runs a worker's jobs. Each method call starts a new worker on the same directory, as a restart does."""

    def __init__(self, directory):
        self.directory = directory
        self.ledger = PrivacyLedger(directory / "ledger.json")
        self.max_epsilon = None
        self.measured_keys = {}

    def run_jobs(self, *jobs, run_id="1"):
        worker = Worker(
            lambda run_id: FileStorage(self.directory / run_id),
            make_trainer,
            Outbox("a"),
            share_norm=False,
            sources=SourcePaths(),
            load_content=lambda task: DataContent("", np.empty(0, np.uint64), self.measured_keys),
            privacy_budget=PrivacyBudget(self.ledger, self.max_epsilon),
        )
        return [worker.run_job(job, lambda *_: True) for job in (OpenStoreJob(run_id), *jobs)][-1]

    def train_round(self, round_number, task=TASK, run_id="1"):
        """Return the epsilon that the update reports."""
        manifest, weights = build_initial_weights(task, make_mlp)
        fingerprint = compute_fingerprint(round_number - 1, weights)
        payloads = {"manifest": manifest.to_bytes(), "snapshot": encode_snapshot(manifest.shared_layout, weights)}
        download_jobs = [
            ApplyDownloadJob(
                DownloadDescriptor(
                    kind=kind,
                    descriptor=Blob.from_bytes(payload).descriptor,
                    version=round_number - 1,
                    result_fingerprint=fingerprint,
                ),
                payload,
            )
            for kind, payload in payloads.items()
        ]
        state = self.run_jobs(*download_jobs, PrepareJob(), TrainJob(round_number, fingerprint, "", 60), run_id=run_id)
        return state.update.metrics.get("epsilon")

    def compute_spent_epsilon(self):
        return compute_epsilon([(charge.mechanism, charge.step_count) for charge in self.ledger.read_charges()], 1e-5)


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_run_spends_its_epsilon_across_restarts_and_an_extension(device):
    device.max_epsilon = 4
    epsilons = [device.train_round(round_number) for round_number in (1, 2, 3)]
    assert epsilons[0] < epsilons[1] < epsilons[2] == device.compute_spent_epsilon()
    assert 3.95 < epsilons[2] <= 4

    device.max_epsilon = None
    extended_task = TASK.with_overrides(rounds={"count": 6})
    with pytest.raises(JobError, match=r"raise privacy\.epsilon"):
        device.train_round(4, extended_task)
    extended_task = extended_task.with_overrides(privacy={"epsilon": 5})
    epsilons = [device.train_round(round_number, extended_task) for round_number in (4, 5, 6)]
    assert 4.95 < epsilons[-1] == device.compute_spent_epsilon() <= 5


def test_private_run_rejects_task_without_epsilon(device):
    device.train_round(1)
    with pytest.raises(JobError, match="no longer has differential privacy"):
        device.train_round(2, PLAIN_TASK)


def test_max_epsilon_limits_all_runs_together(device):
    device.max_epsilon = 4.6
    for round_number in (1, 2, 3):
        device.train_round(round_number)
    shutil.rmtree(device.directory / "1")
    device.train_round(1, run_id="2")
    with pytest.raises(JobError, match=r"above --max-epsilon 4\.6") as exception_info:
        device.train_round(2, run_id="2")
    assert (exception_info.value.code, exception_info.value.is_fatal) == ("privacy", True)
    metrics = device.run_jobs(PrepareJob(is_run_finished=True), FinalizeJob(), run_id="2").metrics
    assert metrics["epsilon"] < 4 < metrics["total_epsilon"] == device.compute_spent_epsilon() <= 4.6


def test_large_delta_does_not_weaken_max_epsilon(device):
    device.max_epsilon = 4
    with pytest.raises(JobError, match="above --max-epsilon"):
        device.train_round(1, TASK.with_overrides(rounds={"count": 1}, privacy={"delta": 1e-3}))


def test_failed_commit_costs_nothing(device, monkeypatch):
    monkeypatch.setattr(FileStorage, "save", raise_disk_full)
    with pytest.raises(JobError):
        device.train_round(1)
    assert device.ledger.read_charges() == []


def test_committed_update_is_charged_once_before_it_is_offered(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PrivacyLedger, "add_charge", raise_disk_full)
        with pytest.raises(JobError):
            device.train_round(1)
        with pytest.raises(JobError):
            device.run_jobs()
    for _ in range(2):
        assert device.run_jobs().update is not None
        assert len(device.ledger.read_charges()) == 1


def test_round_that_is_repeated_after_losing_the_store_is_charged_again(device):
    first_epsilon = device.train_round(1)
    shutil.rmtree(device.directory / "1")
    epsilons = [device.train_round(round_number) for round_number in (1, 2, 3)]
    assert first_epsilon < epsilons[0] < epsilons[-1] <= 4
    assert len(device.ledger.read_charges()) == 4


def test_update_is_withheld_if_a_concurrent_run_has_spent_the_budget(device, monkeypatch):
    device.max_epsilon, original_save = 4.5, FileStorage.save

    def save_after_other_run(*arguments):
        monkeypatch.undo()
        device.train_round(3, run_id="2")
        original_save(*arguments)

    monkeypatch.setattr(FileStorage, "save", save_after_other_run)
    with pytest.raises(JobError, match="above --max-epsilon"):
        device.train_round(3)
    assert [charge.run_id for charge in device.ledger.read_charges()] == ["2"]


def test_corrupt_ledger_is_not_treated_as_empty(device):
    device.train_round(1)
    device.ledger.path.write_bytes(device.ledger.path.read_bytes()[:-5])
    with pytest.raises(JobError, match="is corrupt"):
        device.train_round(2)


def test_max_epsilon_refuses_task_without_differential_privacy(device):
    device.max_epsilon = 8
    with pytest.raises(JobError, match="no differential privacy"):
        device.train_round(1, PLAIN_TASK)


def test_state_from_a_round_without_differential_privacy_is_refused(device):
    device.train_round(1, PLAIN_TASK)
    with pytest.raises(JobError, match="without differential privacy"):
        device.train_round(2)


def test_measured_pixel_range_is_refused(device):
    device.measured_keys = {"pixel_range": [0, 4095]}
    with pytest.raises(JobError, match="set pixel_range"):
        device.train_round(1)


@pytest.mark.parametrize("max_epsilon", [0, float("nan"), float("inf")])
def test_invalid_max_epsilon_is_refused(max_epsilon):
    with pytest.raises(FedbnError, match="positive finite"):
        PrivacyBudget(max_epsilon=max_epsilon)


@pytest.mark.parametrize("task", [TASK, PLAIN_TASK], ids=["private", "plain"])
def test_statuses_have_counts_and_metrics_only_without_differential_privacy(task, monkeypatch):
    statuses, build_publish = [], ClientStateMachine._build_publish

    def record_status(state_machine, message):
        state_machine._is_following = True
        publish = build_publish(state_machine, message)
        if isinstance(decoded := decode_message(publish.payload), Status):
            statuses.append(decoded)
        return publish

    monkeypatch.setattr(ClientStateMachine, "_build_publish", record_status)
    result = run_simulation(task, make_client_datasets(a=24, b=37), model=make_mlp)
    updates = [status.update for status in statuses if status.update]
    is_private = task is TASK
    assert "train_accuracy" in result.metrics["a"]
    assert {update.sample_count for update in updates} == ({1} if is_private else {24, 37})
    assert ({name for update in updates for name in update.metrics} == {"epsilon"}) == is_private
    assert any(status.metrics for status in statuses) != is_private
    assert any(status.changed_fraction is not None for status in statuses) != is_private
