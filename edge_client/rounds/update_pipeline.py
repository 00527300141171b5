"""The only path by which tensors leave a client: check what is shared, compute the delta, and encode it.

No tensor leaves a client other than in the `EncodedUpdate.blob` that `build_update` returns. With secure aggregation
that blob is a `Summand`, and `Outbox` offers only its masked form.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edge_client.rounds.jobs import TrainJob
from edge_client.state.data_content import DataContent
from edge_client.state.global_model import GlobalModelReplica
from fedbn.clipping import cap_sample_count
from fedbn.codecs.base import CodecError, Residual
from fedbn.codecs.linear import Broadcast
from fedbn.errors import DivergenceError, ModelError, NormSharingError, PlainUpdatesError
from fedbn.formatting import format_truncated_list
from fedbn.manifest import Manifest
from fedbn.privacy.secure_aggregation.summand import SummandCodec
from fedbn.protocol import Update
from fedbn.tensors import Signature, Tensors, diff_signatures
from fedbn.transfer import Blob

if TYPE_CHECKING:
    from edge_client.training.trainer import TrainResult

_MAX_METRIC_MAGNITUDE = 1e38  # within the range of float32
_MOMENT_STEP = 2.0**-19  # the precision that `solve_head` needs; the zeroed low bits compress well
_MAX_LISTED_MISMATCHES = 3
_DIVERGENCE_MESSAGE = "training diverged ({}): lower train.lr, and check the data's scale"


class EncodedUpdate(NamedTuple):
    update: Update
    blob: Blob
    pending_residual: Residual


def check_norm_sharing(manifest: Manifest, *, share_norm: bool) -> None:
    """Raise `NormSharingError` if `manifest` would upload BatchNorm state and `share_norm` is False.

    The tensor roles in `manifest` come from the coordinator; `check_signature` verifies them against the local model.
    """
    if not share_norm and (norm_names := [tensor.name for tensor in manifest.shared_layout if tensor.is_norm_state]):
        raise NormSharingError(
            f"method {manifest.task.method.name} would upload BatchNorm state "
            f"({format_truncated_list(norm_names, 1)}): pass --share-norm to allow that, or use the method fedbn"
        )


def check_plain_updates(manifest: Manifest, *, allow_plain_updates: bool) -> None:
    """Raise `PlainUpdatesError` if `manifest` would expose this client's update and `allow_plain_updates` is False."""
    if manifest.shared_layout and not manifest.uses_secure_aggregation and not allow_plain_updates:
        is_disabled = not manifest.task.privacy.secure_aggregation
        raise PlainUpdatesError(
            f"the task has {'privacy.secure_aggregation = false' if is_disabled else 'rounds.min_clients = 1'}, so the "
            "coordinator and the broker would see this device's own update: pass --allow-plain-updates to allow that"
        )


def create_summand_codec(manifest: Manifest, replica: GlobalModelReplica) -> SummandCodec:
    """Return the codec for the round that starts from `replica`."""
    broadcast = Broadcast(manifest.shared_layout, replica.weights, replica.fingerprint, replica.latest_delta)
    return SummandCodec(manifest, replica.version + 1, broadcast)


def compute_training_digest(
    manifest: Manifest, manifest_digest: str, replica: GlobalModelReplica, job: TrainJob
) -> str:
    """Return the SHA-256 of the task, the schedule, the basis and the weights of `job`, or "" for a plain update.

    A coordinator that sent each client different ones could otherwise make every update of a sum but one vanish.
    """
    if not manifest.uses_secure_aggregation:
        return ""
    digest = hashlib.sha256(f"{manifest_digest} {job.round_number} {replica.version} {job.schedule_rounds}".encode())
    digest.update(hashlib.sha256(replica.latest_delta if manifest.uses_basis(replica.version + 1) else b"").digest())
    for tensor in manifest.shared_layout:
        digest.update(replica.weights[tensor.name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def compute_update_key(manifest: Manifest, job: TrainJob, update: Update, content: DataContent) -> str:
    """Return a key that is equal in two runs if this client's updates are, for its `SumLedger`."""
    if not manifest.method.is_closed_form_round(manifest.signature, job.round_number):
        return update.descriptor.sha256.hex()
    # Moments depend on the seed and on the number of threads only by their rounding error.
    frozen_key = manifest.frozen_descriptor.key if manifest.frozen_descriptor else ""
    samples_digest = hashlib.sha256(np.sort(content.training_hashes).tobytes()).hexdigest()
    return f"{frozen_key} {samples_digest} {update.step_count}"


def check_initial_tensors(previous: Manifest, manifest: Manifest) -> None:
    """Raise `ModelError` if `manifest` has other initial values than `previous`, from which the local state derives.

    `compute_training_digest` would not show that one client's local state has another origin than its peers'.
    """
    if replace(manifest, task=previous.task).to_bytes() != previous.to_bytes():
        raise ModelError("the coordinator has changed the model's initial tensors during the run: start a new run")


def check_signature(manifest: Manifest, local_signature: Signature) -> None:
    """Raise `ModelError` unless `local_signature` has the same names, shapes, dtypes and roles as `manifest`."""
    if mismatches := diff_signatures(local_signature, manifest.signature):
        details = format_truncated_list(mismatches, _MAX_LISTED_MISMATCHES, "; ")
        raise ModelError(f"the local model differs from the coordinator's: {details}. Use the same --model")


def build_update(
    manifest: Manifest,
    job: TrainJob,
    result: TrainResult,
    *,
    trained_tensors: Tensors,
    local_state: Tensors,
    replica: GlobalModelReplica,
    residual: Residual,
) -> EncodedUpdate:
    """Encode `trained_tensors - replica.weights`, with the error-feedback `residual`, for the manifest's update layout.

    `local_state` is only validated. Raises `DivergenceError` if it, the loss or the delta is not finite.
    """
    if not math.isfinite(result.loss or 0) or not all(np.isfinite(tensor).all() for tensor in local_state.values()):
        raise DivergenceError(_DIVERGENCE_MESSAGE.format("the loss or the local state is not finite"))
    extra_tensors = result.extra_tensors
    if manifest.method.is_closed_form_round(manifest.signature, job.round_number):
        extra_tensors = {name: np.rint(mean / _MOMENT_STEP) * _MOMENT_STEP for name, mean in extra_tensors.items()}
    delta_source = partial(_make_delta_reader, trained_tensors, replica.weights, extra_tensors)
    try:
        if manifest.uses_secure_aggregation:
            sample_count = cap_sample_count(manifest, result.sample_count, result.step_count)
            codec = create_summand_codec(manifest, replica)
            summand, pending_residual = codec.encode_delta(delta_source, residual, sample_count)
            payload = summand.to_bytes()
        else:
            layout = manifest.get_update_layout(job.round_number)
            payload, pending_residual = manifest.codec.encode_delta(layout, delta_source, replica.weights, residual)
    except CodecError as error:
        raise DivergenceError(_DIVERGENCE_MESSAGE.format(error)) from error
    blob = Blob.from_bytes(payload)
    loss_metric = {} if result.loss is None else {"loss": result.loss}
    update = Update(
        descriptor=blob.descriptor,
        base_fingerprint=job.base_fingerprint,
        sample_count=result.sample_count,
        step_count=result.step_count,
        metrics=drop_non_finite(loss_metric | result.metrics),
    )
    return EncodedUpdate(update, blob, pending_residual)


def drop_non_finite(metrics: dict[str, float]) -> dict[str, float]:
    """Return the `metrics` whose values are finite in float32."""
    return {name: float(value) for name, value in metrics.items() if abs(value) < _MAX_METRIC_MAGNITUDE}


def _make_delta_reader(
    trained_tensors: Tensors, base_weights: Tensors, extra_tensors: Tensors, name: str
) -> Callable[[slice], np.ndarray]:
    """Return a function that computes a slice of the flattened delta of `name`, so no full delta is allocated.

    A tensor in `extra_tensors` has no base, so its values are returned unchanged.
    """
    if name in extra_tensors:
        return np.asarray(extra_tensors[name], np.float32).reshape(-1).__getitem__
    trained_values, base_values = trained_tensors[name].reshape(-1), base_weights[name].reshape(-1)
    return lambda indices: np.subtract(trained_values[indices], base_values[indices], dtype=np.float32)
