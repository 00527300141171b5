"""Reads a client's complete model from its store. Takes no lock, so it is safe while the client is training."""

from dataclasses import dataclass
from pathlib import Path

from edge_client.state.backends import FileStorage
from edge_client.state.metadata import SourcePaths
from edge_client.state.paths import get_cache_directory, list_client_ids, list_store_directories
from edge_client.state.store import ClientStore
from fedbn.errors import FedbnError, suggest_choice
from fedbn.storage.checkpoints import CorruptCheckpointError
from fedbn.storage.paths import get_default_state_dir
from fedbn.task import Task
from fedbn.tensors import Tensors


@dataclass(frozen=True)
class StoredModel:
    task: Task
    tensors: Tensors
    reference: Tensors
    """The result of `record_reference`. Empty for an unfinished model, and for one from an earlier release."""
    client_id: str
    run_id: str
    round_number: int
    final_part: str
    """The name of the finished model's part in the run's store. Empty for an unfinished model."""
    metrics: dict[str, float]
    sources: SourcePaths
    cache_directory: Path
    version_number: int | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self.final_part)

    @property
    def data_path(self) -> Path | None:
        return Path(self.sources.data_path) if self.sources.data_path else None


def read_stored_model(state_dir: Path | None, client_id: str, run: str | None = None) -> StoredModel:
    """Return the model of `client_id` from the latest run named `run`, or from the latest of all if `run` is None."""
    state_dir = state_dir or get_default_state_dir()
    for store_directory in list_store_directories(state_dir, client_id, run):
        storage = FileStorage(store_directory)
        while (store := ClientStore(storage)).metadata.manifest_part:
            try:
                return load_stored_model(store, state_dir, client_id)
            except CorruptCheckpointError as error:
                # If the metadata has changed, a concurrent commit pruned the part: retry with the new checkpoint.
                if ClientStore(storage).metadata == store.metadata:
                    raise CorruptCheckpointError(f"{error}: run `edge-client join` again to restore it") from error
    client_ids = list_client_ids(state_dir)
    is_unknown_id = bool(client_ids) and client_id not in client_ids
    hint = f" (for --client-id, {suggest_choice(client_id, client_ids)})" if is_unknown_id else ""
    raise FedbnError(
        f"'{client_id}' has not trained or calibrated{f' in the run {run!r}' if run else ''} in {state_dir}{hint}: "
        f"first run `edge-client join --client-id {client_id} --broker HOST --data PATH`"
    )


def load_stored_model(store: ClientStore, state_dir: Path, client_id: str) -> StoredModel:
    """Return the final model of `store` or, if it has none, the model of its latest committed round."""
    metadata, manifest = store.metadata, store.load_manifest()
    return StoredModel(
        task=manifest.task.with_overrides(data=metadata.measured_keys),
        tensors=store.load_model_tensors(manifest),
        reference=store.load_reference(),
        client_id=client_id,
        run_id=metadata.run_id,
        round_number=metadata.version,
        final_part=metadata.final_part,
        metrics=metadata.metrics,
        sources=metadata.sources,
        cache_directory=get_cache_directory(state_dir, client_id),
    )
