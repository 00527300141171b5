import dataclasses

import numpy as np
import pytest

from edge_client.rounds.job_errors import JobError
from edge_client.rounds.jobs import ApplyDownloadJob, OpenStoreJob, PrepareJob, TrainJob
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.worker import Worker
from edge_client.state.backends import MemoryStorage
from edge_client.state.metadata import SourcePaths
from fedbn.codecs.lossless import encode_snapshot
from fedbn.manifest import Manifest
from fedbn.protocol import DownloadDescriptor
from fedbn.tensors import compute_fingerprint
from fedbn.transfer import Blob
from tests.support.fakes import FakeTrainer, make_fake_signature, make_fake_task

SIGNATURE = make_fake_signature(3)


def run_job(worker, job):
    return worker.run_job(job, lambda completed, total: True)


def apply_download(worker, kind, payload, **fields):
    download = DownloadDescriptor(kind=kind, descriptor=Blob.from_bytes(payload).descriptor, **fields)
    return run_job(worker, ApplyDownloadJob(download, payload))


def train_first_round(task, initial_value=0, **job_fields):
    """Return a worker that has committed an update for `task`."""
    storage, outbox = MemoryStorage(), Outbox("a", allow_plain_updates=True)
    worker = Worker(lambda _: storage, lambda _: FakeTrainer("a", 3), outbox, share_norm=False, sources=SourcePaths())
    weights = {"w": np.full(3, initial_value, np.float32)}
    fingerprint = compute_fingerprint(0, weights)
    run_job(worker, OpenStoreJob("1"))
    apply_download(worker, "manifest", Manifest(task, SIGNATURE).to_bytes())
    apply_download(worker, "snapshot", encode_snapshot(SIGNATURE[:1], weights), result_fingerprint=fingerprint)
    run_job(worker, PrepareJob())
    assert run_job(worker, dataclasses.replace(TrainJob(1, fingerprint, "", 60), **job_fields)).update is not None
    return worker


@pytest.mark.parametrize(
    ("options", "next_options"), [({}, {"secure_aggregation": False}), ({"min_clients": 1}, {}), ({}, {"count": 7})]
)
def test_update_is_withdrawn_when_manifest_changes(options, next_options):
    worker = train_first_round(make_fake_task(**options))
    state = apply_download(worker, "manifest", Manifest(make_fake_task(**next_options), SIGNATURE).to_bytes())
    assert (state.update, state.update_blob) == (None, None)


def test_manifest_is_rejected_when_it_changes_initial_local_tensors():
    task = make_fake_task()
    manifest = Manifest(task, SIGNATURE, {"bn.var": np.zeros(1, np.float32)})
    with pytest.raises(JobError, match="changed the model's initial tensors"):
        apply_download(train_first_round(task), "manifest", manifest.to_bytes())


def test_training_digest_depends_on_task_weights_and_schedule():
    task = make_fake_task()
    workers = [
        train_first_round(task),
        train_first_round(task),
        train_first_round(task.with_overrides(train={"lr": 1e-9})),
        train_first_round(task, initial_value=1),
        train_first_round(task, schedule_rounds=range(1, 3)),
    ]
    digests = [worker.store.metadata.training_digest for worker in workers]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4
