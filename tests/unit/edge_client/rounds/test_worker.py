import errno

import numpy as np
import pytest
import torch

from coordinator.state.initial_weights import build_initial_weights
from edge_client.data.load import load_data
from edge_client.rounds.job_errors import JobError
from edge_client.rounds.jobs import ApplyDownloadJob, OpenStoreJob, PrepareJob, TrainJob
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.worker import Worker
from edge_client.state.backends import MemoryStorage
from edge_client.state.metadata import SourcePaths
from edge_client.training.trainer import Trainer
from fedbn.codecs.lossless import encode_snapshot
from fedbn.protocol import DownloadDescriptor
from fedbn.tensors import compute_fingerprint
from fedbn.transfer import Blob
from firmware_profiles.detect import resolve_profile
from tests.support.tasks import make_image_task

TASK = make_image_task(train={"max_steps": 2, "min_steps": 1})


class ImageDataset(torch.utils.data.Dataset):
    """Raises `error` for item 5 once `error` is set."""

    error = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.error and index == 5:
            raise self.error
        return torch.full((1, 8, 8), 20 * index, dtype=torch.uint8), index % 3


def run_first_round(dataset, *, before_training=lambda: None, weight_scale=1, **trainer_options):
    """Run a client's jobs up to the end of round 1, and return the `JobError` that this raises."""
    manifest, weights = build_initial_weights(TASK)
    weights = {name: tensor * np.float32(weight_scale) for name, tensor in weights.items()}
    fingerprint = compute_fingerprint(0, weights)

    def create_trainer(task):
        return Trainer(task, load_data(task.data, dataset), client_id="a", **trainer_options)

    def make_download_job(kind, payload):
        descriptor = Blob.from_bytes(payload).descriptor
        return ApplyDownloadJob(
            DownloadDescriptor(kind=kind, descriptor=descriptor, result_fingerprint=fingerprint), payload
        )

    worker = Worker(
        lambda run_id: MemoryStorage(), create_trainer, Outbox("a"), share_norm=False, sources=SourcePaths()
    )
    jobs = [
        OpenStoreJob("1"),
        make_download_job("manifest", manifest.to_bytes()),
        make_download_job("snapshot", encode_snapshot(manifest.shared_layout, weights)),
        PrepareJob(),
        TrainJob(1, fingerprint, "", 60),
    ]
    with pytest.raises(JobError) as exception_info:
        for job in jobs:
            if isinstance(job, TrainJob):
                before_training()
            worker.run_job(job, lambda *_: True)
    return exception_info.value


@pytest.mark.parametrize("is_during_training", [False, True])
@pytest.mark.parametrize("error", [OSError("image file is truncated"), FileNotFoundError(errno.ENOENT, "truncated")])
def test_os_error_from_dataset_is_fatal_data_error(error, is_during_training):
    dataset = ImageDataset()
    dataset.error = None if is_during_training else error
    job_error = run_first_round(dataset, before_training=lambda: setattr(dataset, "error", error))
    assert (job_error.code, job_error.is_fatal) == ("data", True)
    assert "truncated" in str(job_error)
    assert "disk" not in str(job_error)


def test_non_finite_loss_has_diverged_code():
    assert run_first_round(ImageDataset(), weight_scale=1e38).code == "diverged"


def test_small_memory_budget_has_memory_code():
    profile = resolve_profile(None).model_copy(update={"memory_budget_mib": 1})
    job_error = run_first_round(ImageDataset(), profile=profile)
    assert (job_error.code, job_error.is_fatal) == ("memory", True)


def test_missing_model_file_has_model_code(tmp_path):
    job_error = run_first_round(ImageDataset(), model=f"{tmp_path}/missing.py:build")
    assert (job_error.code, job_error.is_fatal) == ("model", True)
    assert "missing.py" in str(job_error)
