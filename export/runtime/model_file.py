"""An exported file loaded in onnxruntime, with its metadata, decoder and adaptation state."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from export.adaptation.adapter import BatchNormAdapter
from export.adaptation.constant_folding import append_constant_state
from export.adaptation.online_graph import OnlineGraph
from export.adaptation.source_profile import SourceProfile
from export.adaptation.state_file import StateFile
from export.files import get_file_fingerprint
from export.metadata import INPUT_NAME, LOGITS_NAME, ModelMetadata, format_upgrade_remedy
from export.runtime.session import CPU_PROVIDER, MAX_BATCH_SIZE, TENSORRT_PROVIDER, open_session, select_providers
from fedbn.errors import FedbnError
from fedbn.modalities.registry import create_decoder, create_modality
from firmware_profiles.resources import get_usable_thread_count

MAX_FOLDED_MODEL_BYTES = 16 << 20  # folding needs two more copies of the weights, and speeds up large models least
_PLUGIN_KEYS = ("kind", "task_type", "decoder_version")


class ModelFile:
    def __init__(
        self, path: Path, state_dir: Path | None, thread_count: int | None, providers: Sequence[str] | None
    ) -> None:
        if not path.is_file():
            raise FedbnError(f"there is no model file {path}: check the path, or write one with fedbn-export")
        self._path, self._fingerprint = path, get_file_fingerprint(path)
        # The session settings are in the metadata, which only a session can read. Open one with the default settings,
        # and reopen it only if they differ.
        default_thread_count = thread_count or get_usable_thread_count(None)
        self._session = open_session(path, default_thread_count)
        properties = self._session.get_modelmeta().custom_metadata_map
        self.metadata = metadata = ModelMetadata.from_properties(properties, str(path))
        try:
            self.modality = create_modality(metadata.data)
            self.decoder = create_decoder(metadata.data)
        except Exception as error:  # a table from a newer release can have any keys and values
            keys = ", ".join(f"{key} {metadata.data[key]!r:.60}" for key in _PLUGIN_KEYS if metadata.data.get(key))
            raise FedbnError(
                f"{path} has a [data] table with {keys or 'no kind'}, which this release cannot read: "
                + format_upgrade_remedy(properties)
            ) from error
        self.thread_count = thread_count or get_usable_thread_count(metadata.max_threads)
        providers = select_providers(metadata.providers if providers is None else providers)
        if (self.thread_count, providers) != (default_thread_count, [CPU_PROVIDER]):
            del self._session
            self._session = open_session(
                path,
                self.thread_count,
                providers,
                int8=metadata.precision == "int8",
                engine_cache_root=state_dir / "tensorrt" if state_dir else None,
                input_shape=self.decoder.input_shape,
            )
        self._monitor = open_session(b64decode(metadata.input_monitor), 1) if metadata.input_monitor else None
        self.adapter: BatchNormAdapter | None = None
        self._state_file = StateFile(state_dir, path) if state_dir and metadata.state_shape else None

    def start_adaptation(self, *, reset: bool = False) -> None:
        """Create the adapter of an online file. It resumes from the saved state, unless `reset` deletes that state."""
        state_shape, source_statistics = self.metadata.state_shape, self.metadata.source_statistics
        if state_shape is None or source_statistics is None:
            return
        if reset and self._state_file:
            self._state_file.delete()
        saved_state = self._state_file.load() if self._state_file else None
        graph = OnlineGraph(self._session, state_shape, self._fold_state)
        self.adapter = BatchNormAdapter(graph, SourceProfile(source_statistics), saved_state)

    def run_inference(self, inputs: np.ndarray) -> np.ndarray:
        if self.adapter is None:
            if len(inputs) > MAX_BATCH_SIZE and TENSORRT_PROVIDER in self._session.get_providers():
                batches = np.split(inputs, range(MAX_BATCH_SIZE, len(inputs), MAX_BATCH_SIZE))
                return np.concatenate([self.run_inference(batch) for batch in batches])
            logits: np.ndarray = self._session.run([LOGITS_NAME], {INPUT_NAME: inputs})[0]
            return logits
        logits = self.adapter.run_inference(inputs)
        if self._state_file:
            self._state_file.save_if_due(self.adapter.state)
        return logits

    def compute_anomaly_scores(self, inputs: np.ndarray, logits: np.ndarray) -> Sequence[float | None]:
        """Return the anomaly score of each of `inputs`, or None for each if the file computes none."""
        if self._monitor is not None:
            logits = self._monitor.run([LOGITS_NAME], {INPUT_NAME: inputs})[0]
        elif not self.decoder.task_type.detects_anomalies:
            return [None] * len(inputs)
        scores: list[float] = logits.ravel().tolist()
        return scores

    def save_state(self) -> None:
        if self.adapter and self._state_file:
            self._state_file.save(self.adapter.state)

    def _fold_state(self, frozen_state: np.ndarray) -> InferenceSession | None:
        """Return a session in which `frozen_state` is constant, or None if this optional optimization fails.

        It is limited to the CPU provider, because a GPU provider would take minutes to recompile its engine.
        """
        with suppress(OSError, FedbnError):
            if self._session.get_providers() == [CPU_PROVIDER] and self._path.stat().st_size <= MAX_FOLDED_MODEL_BYTES:
                serialized_model = append_constant_state(self._path.read_bytes(), frozen_state)
                if get_file_fingerprint(self._path) == self._fingerprint:
                    return open_session(serialized_model, self.thread_count)
        return None
