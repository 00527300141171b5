from __future__ import annotations

from typing import TYPE_CHECKING

from fedbn.methods.base import Method

if TYPE_CHECKING:
    from torch import nn


class FedWon(Method):
    """Zhuang and Lyu 2024: no normalization layers, weight standardization and adaptive gradient clipping."""

    option_keys = ("clipping",)
    supports_transfer_learning = False

    def convert_model(self, model: nn.Module) -> nn.Module:
        from fedbn.methods.weight_standardization import standardize_convolutions
        from fedbn.models.normalization import replace_batch_norms

        replace_batch_norms(model, "none")
        return standardize_convolutions(model)

    def convert_for_export(self, model: nn.Module) -> nn.Module:
        from fedbn.methods.weight_standardization import fold_weight_standardization

        return fold_weight_standardization(model)

    def adjust_gradients(self, model: nn.Module) -> None:
        from fedbn.methods.weight_standardization import clip_gradients_adaptively

        if self.config.clipping:
            clip_gradients_adaptively(model, self.config.clipping)
