"""Checks a new export against the file that it would replace."""

import logging
from collections.abc import Callable
from pathlib import Path

from edge_client.data.held_out import HeldOutData
from edge_client.state.model_versions import ModelVersions
from export.metadata import ModelMetadata
from export.promotion.anomaly_policy import AlarmScorer
from export.promotion.pairing import ExportedModel, IncomparableError, ModelPair
from export.promotion.policy import PairedPredictions, get_refusal_reason
from export.promotion.scoring import Scorer, create_scorer
from export.runtime.session import open_session
from fedbn.errors import FedbnError
from firmware_profiles.resources import get_usable_thread_count

logger = logging.getLogger(__name__)


def check_replacement(
    output: Path,
    versions: ModelVersions,
    data_path: Path | None,
    load_held_out_data: Callable[[], HeldOutData | None],
    content: bytes,
    metadata: ModelMetadata,
) -> None:
    """Raise `FedbnError`, with both models' scores, unless the ONNX file `content` may replace `output`.

    `load_held_out_data` returns the samples that were held out from the new model.
    """
    if not output.exists():
        return
    output.open("rb").close()  # raises `PermissionError`, so that an unreadable file is not taken for a corrupt one
    thread_count = get_usable_thread_count(None)
    try:
        session = open_session(output, thread_count)
        old_metadata = ModelMetadata.from_properties(session.get_modelmeta().custom_metadata_map, str(output))
    except FedbnError:
        logger.warning("replacing %s, which is not a model that this release can load", output)
        return
    old_number = _find_version_number(versions, old_metadata)
    versions.record_deployment(output, old_number)
    deployed = ExportedModel(session, old_metadata, versions.read_held_out_data(old_number))
    candidate = ExportedModel(open_session(content, thread_count), metadata, load_held_out_data())

    is_old_finished = old_number is not None or _is_finished(versions, old_metadata)
    is_rollback = bool(metadata.model_version and old_number and metadata.model_version <= old_number)
    is_automatic = is_old_finished and not is_rollback and _is_automatic_version(versions, metadata.model_version)
    try:
        pair = ModelPair(candidate, deployed, data_path)
        trust_labels = is_rollback or not is_old_finished
        reason, summary = _compare_models(pair, trust_labels=trust_labels, is_automatic=is_automatic)
    except IncomparableError as error:
        reason, summary = f"it cannot be compared with the new model: {error}", ""
    if is_old_finished and not metadata.is_finished:
        reason = f"it is a finished model, and the new one is from round {metadata.round} of an unfinished run"
    if reason:
        raise FedbnError(
            f"kept {output}{f' (version {old_number})' if old_number else ''}: {reason}. {summary}"
            "Pass --force to replace it, or choose a --model-version from `edge-client models`"
        )
    logger.info("%sReplacing %s", summary or "There are no labeled samples to compare the models on. ", output)


def _compare_models(pair: ModelPair, *, trust_labels: bool, is_automatic: bool) -> tuple[str | None, str]:
    """Return the reason to refuse the candidate, if any, and one sentence of scores for each set of samples."""
    candidate, deployed = pair.candidate, pair.deployed
    # An earlier release had no validation split, so its model was trained on those samples.
    is_unrecorded = deployed.held_out_data is None and deployed.metadata.is_finished is not False
    is_same_client = deployed.metadata.client_id == candidate.metadata.client_id
    current_pair = pair.predict_held_out(candidate, skip_validation=is_unrecorded and is_same_client)
    try:
        earlier_pair = pair.predict_held_out(deployed)
    except IncomparableError:
        if current_pair is None:
            raise
        earlier_pair = None
    if not (current_pair or earlier_pair) and candidate.held_out_data and candidate.held_out_data.splits:
        raise IncomparableError("their [data] tables cut the data into different samples")
    task_type = candidate.task_type
    scorer = AlarmScorer(task_type) if task_type.detects_anomalies else create_scorer(task_type)
    summary = _format_scores(scorer, current_pair, "new model") + _format_scores(scorer, earlier_pair, "existing file")
    if isinstance(scorer, AlarmScorer):
        return scorer.get_refusal_reason(current_pair, earlier_pair, is_trusted=trust_labels), summary
    reason = get_refusal_reason(
        scorer, current_pair, earlier_pair, trust_labels=trust_labels, is_automatic=is_automatic
    )
    return reason, summary


def _format_scores(scorer: Scorer, predictions: PairedPredictions | None, owner: str) -> str:
    if predictions is None:
        return ""
    return (
        f"On {len(predictions.targets):,} {predictions.split_name} samples of the {owner}, "
        f"the existing file has {scorer.format_score(predictions.deployed, predictions.targets)} "
        f"and the new model {scorer.format_score(predictions.candidate, predictions.targets)}. "
    )


def _find_version_number(versions: ModelVersions, metadata: ModelMetadata) -> int | None:
    """Return the version in the file with `metadata`. A file from an earlier release names only its run and round."""
    if metadata.client_id != versions.client_id or metadata.is_finished is False:
        return None
    for version in versions.list_versions():
        is_same_round = (version.run_id, version.round_number) == (metadata.run_id, metadata.round)
        if is_same_round and metadata.model_version in (None, version.number):
            return version.number
    return None


def _is_automatic_version(versions: ModelVersions, version_number: int | None) -> bool:
    """Return whether the version is from a refit or further rounds, and not from a new run or a higher rounds.count."""
    schedules = {version.number: (version.run_id, version.task_round_count) for version in versions.list_versions()}
    return version_number in schedules and any(
        number < version_number and schedule == schedules[version_number] for number, schedule in schedules.items()
    )


def _is_finished(versions: ModelVersions, metadata: ModelMetadata) -> bool:
    """A file from an earlier release counts as finished, unless the run's store shows that rounds were left."""
    if metadata.is_finished is not None:
        return metadata.is_finished
    return not any(
        store.run_id == metadata.run_id and metadata.round < store.round_count for _, store in versions.iter_stores()
    )
