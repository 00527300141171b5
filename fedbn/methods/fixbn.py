from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedbn.methods.base import Method
from fedbn.tensors import TensorInfo, Tensors

if TYPE_CHECKING:
    from torch import nn


class FixBN(Method):
    """Zhong et al. 2023: FedAvg for the first `freeze_after` of the rounds, then with frozen global statistics."""

    option_keys = ("freeze_after", "freeze_round")
    needs_batch_norm = True

    @property
    def freeze_round(self) -> int:
        """The last round that updates the statistics."""
        return self.config.freeze_round or math.ceil(self.config.freeze_after * self.round_count)

    def get_extension_overrides(self) -> dict[str, int]:
        return {"freeze_round": self.freeze_round}

    def is_uploaded(self, tensor: TensorInfo, round_number: int) -> bool:
        return self.is_shared(tensor) and not (tensor.is_statistic and self._is_frozen(round_number))

    @contextmanager
    def wrap_training(self, model: nn.Module, round_number: int) -> Iterator[Tensors]:
        from fedbn.models.introspection import find_batch_norms

        if self._is_frozen(round_number):
            for layer in find_batch_norms(model).values():
                layer.eval()
        yield {}

    def _is_frozen(self, round_number: int) -> bool:
        return round_number > self.freeze_round
