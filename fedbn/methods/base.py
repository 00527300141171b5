"""The base class of methods. Its defaults implement FedAvg, and each subclass overrides only what differs.

The coordinator uses methods without torch, so hooks that need torch import it when they are called.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from fedbn.config.hyperparameters import Hyperparameters
from fedbn.config.method import MethodConfig
from fedbn.errors import ModelError
from fedbn.methods import ridge_head
from fedbn.tensors import Role, Signature, TensorInfo, Tensors

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class TrainingPhase:
    """A stage of a local round, which trains the tensors in `scope` for `pass_count` times the steps per round."""

    scope: Literal["all", "head", "body"] = "all"
    pass_count: int = 1

    def is_trainable(self, tensor: TensorInfo) -> bool:
        return {"all": True, "head": tensor.in_head, "body": not tensor.in_head}[self.scope]


class Method:
    shared_roles: ClassVar[tuple[Role, ...]] = ("weight", "norm_affine", "norm_mean", "norm_variance")
    option_keys: ClassVar[tuple[str, ...]] = ()  # the keys of [method] that are specific to this method
    needs_batch_norm: ClassVar[bool] = False
    always_local_head: ClassVar[bool] = False
    default_proximal_mu: ClassVar[float] = 0.0
    tracks_statistics: ClassVar[bool] = True  # False if training does not update the running statistics
    reduces_statistics: ClassVar[bool] = False  # True if `reduce_statistics` replaces the weighted mean
    can_sum_statistics: ClassVar[bool] = True  # False if `reduce_statistics` needs each client's own report
    supports_transfer_learning: ClassVar[bool] = True  # False if the method replaces pretrained BatchNorm state

    def __init__(self, config: MethodConfig, hyperparameters: Hyperparameters, round_count: int) -> None:
        self.config = config
        self.hyperparameters = hyperparameters
        self.round_count = round_count
        self.server_momentum = hyperparameters.server_momentum
        self.server_whitening = hyperparameters.server_whitening
        self.server_lr = hyperparameters.server_lr
        self.has_local_head = self.always_local_head or config.local_head
        self.proximal_mu = self.default_proximal_mu if config.proximal_mu is None else config.proximal_mu

    def validate_model(self, signature: Signature) -> None:
        """Raise `ModelError` if this method cannot train a model with `signature`."""
        is_transfer_learning = self.hyperparameters.freezes_statistics or any(tensor.is_frozen for tensor in signature)
        if is_transfer_learning and not self.supports_transfer_learning:
            raise ModelError(
                f"{self.config.name} replaces the BatchNorm statistics that pretrained weights depend on: "
                "choose fedbn, or remove model.pretrained and model.trainable"
            )
        if self.needs_batch_norm and not is_transfer_learning and not any(tensor.is_norm_state for tensor in signature):
            raise ModelError(
                f"{self.config.name} needs BatchNorm layers and this model has none: "
                "use a model with BatchNorm, or choose fedavg, fedprox, fedper, fedrep, fedwon or local"
            )
        if self.has_local_head and not any(tensor.in_head for tensor in signature):
            raise ModelError("a local head needs a model that ends in a Linear or Conv layer: add one, or use fedbn")

    def get_extension_overrides(self) -> dict[str, int]:
        """Return the [method] keys that keep the completed rounds' meaning when `rounds.count` changes."""
        return {}

    # Communication and aggregation.

    def is_shared(self, tensor: TensorInfo) -> bool:
        """Return whether `tensor` is part of the global model, and is therefore uploaded in at least one round."""
        return (
            tensor.role in self.shared_roles and not tensor.is_frozen and not (self.has_local_head and tensor.in_head)
        )

    def is_uploaded(self, tensor: TensorInfo, round_number: int) -> bool:
        """Return whether the update of `round_number` includes `tensor`."""
        return self.is_shared(tensor)

    def is_downloaded(self, tensor: TensorInfo) -> bool:
        """Return whether the global value of `tensor` overwrites the client's local value."""
        return self.is_shared(tensor)

    def get_extra_tensors(self, signature: Signature, round_number: int) -> list[TensorInfo]:
        """Return the small float32 tensors that the update of `round_number` includes in addition to the model's."""
        return []

    def find_closed_form_head(self, signature: Signature) -> ridge_head.RidgeHead | None:
        """Return the head that ridge regression initializes, or None if the task or the model has none."""
        return ridge_head.find_ridge_head(signature, self.hyperparameters.closed_form_class_count)

    def is_closed_form_round(self, signature: Signature, round_number: int) -> bool:
        """Return whether the updates of `round_number` contain only the head's moments, for `solve_head`."""
        head = self.find_closed_form_head(signature) if round_number == 1 else None
        return head is not None and self.is_downloaded(head.weight)

    def get_update_layout(self, signature: Signature, round_number: int) -> list[TensorInfo]:
        """Return the tensors of a client's update in round `round_number`."""
        head = self.find_closed_form_head(signature)
        if head is not None and self.is_closed_form_round(signature, round_number):
            return head.moment_layout
        uploaded = [tensor for tensor in signature if self.is_uploaded(tensor, round_number)]
        return [*uploaded, *self.get_extra_tensors(signature, round_number)]

    def solve_head(self, signature: Signature, mean_moments: Tensors) -> Tensors:
        """Return the head's weight and bias, given the sample-weighted mean of a closed-form round's updates."""
        head = self.find_closed_form_head(signature)
        assert head is not None
        return head.solve(mean_moments)

    def is_reported_as_statistic(self, tensor: TensorInfo) -> bool:
        """Return whether `tensor` of an update is a running statistic, or an extra tensor for `reduce_statistics`."""
        return tensor.is_statistic or (self.reduces_statistics and tensor.role == "private")

    def get_statistics_terms(self, deltas: Tensors, global_statistics: Tensors, sample_count: int) -> Tensors:
        """Convert a client's flat `deltas` to the terms whose sample-weighted mean secure aggregation reveals."""
        return deltas

    def pool_statistics_terms(self, mean_terms: Tensors, global_statistics: Tensors, sample_count: int) -> Tensors:
        """Return one report for `reduce_statistics` that is equivalent to all clients' reports."""
        raise NotImplementedError

    def reduce_statistics(self, global_statistics: Tensors, reports: list[Tensors]) -> Tensors | None:
        """Return the next global running statistics, or None to keep `global_statistics`.

        Each of `reports` has one client's statistics, as absolute values rather than deltas, and its extra tensors.
        """
        return None

    # Local training.

    def convert_model(self, model: nn.Module) -> nn.Module:
        """Convert a newly built `model` into the model that this method trains."""
        return model

    def convert_for_export(self, model: nn.Module) -> nn.Module:
        """Return an equivalent of the converted `model` that has only standard layers. Does not modify `model`."""
        return model

    def get_phases(self) -> list[TrainingPhase]:
        return [TrainingPhase()]

    @contextmanager
    def wrap_training(self, model: nn.Module, round_number: int) -> Iterator[Tensors]:
        """Wrap the steps of one phase. On exit, the yielded dictionary contains the update's extra tensors."""
        yield {}

    def adjust_gradients(self, model: nn.Module) -> None:
        """Modify the gradients of `model` between the backward pass and the optimizer step."""

    def needs_recalibration(self, signature: Signature) -> bool:
        """Return whether personalization recomputes the running statistics.

        By default it does if they are local and not pretrained.
        """
        if self.config.recalibrate is not None and self.tracks_statistics:
            return self.config.recalibrate
        has_local_statistics = any(tensor.is_statistic and not self.is_downloaded(tensor) for tensor in signature)
        return has_local_statistics and not self.hyperparameters.freezes_statistics
