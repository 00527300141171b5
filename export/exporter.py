"""Exports the model in a client's store."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_client.data.datasets import DatasetSplits
from edge_client.data.held_out import HeldOutData, collect_held_out_data
from edge_client.data.load import load_data
from edge_client.data.validation import split_validation
from edge_client.state.model_versions import ModelVersions
from edge_client.state.stored_model import StoredModel
from export.metadata import BatchNormMode, ModelMetadata, Precision, Provenance
from fedbn.errors import FedbnError, require_modules
from firmware_profiles.detect import resolve_profile
from firmware_profiles.profile import Profile

if TYPE_CHECKING:
    from export.conversion.pipeline import ExportResult
    from fedbn.model_factory import ModelSource

logger = logging.getLogger(__name__)


def export_model(
    client_id: str,
    output: str | Path | None = None,
    *,
    state_dir: str | Path | None = None,
    run: str | None = None,
    bn: BatchNormMode = "frozen",
    precision: Precision = "fp32",
    profile: Profile | str | Path | None = None,
    data: Any = None,
    model: ModelSource = None,
    model_version: int | None = None,
    force: bool = False,
) -> ExportResult:
    """Write version `model_version` of `client_id`, or its latest model, to `output` (default: `CLIENT_ID.onnx`).

    An existing file is replaced only after the new graph passes verification. Unless `force` is set, raises
    `FedbnError` instead of replacing a better or a finished model with a worse or an unfinished one. `data` and `model`
    have the same meaning as in `edge_client.join`, and default to the paths that were passed to it.
    """
    require_modules("train", "torch", "onnx", "onnxruntime")
    target_profile = profile if isinstance(profile, Profile) else resolve_profile(profile)
    versions = ModelVersions(state_dir, client_id)
    stored_model = versions.read_model(run, model_version)

    # Imported late, so that an invalid `client_id`, `run` or `profile` fails before the slow import of torch.
    from export.conversion.pipeline import export_module, needs_dataset, validate_options
    from export.promotion.gate import check_replacement
    from fedbn.model_factory import convert_for_inference, restore_model

    task, output_path = stored_model.task, Path(output or f"{client_id}.onnx")
    validate_options(task.data, output_path, bn, precision)
    model_source = stored_model.sources.model if model is None else model
    module = restore_model(task, model_source, stored_model.tensors, stored_model.reference)
    round_number, version_number = stored_model.round_number, stored_model.version_number
    if not stored_model.is_finished:
        logger.warning(
            "the run is not finished: exporting the model of round %d of %d", round_number, task.rounds.count
        )

    def check_output(content: bytes, metadata: ModelMetadata) -> None:
        if not force:
            load_samples = partial(_load_held_out_data, versions, stored_model, data)
            check_replacement(
                output_path, versions, _find_data_path(stored_model, data), load_samples, content, metadata
            )

    result = export_module(
        convert_for_inference(task, module),
        task.data,
        output_path,
        Provenance(client_id, task.name, stored_model.run_id, round_number, version_number, stored_model.is_finished),
        target_profile,
        bn=bn,
        precision=precision,
        dataset=_load_client_data(stored_model, data).train if needs_dataset(bn, precision) else None,
        reference=stored_model.reference,
        before_write=check_output,
    )
    versions.record_deployment(output_path, version_number)
    return result


def _find_data_path(stored_model: StoredModel, data: Any) -> Path | None:
    """Return the stored data path or, if that no longer exists, `data` if it is a path."""
    paths = [stored_model.data_path, Path(data) if isinstance(data, str | Path) else None]
    return next((path for path in paths if path and path.exists()), None)


def _load_client_data(stored_model: StoredModel, data: Any) -> DatasetSplits:
    """Load `data` or, if it is None, the stored data path."""
    if data is not None:
        return load_data(stored_model.task.data, data)
    data_path = stored_model.data_path
    if not (data_path and data_path.exists()):
        reason = f"is no longer at {data_path}" if data_path else "was not loaded from a file"
        raise FedbnError(f"online and int8 exports calibrate on the training data, which {reason}: pass --data PATH")
    return load_data(stored_model.task.data, data_path, stored_model.cache_directory)


def _load_held_out_data(versions: ModelVersions, stored_model: StoredModel, data: Any) -> HeldOutData | None:
    """Return the samples saved with the model's version. Without any, take them from the data, if it is available."""
    if held_out_data := versions.read_held_out_data(stored_model.version_number):
        return held_out_data
    if data is None and _find_data_path(stored_model, None) is None:
        return None
    task, splits = stored_model.task, _load_client_data(stored_model, data)
    # A finished model without saved samples is from an earlier release, which trained on the validation samples too.
    validation = None if stored_model.is_finished else split_validation(task, splits.train)[1]
    return collect_held_out_data(task.data, splits, validation)
