"""A client's finished models, numbered from 1 across all of its runs.

The versions directory has the format of a store: the checkpoint is the index, and each version has its own parts.
Only the client writes it. A finished model that is in a store but not in the index, as in a store from an earlier
release, is listed under the number that it will receive.
"""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
from filelock import FileLock

from edge_client.data.datasets import BatchDataset, DatasetSplits
from edge_client.data.held_out import HeldOutData, collect_held_out_data
from edge_client.state.backends import FileStorage
from edge_client.state.deployments import read_deployments, write_deployment
from edge_client.state.metadata import ClientMetadata, SourcePaths
from edge_client.state.paths import get_cache_directory, get_client_directory, list_store_directories
from edge_client.state.store import ClientStore, load_frozen
from edge_client.state.stored_model import StoredModel, load_stored_model, read_stored_model
from fedbn.errors import FedbnError
from fedbn.manifest import Manifest
from fedbn.storage.atomic import make_directory
from fedbn.storage.checkpoints import CorruptCheckpointError, add_prefixes, bytes_to_array, select_prefix
from fedbn.storage.paths import get_default_state_dir

logger = logging.getLogger(__name__)

MAX_VERSION_COUNT = 10
MAX_TOTAL_BYTES = 512 << 20
MAX_STORE_COUNT = 3  # for each run name; the older two let a coordinator that is restored from a backup resume
_MIN_VERSION_COUNT = 2  # retained even above `MAX_TOTAL_BYTES`, so that a rollback is always possible


class ModelVersion(msgspec.Struct, frozen=True):
    """An entry of the index. The field names are part of the store format."""

    number: int
    run: str
    run_id: str
    round_number: int
    metrics: dict[str, float]
    sources: SourcePaths
    final_part: str
    """The name of the model's part in the run's store, which is unique."""
    finished_at: float | None = None
    model_part: str = ""
    """Empty while the model is only in the run's store."""
    held_out_part: str = ""
    byte_count: int = 0
    task_round_count: int = 0
    """`rounds.count`, which a refit and further rounds leave unchanged."""


class _VersionIndex(msgspec.Struct):
    versions: list[ModelVersion] = []
    last_number: int = 0
    last_final_parts: dict[str, str] = {}
    """By run id, the latest `final_part` that has received a number, even if that version has been deleted."""


class ModelVersions:
    def __init__(self, state_dir: str | Path | None, client_id: str) -> None:
        self._state_dir, self.client_id = Path(state_dir or get_default_state_dir()), client_id
        self.client_directory = get_client_directory(self._state_dir, client_id)
        self._storage = FileStorage(self.client_directory / "models")

    def list_versions(self) -> list[ModelVersion]:
        """Return the retained versions, oldest first."""
        return self._read_index().versions

    def read_model(self, run: str | None = None, version_number: int | None = None) -> StoredModel:
        """Return version `version_number` or, if it is None, the latest model of `run`, which can be unfinished."""
        if version_number is None:
            model = read_stored_model(self._state_dir, self.client_id, run)
            numbers = {version.final_part: version.number for version in self.list_versions()}
            return replace(model, version_number=numbers.get(model.final_part))
        versions = {version.number: version for version in self.list_versions() if run in (None, version.run)}
        if version_number not in versions:
            raise FedbnError(
                f"'{self.client_id}' has no model version {version_number}{f' in the run {run!r}' if run else ''} "
                f"(available: {', '.join(map(str, versions)) or 'none'}): see `edge-client models`"
            )
        return replace(self._load_version(versions[version_number]), version_number=version_number)

    def read_held_out_data(self, version_number: int | None) -> HeldOutData | None:
        """Return the samples that were saved with version `version_number`, or None if there are none."""
        for version in self.list_versions():
            if version.number == version_number and version.held_out_part:
                return HeldOutData.from_tensors(self._storage.read_part(version.held_out_part))
        return None

    def record_deployment(self, model_path: Path, version_number: int | None) -> None:
        """Record that `model_path` contains `version_number`, which is then retained while that file exists."""
        try:
            write_deployment(self.client_directory, model_path, version_number)
        except OSError as error:  # an export needs only read access to the state directory
            logger.warning("cannot record that %s is deployed, so its version can be deleted: %s", model_path, error)

    def preserve_final_model(self, store: ClientStore) -> None:
        """Copy the final model of `store`, if it is not a version yet, before further rounds or a refit replace it."""
        if store.metadata.final_part:
            with self._update_index() as index:
                self._copy_model(index, store)

    def record_version(self, store: ClientStore, data: DatasetSplits, validation: BatchDataset | None) -> None:
        """Record the final model that `store` has just committed, with held-out samples of `validation` and `data`."""
        assert store.manifest is not None
        held_out_data = collect_held_out_data(store.manifest.task.data, data, validation)
        with self._update_index() as index:
            self._copy_model(index, store, held_out_data)
        self._prune_stores(index, store.metadata.run_id)

    def _prune_stores(self, index: _VersionIndex, run_id: str) -> None:
        """Delete the old stores with the run name of `run_id`, except those that hold the only copy of a version."""
        retained_ids = {run_id, *(version.run_id for version in index.versions if not version.model_part)}
        run_name = next(version.run for version in index.versions if version.run_id == run_id)
        for directory in list_store_directories(self._state_dir, self.client_id, run_name)[MAX_STORE_COUNT:]:
            if directory.suffix.removeprefix(".") not in retained_ids:
                shutil.rmtree(directory, ignore_errors=True)

    def _read_index(self) -> _VersionIndex:
        """Return the saved index, with an entry appended for each finished model that is only in a store."""
        stores = list(self.iter_stores())  # read first: a model is in the saved index before it leaves its store
        index = msgspec.convert((self._storage.load() or ({}, {}))[1], _VersionIndex)
        final_parts = {metadata.final_part for _, metadata in stores}
        index.versions = [entry for entry in index.versions if entry.model_part or entry.final_part in final_parts]
        numbered_parts = {*index.last_final_parts.values(), *(entry.final_part for entry in index.versions)}
        for directory, metadata in stores:
            if metadata.final_part and metadata.final_part not in numbered_parts:
                index.last_number += 1
                index.last_final_parts[metadata.run_id] = metadata.final_part
                index.versions.append(
                    ModelVersion(
                        number=index.last_number,
                        run=directory.name.split(".")[1],
                        run_id=metadata.run_id,
                        round_number=metadata.version,
                        metrics=metadata.metrics,
                        sources=metadata.sources,
                        final_part=metadata.final_part,
                    )
                )
        return index

    def iter_stores(self) -> Iterator[tuple[Path, ClientMetadata]]:
        """Yield the directory and the metadata of each readable store, oldest first."""
        for directory in reversed(list_store_directories(self._state_dir, self.client_id, None)):
            try:
                yield directory, ClientStore(FileStorage(directory)).metadata
            except CorruptCheckpointError as error:
                logger.warning("%s", error)

    @contextmanager
    def _update_index(self) -> Iterator[_VersionIndex]:
        """Yield the index under a lock, since one client can be in several runs. Then prune it and save it."""
        make_directory(self._storage.directory)
        with FileLock(self._storage.directory / "lock"):
            index = self._read_index()
            yield index
            index.versions = select_retained_versions(index.versions, set(read_deployments(self.client_directory)))
            for _ in range(2):  # overwrites the fallback checkpoint too, so that a number is never assigned twice
                self._storage.save({}, msgspec.to_builtins(index))
            self._storage.prune_parts(
                {part for version in index.versions for part in (version.model_part, version.held_out_part)}
            )

    def _copy_model(self, index: _VersionIndex, store: ClientStore, held_out_data: HeldOutData | None = None) -> None:
        """Write the parts of the entry of `index` for the final model of `store`, unless they exist."""
        for entry_index, version in enumerate(index.versions):
            if version.final_part != store.metadata.final_part or (version.model_part and not held_out_data):
                continue
            model = load_stored_model(store, self._state_dir, self.client_id)
            # The final part omits the frozen tensors, which are stored once for all versions.
            manifest = Manifest(model.task, signature=[], frozen_descriptor=store.load_manifest().frozen_descriptor)
            model_tensors = add_prefixes(model=store.storage.read_part(version.final_part), reference=model.reference)
            model_tensors["task"] = bytes_to_array(manifest.to_bytes())
            held_out_tensors = held_out_data.to_tensors() if held_out_data else {}
            index.versions[entry_index] = msgspec.structs.replace(
                version,
                finished_at=time.time() if held_out_data else None,
                model_part=self._storage.write_part("model", model_tensors),
                held_out_part=self._storage.write_part("samples", held_out_tensors) if held_out_data else "",
                byte_count=sum(tensor.nbytes for tensor in (model_tensors | held_out_tensors).values()),
                task_round_count=model.task.rounds.count,
            )
            logger.info("saved the model of round %d as version %d", version.round_number, version.number)

    def _load_version(self, version: ModelVersion) -> StoredModel:
        if not version.model_part:
            for directory, _ in self.iter_stores():
                if (store := ClientStore(FileStorage(directory))).metadata.final_part == version.final_part:
                    return load_stored_model(store, self._state_dir, self.client_id)
            return self.read_model(version_number=version.number)  # the client has copied it in the meantime
        tensors = self._storage.read_part(version.model_part)
        manifest = Manifest.from_bytes(tensors["task"].tobytes())
        return StoredModel(
            task=manifest.task,
            tensors=load_frozen(self._storage, manifest) | select_prefix(tensors, "model"),
            reference=select_prefix(tensors, "reference"),
            client_id=self.client_id,
            run_id=version.run_id,
            round_number=version.round_number,
            final_part=version.final_part,
            metrics=version.metrics,
            sources=version.sources,
            cache_directory=get_cache_directory(self._state_dir, self.client_id),
        )


def select_retained_versions(versions: list[ModelVersion], deployed_numbers: set[int]) -> list[ModelVersion]:
    """Return the newest of `versions` within the count and byte limits, and all that are or may be deployed."""
    retained_versions: list[ModelVersion] = []
    total_bytes = 0
    for count, version in enumerate(reversed(versions), 1):
        total_bytes += version.byte_count
        is_recent = count <= _MIN_VERSION_COUNT or (count <= MAX_VERSION_COUNT and total_bytes <= MAX_TOTAL_BYTES)
        # An earlier release recorded neither samples nor exports, so its model is retained until an export is recorded.
        may_be_deployed = version.number in deployed_numbers or not (deployed_numbers or version.held_out_part)
        if is_recent or may_be_deployed or not version.model_part:
            retained_versions.append(version)
    return retained_versions[::-1]
