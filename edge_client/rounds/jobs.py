"""The jobs that the client's state machine issues, and the results that the worker returns."""

from dataclasses import dataclass, field

from edge_client.state.data_content import DataChange
from fedbn.protocol import DownloadDescriptor, Update
from fedbn.transfer import Blob


@dataclass(frozen=True)
class OpenStoreJob:
    """Open the store of `run_id`, and resume from its latest checkpoint."""

    run_id: str


@dataclass(frozen=True)
class ApplyDownloadJob:
    """Apply a verified manifest, snapshot or delta, store the frozen tensors or a basis, or answer a request."""

    download: DownloadDescriptor
    payload: bytes


@dataclass(frozen=True)
class PrepareJob:
    """Load the data, and build the model unless `is_run_finished` and the final model was fitted to that data."""

    is_run_finished: bool = False


@dataclass(frozen=True)
class TrainJob:
    """Train one round from the weights `base_fingerprint` for at most `budget_s`, and commit the update."""

    round_number: int
    base_fingerprint: str
    last_aggregated_base: str
    budget_s: float
    schedule_rounds: range | None = None  # the rounds of a retraining cycle, which has its own learning rate schedule


@dataclass(frozen=True)
class FinalizeJob:
    """Personalize the model after the last round, and commit it."""


Job = OpenStoreJob | ApplyDownloadJob | PrepareJob | TrainJob | FinalizeJob


@dataclass(frozen=True)
class WorkerState:
    """The worker's state after a job. `update` and `update_blob` are committed, and for the current weights."""

    run_id: str = ""
    manifest_key: str = ""
    needs_frozen: bool = False
    needs_basis: bool = False
    weights_fingerprint: str = ""
    is_prepared: bool = False
    can_train: bool = True
    update: Update | None = None
    update_blob: Blob | None = None
    is_final: bool = False  # the final model is saved, and matches the current weights and the loaded data
    final_model_id: str = ""  # changes whenever a final model is saved
    data_change: DataChange = field(default_factory=DataChange)
    metrics: dict[str, float] = field(default_factory=dict)
    is_private: bool = False  # differential privacy: neither `metrics` nor `data_change` may leave the client
