"""Executes a client's jobs sequentially, using its store and its trainer."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from edge_client.rounds.job_errors import RetryPolicy, convert_errors
from edge_client.rounds.jobs import ApplyDownloadJob, FinalizeJob, Job, OpenStoreJob, PrepareJob, TrainJob, WorkerState
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.privacy_budget import PrivacyBudget, check_measured_keys
from edge_client.rounds.update_pipeline import (
    build_update,
    check_initial_tensors,
    check_norm_sharing,
    check_plain_updates,
    check_signature,
    compute_training_digest,
    compute_update_key,
    drop_non_finite,
)
from edge_client.state.backends import StorageBackend
from edge_client.state.data_content import DataChange, DataContent
from edge_client.state.metadata import SourcePaths
from edge_client.state.store import ClientStore, load_frozen
from fedbn.errors import DataError, FedbnError, ModelError, StorageError, TrainingError
from fedbn.manifest import Manifest
from fedbn.task import Task

if TYPE_CHECKING:
    from edge_client.state.model_versions import ModelVersions
    from edge_client.training.trainer import Trainer

logger = logging.getLogger(__name__)

StepCallback = Callable[[int, int], bool]
"""Receives the completed and total step counts, and returns whether training should continue."""

_CONSTANT_CONTENT = DataContent("", np.empty(0, np.uint64), {})


class Worker:
    def __init__(
        self,
        storage_factory: Callable[[str], StorageBackend],
        trainer_factory: Callable[[Task], Trainer],
        outbox: Outbox,
        *,
        share_norm: bool,
        sources: SourcePaths,
        load_content: Callable[[Task], DataContent] = lambda task: _CONSTANT_CONTENT,
        versions: ModelVersions | None = None,
        privacy_budget: PrivacyBudget | None = None,
    ) -> None:
        """`storage_factory` receives the run id. `share_norm` permits uploading BatchNorm state.

        `load_content` loads the data for the next `trainer_factory` call. The default is for data that never changes.
        `versions` receives each final model. The default `privacy_budget` has no limit, and a ledger in memory.
        """
        self.store: ClientStore | None = None
        self._storage_factory = storage_factory
        self._trainer_factory = trainer_factory
        self._outbox = outbox
        self._share_norm = share_norm
        self._sources = sources
        self._trainer: Trainer | None = None
        self._load_content = load_content
        self._versions = versions
        self._privacy_budget = privacy_budget or PrivacyBudget()
        self._content: DataContent | None = None  # None until a `PrepareJob` has loaded the data
        self._data_change = DataChange()
        self._can_train = True
        self._retry_policy = RetryPolicy()

    def run_job(self, job: Job, on_step: StepCallback) -> WorkerState:
        """Execute `job` and return the resulting state.

        On failure, discards all uncommitted state and raises `JobError`; the next job must be an `OpenStoreJob`.
        """
        try:
            with convert_errors(ModelError, os_error_type=StorageError):
                store = self._dispatch_job(job, on_step)
        except FedbnError as error:
            job_error = self._retry_policy.record_failure(error)
            if self.store is not None and job_error.code == "disk":
                with contextlib.suppress(OSError):
                    self.store.prune_parts()
            self.store = self._trainer = None
            raise job_error from error
        metadata, manifest, replica = store.metadata, store.manifest, store.replica
        update, update_blob = self._outbox.get_offer(store)
        uses_basis = manifest is not None and manifest.uses_basis(replica.version + 1)
        return WorkerState(
            run_id=metadata.run_id,
            manifest_key=store.manifest_key,
            needs_frozen=store.needs_frozen,
            needs_basis=uses_basis and not replica.latest_delta and update is None,
            weights_fingerprint=replica.fingerprint,
            is_prepared=self._trainer is not None,
            can_train=self._can_train,
            update=update,
            update_blob=update_blob,
            is_final=self._is_final_model_current(store),
            final_model_id=metadata.final_part,
            data_change=self._data_change,
            metrics=metadata.metrics,
            is_private=manifest is not None and manifest.task.privacy.is_differentially_private,
        )

    def _is_final_model_current(self, store: ClientStore) -> bool:
        metadata = store.metadata
        return (
            bool(metadata.final_part)
            and metadata.weights_fingerprint == store.replica.fingerprint
            and metadata.sources == self._sources
            and self._content is not None
            and metadata.final_data_fingerprint == self._content.fingerprint
        )

    def _dispatch_job(self, job: Job, on_step: StepCallback) -> ClientStore:
        if isinstance(job, OpenStoreJob):
            self._trainer = self._content = self.store = None
            self.store = ClientStore(self._storage_factory(job.run_id), job.run_id)
            self.store.resume()
        store = self.store
        assert store is not None
        if isinstance(job, ApplyDownloadJob) and job.download.kind == "manifest":
            self._trainer, previous_manifest = None, store.manifest
            store.set_manifest(job.payload)
            if previous_manifest and store.manifest and store.metadata.rounds_trained:
                check_initial_tensors(previous_manifest, store.manifest)
        if store.manifest is None:
            return store
        check_norm_sharing(store.manifest, share_norm=self._share_norm)
        self._privacy_budget.authorize_release(store.manifest.task, store.metadata)
        match job:
            case OpenStoreJob():
                logger.info("resuming with the local state of %d rounds", store.metadata.rounds_trained)
                if self._versions and not store.needs_frozen:
                    self._versions.preserve_final_model(store)
            case ApplyDownloadJob():
                self._apply_download(store, store.manifest, job)
            case PrepareJob():
                self._prepare_trainer(store, store.manifest, job)
            case TrainJob():
                self._train_round(store, store.manifest, job, on_step)
            case FinalizeJob():
                self._finalize_model(store)
        return store

    def _apply_download(self, store: ClientStore, manifest: Manifest, job: ApplyDownloadJob) -> None:
        download, replica = job.download, store.replica
        if download.kind == "manifest":
            store.verify_frozen(manifest)
        elif download.kind == "frozen":
            store.save_frozen(manifest, job.payload)
        elif download.kind == "request":
            self._outbox.answer_request(store, download.descriptor.key, job.payload)
        elif download.kind == "basis":
            replica.latest_delta = job.payload
        elif download.kind == "difference":
            replica.apply_delta(manifest.codec, manifest.shared_layout, job.payload, download.version)
            if replica.fingerprint != download.result_fingerprint:
                logger.warning("the shared weights differ from the coordinator's: downloading a snapshot")
        elif download.kind == "snapshot":
            replica.load_snapshot(manifest.shared_layout, job.payload, download.version)
            if replica.fingerprint != download.result_fingerprint:
                raise ModelError(
                    f"the coordinator's snapshot has fingerprint {replica.fingerprint}, expected "
                    f"{download.result_fingerprint}: install the same release on the device and the coordinator"
                )

    def _prepare_trainer(self, store: ClientStore, manifest: Manifest, job: PrepareJob) -> None:
        self._trainer = None
        if not job.is_run_finished:
            check_plain_updates(manifest, allow_plain_updates=self._outbox.allow_plain_updates)
        with convert_errors(DataError, os_error_type=DataError):
            self._content = self._load_content(manifest.task)
        check_measured_keys(manifest.task, self._content.measured_keys)
        self._data_change = store.get_data_change(self._content)
        if job.is_run_finished and self._is_final_model_current(store):
            self._can_train = self._data_change.sample_count > 0
            return
        local_state = store.local_state if store.metadata.rounds_trained else {}
        initial_tensors = load_frozen(store.storage, manifest) | manifest.pretrained | local_state
        with convert_errors(ModelError, os_error_type=DataError):
            trainer = self._trainer_factory(manifest.task)
            check_signature(manifest, trainer.signature)
            if initial_tensors:
                trainer.restore_local_state(initial_tensors)
        self._trainer, self._can_train = trainer, trainer.can_train

    def _train_round(self, store: ClientStore, manifest: Manifest, job: TrainJob, on_step: StepCallback) -> None:
        assert self._trainer is not None and self._content is not None
        check_plain_updates(manifest, allow_plain_updates=self._outbox.allow_plain_updates)
        base_weights = store.replica.weights
        task, run_id, charge = manifest.task, store.metadata.run_id, None
        with convert_errors(TrainingError, os_error_type=DataError):
            if task.privacy.is_differentially_private:
                charge = self._privacy_budget.plan_round(task, run_id, job.round_number)
                result = self._trainer.train_private_round(base_weights, charge.mechanism, on_step)
                result.metrics["epsilon"] = self._privacy_budget.compute_run_epsilon(task, run_id, charge)
            else:
                result = self._trainer.train_round(
                    job.round_number,
                    base_weights,
                    budget_s=job.budget_s,
                    on_step=on_step,
                    schedule_rounds=job.schedule_rounds,
                )
        local_state = self._trainer.get_local_state()
        residual_part, residual = store.load_residual(job.last_aggregated_base)
        update, update_blob, pending_residual = build_update(
            manifest,
            job,
            result,
            trained_tensors=self._trainer.get_tensors(),
            local_state=local_state,
            replica=store.replica,
            residual=residual,
        )
        round_count = job.schedule_rounds[-1] if job.schedule_rounds else manifest.task.rounds.count
        store.commit_round(
            local_state,
            update,
            update_blob,
            compute_training_digest(manifest, store.manifest_digest, store.replica, job),
            compute_update_key(manifest, job, update, self._content),
            residual_part,
            pending_residual,
            self._sources,
            self._content,
            round_count,
            charge,
        )
        self._privacy_budget.authorize_release(task, store.metadata)
        self._data_change = DataChange(sample_count=self._data_change.sample_count)
        self._retry_policy.record_success()

    def _finalize_model(self, store: ClientStore) -> None:
        # `finalize_model` modifies the model, so any later round needs a new trainer.
        trainer, self._trainer = self._trainer, None
        assert trainer is not None and self._content is not None
        # A client whose data has changed since it last trained is fitted like one that has never trained.
        is_late_joiner = not store.metadata.rounds_trained or self._data_change.fraction > 0
        with convert_errors(TrainingError, os_error_type=DataError):
            metrics = trainer.finalize_model(store.replica.weights, is_late_joiner=is_late_joiner)
            reference = trainer.record_reference()
        if store.metadata.privacy_charge is not None:
            metrics["epsilon"] = self._privacy_budget.compute_run_epsilon(trainer.task, store.metadata.run_id)
            metrics["total_epsilon"] = self._privacy_budget.compute_total_epsilon()
        store.commit_final(
            trainer.get_tensors(),
            reference,
            drop_non_finite(metrics),
            trainer.uncovered_classes,
            self._sources,
            self._content,
        )
        if self._versions:
            self._versions.record_version(store, trainer.data, trainer.validation)
        self._retry_policy.record_success()
