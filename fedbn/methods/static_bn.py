from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedbn.methods.base import Method
from fedbn.tensors import Tensors

if TYPE_CHECKING:
    from torch import nn


class StaticBN(Method):
    """HeteroFL, Diao et al. 2021: training tracks no running statistics; a calibration pass computes them."""

    shared_roles = ("weight", "norm_affine")
    needs_batch_norm = True
    tracks_statistics = False
    supports_transfer_learning = False

    @contextmanager
    def wrap_training(self, model: nn.Module, round_number: int) -> Iterator[Tensors]:
        from fedbn.models.introspection import find_tracking_batch_norms

        layers = find_tracking_batch_norms(model).values()
        for layer in layers:
            layer.track_running_stats = False
        try:
            yield {}
        finally:
            for layer in layers:
                layer.track_running_stats = True
